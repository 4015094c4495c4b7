//! The one matrix product of this crate, and what computes it on each kind of machine.

#[cfg(target_os = "macos")]
use accelerate_src as _;
use gemmkit_ndarray::{Parallelism, gemm};
use half::bf16;
use ndarray::{Array2, ArrayView2, ArrayViewMut2};

use crate::Precision;
use crate::kernels::{kernels, row};

/// With a shorter side than this, converting to bfloat16 costs more than it saves.
const LEAST_HALF_SIDE: usize = 96;
const FEW_ROWS: usize = 256;

/// `out = factor * a b + keep * out`, on the calling thread.
pub(crate) fn product(factor: f32, a: ArrayView2<f32>, b: ArrayView2<f32>, keep: f32, mut out: ArrayViewMut2<f32>) {
    if cfg!(target_os = "macos") {
        // There, ndarray calls Accelerate, which alone reaches the matrix units.
        ndarray::linalg::general_mat_mul(factor, &a, &b, keep, &mut out);
    } else if a.nrows() <= FEW_ROWS && a.ncols() >= 4 * FEW_ROWS && b.strides()[0] == 1 {
        // Computed transposed, it is the few rows that get rearranged, and the many columns are read where they lie.
        let mut result = Array2::zeros((b.ncols(), a.nrows()));
        gemm(factor, &b.t(), &a.t(), 0.0, &mut result, Parallelism::Serial);
        out.zip_mut_with(&result.t(), |out, result| *out = result + keep * *out);
    } else {
        gemm(factor, &a, &b, keep, &mut out, Parallelism::Serial);
    }
}

/// [`product`] with weights as `b`, in bfloat16 if `precision` allows it and that is faster.
pub(crate) fn weight_product(
    precision: Precision,
    factor: f32,
    a: ArrayView2<f32>,
    b: ArrayView2<f32>,
    keep: f32,
    mut out: ArrayViewMut2<f32>,
) {
    let shortest = a.nrows().min(a.ncols()).min(b.ncols());
    if precision == Precision::Exact || shortest < LEAST_HALF_SIDE || !multiplies_halves() {
        return product(factor, a, b, keep, out);
    }
    let mut result = Array2::from_elem(out.dim(), bf16::ZERO);
    gemm(bf16::ONE, &halved(a), &halved(b), bf16::ZERO, &mut result, Parallelism::Serial);
    for (out, result) in out.rows_mut().into_iter().zip(result.rows()) {
        let (out, result) = out.into_slice().zip(result.to_slice()).expect("rows are contiguous");
        add_halves(out, keep, factor, result);
    }
}

/// Whether bfloat16 products are faster than f32 ones here.
fn multiplies_halves() -> bool {
    #[cfg(target_arch = "x86_64")]
    return std::arch::is_x86_feature_detected!("avx512bf16");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

fn halved(matrix: ArrayView2<f32>) -> Array2<bf16> {
    if matrix.strides()[1] != 1 && matrix.strides()[0] == 1 {
        return halved(matrix.t()).reversed_axes();
    }
    let mut halves = Vec::with_capacity(matrix.len());
    (0..matrix.nrows()).for_each(|index| push_halves(&mut halves, row(matrix, index)));
    Array2::from_shape_vec(matrix.dim(), halves).expect("one half for each value")
}

kernels! {
    fn push_halves(halves: &mut Vec<bf16>, values: &[f32]) {
        let first = halves.len();
        halves.resize(first + values.len(), bf16::ZERO);
        for (half, &value) in halves[first..].iter_mut().zip(values) {
            *half = bf16::from_f32(value);
        }
    }

    fn add_halves(out: &mut [f32], keep: f32, factor: f32, halves: &[bf16]) {
        for (out, half) in out.iter_mut().zip(halves) {
            *out = keep * *out + factor * half.to_f32();
        }
    }
}
