//! The two roundings that treat each group alone.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};
use ndarray::ArrayView2;
use rayon::prelude::*;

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
    round(Level::new(), weights, format, dtype, None)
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
    format.check_width(weights.ncols())?;
    let importance = match importance {
        None => vec![1.0; weights.ncols()],
        Some(given) if given.len() != weights.ncols() || given.iter().any(|&value| value < 0.0) => {
            return Err(Error::Shape(format!("importance must be {} non-negative values", weights.ncols())));
        }
        Some(given) if given.iter().any(|value| !value.is_finite()) => return Err(Error::NotFinite),
        Some(given) => given.chunks(format.group()).flat_map(normalized).collect(),
    };
    round(Level::new(), weights, format, dtype, Some(&importance))
}

/// One group's importance with its largest at 1, so that no sum overflows. A group with none counts evenly.
pub(crate) fn normalized(importance: &[f32]) -> impl Iterator<Item = f32> {
    let largest = importance.iter().copied().fold(0.0, f32::max);
    importance.iter().map(move |&value| if largest > 0.0 { value / largest } else { 1.0 })
}

fn round(
    level: Level,
    weights: ArrayView2<f32>,
    format: Format,
    dtype: Dtype,
    importance: Option<&[f32]>,
) -> Result<Packed, Error> {
    format.check_width(weights.ncols())?;
    let (rows, columns) = weights.dim();
    let weights = weights.as_standard_layout();
    let weights = weights.as_slice().expect("the layout is standard");
    // Repeated, so that a tile that starts anywhere in a row finds its 16 groups in one run.
    let importance: Option<Vec<f32>> =
        importance.map(|row| row.iter().cycle().take(columns + LANES * format.group()).copied().collect());
    let mut packed = Packed::zeros(format, rows, columns);
    let groups = TASK / format.group();
    let outputs = (
        packed.words.par_chunks_mut(format.words(TASK)),
        packed.scales.par_chunks_mut(groups),
        packed.biases.par_chunks_mut(groups),
    );
    let finite = (weights.par_chunks(TASK), outputs).into_par_iter().enumerate().all(|(index, (weights, out))| {
        let task = Task { weights, first: index * TASK, columns, importance: importance.as_deref(), format, dtype };
        dispatch!(level, simd => task.run(simd, out.0, out.1, out.2))
    });
    if finite { Ok(packed) } else { Err(dtype.refusal(weights)) }
}

struct Task<'a> {
    weights: &'a [f32],
    /// The index of the first weight within the matrix.
    first: usize,
    columns: usize,
    /// `None` asks for stock rounding.
    importance: Option<&'a [f32]>,
    format: Format,
    dtype: Dtype,
}

impl Task<'_> {
    /// Returns whether every weight, scale and bias is finite in the 16-bit type.
    #[inline(always)]
    fn run<S: Simd>(&self, simd: S, words: &mut [u32], scales: &mut [f32], biases: &mut [f32]) -> bool {
        let (group, top, dtype) = (self.format.group(), self.format.top_code(), self.dtype);
        let zero = splat(simd, 0.0);
        let (mut values, mut importance) = ([zero; MAX_GROUP], [zero; MAX_GROUP]);
        let (values, importance) = (&mut values[..group], &mut importance[..group]);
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
            let grid = match self.importance {
                None => stock_codes(values, top, dtype),
                Some(repeated) => {
                    let column = (self.first + index * tile) % self.columns;
                    if loaded_column.replace(column) != Some(column) {
                        transpose_in(simd, &repeated[column..][..tile], importance);
                    }
                    let (low, high) = extremes(values);
                    poison += round_to(dtype, high.max(-low)) * 0.0;
                    let grid = Groups { values, importance, top, dtype }.fit();
                    let inverse = grid.inverse_scale();
                    for value in values.iter_mut() {
                        *value = nearest_code((*value - grid.bias) * inverse, top);
                    }
                    grid
                }
            };
            poison += grid.scale * 0.0 + grid.bias * 0.0;
            pack(simd, values, self.format.bits(), words);
            scales.copy_from_slice(&grid.scale.as_slice()[..scales.len()]);
            biases.copy_from_slice(&grid.bias.as_slice()[..biases.len()]);
        }
        poison.simd_eq(0.0).all_true()
    }
}

/// Replaces the values by MLX's codes, which it takes against the grid before that is rounded to 16 bits.
#[inline(always)]
fn stock_codes<S: Simd>(values: &mut [Floats<S>], top: f32, dtype: Dtype) -> Grid<S> {
    let (low, high) = extremes(values);
    let grid = Grid::stock(round_to(dtype, low), round_to(dtype, high), top);
    for value in values {
        *value = nearest_code((round_to(dtype, *value) - grid.bias) / grid.scale, top);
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
            for (dtype, importance) in [(Dtype::Bf16, None), (Dtype::F16, Some(&importance[..]))] {
                let at = |level| round(level, weights.view(), format, dtype, importance).unwrap();
                assert_eq!(at(Level::baseline()), at(Level::new()), "{format}");
            }
        }
    }
}
