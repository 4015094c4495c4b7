//! The innermost step of a product.

use fearless_simd::prelude::*;

/// The instruction that adds products to sums.
pub(super) trait Step<S: Simd>: Copy {
    fn step(self, sum: S::f32s, left: S::f32s, right: S::f32s) -> S::f32s;
}

#[derive(Clone, Copy)]
pub(super) struct Fused;

impl<S: Simd> Step<S> for Fused {
    #[inline(always)]
    fn step(self, sum: S::f32s, left: S::f32s, right: S::f32s) -> S::f32s {
        right.mul_add(left, sum)
    }
}
