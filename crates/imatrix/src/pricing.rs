//! What each way to round a weight would cost, from a sample of its rows.

use ndarray::{Array2, ArrayView2};

use crate::predict::{sample_rows, typical_energy, weighted_squares};
use crate::{Importance, Sensitivity};

/// Rows that are held and rounded at once.
const CHUNK_ROWS: usize = 256;

/// What a cost measures.
#[derive(Clone, Copy, Debug)]
pub enum Measure<'a> {
    /// The mean squared error of the projection's output.
    Raw,
    /// That error over the output's own energy, times this weight.
    Relative(f64),
    /// Nats of KL per token.
    Kl(&'a Sensitivity),
}

/// Prices the errors of rounding one weight, which may be a stack of experts.
///
/// ```
/// use quantloom_imatrix::{Measure, Pricing};
/// let columns = [Some(vec![1.0, 4.0])];
/// let pricing = Pricing { shape: [1, 3, 2], importance: None, columns: &columns, measure: Measure::Raw, rows: 64 };
/// let read = |_row, out: &mut [f32]| Ok::<_, String>(out.fill(0.5));
/// let costs = pricing.costs(&[1.0], read, |_offer, weights, _columns| Ok(weights.floor()))?;
/// assert_eq!(costs, [3.0 * (1.0 + 4.0) * 0.25]);
/// # Ok::<(), String>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Pricing<'a> {
    /// The experts, and the rows and columns of each.
    pub shape: [usize; 3],
    /// The weight's entry in an imatrix, which says how much each expert is used.
    pub importance: Option<&'a Importance>,
    /// How much each column of each expert counts in the rounding. Where that is unknown, all count alike.
    pub columns: &'a [Option<Vec<f32>>],
    /// What the costs measure.
    pub measure: Measure<'a>,
    /// The rows to sample. A stack gets twice as many, from a quarter as many experts.
    pub rows: usize,
}

/// What one expert's sample of rows says of the whole expert.
struct Estimate {
    /// One for each offer.
    errors: Vec<f64>,
    energy: f64,
}

impl Pricing<'_> {
    /// The cost of each offer, which is one way to round. `kept` has for each the share of its KL that would be left
    /// in the end, such as 1 for no further gain.
    ///
    /// `read` fills in one row, counted over all experts. `round` takes an offer's index, some rows and their
    /// columns' weights, and returns the rows as they would decode.
    ///
    /// # Errors
    /// What `read` or `round` returns.
    ///
    /// # Panics
    /// If the statistics or the rounded rows do not fit the shape.
    pub fn costs<E>(
        &self,
        kept: &[f32],
        read: impl Fn(usize, &mut [f32]) -> Result<(), E>,
        round: impl Fn(usize, ArrayView2<f32>, &[f32]) -> Result<Array2<f32>, E>,
    ) -> Result<Vec<f64>, E> {
        let shares = self.expert_shares();
        let experts = sample_rows(&shares, (self.rows / 4).max(1));
        let rows_each = self.rows.saturating_mul(experts.len().min(2)).div_ceil(experts.len().max(1));
        let mut costs = vec![0.0; kept.len()];
        for (expert, mass) in experts {
            let estimate = self.estimate(expert, rows_each, kept.len(), &read, &round)?;
            for ((cost, error), &kept) in costs.iter_mut().zip(estimate.errors).zip(kept) {
                *cost += match self.measure {
                    Measure::Raw => error * mass,
                    Measure::Relative(weight) => error / estimate.energy.max(f64::MIN_POSITIVE) * mass * weight,
                    // A sensitivity has the expert's share in it already.
                    Measure::Kl(_) => error * mass / f64::from(shares[expert]) * f64::from(kept),
                };
            }
        }
        Ok(costs)
    }

    fn sensitivity(&self) -> Option<&Sensitivity> {
        if let Measure::Kl(sensitivity) = self.measure { Some(sensitivity) } else { None }
    }

    /// An expert counts as much as it is used. One that calibration never reached will still be used a little.
    fn expert_shares(&self) -> Vec<f32> {
        let uses = match (self.sensitivity(), self.importance) {
            (Some(sensitivity), _) => sensitivity.expert_totals(),
            (None, Some(importance)) => importance.counts().iter().map(|count| count + 1.0).collect(),
            (None, None) => vec![1.0; self.shape[0]],
        };
        let total = uses.iter().sum::<f32>().max(f32::MIN_POSITIVE);
        uses.iter().map(|used| used / total).collect()
    }

    fn estimate<E>(
        &self,
        expert: usize,
        sample_size: usize,
        offers: usize,
        read: impl Fn(usize, &mut [f32]) -> Result<(), E>,
        round: impl Fn(usize, ArrayView2<f32>, &[f32]) -> Result<Array2<f32>, E>,
    ) -> Result<Estimate, E> {
        let [_, height, width] = self.shape;
        let fitted_by = self.columns[expert].clone().unwrap_or_else(|| vec![1.0; width]);
        // Nats need the sensitivity's own columns, whatever the rounding is weighted by.
        let priced_by = self.sensitivity().and_then(|sensitivity| sensitivity.columns(expert));
        let priced_by = priced_by.as_ref().unwrap_or(&fitted_by);
        let row_weights = self.sensitivity().map_or_else(|| vec![1.0; height], |sensitivity| sensitivity.rows(expert));

        let mut estimate = Estimate { errors: vec![0.0; offers], energy: 0.0 };
        for sample in sample_rows(&row_weights, sample_size).chunks(CHUNK_ROWS) {
            let mut weights = Array2::zeros((sample.len(), width));
            for (out, (row, _)) in weights.rows_mut().into_iter().zip(sample) {
                read(expert * height + row, out.into_slice().expect("rows are contiguous"))?;
            }
            estimate.energy += scaled_up(&typical_energy(weights.view(), &fitted_by), sample);
            for (offer, error) in estimate.errors.iter_mut().enumerate() {
                let missed = round(offer, weights.view(), &fitted_by)? - &weights;
                *error += scaled_up(&weighted_squares(missed.view(), priced_by), sample);
            }
        }
        Ok(estimate)
    }
}

/// The sum over all rows, from the values of a sample and the mass that each stands for.
fn scaled_up(values: &[f64], sample: &[(usize, f64)]) -> f64 {
    values.iter().zip(sample).map(|(value, (_, mass))| value * mass).sum()
}
