//! Products through `ndarray`. On macOS it calls Accelerate, which alone reaches the matrix units.

use std::ops::Range;

#[cfg(target_os = "macos")]
use accelerate_src as _;
use ndarray::linalg::general_mat_mul;
use ndarray::{ArrayView2, ArrayViewMut2, s};

use super::Put;
use crate::{Matrix, Precision};

/// The right-hand side of any number of products. Elsewhere than on macOS it is only the yardstick in tests.
pub struct Operand(Matrix);

impl Operand {
    /// Rows of the left side that are worth a call.
    #[cfg(target_os = "macos")]
    pub const ROWS: usize = 1024;

    /// Takes a copy of `matrix`.
    pub fn new(matrix: ArrayView2<f32>, _: Precision) -> Self {
        Self(matrix.to_owned())
    }

    /// An operand whose columns `read` gives, each as a row.
    pub fn read<E>(
        (depth, columns): (usize, usize),
        _: Precision,
        read: impl Fn(Range<usize>, &mut [f32]) -> Result<(), E>,
    ) -> Result<Self, E> {
        let mut values = Matrix::zeros((columns, depth));
        read(0..columns, values.as_slice_mut().expect("the layout is standard"))?;
        Ok(Self(values.reversed_axes()))
    }

    /// Multiplies `left` by the part that starts at this row and column.
    pub fn multiply(&self, left: ArrayView2<f32>, [row, column]: [usize; 2], put: Put, mut out: ArrayViewMut2<f32>) {
        let (factor, keep) = if let Put::Scaled(factor) = put { (factor, 0.0) } else { (1.0, 1.0) };
        let part = self.0.slice(s![row..row + left.ncols(), column..column + out.ncols()]);
        general_mat_mul(factor, &left, &part, keep, &mut out);
    }
}
