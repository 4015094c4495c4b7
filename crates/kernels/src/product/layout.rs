//! Rearranging values for the product kernel.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};
use ndarray::ArrayView2;

use crate::elementwise::half_bits;
use crate::kernels;
use crate::matrix::row;

/// Writes `from[[r, c]]` to `to[c * stride + r]`.
pub(super) fn transpose(level: Level, from: ArrayView2<f32>, to: &mut [f32], stride: usize) {
    dispatch!(level, simd => transpose_with(simd, from, to, stride));
}

#[inline(always)]
fn transpose_with<S: Simd>(simd: S, from: ArrayView2<f32>, to: &mut [f32], stride: usize) {
    const MOST_LANES: usize = 16;
    let (lanes, (height, width)) = (S::f32s::LEN, from.dim());
    for top in (0..height).step_by(lanes) {
        let (count, mut rows) = (lanes.min(height - top), [&[][..]; MOST_LANES]);
        (0..count).for_each(|index| rows[index] = row(from, top + index));
        let in_squares = if count == lanes { width - width % lanes } else { 0 };
        for left in (0..in_squares).step_by(lanes) {
            let mut square = [S::f32s::splat(simd, 0.0); MOST_LANES];
            for index in 0..lanes {
                square[index] = S::f32s::from_slice(simd, &rows[index][left..left + lanes]);
            }
            // Each perfect shuffle moves one bit of the row index into the column index.
            for _ in 0..lanes.ilog2() {
                let before = square;
                for index in 0..lanes / 2 {
                    (square[2 * index], square[2 * index + 1]) = before[index].interleave(before[index + lanes / 2]);
                }
            }
            for index in 0..lanes {
                square[index].store_slice(&mut to[(left + index) * stride + top..][..lanes]);
            }
        }
        for column in in_squares..width {
            (0..count).for_each(|index| to[column * stride + top + index] = rows[index][column]);
        }
    }
}

kernels! {
    /// Puts two values, as bfloat16, in each word of `pairs`.
    pub(super) fn pair_up(first: &[f32], second: &[f32], pairs: &mut [f32]) {
        for ((pair, &first), &second) in pairs.iter_mut().zip(first).zip(second) {
            *pair = f32::from_bits(u32::from(half_bits(first)) | u32::from(half_bits(second)) << 16);
        }
    }
}
