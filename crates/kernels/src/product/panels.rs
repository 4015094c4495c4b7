//! An operand laid out for [`tiles`](super::tiles).
//!
//! A general library would rearrange both sides for each call. Here weights are decoded straight into their final
//! order, keys and values are arranged once for all their queries, and tokens are read where they lie.

use std::ops::Range;

use fearless_simd::Level;
use ndarray::{ArrayView2, ArrayViewMut2, Axis, s};

use super::Put;
use super::layout::{pair_up, transpose};
use super::tiles::{self, Job, Kernel};
use crate::elementwise::halve;
use crate::matrix::row;
use crate::{Matrix, Precision};

/// Values that are read at a time: few enough to be still in cache when they are rearranged.
const STAGED: usize = 32 << 10;
/// Columns that are rearranged at a time. Every panel's width is a multiple.
const STRIP: usize = 16;
/// The part of the left side that stays in cache while the panels pass.
const BLOCK_ROWS: usize = 16 * tiles::ROWS;
const BLOCK_WORDS: usize = 1536;
const CACHE_LINE: usize = 64;

/// A matrix cut into panels of columns. A word holds one value, or two of a column's values in bfloat16.
pub struct Operand {
    kernel: Kernel,
    /// From `start` on, each panel's rows in turn.
    words: Vec<f32>,
    start: usize,
    height: usize,
}

impl Operand {
    /// Rows of the left side that are worth a call.
    pub const ROWS: usize = 2 * BLOCK_ROWS;

    fn zeros(level: Level, (depth, columns): (usize, usize), precision: Precision) -> Self {
        let kernel = Kernel::new(level, precision == Precision::Half && depth.is_multiple_of(2));
        let height = depth / kernel.per_word();
        let words = vec![0.0f32; height * columns.next_multiple_of(kernel.width()) + CACHE_LINE];
        Self { kernel, start: words.as_ptr().align_offset(CACHE_LINE).min(CACHE_LINE), words, height }
    }

    /// Where a word lies.
    fn index(&self, row: usize, column: usize) -> usize {
        let width = self.kernel.width();
        self.start + (column / width * self.height + row) * width + column % width
    }

    /// Takes in the columns from `first` on, which are the rows of `values`.
    fn put_columns(&mut self, first: usize, values: ArrayView2<f32>, scratch: &mut Vec<f32>) {
        for (first, strip) in (first..).step_by(STRIP).zip(values.axis_chunks_iter(Axis(0), STRIP)) {
            let (at, kernel) = (self.index(0, first), self.kernel);
            transpose(kernel.level(), as_words(kernel, strip, scratch), &mut self.words[at..], kernel.width());
        }
    }

    /// From a matrix whose rows or columns are contiguous.
    pub fn new(matrix: ArrayView2<f32>, precision: Precision) -> Self {
        Self::at(Level::new(), matrix, precision)
    }

    pub(super) fn at(level: Level, matrix: ArrayView2<f32>, precision: Precision) -> Self {
        let (mut operand, mut scratch) = (Self::zeros(level, matrix.dim(), precision), Vec::new());
        if !has_contiguous_rows(matrix) {
            operand.put_columns(0, matrix.t(), &mut scratch);
            return operand;
        }
        let (width, paired) = (operand.kernel.width(), operand.kernel.per_word() == 2);
        for index in 0..operand.height {
            let mut words = row(matrix, index);
            if paired {
                scratch.resize(matrix.ncols(), 0.0);
                pair_up(row(matrix, 2 * index), row(matrix, 2 * index + 1), &mut scratch);
                words = &scratch;
            }
            let (first, stride) = (operand.index(index, 0), operand.height * width);
            for (panel, words) in operand.words[first..].chunks_mut(stride).zip(words.chunks(width)) {
                panel[..words.len()].copy_from_slice(words);
            }
        }
        operand
    }

    /// Of this shape, from a function that gives any range of columns, one after the other.
    pub fn read<E>(
        shape @ (depth, columns): (usize, usize),
        precision: Precision,
        read: impl Fn(Range<usize>, &mut [f32]) -> Result<(), E>,
    ) -> Result<Self, E> {
        let mut operand = Self::zeros(Level::new(), shape, precision);
        let step = STAGED.div_ceil(depth).next_multiple_of(STRIP);
        let (mut staged, mut scratch) = (vec![0.0; step.min(columns) * depth], Vec::new());
        for range in (0..columns).step_by(step).map(|first| first..columns.min(first + step)) {
            read(range.clone(), &mut staged[..range.len() * depth])?;
            let values = ArrayView2::from_shape((range.len(), depth), &staged).expect("there is room for them");
            operand.put_columns(range.start, values, &mut scratch);
        }
        Ok(operand)
    }

    /// `left` times the part of this operand that starts at `[row, column]` and fits `left` and `out`.
    ///
    /// Each sum is taken in the order of its terms, so no result depends on which other rows are computed with it.
    pub fn multiply(&self, left: ArrayView2<f32>, [row, column]: [usize; 2], put: Put, mut out: ArrayViewMut2<f32>) {
        let (kernel, depth) = (self.kernel, left.ncols());
        if !has_contiguous_rows(left) {
            let mut by_rows = Matrix::zeros(left.dim());
            transpose(kernel.level(), left.t(), by_rows.as_slice_mut().expect("the layout is standard"), depth);
            return self.multiply(by_rows.view(), [row, column], put, out);
        }
        let (step, mut scratch) = (BLOCK_WORDS * kernel.per_word(), Vec::new());
        let blocks = left.axis_chunks_iter(Axis(0), BLOCK_ROWS).zip(out.axis_chunks_iter_mut(Axis(0), BLOCK_ROWS));
        for (left, mut out) in blocks {
            for terms in (0..depth).step_by(step).map(|first| first..depth.min(first + step)) {
                kernel.run(Job {
                    left: as_words(kernel, left.slice(s![.., terms.clone()]), &mut scratch),
                    panels: &self.words[self.index((row + terms.start) / kernel.per_word(), column)..],
                    panel_words: self.height * kernel.width(),
                    continues: terms.start > 0 || put == Put::Added,
                    factor: match put {
                        Put::Scaled(factor) if terms.end == depth => factor,
                        _ => 1.0,
                    },
                    out: out.view_mut(),
                });
            }
        }
    }
}

fn has_contiguous_rows(matrix: ArrayView2<f32>) -> bool {
    matrix.ncols() == 1 || matrix.strides()[1] == 1
}

/// Each row of `values` as the kernel reads it.
fn as_words<'a, 'b: 'a>(kernel: Kernel, values: ArrayView2<'b, f32>, scratch: &'a mut Vec<f32>) -> ArrayView2<'a, f32> {
    if kernel.per_word() == 1 {
        return values.reborrow();
    }
    let shape = (values.nrows(), values.ncols() / 2);
    scratch.resize(shape.0 * shape.1, 0.0);
    for (index, words) in scratch.chunks_mut(shape.1).enumerate() {
        halve(row(values, index), bytemuck::cast_slice_mut(words));
    }
    ArrayView2::from_shape(shape, scratch).expect("it has that size")
}
