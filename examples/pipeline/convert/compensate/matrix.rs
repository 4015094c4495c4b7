//! Rounds matrices under a Hessian, and writes them.

use std::ops::Range;
use std::sync::Mutex;

use rayon::prelude::*;

use crate::Result;
use crate::affine::{Compensator, Format, OutputMetric};
use crate::arch::{Tensor, TensorId, Weights};
use crate::calibrate::BAND_WEIGHTS;
use crate::convert::writer::Writer;
use crate::forward::{self, Matrix};
use crate::imatrix::Hessian;
use crate::plan::Tuning;

/// A change to the weights before they are rounded.
#[derive(Clone, Copy)]
pub(super) enum Correction<'a> {
    None,
    /// `W + W * drift`, where `drift` predicts the source's input minus the build's from the build's.
    Inputs(&'a Matrix),
    /// `W + change`.
    Outputs(&'a Matrix),
}

impl Correction<'_> {
    /// Changes `weights`, which are these `rows` of one expert.
    fn apply(self, weights: &mut Matrix, rows: Range<usize>) {
        match self {
            Self::None => {}
            Self::Inputs(drift) => *weights += &forward::product(weights.view(), drift.view()),
            Self::Outputs(change) => *weights += &change.slice(ndarray::s![rows, ..]),
        }
    }
}

/// One expert of a tensor that is to be quantized.
struct Task<'a> {
    tensor: &'a Tensor,
    expert: usize,
    format: Format,
    metric: Option<&'a OutputMetric>,
}

pub(super) struct MatrixRounding<'a> {
    writer: &'a Writer<'a>,
    tuning: &'a Tuning,
    /// Those whose Hessians had to be damped further.
    repaired: Mutex<Vec<String>>,
}

impl<'a> MatrixRounding<'a> {
    pub fn new(writer: &'a Writer<'a>, tuning: &'a Tuning, repaired: Vec<String>) -> Self {
        Self { writer, tuning, repaired: repaired.into() }
    }

    pub fn repaired(&self) -> Vec<String> {
        let mut repaired = self.repaired.lock().expect("no rounding panics").clone();
        repaired.sort();
        repaired
    }

    /// Rounds and writes one expert of each of `tensors`, which share `hessian`. `metrics` has one entry per tensor,
    /// or none.
    pub fn round(
        &self,
        tensors: &[TensorId],
        expert: usize,
        hessian: &Hessian,
        correction: Correction,
        metrics: &[Option<OutputMetric>],
    ) -> Result<()> {
        let mut tasks = Vec::new();
        for (index, &id) in tensors.iter().enumerate() {
            let tensor = &self.writer.source.model()[id];
            let metric = metrics.get(index).and_then(Option::as_ref);
            tasks.extend(self.writer.plan.format(tensor).map(|format| Task { tensor, expert, format, metric }));
        }
        // One factorization serves every tensor with the same group size.
        tasks.sort_by_key(|task| task.format.group());
        for sharing in tasks.chunk_by(|a, b| a.format.group() == b.format.group()) {
            let compensator = self.factor(hessian, &sharing[0])?;
            sharing.par_iter().try_for_each(|task| self.round_task(task, &compensator, correction))?;
        }
        Ok(())
    }

    fn factor(&self, hessian: &Hessian, task: &Task) -> Result<Compensator> {
        let compensator = Compensator::new(hessian.matrix().view(), task.format.group(), self.tuning.damping);
        let compensator = compensator.map_err(|error| self.writer.source.tensor_error(task.tensor, &error))?;
        if compensator.repaired() {
            let name = format!("{} (expert {})", task.tensor.module(), task.expert);
            self.repaired.lock().expect("no rounding panics").push(name);
        }
        Ok(compensator)
    }

    fn round_task(&self, task: &Task, compensator: &Compensator, correction: Correction) -> Result<()> {
        let Task { tensor, expert, format, metric } = *task;
        let Writer { source, plan, .. } = self.writer;
        let first_row = tensor.expert_rows(expert).start;
        let band_rows = match metric {
            Some(_) => tensor.outputs(),
            None => (BAND_WEIGHTS / tensor.columns()).next_multiple_of(64).max(64),
        };
        for start in (0..tensor.outputs()).step_by(band_rows) {
            let end = tensor.outputs().min(start + band_rows);
            let values = source.rows(tensor.id, first_row + start..first_row + end)?;
            let mut weights =
                Matrix::from_shape_vec((end - start, tensor.columns()), values).expect("whole rows were read");
            correction.apply(&mut weights, start..end);
            let packed = compensator.round(weights.view(), format, plan.dtype, self.tuning.effort(), metric);
            let packed = packed.map_err(|error| source.tensor_error(tensor, &error))?;
            self.writer.write_packed(tensor, first_row + start, &packed)?;
        }
        Ok(())
    }
}
