//! The product kernel: a tile of sums that stays in registers while a few rows meet one panel.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};
use ndarray::{ArrayView2, ArrayViewMut2, Axis};

use super::COLUMNS;
use super::step::{Fused, Step};
use crate::matrix::row;

/// A tile's rows.
pub(super) const ROWS: usize = 6;
const MOST_VECTORS: usize = 4;

/// Vectors in a tile's row. AVX2, the only level with 8 lanes, has half the registers of AVX-512 and NEON.
const fn vectors<S: Simd>(_: S) -> usize {
    if S::f32s::LEN == 8 { 2 } else { MOST_VECTORS }
}

/// `out = factor * (left panels + out)`, or without `out` unless the sums continue.
pub(super) struct Job<'a> {
    pub left: ArrayView2<'a, f32>,
    pub panels: &'a [f32],
    /// The distance between panels.
    pub panel_words: usize,
    pub continues: bool,
    pub factor: f32,
    pub out: ArrayViewMut2<'a, f32>,
}

#[derive(Clone, Copy)]
pub(super) enum Kernel {
    Floats(Level),
    /// Two bfloat16 products for each lane at once.
    #[cfg(target_arch = "x86_64")]
    Pairs(fearless_simd::Avx512),
}

impl Kernel {
    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables, reason = "only x86 has pairs"))]
    pub fn new(level: Level, allow_pairs: bool) -> Self {
        match level {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(simd) if allow_pairs && is_x86_feature_detected!("avx512bf16") => Self::Pairs(simd),
            _ => Self::Floats(level),
        }
    }

    pub fn level(self) -> Level {
        match self {
            Self::Floats(level) => level,
            #[cfg(target_arch = "x86_64")]
            Self::Pairs(simd) => simd.level(),
        }
    }

    /// Values in a 32-bit word.
    pub fn per_word(self) -> usize {
        if matches!(self, Self::Floats(_)) { 1 } else { 2 }
    }

    /// A panel's columns.
    pub fn width(self) -> usize {
        dispatch!(self.level(), simd => width(simd))
    }

    pub fn run(self, job: Job) {
        match self {
            Self::Floats(level) => dispatch!(level, simd => job.run(simd, Fused)),
            #[cfg(target_arch = "x86_64")]
            Self::Pairs(simd) => simd.vectorize(
                #[inline(always)]
                || job.run(simd, super::pairs::Dot),
            ),
        }
    }
}

const fn width<S: Simd>(simd: S) -> usize {
    vectors(simd) * S::f32s::LEN
}

impl Job<'_> {
    #[inline(always)]
    fn run<S: Simd>(mut self, simd: S, step: impl Step<S>) {
        let (width, words) = (width(simd), self.left.ncols());
        for (panel, mut out) in self.out.axis_chunks_iter_mut(Axis(1), width).enumerate() {
            let (panel, (height, columns)) = (&self.panels[panel * self.panel_words..][..words * width], out.dim());
            for top in (0..height).step_by(ROWS) {
                // A tile at the edge repeats the last row, and its columns go through a buffer.
                let (mut left, mut edge) = ([&[][..]; ROWS], None);
                let mut sums = [[S::f32s::splat(simd, 0.0); MOST_VECTORS]; ROWS];
                for index in 0..ROWS {
                    left[index] = row(self.left, (top + index).min(height - 1));
                    if self.continues && top + index < height {
                        let mut values = row(out.view(), top + index);
                        if columns < width {
                            let edge = edge.get_or_insert([0.0; COLUMNS]);
                            edge[..columns].copy_from_slice(values);
                            values = edge;
                        }
                        sums[index] = load(simd, values);
                    }
                }
                let sums = tile(simd, step, left, panel, sums);
                for (index, sums) in sums.into_iter().enumerate() {
                    if top + index < height {
                        let values = out.row_mut(top + index).into_slice().expect("rows are contiguous");
                        if columns < width {
                            let edge = edge.get_or_insert([0.0; COLUMNS]);
                            store(simd, sums, self.factor, edge);
                            values.copy_from_slice(&edge[..columns]);
                        } else {
                            store(simd, sums, self.factor, values);
                        }
                    }
                }
            }
        }
    }
}

type Row<S> = [<S as Simd>::f32s; MOST_VECTORS];

#[inline(always)]
fn load<S: Simd>(simd: S, values: &[f32]) -> Row<S> {
    let mut row = [S::f32s::splat(simd, 0.0); MOST_VECTORS];
    for (vector, values) in row.iter_mut().zip(values[..width(simd)].chunks_exact(S::f32s::LEN)) {
        *vector = S::f32s::from_slice(simd, values);
    }
    row
}

#[inline(always)]
fn store<S: Simd>(simd: S, row: Row<S>, factor: f32, values: &mut [f32]) {
    for (vector, values) in row.into_iter().zip(values[..width(simd)].chunks_exact_mut(S::f32s::LEN)) {
        (vector * factor).store_slice(values);
    }
}

#[inline(always)]
fn tile<S: Simd>(
    simd: S,
    step: impl Step<S>,
    mut left: [&[f32]; ROWS],
    panel: &[f32],
    mut sums: [Row<S>; ROWS],
) -> [Row<S>; ROWS] {
    // Equal lengths spare the loop its bounds checks.
    let words = panel.len() / width(simd);
    for row in &mut left {
        *row = &row[..words];
    }
    for (word, right) in (0..words).zip(panel.chunks_exact(width(simd))) {
        let right = load(simd, right);
        for index in 0..ROWS {
            let left = S::f32s::splat(simd, left[index][word]);
            for vector in 0..vectors(simd) {
                sums[index][vector] = step.step(sums[index][vector], left, right[vector]);
            }
        }
    }
    sums
}
