//! Products through `ndarray`. On macOS it calls Accelerate, which alone reaches the matrix units.

use std::ops::Range;

#[cfg(target_os = "macos")]
use accelerate_src as _;
use ndarray::linalg::general_mat_mul;
use ndarray::{ArrayView2, ArrayViewMut2, s};

use super::Put;
use crate::{Error, Matrix, Precision};

/// The methods are those of `panels::Operand`, for which this is also the yardstick in tests.
pub(crate) struct Operand(Matrix);

impl Operand {
    #[cfg(target_os = "macos")]
    pub const ROWS: usize = 1024;

    pub fn new(matrix: ArrayView2<f32>, _: Precision) -> Self {
        Self(matrix.to_owned())
    }

    pub fn read(
        (depth, columns): (usize, usize),
        _: Precision,
        read: impl Fn(Range<usize>, &mut [f32]) -> Result<(), Error>,
    ) -> Result<Self, Error> {
        let mut values = Matrix::zeros((columns, depth));
        read(0..columns, values.as_slice_mut().expect("the layout is standard"))?;
        Ok(Self(values.reversed_axes()))
    }

    pub fn multiply(&self, left: ArrayView2<f32>, [row, column]: [usize; 2], put: Put, mut out: ArrayViewMut2<f32>) {
        let (factor, keep) = if let Put::Scaled(factor) = put { (factor, 0.0) } else { (1.0, 1.0) };
        let part = self.0.slice(s![row..row + left.ncols(), column..column + out.ncols()]);
        general_mat_mul(factor, &left, &part, keep, &mut out);
    }
}
