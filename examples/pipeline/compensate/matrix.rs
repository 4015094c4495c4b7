//! Rounds matrices under a Hessian, and writes them.

use rayon::prelude::*;

use super::Sweep;
use crate::Result;
use crate::affine::{Compensator, OutputMetric};
use crate::arch::{TensorId, Weights};
use crate::forward::{self, Matrix};
use crate::imatrix::Hessian;
use crate::output::{Writer, rounding_error};

/// Weights rounded at once, where no output Hessian ties the rows together.
pub(super) const BAND_WEIGHTS: usize = 4 << 20;

/// A change to the weights before they are rounded.
#[derive(Clone, Copy)]
pub(super) enum Correction<'a> {
    None,
    /// `W + W * drift`, where `drift` predicts the source's input minus the build's from the build's.
    Inputs(&'a Matrix),
    /// `W + change`.
    Outputs(&'a Matrix),
}

impl Sweep<'_> {
    /// Rounds and writes one expert of each of `tensors`, which share `hessian`. `metrics` has one entry per tensor,
    /// or none.
    pub(super) fn round(
        &self,
        tensors: &[TensorId],
        expert: usize,
        hessian: &Hessian,
        correction: Correction,
        metrics: &[Option<OutputMetric>],
    ) -> Result<()> {
        let (Writer { source, plan, .. }, model) = (self.writer, self.source.model());
        let formats =
            tensors.iter().enumerate().filter_map(|(index, &id)| Some((index, &model[id], plan.format(&model[id])?)));
        let mut formats: Vec<_> = formats.collect();
        formats.sort_by_key(|(_, _, format)| format.group());
        for sharing in formats.chunk_by(|a, b| a.2.group() == b.2.group()) {
            let (_, first, format) = sharing[0];
            let compensator = Compensator::new(hessian.matrix().view(), format.group(), self.tuning.damping);
            let compensator = compensator.map_err(|error| rounding_error(source, first, &error))?;
            if compensator.repaired() {
                self.repaired.lock().expect("no rounding panics").push(format!("{} (expert {expert})", first.module()));
            }
            sharing.par_iter().try_for_each(|&(index, tensor, format)| {
                let (metric, all) = (metrics.get(index).and_then(Option::as_ref), tensor.expert_rows(expert));
                let band = if metric.is_some() {
                    all.len()
                } else {
                    (BAND_WEIGHTS / tensor.columns()).next_multiple_of(64).max(64)
                };
                for rows in all.clone().step_by(band).map(|start| start..all.end.min(start + band)) {
                    let values = source.rows(tensor.id, rows.clone())?;
                    let mut weights =
                        Matrix::from_shape_vec((rows.len(), tensor.columns()), values).expect("whole rows were read");
                    match correction {
                        Correction::None => {}
                        Correction::Inputs(drift) => weights += &forward::product(weights.view(), drift.view()),
                        Correction::Outputs(change) => {
                            weights += &change.slice(ndarray::s![rows.start - all.start..rows.end - all.start, ..])
                        }
                    }
                    let packed = compensator.round(weights.view(), format, plan.dtype, self.tuning.effort(), metric);
                    self.writer.write_packed(
                        tensor,
                        rows.start,
                        &packed.map_err(|error| rounding_error(source, tensor, &error))?,
                    )?;
                }
                Ok::<_, crate::Error>(())
            })?;
        }
        Ok(())
    }
}
