//! Products of matrices that meet only once, so that neither is worth preparing as an [`Operand`](crate::Operand).

#[cfg(target_os = "macos")]
use accelerate_src as _;
use gemmkit_ndarray::{Parallelism, gemm};
use ndarray::{Array2, ArrayView2, ArrayViewMut2};

/// `out += a b`, on the calling thread.
pub fn add_product(a: ArrayView2<f32>, b: ArrayView2<f32>, mut out: ArrayViewMut2<f32>) {
    if cfg!(target_os = "macos") {
        // There, ndarray calls Accelerate, which alone reaches the matrix units.
        ndarray::linalg::general_mat_mul(1.0, &a, &b, 1.0, &mut out);
    } else {
        gemm(1.0, &a, &b, 1.0, &mut out, Parallelism::Serial);
    }
}

/// `a b`, on the calling thread.
pub fn product(a: ArrayView2<f32>, b: ArrayView2<f32>) -> Array2<f32> {
    let mut out = Array2::zeros((a.nrows(), b.ncols()));
    add_product(a, b, out.view_mut());
    out
}
