//! Rounding that passes each error on to the columns, and optionally the rows, not yet rounded.

use std::ops::Range;

use fearless_simd::{Level, dispatch};
use ndarray::{Array2, ArrayView2, Axis, s};
use quantloom_kernels::serial::{add_product, product};
use rayon::prelude::*;

use crate::feedback::{Feedback, importance_order};
use crate::search::{BAND, Band};
use crate::{Dtype, Effort, Error, Format, Packed};

/// The factored second moments `H` of a projection's inputs. It rounds any matrix that reads those inputs so that
/// the sum of `e H eᵀ` over the error's rows is small.
///
/// ```
/// use ndarray::Array2;
/// use quantloom_affine::{Compensator, Dtype, Effort, Format, fit};
/// let weights = Array2::from_shape_fn((8, 64), |(row, column)| ((row * 64 + column) as f32).powi(2).sin());
/// let hessian = Array2::from_shape_fn((64, 64), |(i, j)| 0.9f32.powi(i.abs_diff(j) as i32));
/// let cost = |decoded: Array2<f32>| ((&decoded - &weights).dot(&hessian) * (&decoded - &weights)).sum();
/// let format = Format::new(3, 32)?;
/// let compensator = Compensator::new(hessian.view(), format.group(), 0.01)?;
/// let packed = compensator.round(weights.view(), format, Dtype::Bf16, Effort::default(), None)?;
/// assert!(cost(packed.decode()) < 0.5 * cost(fit(weights.view(), format, Dtype::Bf16, None)?.decode()));
/// # Ok::<(), quantloom_affine::Error>(())
/// ```
pub struct Compensator {
    columns: Feedback,
    group: usize,
}

/// How errors in a matrix's outputs interact downstream: the second moments of the gradients there, in square
/// panels along the diagonal. With it, later rows make up for the errors of earlier ones.
pub struct OutputMetric {
    panels: Vec<Feedback>,
}

fn check_square(matrix: ArrayView2<f32>) -> Result<(), Error> {
    let valid = matrix.is_square() && !matrix.is_empty();
    valid.ok_or_else(|| Error::Shape(format!("a Hessian must be square, not {:?}", matrix.shape())))
}

impl OutputMetric {
    /// Factors the panels, after adding `damping` times their diagonals.
    ///
    /// # Errors
    /// [`Error::Shape`] if a panel is empty or not square.
    pub fn new(panels: &[Array2<f32>], damping: f32) -> Result<Self, Error> {
        let factor = |panel: &Array2<f32>| {
            check_square(panel.view())?;
            Ok(Feedback::new(panel.view(), importance_order(panel.view(), 1), BAND, damping))
        };
        Ok(Self { panels: panels.par_iter().map(factor).collect::<Result<_, _>>()? })
    }

    fn rows_before(&self, panel: usize) -> usize {
        self.panels[..panel].iter().map(|panel| panel.order.len()).sum()
    }

    /// The share of the cost of independent row errors that is left after passing them on.
    pub fn remaining_share(&self) -> f32 {
        let share = |panel: &Feedback| {
            // Rows of one band are rounded together, so each pays for what its band mates cannot cancel.
            let in_band = |j: usize| (j - j % BAND..=j).map(|i| panel.lower[[j, i]].powi(2)).sum::<f32>();
            let kept: f32 = panel.pivots.iter().enumerate().map(|(j, pivot)| pivot * in_band(j)).sum();
            kept / panel.hessian.diag().sum()
        };
        self.panels.iter().map(share).sum::<f32>() / self.panels.len() as f32
    }
}

impl Compensator {
    /// Factors `hessian` for groups of `group`, after adding `damping` times its diagonal.
    ///
    /// A Hessian that is singular, indefinite or not finite is no error: see [`repaired`](Self::repaired).
    ///
    /// # Errors
    /// [`Error::Format`] for an unknown group size, and [`Error::Shape`] unless `hessian` is square and a whole
    /// number of groups wide.
    pub fn new(hessian: ArrayView2<f32>, group: usize, damping: f32) -> Result<Self, Error> {
        check_square(hessian)?;
        Format::new(8, group)?.check_width(hessian.ncols())?;
        Ok(Self { columns: Feedback::new(hessian, importance_order(hessian, group), group, damping), group })
    }

    /// Whether the Hessian could not be factored as given, and was damped further or replaced by the identity.
    pub fn repaired(&self) -> bool {
        self.columns.repaired
    }

    /// The cost of each row of `error` under the damped Hessian, scaled to a mean diagonal of about 1.
    ///
    /// # Panics
    /// If `error` is not as wide as the Hessian.
    pub fn row_costs(&self, error: ArrayView2<f32>) -> Vec<f32> {
        let error = error.select(Axis(1), &self.columns.order);
        (product(error.view(), self.columns.hessian.view()) * error).sum_axis(Axis(1)).to_vec()
    }

    /// Rounds `weights`.
    ///
    /// # Errors
    /// [`Error::Shape`] if the weights, the format's group or `outputs` do not match the Hessian, and otherwise as
    /// [`stock`](crate::stock).
    pub fn round(
        &self,
        weights: ArrayView2<f32>,
        format: Format,
        dtype: Dtype,
        effort: Effort,
        outputs: Option<&OutputMetric>,
    ) -> Result<Packed, Error> {
        let (rows, columns) = weights.dim();
        let covered = outputs.map_or(rows, |metric| metric.rows_before(metric.panels.len()));
        if (covered, self.columns.order.len(), self.group) != (rows, columns, format.group()) {
            let expected = format!("{covered} by {} in groups of {}", self.columns.order.len(), self.group);
            return Err(Error::Shape(format!("weights of {rows} by {columns} in {format} are not {expected}")));
        }
        let largest = f32::from_bits(weights.fold(0, |largest, weight| weight.abs().to_bits().max(largest)));
        if !dtype.round(largest).is_finite() {
            return Err(dtype.refusal(weights));
        }
        let round_band = |targets: ArrayView2<f32>| {
            let band = Band { targets, columns: &self.columns, format, dtype, effort };
            dispatch!(Level::new(), simd => band.round(simd))
        };
        let bands: Vec<Rounded> = match outputs {
            None => {
                let starts = (0..rows).into_par_iter().step_by(BAND);
                let round = |rows: Range<usize>| Rounded {
                    packed: round_band(weights.slice(s![rows.clone(), ..])),
                    rows: rows.collect(),
                };
                starts.map(|start| round(start..rows.min(start + BAND))).collect()
            }
            Some(metric) => {
                let panels = metric.panels.par_iter().enumerate();
                let round = |(index, panel)| round_panel(weights, metric.rows_before(index), panel, round_band);
                panels.flat_map_iter(round).collect()
            }
        };
        let mut packed = Packed::zeros(format, rows, columns);
        for band in &bands {
            for (from, &to) in band.rows.iter().enumerate() {
                packed.copy_row(to, &band.packed, from);
            }
        }
        let finite = packed.scales.iter().chain(&packed.biases).all(|value| value.is_finite());
        if finite { Ok(packed) } else { Err(Error::Overflow(dtype)) }
    }
}

/// One band, and the matrix's row that each of its rows is.
struct Rounded {
    rows: Vec<usize>,
    packed: Packed,
}

/// Rounds a panel's rows one band after another, each aimed so as to cancel the errors of those before.
fn round_panel(
    weights: ArrayView2<f32>,
    first_row: usize,
    panel: &Feedback,
    round_band: impl Fn(ArrayView2<f32>) -> Packed,
) -> Vec<Rounded> {
    let mut errors = Array2::zeros((panel.order.len(), weights.ncols()));
    let mut bands = Vec::new();
    for (index, rows) in panel.order.chunks(BAND).enumerate() {
        let start = index * BAND;
        let end = start + rows.len();
        let rows: Vec<usize> = rows.iter().map(|row| first_row + row).collect();
        let original = weights.select(Axis(0), &rows);
        let mut targets = original.clone();
        add_product(panel.lower.slice(s![start..end, ..start]), errors.slice(s![..start, ..]), targets.view_mut());
        let packed = round_band(targets.view());
        errors.slice_mut(s![start..end, ..]).assign(&(original - packed.decode()));
        bands.push(Rounded { rows, packed });
    }
    bands
}
