use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};
use ndarray::Array2;

use crate::lanes::{Floats, LANES, Words};
use crate::{Dtype, Error, Format};

/// Rows in MLX's layout: the contents of a module's `.weight`, `.scales` and `.biases` tensors.
#[derive(Clone, Debug, PartialEq)]
pub struct Packed {
    pub(crate) format: Format,
    pub(crate) columns: usize,
    pub(crate) words: Vec<u32>,
    pub(crate) scales: Vec<f32>,
    pub(crate) biases: Vec<f32>,
}

impl Packed {
    /// Wraps rows of `columns` weights that were read from a checkpoint.
    ///
    /// # Errors
    /// [`Error::Shape`] unless the three parts describe the same whole number of rows.
    pub fn new(
        format: Format,
        columns: usize,
        words: Vec<u32>,
        scales: Vec<f32>,
        biases: Vec<f32>,
    ) -> Result<Self, Error> {
        format.check_width(columns)?;
        let weights = scales.len() * format.group();
        if biases.len() != scales.len() || words.len() != format.words(weights) || !weights.is_multiple_of(columns) {
            let counts = format!("{} words, {} scales and {} biases", words.len(), scales.len(), biases.len());
            return Err(Error::Shape(format!("{counts} are not rows of {columns} in {format}")));
        }
        Ok(Self { format, columns, words, scales, biases })
    }

    pub(crate) fn zeros(format: Format, rows: usize, columns: usize) -> Self {
        let groups = vec![0.0; rows * columns / format.group()];
        Self { format, columns, words: vec![0; format.words(rows * columns)], scales: groups.clone(), biases: groups }
    }

    pub(crate) fn truncate_rows(&mut self, rows: usize) {
        self.words.truncate(self.format.words(rows * self.columns));
        self.scales.truncate(rows * self.columns / self.format.group());
        self.biases.truncate(self.scales.len());
    }

    /// Copies row `from` of `other` over row `to`.
    pub(crate) fn copy_row(&mut self, to: usize, other: &Self, from: usize) {
        let (words, groups) = (self.format.words(self.columns), self.columns / self.format.group());
        self.words[to * words..][..words].copy_from_slice(&other.words[from * words..][..words]);
        self.scales[to * groups..][..groups].copy_from_slice(&other.scales[from * groups..][..groups]);
        self.biases[to * groups..][..groups].copy_from_slice(&other.biases[from * groups..][..groups]);
    }

    /// The format.
    pub fn format(&self) -> Format {
        self.format
    }

    /// The codes: each row is one bit stream, low bit first.
    pub fn words(&self) -> &[u32] {
        &self.words
    }

    /// One scale per group. After rounding, [`Dtype::encode`](crate::Dtype::encode) stores these exactly.
    pub fn scales(&self) -> &[f32] {
        &self.scales
    }

    /// One bias per group.
    pub fn biases(&self) -> &[f32] {
        &self.biases
    }

    /// The bytes of the three tensors that MLX stores for these rows, each with the end of its name.
    ///
    /// # Errors
    /// [`Error::Overflow`] if a scale or a bias does not fit `dtype`.
    pub fn stored(&self, dtype: Dtype) -> Result<[(&'static str, Vec<u8>); 3], Error> {
        let floats = |values| Ok(dtype.encode(values)?.into_iter().flat_map(u16::to_le_bytes).collect());
        let words = self.words.iter().copied().flat_map(u32::to_le_bytes).collect();
        Ok([("weight", words), ("scales", floats(&self.scales)?), ("biases", floats(&self.biases)?)])
    }

    /// The weights that the rows stand for, computed in f32 as `mx.dequantize` does with f32 scales and biases. With
    /// 16-bit ones, MLX rounds the product and then the sum.
    pub fn decode(&self) -> Array2<f32> {
        let mut out = Array2::zeros((self.scales.len() * self.format.group() / self.columns, self.columns));
        self.decode_into(out.as_slice_mut().expect("a new array is contiguous"));
        out
    }

    /// [`decode`](Self::decode) into a buffer.
    ///
    /// # Panics
    /// If `out` has not one slot per weight.
    pub fn decode_into(&self, out: &mut [f32]) {
        assert_eq!(out.len(), self.scales.len() * self.format.group());
        dispatch!(Level::new(), simd => self.unpack(simd, out));
    }

    /// Sixteen codes fill at most 16 bytes, so one byte shuffle brings each lane the two bytes that hold its code.
    #[inline(always)]
    fn unpack<S: Simd>(&self, simd: S, out: &mut [f32]) {
        let bits = self.format.bits();
        let pairs = Words::from_fn(simd, |lane| (lane * bits / 8) as u32 * 0x0101 + 0x0100) & 0x0f0f;
        let shifts = Words::from_fn(simd, |lane| (lane * bits % 8) as u32);
        let bytes: &[u8] = bytemuck::cast_slice(&self.words);
        let vectors_per_group = (self.format.group() / LANES).trailing_zeros();
        for (index, values) in out.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
            let rest = &bytes[index * 2 * bits..];
            let window = rest.first_chunk::<16>().copied().unwrap_or_else(|| {
                let mut padded = [0; 16];
                padded[..rest.len()].copy_from_slice(rest);
                padded
            });
            let window = Words::block_splat(fearless_simd::u8x16::load_array(simd, window).bitcast());
            let codes = (window.swizzle_dyn_within_blocks(pairs.to_bytes()) >> shifts) & ((1 << bits) - 1);
            let codes: Floats<S> = codes.cast_signed().to_float();
            let group = index >> vectors_per_group;
            (codes * self.scales[group] + self.biases[group]).store_array(values);
        }
    }
}
