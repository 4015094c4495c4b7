use anamnesis::remember::gguf::dequantize_gguf_blocks;
use anamnesis::{F32Out, GgufType};
use fearless_simd::{Level, dispatch};
use half::f16;

macro_rules! kinds {
    ($($name:ident = $id:literal),* $(,)?) => {
        /// How a tensor's values are stored.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        #[expect(non_camel_case_types, missing_docs, reason = "these are ggml's names")]
        pub enum Kind {
            $($name = $id),*
        }

        impl Kind {
            /// Every kind that this crate decodes.
            pub const ALL: &[Self] = &[$(Self::$name),*];

            /// ggml's name for the kind, such as `Q4_K`.
            pub fn name(self) -> &'static str {
                match self { $(Self::$name => stringify!($name)),* }
            }

            fn codec(self) -> GgufType {
                match self { $(Self::$name => GgufType::$name),* }
            }
        }
    };
}

kinds! {
    F32 = 0, F16 = 1, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, Q2_K = 10, Q3_K = 11, Q4_K = 12, Q5_K = 13,
    Q6_K = 14, Q8_K = 15, IQ2_XXS = 16, IQ2_XS = 17, IQ3_XXS = 18, IQ1_S = 19, IQ4_NL = 20, IQ3_S = 21, IQ2_S = 22,
    IQ4_XS = 23, F64 = 28, IQ1_M = 29, BF16 = 30, TQ1_0 = 34, TQ2_0 = 35, MXFP4 = 39, NVFP4 = 40, Q1_0 = 41,
    Q2_0 = 42,
}

impl Kind {
    pub(crate) fn from_id(id: u32) -> Option<Self> {
        Self::ALL.iter().copied().find(|&kind| kind as u32 == id)
    }

    /// The values in one block. A row is a whole number of blocks.
    pub fn block_len(self) -> usize {
        self.codec().block_size()
    }

    /// The bytes that `values` values take.
    pub fn bytes(self, values: usize) -> usize {
        values / self.block_len() * self.codec().type_size().expect("every listed kind has a size")
    }

    /// The digit in a quantized kind's name (5 for `Q5_K`, 2 for `IQ2_XS`), or `None` for floats.
    pub fn nominal_bits(self) -> Option<u8> {
        self.name().bytes().find(u8::is_ascii_digit).filter(|_| self.block_len() > 1).map(|digit| digit - b'0')
    }

    /// Decodes whole blocks.
    ///
    /// # Panics
    /// If `out` is not a whole number of blocks, or `bytes` is not exactly their size.
    pub fn decode(self, bytes: &[u8], out: &mut [f32]) {
        assert!(out.len().is_multiple_of(self.block_len()) && bytes.len() == self.bytes(out.len()));
        match self {
            Self::F32 => each(bytes, out, f32::from_le_bytes),
            Self::F64 => each(bytes, out, |b| f64::from_le_bytes(b) as f32),
            Self::BF16 => each(bytes, out, |b| f32::from_bits(u32::from(u16::from_le_bytes(b)) << 16)),
            Self::F16 => each(bytes, out, |b| widen_f16(u16::from_le_bytes(b))),
            Self::Q8_0 => dispatch!(Level::new(), _simd => decode_q8_0(bytes, out)),
            _ => {
                let count = out.len();
                let mut blocks = out.chunks_exact_mut(self.block_len());
                dequantize_gguf_blocks::<F32Out, _>(bytes, self.codec(), count, |block| {
                    bytemuck::cast_slice_mut(blocks.next().expect("one call per block")).copy_from_slice(block);
                    Ok(())
                })
                .expect("the sizes were checked");
            }
        }
    }
}

fn each<const N: usize>(bytes: &[u8], out: &mut [f32], convert: impl Fn([u8; N]) -> f32) {
    dispatch!(Level::new(), _simd => {
        for (value, stored) in out.iter_mut().zip(bytes.as_chunks().0) {
            *value = convert(*stored);
        }
    });
}

/// Free of branches, so that a loop over it becomes vector code.
#[inline(always)]
fn widen_f16(bits: u16) -> f32 {
    const REBIAS: f32 = (1u128 << 112) as f32;
    let magnitude = u32::from(bits & 0x7fff) << 13;
    let special = if bits & 0x7fff >= f16::INFINITY.to_bits() { f32::INFINITY.to_bits() } else { 0 };
    f32::from_bits((f32::from_bits(magnitude) * REBIAS).to_bits() | special | u32::from(bits & 0x8000) << 16)
}

#[inline(always)]
fn decode_q8_0(bytes: &[u8], out: &mut [f32]) {
    for (block, values) in bytes.as_chunks::<34>().0.iter().zip(out.as_chunks_mut::<32>().0) {
        let scale = f16::from_le_bytes([block[0], block[1]]).to_f32_const();
        *values = std::array::from_fn(|i| f32::from(block[2 + i].cast_signed()) * scale);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_f16_widens_exactly() {
        for bits in 0..=u16::MAX {
            let (ours, expected) = (widen_f16(bits), f16::from_bits(bits).to_f32());
            assert!(ours.to_bits() == expected.to_bits() || (ours.is_nan() && expected.is_nan()), "{bits:#x}");
        }
    }

    #[test]
    fn q8_0_is_scale_times_code() {
        let mut block = f16::from_f32(0.5).to_le_bytes().to_vec();
        block.extend((-16..16).map(i8::cast_unsigned));
        let mut out = [0.0; 32];
        Kind::Q8_0.decode(&block, &mut out);
        assert_eq!(out, std::array::from_fn(|i| (i as f32 - 16.0) * 0.5));
    }

    /// The layouts are those of ggml's `dequantize_row` functions.
    #[test]
    fn the_newest_kinds_decode_as_in_ggml() {
        let decoded = |kind: Kind, scales: &[u8], code: u8| {
            let mut block = scales.to_vec();
            block.resize(kind.bytes(kind.block_len()), code);
            let mut out = vec![0.0; kind.block_len()];
            kind.decode(&block, &mut out);
            out
        };
        let half = f16::from_f32(0.5).to_le_bytes();
        assert_eq!(decoded(Kind::Q1_0, &half, 0b1101_1101), [0.5, -0.5, 0.5, 0.5].repeat(32));
        assert_eq!(decoded(Kind::Q2_0, &half, 0b1110_0100), [-0.5, 0.0, 0.5, 1.0].repeat(16));
        // Scales of 1, 2, 4 and 0, each on eight codes for 1.5 and then eight for -6.
        let runs = [1.5, -6.0, 3.0, -12.0, 6.0, -24.0, 0.0, 0.0].map(|value| [value; 8]);
        assert_eq!(decoded(Kind::NVFP4, &[0x38, 0x40, 0x48, 0], 0xf3), runs.concat());
    }

    #[test]
    fn nominal_bits_are_the_digit_in_the_name() {
        let kinds = [Kind::Q5_K, Kind::IQ2_XS, Kind::TQ1_0, Kind::MXFP4, Kind::BF16, Kind::F32];
        assert_eq!(kinds.map(Kind::nominal_bits), [Some(5), Some(2), Some(1), Some(4), None, None]);
    }
}
