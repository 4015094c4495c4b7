use serde::{Deserialize, Serialize};

use crate::statistics::{quantile, wilson_interval};
use crate::{Error, Estimate, Position};

/// A mean KL below this is the noise of f32 arithmetic.
const KL_NOISE: f64 = 1e-7;

/// The figures over some windows. Standard errors and intervals treat only the windows as independent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    /// The positions scored.
    pub positions: usize,
    /// The mean KL in nats.
    pub kl: f64,
    /// Its standard error.
    pub kl_standard_error: Option<f64>,
    /// Its 95% interval.
    pub kl_interval: Option<[f64; 2]>,
    /// The median KL.
    pub kl_median: f64,
    /// The 99th percentile of the KL.
    pub kl_p99: f64,
    /// The largest KL.
    pub kl_max: f64,
    /// The share of positions at which both put the same token first.
    pub top1: f64,
    /// Its 95% interval. Where all windows happen to have the same share, it is Wilson's over the positions.
    pub top1_interval: Option<[f64; 2]>,
    /// The shares of the disagreements at which the reference's margin was under 0.1 and under 0.5.
    pub near_ties: Option<[f64; 2]>,
    /// The figures that need targets.
    #[serde(flatten)]
    pub perplexity: Option<Perplexity>,
}

/// How well both models predict the true next tokens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Perplexity {
    /// The reference's perplexity.
    pub ppl_reference: f64,
    /// The candidate's.
    pub ppl_candidate: f64,
    /// The candidate's over the reference's.
    pub ppl_ratio: f64,
    /// Its 95% interval.
    pub ppl_ratio_interval: Option<[f64; 2]>,
    /// The paired t-test of the reference's log-likelihoods minus the candidate's, token by token.
    pub paired_by_token: Estimate,
    /// The same, with only the windows taken as independent.
    pub paired_by_window: Estimate,
    /// The root mean square of those differences.
    pub log_probability_rmse: f64,
    /// The largest of them in size.
    pub log_probability_max: f64,
}

/// `value` at each position that has one, window by window.
fn by_window(windows: &[&[Position]], value: impl Fn(&Position) -> Option<f64>) -> Vec<Vec<f64>> {
    windows.iter().map(|window| window.iter().filter_map(&value).collect()).collect()
}

fn share_interval(share: &Estimate, positions: usize) -> Option<[f64; 2]> {
    let [low, high] = share.interval?;
    let windows_are_alike = high - low < 1e-12;
    Some(if windows_are_alike {
        wilson_interval(share.mean, positions)
    } else {
        [low, high].map(|end| end.clamp(0.0, 1.0))
    })
}

fn near_ties(windows: &[&[Position]]) -> Option<[f64; 2]> {
    let margins = by_window(windows, |position| (!position.agree).then_some(position.margin)).concat();
    let share_under =
        |limit: f64| margins.iter().filter(|&&margin| margin < limit).count() as f64 / margins.len() as f64;
    (!margins.is_empty()).then(|| [0.1, 0.5].map(share_under))
}

impl Summary {
    /// Sums up the positions of some windows or cases.
    ///
    /// # Errors
    /// [`Error::Shape`] if there is no position.
    pub fn of(windows: &[&[Position]]) -> Result<Self, Error> {
        let kls = by_window(windows, |position| Some(position.kl));
        let kl = Estimate::clustered(&kls);
        let mut sorted = kls.concat();
        sorted.sort_by(f64::total_cmp);
        let kl_max = *sorted.last().ok_or_else(|| Error::Shape("there is no position to score".into()))?;
        let top1 = Estimate::clustered(&by_window(windows, |position| Some(f64::from(u8::from(position.agree)))));
        Ok(Self {
            positions: sorted.len(),
            kl: kl.mean,
            kl_standard_error: kl.standard_error,
            kl_interval: kl.interval.map(|ends| ends.map(|end| end.max(0.0))),
            kl_median: quantile(&sorted, 0.5),
            kl_p99: quantile(&sorted, 0.99),
            kl_max,
            top1: top1.mean,
            top1_interval: share_interval(&top1, sorted.len()),
            near_ties: near_ties(windows),
            perplexity: Perplexity::of(windows),
        })
    }

    /// Whether perplexity sees no difference between the models although KL does.
    pub fn perplexity_is_blind(&self) -> bool {
        let Some(perplexity) = &self.perplexity else { return false };
        let kl_sees = self.kl > KL_NOISE && self.kl_interval.is_none_or(|[low, _]| low > 0.0);
        let p = perplexity.paired_by_window.p.or(perplexity.paired_by_token.p);
        kl_sees && p.is_some_and(|p| p >= 0.05)
    }
}

impl Perplexity {
    fn of(windows: &[&[Position]]) -> Option<Self> {
        let gaps = by_window(windows, |position| position.target.map(|[reference, candidate]| reference - candidate));
        let paired_by_window = Estimate::clustered(&gaps);
        let all = gaps.concat();
        let mean = |values: Vec<f64>| values.iter().sum::<f64>() / all.len() as f64;
        let perplexity = |side: usize| {
            let log_probabilities = by_window(windows, |position| Some(position.target?[side]));
            (-mean(log_probabilities.concat())).exp()
        };
        Some(Self {
            log_probability_max: all.iter().map(|gap| gap.abs()).reduce(f64::max)?,
            ppl_reference: perplexity(0),
            ppl_candidate: perplexity(1),
            ppl_ratio: paired_by_window.mean.exp(),
            ppl_ratio_interval: paired_by_window.interval.map(|ends| ends.map(f64::exp)),
            paired_by_token: Estimate::independent(&all),
            paired_by_window,
            log_probability_rmse: mean(all.iter().map(|gap| gap * gap).collect()).sqrt(),
        })
    }
}
