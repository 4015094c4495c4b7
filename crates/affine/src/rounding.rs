//! The two roundings that treat each group alone.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};
use ndarray::ArrayView2;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::grid::{Grid, Groups, extremes, nearest_code};
use crate::lanes::{Floats, LANES, MAX_GROUP, pack, round_to, splat, transpose_in};
use crate::{Dtype, Error, Format, Packed};

/// Weights per parallel task: a whole number of tiles at every group size.
const TASK: usize = 64 << 10;

/// Rounds as `mx.quantize` does on a CPU after a cast to `dtype`, byte for byte.
///
/// # Errors
/// [`Error::Shape`] if rows are no whole number of groups, [`Error::NotFinite`] for a NaN or infinite weight, and
/// [`Error::Overflow`] if a weight or scale does not fit `dtype`.
pub fn stock(weights: ArrayView2<f32>, format: Format, dtype: Dtype) -> Result<Packed, Error> {
    Ok(round(Level::new(), weights, format, dtype, None)?.0)
}

/// Chooses each group's scale and bias to minimise the sum of `importance[column] * error²`.
///
/// No group comes out worse than with [`stock`]. Without `importance`, all columns count alike.
///
/// # Errors
/// As [`stock`], and also if `importance` has not one finite, non-negative value per column.
pub fn fit(
    weights: ArrayView2<f32>,
    format: Format,
    dtype: Dtype,
    importance: Option<&[f32]>,
) -> Result<Packed, Error> {
    Ok(Fit::Best.round(weights, format, dtype, importance)?.0)
}

/// How a fit searches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Fit {
    /// From many starts, as [`fit`] does.
    #[default]
    Best,
    /// The classic refit: eight steps of Lloyd's method from stock's grid, with scales of either sign and levels
    /// rounded to the 16-bit type. No column counts for less than a hundredth of the mean one. A group keeps stock's
    /// codes, scale and bias unless its weighted error falls.
    Classic,
}

/// A way to round each group by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    /// [`stock`].
    Stock,
    /// A fit that searches this way.
    Fit(Fit),
}

impl Rounding {
    /// Rounds `weights`. [`Stock`](Self::Stock) has no use for `importance`, and its statistics are empty.
    ///
    /// # Errors
    /// As [`fit`].
    pub fn round(
        self,
        weights: ArrayView2<f32>,
        format: Format,
        dtype: Dtype,
        importance: Option<&[f32]>,
    ) -> Result<(Packed, FitStatistics), Error> {
        match self {
            Self::Stock => Ok((stock(weights, format, dtype)?, FitStatistics::default())),
            Self::Fit(fit) => fit.round(weights, format, dtype, importance),
        }
    }
}

/// What a fit changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FitStatistics {
    /// The groups fitted.
    pub groups: u64,
    /// Those that left stock's grid for a better one.
    pub improved: u64,
    /// The sum of `importance * error²` on stock's grids.
    pub stock_error: f64,
    /// The same after the fit.
    pub error: f64,
}

impl std::fmt::Display for FitStatistics {
    /// Completes a sentence that starts with "The fit".
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let share = if self.stock_error > 0.0 { 100.0 * self.error / self.stock_error } else { 100.0 };
        write!(
            f,
            "changed {} of {} groups, and left {share:.1}% of stock rounding's weighted error",
            self.improved, self.groups
        )
    }
}

impl std::iter::Sum for FitStatistics {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |a, b| Self {
            groups: a.groups + b.groups,
            improved: a.improved + b.improved,
            stock_error: a.stock_error + b.stock_error,
            error: a.error + b.error,
        })
    }
}

impl Fit {
    /// [`fit`] with this search, and its statistics.
    ///
    /// # Errors
    /// As `fit`.
    pub fn round(
        self,
        weights: ArrayView2<f32>,
        format: Format,
        dtype: Dtype,
        importance: Option<&[f32]>,
    ) -> Result<(Packed, FitStatistics), Error> {
        let mut importance = importance.map_or_else(|| vec![1.0; weights.ncols()], <[f32]>::to_vec);
        if importance.len() != weights.ncols() || importance.iter().any(|&value| value < 0.0) {
            return Err(Error::Shape(format!("importance must be {} non-negative values", weights.ncols())));
        }
        if importance.iter().any(|value| !value.is_finite()) {
            return Err(Error::NotFinite);
        }
        if self == Self::Classic {
            let floor = importance.iter().map(|value| value * (0.01 / weights.ncols() as f32)).sum();
            importance.iter_mut().for_each(|value| *value = value.max(floor));
        }
        round(Level::new(), weights, format, dtype, Some((self, &importance)))
    }
}

/// A row's importance, repeated so that a tile that starts anywhere in a row finds its 16 groups in one run.
struct Weighting {
    fit: Fit,
    /// [`normalized`] within each group.
    columns: Vec<f32>,
    /// What each group was divided by.
    peaks: Vec<f32>,
}

fn peak(importance: &[f32]) -> f32 {
    importance.iter().copied().fold(0.0, f32::max)
}

/// One group's importance with its largest at 1, so that no sum overflows. A group with none counts evenly.
pub(crate) fn normalized(importance: &[f32]) -> impl Iterator<Item = f32> {
    let largest = peak(importance);
    importance.iter().map(move |&value| if largest > 0.0 { value / largest } else { 1.0 })
}

fn round(
    level: Level,
    weights: ArrayView2<f32>,
    format: Format,
    dtype: Dtype,
    fit: Option<(Fit, &[f32])>,
) -> Result<(Packed, FitStatistics), Error> {
    format.check_width(weights.ncols())?;
    let (rows, columns) = weights.dim();
    let weights = weights.as_standard_layout();
    let weights = weights.as_slice().expect("the layout is standard");
    let weighting = fit.map(|(fit, row)| {
        let groups = row.chunks(format.group()).cycle().take(columns / format.group() + LANES);
        Weighting { fit, columns: groups.clone().flat_map(normalized).collect(), peaks: groups.map(peak).collect() }
    });
    let mut packed = Packed::zeros(format, rows, columns);
    let groups = TASK / format.group();
    let outputs = (
        packed.words.par_chunks_mut(format.words(TASK)),
        packed.scales.par_chunks_mut(groups),
        packed.biases.par_chunks_mut(groups),
    );
    let tasks = (weights.par_chunks(TASK), outputs).into_par_iter().enumerate().map(|(index, (weights, out))| {
        let task = Task { weights, first: index * TASK, columns, weighting: weighting.as_ref(), format, dtype };
        dispatch!(level, simd => task.run(simd, out.0, out.1, out.2))
    });
    let statistics = tasks.collect::<Option<Vec<_>>>().ok_or_else(|| dtype.refusal(weights))?;
    Ok((packed, statistics.into_iter().sum()))
}

struct Task<'a> {
    weights: &'a [f32],
    /// The index of the first weight within the matrix.
    first: usize,
    columns: usize,
    /// `None` asks for stock rounding.
    weighting: Option<&'a Weighting>,
    format: Format,
    dtype: Dtype,
}

impl Task<'_> {
    /// `None` unless every weight, scale and bias is finite in the 16-bit type.
    #[inline(always)]
    fn run<S: Simd>(
        &self,
        simd: S,
        words: &mut [u32],
        scales: &mut [f32],
        biases: &mut [f32],
    ) -> Option<FitStatistics> {
        let (group, top, dtype) = (self.format.group(), self.format.top_code(), self.dtype);
        let (zero, mut statistics) = (splat(simd, 0.0), FitStatistics::default());
        let [mut values, mut importance, mut codes] = [[zero; MAX_GROUP]; 3];
        let (values, importance, codes) = (&mut values[..group], &mut importance[..group], &mut codes[..group]);
        let mut loaded_column = None;
        // Zero times anything not finite is NaN, which then stays.
        let mut poison = zero;
        let tile = LANES * group;
        let outputs =
            words.chunks_mut(self.format.words(tile)).zip(scales.chunks_mut(LANES).zip(biases.chunks_mut(LANES)));
        for (index, (weights, (words, (scales, biases)))) in self.weights.chunks(tile).zip(outputs).enumerate() {
            transpose_in(simd, weights, values);
            for &value in values.iter() {
                poison += value * 0.0;
            }
            let grid = match self.weighting {
                None => stock_codes(values, top, dtype, codes),
                Some(weighting) => {
                    let column = (self.first + index * tile) % self.columns;
                    if loaded_column.replace(column) != Some(column) {
                        transpose_in(simd, &weighting.columns[column..][..tile], importance);
                    }
                    let (low, high) = extremes(values);
                    poison += round_to(dtype, high.max(-low)) * 0.0;
                    let groups = Groups { values, importance, top, dtype };
                    let (best, before) = match weighting.fit {
                        Fit::Classic => groups.refit(stock_codes(values, top, dtype, codes), codes),
                        Fit::Best => groups.fit(),
                    };
                    if weighting.fit == Fit::Best {
                        groups.codes(best.grid, codes);
                    }
                    for (lane, &peak) in weighting.peaks[column / group..][..scales.len()].iter().enumerate() {
                        statistics.groups += 1;
                        statistics.improved += u64::from(best.error[lane] < before[lane]);
                        // Squares of weights near the type's limit overflow, and a manifest cannot hold infinity.
                        statistics.stock_error += f64::from(before[lane].min(f32::MAX)) * f64::from(peak);
                        statistics.error += f64::from(best.error[lane].min(f32::MAX)) * f64::from(peak);
                    }
                    best.grid
                }
            };
            poison += grid.scale * 0.0 + grid.bias * 0.0;
            pack(simd, codes, self.format.bits(), words);
            scales.copy_from_slice(&grid.scale.as_slice()[..scales.len()]);
            biases.copy_from_slice(&grid.bias.as_slice()[..biases.len()]);
        }
        poison.simd_eq(0.0).all_true().then_some(statistics)
    }
}

/// Fills in MLX's codes, which it takes against the grid before that is rounded to 16 bits.
#[inline(always)]
fn stock_codes<S: Simd>(values: &[Floats<S>], top: f32, dtype: Dtype, codes: &mut [Floats<S>]) -> Grid<S> {
    let (low, high) = extremes(values);
    let grid = Grid::stock(round_to(dtype, low), round_to(dtype, high), top);
    for (code, &value) in codes.iter_mut().zip(values) {
        *code = nearest_code((round_to(dtype, value) - grid.bias) / grid.scale, top);
    }
    Grid { scale: round_to(dtype, grid.scale), bias: round_to(dtype, grid.bias) }
}

#[cfg(test)]
mod tests {
    use ndarray::Array2;

    use super::*;

    #[test]
    fn the_baseline_instruction_set_gives_the_same_bytes() {
        let mut rng = fastrand::Rng::with_seed(1);
        let weights = Array2::from_shape_simple_fn((5, 384), || rng.f32() * rng.f32() - 0.2);
        let importance: Vec<f32> = (0..384).map(|_| rng.f32()).collect();
        for format in Format::all_for(384) {
            let fit = |fit| Some((fit, &importance[..]));
            for (dtype, fit) in [(Dtype::Bf16, None), (Dtype::F16, fit(Fit::Best)), (Dtype::Bf16, fit(Fit::Classic))] {
                let at = |level| round(level, weights.view(), format, dtype, fit).unwrap();
                assert_eq!(at(Level::baseline()), at(Level::new()), "{format}");
            }
        }
    }
}
