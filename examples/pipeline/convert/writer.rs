//! Writes rows of a build, and rounds those that need no Hessian.

use std::ops::Range;

use ndarray::ArrayView2;
use rayon::prelude::*;

use super::sink::Sink;
use crate::affine::{FitStatistics, Packed, Rounding};
use crate::arch::{Tensor, Weights};
use crate::calibrate::Statistics;
use crate::checkpoint::Shards;
use crate::plan::Plan;
use crate::progress::Meter;
use crate::source::Source;
use crate::{Error, Result};

/// Weights per band: small enough to stay in cache between decoding and rounding.
const BAND_WEIGHTS: usize = 128 << 10;

/// Fills shards, a sink or both from a source.
pub(crate) struct Writer<'a> {
    pub source: &'a Source,
    pub plan: &'a Plan,
    pub shards: Option<&'a Shards>,
    pub sink: Option<&'a dyn Sink>,
    /// Its units are weights.
    pub meter: Meter<'a>,
}

impl Writer<'_> {
    pub(super) fn write_packed(&self, tensor: &Tensor, first_row: usize, packed: &Packed) -> Result<()> {
        let weights = packed.scales().len() * packed.format().group();
        if let Some(shards) = self.shards {
            shards.write_packed(tensor.module(), first_row, packed.words(), packed.scales(), packed.biases())?;
        }
        if let Some(sink) = self.sink {
            let rows = weights / tensor.columns();
            let parts = packed.stored(self.plan.dtype).map_err(|error| self.source.tensor_error(tensor, &error))?;
            for (part, bytes) in parts {
                let offset = first_row * (bytes.len() / rows);
                sink.write(&format!("{}.{part}", tensor.module()), offset, &bytes).map_err(Error::Sink)?;
            }
        }
        self.meter.advance(weights as u64)
    }

    fn write_floats(&self, tensor: &Tensor, first_row: usize, mut values: Vec<f32>) -> Result<()> {
        if self.source.model().mtp.is_some() {
            tensor.to_raw_form(&mut values);
        }
        let start = first_row * tensor.columns();
        if tensor.keep_f32 {
            return self.write_values(tensor, start, &values);
        }
        let encoded = self.plan.dtype.encode(&values).map_err(|error| self.source.tensor_error(tensor, &error))?;
        self.write_values(tensor, start, &encoded)
    }

    fn write_values<T: bytemuck::Pod>(&self, tensor: &Tensor, start: usize, values: &[T]) -> Result<()> {
        if let Some(shards) = self.shards {
            shards.write(&tensor.name, start, values)?;
        }
        if let Some(sink) = self.sink {
            sink.write(&tensor.name, start * size_of::<T>(), bytemuck::cast_slice(values)).map_err(Error::Sink)?;
        }
        self.meter.advance(values.len() as u64)
    }

    /// Streams whole tensors through a rounding that needs no Hessian, a band of rows at a time. `done` hears of each
    /// finished one.
    pub fn write_tensors(
        &self,
        tensors: &[&Tensor],
        rounding: Rounding,
        statistics: &Statistics,
        done: impl Fn(&Tensor, FitStatistics) -> Result<()> + Sync,
    ) -> Result<()> {
        // Threads work on different tensors as far as they can, since writes to one stretch of a file queue up.
        tensors.par_iter().try_for_each(|tensor| done(tensor, self.write_tensor(tensor, rounding, statistics)?))
    }

    fn write_tensor(&self, tensor: &Tensor, rounding: Rounding, statistics: &Statistics) -> Result<FitStatistics> {
        let fit = if let Rounding::Fit(fit) = rounding { fit } else { Default::default() };
        let importance = statistics.columns(self.source, tensor, fit)?;
        let band_rows = (BAND_WEIGHTS / tensor.columns()).max(16);
        let bands = tensor.outputs().div_ceil(band_rows);
        let fitted = (0..tensor.experts() * bands).into_par_iter().map(|index| {
            let expert = index / bands;
            let all = tensor.expert_rows(expert);
            let first = all.start + index % bands * band_rows;
            self.write_band(tensor, first..all.end.min(first + band_rows), rounding, importance[expert].as_deref())
        });
        Ok(fitted.collect::<Result<Vec<_>>>()?.into_iter().sum())
    }

    fn write_band(
        &self,
        tensor: &Tensor,
        rows: Range<usize>,
        rounding: Rounding,
        importance: Option<&[f32]>,
    ) -> Result<FitStatistics> {
        let values = self.source.rows(tensor.id, rows.clone())?;
        let Some(format) = self.plan.format(tensor) else {
            self.write_floats(tensor, rows.start, values)?;
            return Ok(FitStatistics::default());
        };
        let weights = ArrayView2::from_shape((rows.len(), tensor.columns()), &values).expect("whole rows were read");
        let rounded = rounding.round(weights, format, self.plan.dtype, importance);
        let (packed, fitted) = rounded.map_err(|error| self.source.tensor_error(tensor, &error))?;
        self.write_packed(tensor, rows.start, &packed)?;
        Ok(fitted)
    }
}
