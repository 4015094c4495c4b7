//! The tokens that take one expert.

use ndarray::{ArrayView2, Axis, CowArray, Ix2};
use quantloom_kernels::elementwise::add_scaled;
use quantloom_kernels::matrix::row;
use rayon::prelude::*;

use crate::Matrix;

/// The tokens of a batch that take one expert of a branch.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Route {
    /// The expert, or 0 where the branch is no stack.
    pub expert: usize,
    /// The batch's rows, rising.
    pub rows: Vec<usize>,
    /// The factor on the branch's output for each.
    pub weights: Vec<f32>,
}

impl Route {
    /// Every one of `rows` rows, at weight 1.
    pub fn all(rows: usize) -> Self {
        Self { expert: 0, rows: (0..rows).collect(), weights: vec![1.0; rows] }
    }

    /// Each row with its weight.
    pub fn weighted_rows(&self) -> impl Iterator<Item = (usize, f32)> {
        self.rows.iter().copied().zip(self.weights.iter().copied())
    }

    /// The route's rows of a batch's matrix.
    pub fn gather<'a>(&self, matrix: ArrayView2<'a, f32>) -> CowArray<'a, f32, Ix2> {
        if self.rows.len() == matrix.nrows() {
            return matrix.into();
        }
        let mut values = Vec::with_capacity(self.rows.len() * matrix.ncols());
        self.rows.iter().for_each(|&index| values.extend_from_slice(row(matrix, index)));
        Matrix::from_shape_vec((self.rows.len(), matrix.ncols()), values).expect("one row each").into()
    }

    /// Adds `factor(weight)` times each row of `values` to the route's rows of a batch's matrix.
    pub fn scatter(&self, values: ArrayView2<f32>, factor: impl Fn(f32) -> f32 + Sync, out: &mut Matrix) {
        const ROWS: usize = 256;
        out.axis_chunks_iter_mut(Axis(0), ROWS).into_par_iter().enumerate().for_each(|(piece, mut out)| {
            let [first, end] = [piece, piece + 1].map(|piece| self.rows.partition_point(|&row| row < piece * ROWS));
            for index in first..end {
                let target = out.row_mut(self.rows[index] % ROWS).into_slice().expect("rows are contiguous");
                add_scaled(target, factor(self.weights[index]), row(values, index));
            }
        });
    }
}

/// Runs of routes with enough tokens to keep every thread busy, and few enough to hold their results at once.
pub(crate) fn waves(routes: &[Route], batch_rows: usize) -> impl Iterator<Item = &[Route]> {
    let enough = (2 * batch_rows).min(512 * rayon::current_num_threads());
    let mut tokens = 0;
    routes.split_inclusive(move |route| {
        tokens += route.rows.len();
        let full = tokens >= enough;
        if full {
            tokens = 0;
        }
        full
    })
}
