//! Making matrices and getting at their rows, on all threads.

use ndarray::{ArrayView2, ArrayViewMut2, Axis};
use rayon::prelude::*;

use crate::Matrix;

/// Values that are worth a task.
const TASK_VALUES: usize = 1 << 18;

/// A matrix of zeros. `Matrix::zeros` would clear memory that is being reused on one thread, while the others wait.
pub fn zeros(shape: (usize, usize)) -> Matrix {
    let values = rayon::iter::repeat_n(0.0, shape.0 * shape.1).with_min_len(TASK_VALUES);
    Matrix::from_shape_vec(shape, values.collect()).expect("one value each")
}

/// A copy of a matrix in the standard layout.
pub fn copy(matrix: ArrayView2<f32>) -> Matrix {
    let values = matrix.to_slice().expect("the layout is standard").par_iter().copied().with_min_len(TASK_VALUES);
    Matrix::from_shape_vec(matrix.dim(), values.collect()).expect("one value each")
}

/// Row `index` of a matrix whose rows are contiguous.
pub fn row<'a>(matrix: impl Into<ArrayView2<'a, f32>>, index: usize) -> &'a [f32] {
    matrix.into().index_axis_move(Axis(0), index).to_slice().expect("rows are contiguous")
}

/// A matrix's rows, for working on in parallel.
pub fn rows_mut<'a>(matrix: impl Into<ArrayViewMut2<'a, f32>>) -> impl IndexedParallelIterator<Item = &'a mut [f32]> {
    let matrix = matrix.into();
    let width = matrix.ncols().max(1);
    matrix.into_slice().expect("the layout is standard").par_chunks_mut(width).with_min_len(32)
}
