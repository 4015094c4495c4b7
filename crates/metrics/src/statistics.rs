use serde::{Deserialize, Serialize};
use statrs::distribution::{ContinuousCDF, StudentsT};

/// A mean, and how sure it is. Applied to paired differences, this is a paired t-test.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Estimate {
    /// The mean of all values, or NaN if there are none.
    pub mean: f64,
    /// Its standard error. This and the rest need at least two groups.
    pub standard_error: Option<f64>,
    /// Its 95% confidence interval.
    pub interval: Option<[f64; 2]>,
    /// The t statistic against a mean of 0, unless all groups are alike.
    pub t: Option<f64>,
    /// The two-sided p-value against a mean of 0.
    pub p: Option<f64>,
}

struct Group {
    sum: f64,
    count: f64,
}

impl Estimate {
    /// Treats every value as independent.
    pub fn independent(values: &[f64]) -> Self {
        Self::clustered(&values.chunks(1).collect::<Vec<_>>())
    }

    /// Treats only the groups as independent, as windows are while neighbouring tokens are not. The standard error
    /// is the cluster-robust one, with one degree of freedom less than there are groups.
    pub fn clustered(groups: &[impl AsRef<[f64]>]) -> Self {
        let groups = groups.iter().map(AsRef::as_ref).filter(|values| !values.is_empty());
        let groups: Vec<_> =
            groups.map(|values| Group { sum: values.iter().sum(), count: values.len() as f64 }).collect();
        let total = groups.iter().fold(0.0, |total, group| total + group.sum);
        let count: f64 = groups.iter().map(|group| group.count).sum();
        let mean = total / count;
        let freedom = groups.len() as f64 - 1.0;
        let Ok(students) = StudentsT::new(0.0, 1.0, freedom) else {
            return Self { mean, standard_error: None, interval: None, t: None, p: None };
        };
        let squares: f64 = groups.iter().map(|group| (group.sum - group.count * mean).powi(2)).sum();
        let error = (squares * (freedom + 1.0) / freedom).sqrt() / count;
        let reach = students.inverse_cdf(0.975) * error;
        let t = Some(mean / error).filter(|t| t.is_finite());
        let p = match t {
            Some(t) => 2.0 * students.sf(t.abs()),
            None if mean == 0.0 => 1.0,
            None => 0.0,
        };
        Self { mean, standard_error: Some(error), interval: Some([mean - reach, mean + reach]), t, p: Some(p) }
    }

    /// Whether the mean differs from 0 at the 5% level.
    pub fn is_significant(&self) -> bool {
        self.p.is_some_and(|p| p < 0.05)
    }
}

/// Interpolates between neighbours, as NumPy does by default.
pub(crate) fn quantile(sorted: &[f64], share: f64) -> f64 {
    let place = share * (sorted.len() - 1) as f64;
    let below = sorted[place.floor() as usize];
    let above = sorted[place.ceil() as usize];
    below + (above - below) * place.fract()
}

/// Wilson's 95% interval for a `share` of `count` independent trials.
pub(crate) fn wilson_interval(share: f64, count: usize) -> [f64; 2] {
    let prior = 1.959_963_984_540_054f64.powi(2) / count as f64;
    let reach = (prior * share * (1.0 - share) + prior * prior / 4.0).sqrt();
    [-reach, reach].map(|reach| ((share + prior / 2.0 + reach) / (1.0 + prior)).clamp(0.0, 1.0))
}
