//! Measures on a sample how much compensated rounding will gain, so that a plan can count on it.

use ndarray::ArrayView2;

use crate::{Compensator, Dtype, Effort, Error, Format, Packed, fit};

/// Fixed, so that one measurement serves whatever settings are used later.
const DAMPING: f32 = 0.02;

/// Compares the two roundings for any matrices that read the inputs of one Hessian.
pub struct Probe {
    compensator: Compensator,
    group: usize,
    diagonal: Vec<f32>,
}

impl Probe {
    /// The rows that are enough for a sample.
    pub const ROWS: usize = 64;

    /// `None` if `hessian` is not square, or no format fits its width.
    pub fn new(hessian: ArrayView2<f32>) -> Option<Self> {
        let groups = Format::all_for(hessian.ncols()).map(Format::group);
        let group = groups.filter(|&group| group <= 64).max()?;
        let compensator = Compensator::new(hessian, group, DAMPING).ok()?;
        Some(Self { compensator, group, diagonal: hessian.diag().to_vec() })
    }

    /// The cost of compensated rounding over that of a fit, at 2, 3 and 4 bits.
    ///
    /// # Errors
    /// As [`Compensator::round`].
    pub fn remaining_shares(&self, weights: ArrayView2<f32>) -> Result<[f32; 3], Error> {
        Ok([self.remaining_share(weights, 2)?, self.remaining_share(weights, 3)?, self.remaining_share(weights, 4)?])
    }

    fn remaining_share(&self, weights: ArrayView2<f32>, bits: usize) -> Result<f32, Error> {
        let cost = |packed: Packed| self.compensator.row_costs((packed.decode() - weights).view()).iter().sum::<f32>();
        let format = Format::new(bits, self.group)?;
        let importance = (!self.compensator.repaired()).then_some(&self.diagonal[..]);
        let fitted = cost(fit(weights, format, Dtype::Bf16, importance)?);
        let compensated = cost(self.compensator.round(weights, format, Dtype::Bf16, Effort::default(), None)?);
        Ok(if fitted > 0.0 { compensated / fitted } else { 1.0 })
    }
}
