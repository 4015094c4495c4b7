//! The kernel of compensated rounding: one band of rows, one row per lane, columns in the feedback's order.

use fearless_simd::prelude::*;
use ndarray::{Array2, ArrayView2, s};
use quantloom_kernels::serial::{add_product, product};

use crate::feedback::Feedback;
use crate::grid::{Best, Grid, Groups, LineFit, nearest_code};
use crate::lanes::{Floats, LANES, MAX_GROUP, pack, splat};
use crate::rounding::normalized;
use crate::{Dtype, Effort, Format, Packed};

/// Vectors side by side: enough independent sums to keep the multipliers busy.
const WIDE: usize = 4;
pub(crate) const BAND: usize = WIDE * LANES;

/// One column of the band.
type Column<S> = [Floats<S>; WIDE];

pub(crate) struct Band<'a> {
    pub targets: ArrayView2<'a, f32>,
    pub columns: &'a Feedback,
    pub format: Format,
    pub dtype: Dtype,
    pub effort: Effort,
}

/// Matrices are transposed: a row of one is a column of the band.
struct State<S: Simd> {
    targets: Array2<f32>,
    /// Targets minus what the codes decode to.
    errors: Array2<f32>,
    codes: Vec<Column<S>>,
    grids: Vec<[Grid<S>; WIDE]>,
}

#[inline(always)]
fn load<S: Simd>(simd: S, matrix: &Array2<f32>, row: usize) -> Column<S> {
    let values = &matrix.as_slice().expect("it is contiguous")[row * BAND..][..BAND];
    let mut column = [splat(simd, 0.0); WIDE];
    for (vector, values) in column.iter_mut().zip(values.as_chunks().0) {
        *vector = Floats::load_array_ref(simd, values);
    }
    column
}

/// `start + Σ coefficients[i] * columns[i]`.
#[inline(always)]
fn combine<S: Simd>(mut sum: Column<S>, coefficients: &[f32], columns: &[Column<S>]) -> Column<S> {
    for (&coefficient, column) in coefficients.iter().zip(columns) {
        for v in 0..WIDE {
            sum[v] = column[v].mul_add(coefficient, sum[v]);
        }
    }
    sum
}

/// The entries of `row` in the diagonal block that starts at `start`.
#[inline(always)]
fn block_row(matrix: &Array2<f32>, start: usize, row: usize, length: usize) -> &[f32] {
    &matrix.as_slice().expect("it is contiguous")[(start + row) * matrix.ncols() + start..][..length]
}

impl<S: Simd> State<S> {
    /// Recomputes one group's errors from its codes and grid.
    #[inline(always)]
    fn update_errors(&mut self, simd: S, index: usize, group: usize) {
        for position in index * group..(index + 1) * group {
            let target = load(simd, &self.targets, position);
            let out = &mut self.errors.as_slice_mut().expect("it is contiguous")[position * BAND..][..BAND];
            for (v, (grid, out)) in self.grids[index].iter().zip(out.as_chunks_mut().0).enumerate() {
                (target[v] - self.codes[position][v].mul_add(grid.scale, grid.bias)).store_array(out);
            }
        }
    }
}

impl Band<'_> {
    #[inline(always)]
    pub fn round<S: Simd>(&self, simd: S) -> Packed {
        let (rows, columns) = self.targets.dim();
        let (group, order, zero) = (self.format.group(), &self.columns.order, splat(simd, 0.0));
        let mut state = State {
            targets: Array2::from_shape_fn((columns, BAND), |(at, row)| self.targets[[row.min(rows - 1), order[at]]]),
            errors: Array2::zeros((columns, BAND)),
            codes: vec![[zero; WIDE]; columns],
            grids: Vec::new(),
        };
        for index in 0..columns / group {
            self.round_group(simd, &mut state, index);
        }
        for index in (0..self.effort.sweeps).flat_map(|_| 0..columns / group) {
            self.refine_group(simd, &mut state, index);
        }
        if self.format.bits() <= self.effort.restore_gain_to_bits {
            self.restore_gain(simd, &mut state);
        }
        self.pack(simd, &state)
    }

    /// A scale and a bias are 32 bits that a plain fit barely uses: grids a fraction of a step apart differ by
    /// about a tenth in error, by luck. Trying many with the feedback running keeps the luckiest.
    #[inline(always)]
    fn round_group<S: Simd>(&self, simd: S, state: &mut State<S>, index: usize) {
        let (group, top, dtype) = (self.format.group(), self.format.top_code(), self.dtype);
        let (start, zero) = (index * group, splat(simd, 0.0));
        let mut aimed = state.targets.slice(s![start..start + group, ..]).to_owned();
        let earlier = self.columns.lower.slice(s![start..start + group, ..start]);
        add_product(earlier, state.errors.slice(s![..start, ..]), aimed.view_mut());

        let (mut targets, mut importance) = (Vec::with_capacity(group), Vec::with_capacity(group));
        for (j, pivot) in normalized(&self.columns.pivots[start..start + group]).enumerate() {
            targets.push(load(simd, &aimed, j));
            importance.push(splat(simd, pivot));
        }
        let mut grids = [Grid { scale: zero, bias: zero }; WIDE];
        for (v, grid) in grids.iter_mut().enumerate() {
            let values: Vec<_> = targets.iter().map(|column| column[v]).collect();
            *grid = Groups { values: &values, importance: &importance, top, dtype }.fit().0.grid;
        }

        let mut scratch = vec![[zero; WIDE]; group];
        let mut best = grids.map(|grid| Best { grid, error: splat(simd, f32::INFINITY) });
        let radius = (0.06 * top).min(0.5);
        // The last pass repeats the winner, for its codes.
        for attempt in 0..=self.effort.grids {
            let last = attempt == self.effort.grids;
            let (below, above) = spread(attempt);
            let (stretch, shift) = (1.0 + radius * (below + above) / top, radius * (above - below) / 2.0);
            for (grid, best) in grids.iter_mut().zip(&best) {
                *grid = if attempt == 0 || last { best.grid } else { best.grid.varied(stretch, shift, top, dtype) };
            }
            let errors = self.attempt(start, &targets, &grids, &mut scratch, last.then_some(&mut state.codes[start..]));
            for v in 0..WIDE {
                best[v].offer(grids[v], errors[v]);
            }
        }
        state.grids.push(grids);
        state.update_errors(simd, index, group);
    }

    /// Rounds one group on `grids` with feedback, and returns each row's cost.
    #[inline(always)]
    fn attempt<S: Simd>(
        &self,
        start: usize,
        targets: &[Column<S>],
        grids: &[Grid<S>; WIDE],
        errors: &mut [Column<S>],
        mut codes: Option<&mut [Column<S>]>,
    ) -> Column<S> {
        let top = self.format.top_code();
        let mut cost = [splat(grids[0].scale.token(), 0.0); WIDE];
        let mut inverse = cost;
        for v in 0..WIDE {
            inverse[v] = grids[v].inverse_scale();
        }
        for (j, target) in targets.iter().enumerate() {
            let aimed = combine(*target, block_row(&self.columns.lower, start, j, j), errors);
            for v in 0..WIDE {
                let code = nearest_code((aimed[v] - grids[v].bias) * inverse[v], top);
                let level = code.mul_add(grids[v].scale, grids[v].bias);
                let miss = aimed[v] - level;
                cost[v] = (miss * self.columns.pivots[start + j]).mul_add(miss, cost[v]);
                errors[j][v] = target[v] - level;
                if let Some(codes) = &mut codes {
                    codes[j][v] = code;
                }
            }
        }
        cost
    }

    /// Moves each code of a group, then its scale and bias, to the best value with everything else fixed.
    #[inline(always)]
    fn refine_group<S: Simd>(&self, simd: S, state: &mut State<S>, index: usize) {
        let (group, top, hessian) = (self.format.group(), self.format.top_code(), &self.columns.hessian);
        let (start, zero) = (index * group, splat(simd, 0.0));
        let pull = product(hessian.slice(s![start..start + group, ..]), state.errors.view());
        let (grids, codes) = (&mut state.grids[index], &mut state.codes[start..start + group]);
        let mut changes = vec![[zero; WIDE]; group];
        for j in 0..group {
            let row = block_row(hessian, start, j, group);
            let pull = combine(load(simd, &pull, j), &row[..j], &changes);
            for v in 0..WIDE {
                let code = nearest_code(codes[j][v] + pull[v] * grids[v].inverse_scale() * (1.0 / row[j]), top);
                changes[j][v] = (codes[j][v] - code) * grids[v].scale;
                codes[j][v] = code;
            }
        }

        let empty = || LineFit { one_one: zero, code_one: zero, code_code: zero, rest_one: zero, rest_code: zero };
        let mut sums = [empty(), empty(), empty(), empty()];
        for j in 0..group {
            let row = block_row(hessian, start, j, group);
            let (pull, of_codes) = (combine(load(simd, &pull, j), row, &changes), combine([zero; WIDE], row, codes));
            let of_ones: f32 = row.iter().sum();
            for (v, sums) in sums.iter_mut().enumerate() {
                sums.one_one += of_ones;
                sums.code_one += of_codes[v];
                sums.code_code += of_codes[v] * codes[j][v];
                sums.rest_one += pull[v];
                sums.rest_code += pull[v] * codes[j][v];
            }
        }
        for (grid, sums) in grids.iter_mut().zip(&sums) {
            let (slope, offset) = sums.solve();
            let next = Grid::stored(grid.scale + slope, grid.bias + offset, top, self.dtype);
            *grid = Grid::select(sums.change(next.scale - grid.scale, next.bias - grid.bias).simd_lt(0.0), next, *grid);
        }
        state.update_errors(simd, index, group);
    }

    #[inline(always)]
    fn restore_gain<S: Simd>(&self, simd: S, state: &mut State<S>) {
        let weighted = product(self.columns.hessian.view(), state.targets.view());
        let (mut energy, mut lost) = ([splat(simd, 0.0); WIDE], [splat(simd, 0.0); WIDE]);
        for position in 0..weighted.nrows() {
            let weighted = load(simd, &weighted, position);
            let (target, error) = (load(simd, &state.targets, position), load(simd, &state.errors, position));
            for v in 0..WIDE {
                energy[v] += weighted[v] * target[v];
                lost[v] += weighted[v] * error[v];
            }
        }
        for v in 0..WIDE {
            let gain = energy[v] / (energy[v] - lost[v]);
            // Below the precision of a bf16 scale, rescaling would only add noise.
            let worthwhile = gain.simd_gt(1.008) & gain.simd_lt(2.0);
            for grid in state.grids.iter_mut().map(|grids| &mut grids[v]) {
                let scaled = Grid::stored(grid.scale * gain, grid.bias * gain, self.format.top_code(), self.dtype);
                *grid = Grid::select(worthwhile, scaled, *grid);
            }
        }
    }

    #[inline(always)]
    fn pack<S: Simd>(&self, simd: S, state: &State<S>) -> Packed {
        let (group, columns) = (self.format.group(), self.targets.ncols());
        let (words, groups) = (self.format.words(group), columns / group);
        let mut packed = Packed::zeros(self.format, BAND, columns);
        let (mut tile, mut tile_words) = ([splat(simd, 0.0); MAX_GROUP], vec![0; LANES * words]);
        for (index, order) in self.columns.order.chunks(group).enumerate() {
            for (v, grid) in state.grids[index].iter().enumerate() {
                for (column, codes) in order.iter().zip(&state.codes[index * group..]) {
                    tile[column % group] = codes[v];
                }
                pack(simd, &tile[..group], self.format.bits(), &mut tile_words);
                for (lane, lane_words) in tile_words.chunks(words).enumerate() {
                    let at = (v * LANES + lane) * groups + order[0] / group;
                    packed.words[at * words..][..words].copy_from_slice(lane_words);
                    (packed.scales[at], packed.biases[at]) = (grid.scale[lane], grid.bias[lane]);
                }
            }
        }
        packed.truncate_rows(self.targets.nrows());
        packed
    }
}

/// Point `index` of a sequence that covers the square from -1 to 1 evenly at any length.
fn spread(index: usize) -> (f32, f32) {
    const PLASTIC_NUMBER: f32 = 1.324_718;
    let coordinate = |step: f32| 2.0 * (0.5 + index as f32 * step).fract() - 1.0;
    (coordinate(PLASTIC_NUMBER.recip()), coordinate(PLASTIC_NUMBER.powi(-2)))
}
