//! The kernels put one group in each of 16 lanes, so a tile is one vector per position in the group.
//!
//! No sum ever crosses lanes and every fused multiply-add is exact, so all instruction sets give the same bytes.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u32x16};

use crate::Dtype;

pub(crate) const LANES: usize = 16;
pub(crate) const MAX_GROUP: usize = 128;

pub(crate) type Floats<S> = f32x16<S>;
pub(crate) type Words<S> = u32x16<S>;

#[inline(always)]
pub(crate) fn splat<S: Simd>(simd: S, value: f32) -> Floats<S> {
    Floats::splat(simd, value)
}

/// As many of the lanes as one register holds.
#[inline(always)]
pub(crate) fn native<S: Simd>(vector: &Floats<S>, lanes: &std::ops::Range<usize>) -> S::f32s {
    S::f32s::from_slice(vector.token(), &vector.as_slice()[lanes.clone()])
}

/// Fills `tile` with one row of `rows` per lane. Lanes past the last row repeat it.
#[inline(always)]
pub(crate) fn transpose_in<S: Simd>(simd: S, rows: &[f32], tile: &mut [Floats<S>]) {
    let width = tile.len();
    let last = rows.len() / width - 1;
    for (block, square) in tile.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
        for (lane, vector) in square.iter_mut().enumerate() {
            *vector = Floats::from_slice(simd, &rows[lane.min(last) * width + block * LANES..][..LANES]);
        }
        // Four perfect shuffles transpose a 16 by 16 square.
        for _ in 0..4 {
            let before = *square;
            for i in 0..LANES / 2 {
                (square[2 * i], square[2 * i + 1]) = before[i].interleave(before[i + LANES / 2]);
            }
        }
    }
}

/// [`Dtype::round`] in every lane.
#[inline(always)]
pub(crate) fn round_to<S: Simd>(dtype: Dtype, values: Floats<S>) -> Floats<S> {
    let bits = values.to_bits();
    match dtype {
        Dtype::Bf16 => {
            let rounded = Floats::from_bits((bits + ((bits >> 16) & 1) + 0x7fff) & 0xffff_0000);
            values.simd_eq(values).select(rounded, values)
        }
        Dtype::F16 => {
            // Adding 2^13 times the value's power of two pushes the surplus mantissa bits out.
            let power = Floats::from_bits(bits & 0x7f80_0000).max(1.0 / 16384.0).min(65536.0) * 8192.0;
            let rounded = (values.abs() + power) - power;
            rounded.simd_gt(65504.0).select(splat(values.token(), f32::INFINITY), rounded).copysign(values)
        }
    }
}

/// Packs each lane's codes into `out`, low bit first, one lane after another.
#[inline(always)]
pub(crate) fn pack<S: Simd>(simd: S, codes: &[Floats<S>], bits: usize, out: &mut [u32]) {
    let (bits, words_per_lane) = (bits as u32, codes.len() * bits / 32);
    let (mut word, mut filled, mut index) = (Words::splat(simd, 0), 0, 0);
    for &code in codes {
        // Adding 2^23 leaves a small whole number in the low mantissa bits.
        let code = (code + 8_388_608.0).to_bits() & 0xff;
        word |= code << filled;
        filled += bits;
        if filled >= 32 {
            for (slot, lane) in out[index..].iter_mut().step_by(words_per_lane).zip(word.to_array()) {
                *slot = lane;
            }
            filled -= 32;
            word = code >> (bits - filled);
            index += 1;
        }
    }
}
