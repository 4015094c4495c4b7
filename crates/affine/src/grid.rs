//! Chooses the scale and bias of 16 groups at once.

use fearless_simd::mask32x16;
use fearless_simd::prelude::*;

use crate::Dtype;
use crate::lanes::{Floats, LANES, MAX_GROUP, native, round_to, splat};

/// The levels `code * scale + bias` of each lane's group.
#[derive(Clone, Copy)]
pub(crate) struct Grid<S: Simd> {
    pub scale: Floats<S>,
    pub bias: Floats<S>,
}

/// The smallest and largest value of each lane.
#[inline(always)]
pub(crate) fn extremes<S: Simd>(values: &[Floats<S>]) -> (Floats<S>, Floats<S>) {
    let (mut low, mut high) = (values[0], values[0]);
    for &value in values {
        (low, high) = (low.min(value), high.max(value));
    }
    (low, high)
}

#[inline(always)]
pub(crate) fn nearest_code<S: Simd, V: SimdFloat<S, Element = f32>>(position: V, top: f32) -> V {
    position.round_ties_even().max(0.0).min(top)
}

impl<S: Simd> Grid<S> {
    /// MLX's grid, before rounding to 16 bits: it starts at the larger extreme and has a level at zero.
    #[inline(always)]
    pub fn stock(low: Floats<S>, high: Floats<S>, top: f32) -> Self {
        let step = ((high - low) / top).max(1e-7);
        let from_low = low.abs().simd_gt(high.abs());
        let (anchor, step) = (from_low.select(low, high), from_low.select(step, -step));
        let steps = (anchor / step).round_ties_even();
        let none = steps.simd_eq(0.0);
        Self { scale: none.select(step, anchor / steps), bias: none.select(splat(low.token(), 0.0), anchor) }
    }

    /// The grid with these values at the stored precision. The bias absorbs the scale's rounding at mid-range.
    #[inline(always)]
    pub fn stored(scale: Floats<S>, bias: Floats<S>, top: f32, dtype: Dtype) -> Self {
        let rounded = round_to(dtype, scale);
        Self { scale: rounded, bias: round_to(dtype, (scale - rounded) * (top / 2.0) + bias) }
    }

    /// This grid, stretched about its middle and then moved by `shift` steps.
    #[inline(always)]
    pub fn varied(self, stretch: f32, shift: f32, top: f32, dtype: Dtype) -> Self {
        Self::stored(self.scale * stretch, self.scale * (shift + (1.0 - stretch) * top / 2.0) + self.bias, top, dtype)
    }

    #[inline(always)]
    pub fn select(mask: mask32x16<S>, yes: Self, no: Self) -> Self {
        Self { scale: mask.select(yes.scale, no.scale), bias: mask.select(yes.bias, no.bias) }
    }

    /// Steps per unit of weight. A scale of zero sends every weight to code 0.
    #[inline(always)]
    pub fn inverse_scale(self) -> Floats<S> {
        let simd = self.scale.token();
        self.scale.abs().simd_lt(f32::MIN_POSITIVE).select(splat(simd, 0.0), splat(simd, 1.0) / self.scale)
    }
}

/// The grid with the least error so far in each lane.
pub(crate) struct Best<S: Simd> {
    pub grid: Grid<S>,
    pub error: Floats<S>,
}

impl<S: Simd> Best<S> {
    /// A NaN error never wins.
    #[inline(always)]
    pub fn offer(&mut self, grid: Grid<S>, error: Floats<S>) {
        let wins = error.simd_lt(self.error);
        self.grid = Grid::select(wins, grid, self.grid);
        self.error = wins.select(error, self.error);
    }
}

/// The sums of a weighted straight-line fit of residuals against codes.
pub(crate) struct LineFit<S: Simd> {
    pub one_one: Floats<S>,
    pub code_one: Floats<S>,
    pub code_code: Floats<S>,
    pub rest_one: Floats<S>,
    pub rest_code: Floats<S>,
}

impl<S: Simd> LineFit<S> {
    /// The slope and the offset. Where all codes are alike, only the offset moves.
    #[inline(always)]
    pub fn solve(&self) -> (Floats<S>, Floats<S>) {
        let mean = self.code_one / self.one_one;
        let spread = self.code_code - mean * self.code_one;
        let slope = (self.rest_code - mean * self.rest_one) / spread;
        let slope = spread.simd_gt(self.code_code * 1e-5).select(slope, splat(mean.token(), 0.0));
        (slope, self.rest_one / self.one_one - slope * mean)
    }

    /// What this slope and offset add to the error.
    #[inline(always)]
    pub fn change(&self, slope: Floats<S>, offset: Floats<S>) -> Floats<S> {
        slope * (slope * self.code_code + (offset * self.code_one - self.rest_code) * 2.0)
            + offset * (offset * self.one_one - self.rest_one * 2.0)
    }
}

/// Sixteen groups, and how much each weight's error counts.
pub(crate) struct Groups<'a, S: Simd> {
    pub values: &'a [Floats<S>],
    pub importance: &'a [Floats<S>],
    pub top: f32,
    pub dtype: Dtype,
}

/// Where the starting grids end, in steps inside the smallest and the largest value.
const STARTS: [(f32, f32); 13] = [
    (0.0, 0.0),
    (0.25, 0.25),
    (0.5, 0.0),
    (0.0, 0.5),
    (0.5, 0.5),
    (-0.25, 0.25),
    (0.25, -0.25),
    (0.75, 0.25),
    (0.25, 0.75),
    (1.0, 0.0),
    (0.0, 1.0),
    (0.75, 0.75),
    (1.2, 1.2),
];
const REFINEMENTS: usize = 3;
const CLASSIC_STEPS: usize = 8;

impl<S: Simd> Groups<'_, S> {
    /// One step of Lloyd's method: the error of `grid`, the least-squares grid for its codes, and that one's error
    /// if the codes stayed.
    #[inline(always)]
    fn step(&self, grid: Grid<S>, total: Floats<S>) -> (Floats<S>, Grid<S>, Floats<S>) {
        let zero = splat(total.token(), 0.0);
        let inverse = splat(total.token(), 1.0) / grid.scale;
        let mut sums = LineFit { one_one: total, code_one: zero, code_code: zero, rest_one: zero, rest_code: zero };
        let mut squares = zero;
        // One native vector of lanes at a time, so that the sums stay in registers.
        for lanes in (0..LANES).step_by(S::f32s::LEN).map(|first| first..first + S::f32s::LEN) {
            let (bias, inverse) = (native(&grid.bias, &lanes), native(&inverse, &lanes));
            let [mut rest_rest, mut rest_one, mut rest_code, mut code_one, mut code_code] = [native(&zero, &lanes); 5];
            // Residuals in steps stay small, where sums of the weights themselves would cancel at 8 bits.
            for (value, importance) in self.values.iter().zip(self.importance) {
                let (position, importance) = ((native(value, &lanes) - bias) * inverse, native(importance, &lanes));
                let code = nearest_code(position, self.top);
                let rest = position - code;
                let (weighted_rest, weighted_code) = (rest * importance, code * importance);
                rest_rest = weighted_rest.mul_add_precise(rest, rest_rest);
                rest_one += weighted_rest;
                rest_code = weighted_rest.mul_add_precise(code, rest_code);
                code_one += weighted_code;
                code_code = weighted_code.mul_add_precise(code, code_code);
            }
            rest_rest.store_slice(&mut squares.as_mut_slice()[lanes.clone()]);
            rest_one.store_slice(&mut sums.rest_one.as_mut_slice()[lanes.clone()]);
            rest_code.store_slice(&mut sums.rest_code.as_mut_slice()[lanes.clone()]);
            code_one.store_slice(&mut sums.code_one.as_mut_slice()[lanes.clone()]);
            code_code.store_slice(&mut sums.code_code.as_mut_slice()[lanes]);
        }
        let (slope, offset) = sums.solve();
        let next = Grid::stored(grid.scale * slope + grid.scale, grid.scale * offset + grid.bias, self.top, self.dtype);
        let change = sums.change((next.scale - grid.scale) * inverse, (next.bias - grid.bias) * inverse);
        let unit = grid.scale * grid.scale;
        (squares * unit, next, (squares + change) * unit)
    }

    #[inline(always)]
    fn total_importance(&self) -> Floats<S> {
        let mut total = splat(self.importance[0].token(), 0.0);
        for &importance in self.importance {
            total += importance;
        }
        total
    }

    /// Replaces `codes` by those nearest to the values.
    #[inline(always)]
    pub fn codes(&self, grid: Grid<S>, codes: &mut [Floats<S>]) {
        let inverse = grid.inverse_scale();
        for (code, &value) in codes.iter_mut().zip(self.values) {
            *code = nearest_code((value - grid.bias) * inverse, self.top);
        }
    }

    /// The error of `codes` in a runtime that holds each level in the 16-bit type.
    #[inline(always)]
    fn level_error(&self, grid: Grid<S>, codes: &[Floats<S>]) -> Floats<S> {
        let mut error = splat(grid.scale.token(), 0.0);
        for ((&value, &importance), &code) in self.values.iter().zip(self.importance).zip(codes) {
            let miss = value - round_to(self.dtype, code.mul_add_precise(grid.scale, grid.bias));
            error = (miss * importance).mul_add_precise(miss, error);
        }
        error
    }

    /// Lloyd's method from `grid`, whose `codes` a group keeps unless a step lowers its error. Returns the best
    /// grid, and the error of the first.
    #[inline(always)]
    pub fn refit(&self, mut grid: Grid<S>, codes: &mut [Floats<S>]) -> (Best<S>, Floats<S>) {
        let (total, before) = (self.total_importance(), self.level_error(grid, codes));
        let (mut best, mut tried) = (Best { grid, error: before }, [total; MAX_GROUP]);
        let tried = &mut tried[..codes.len()];
        for _ in 0..CLASSIC_STEPS {
            grid = self.step(grid, total).1;
            self.codes(grid, tried);
            best.offer(grid, self.level_error(grid, tried));
        }
        self.codes(best.grid, tried);
        for (code, &tried) in codes.iter_mut().zip(&*tried) {
            *code = best.error.simd_lt(before).select(tried, *code);
        }
        (best, before)
    }

    /// The best grid found from several starts, judged at the stored precision, and the error of stock's grid, which
    /// is one of them.
    #[inline(always)]
    pub fn fit(&self) -> (Best<S>, Floats<S>) {
        let (top, dtype, total) = (self.top, self.dtype, self.total_importance());
        let (low, high) = extremes(self.values);
        let stock = Grid::stock(round_to(dtype, low), round_to(dtype, high), top);
        let stock = Grid { scale: round_to(dtype, stock.scale), bias: round_to(dtype, stock.bias) };
        let (before, grid, promised) = self.step(stock, total);
        // The margin keeps rounding noise in the sums from preferring a grid that is not truly better.
        let mut best = Best { grid: stock, error: before * 0.999 };
        let mut start = Best { grid, error: promised };
        for (below, above) in STARTS {
            let scale = (high - low) / (top + below + above);
            let (_, grid, promised) = self.step(Grid::stored(scale, scale * below + low, top, dtype), total);
            start.offer(grid, promised);
        }
        let mut grid = start.grid;
        for _ in 0..REFINEMENTS {
            let (error, next, _) = self.step(grid, total);
            best.offer(grid, error);
            grid = next;
        }
        best.error = best.error.simd_lt(before * 0.999).select(best.error, before);
        (best, before)
    }
}
