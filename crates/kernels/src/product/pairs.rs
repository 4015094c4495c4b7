//! The one instruction that makes bfloat16 products twice as fast as f32 ones.

use std::arch::x86_64::__m512;

use fearless_simd::prelude::*;
use fearless_simd::{Avx512, f32x16};

use super::step::Step;

#[derive(Clone, Copy)]
pub(super) struct Dot;

impl Step<Avx512> for Dot {
    #[inline(always)]
    fn step(self, sum: f32x16<Avx512>, left: f32x16<Avx512>, right: f32x16<Avx512>) -> f32x16<Avx512> {
        dot(sum.token(), sum.into(), left.into(), right.into()).simd_into(sum.token())
    }
}

fearless_simd::kernel!(
    // The intrinsic could not be inlined here, since `fearless_simd` has no level that includes it.
    #[inline]
    #[allow(unsafe_code)]
    fn dot(simd: Avx512, sum: __m512, left: __m512, right: __m512) -> __m512 {
        let mut sum = sum;
        // SAFETY: only `Kernel::Pairs` comes here, which is made where the instruction exists. It touches no memory.
        unsafe {
            std::arch::asm!(
                "vdpbf16ps {}, {}, {}",
                inout(zmm_reg) sum, in(zmm_reg) left, in(zmm_reg) right,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        sum
    }
);
