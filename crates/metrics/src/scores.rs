//! One candidate's results case by case, and choices between candidates.

use serde::{Deserialize, Serialize};

use crate::{Error, Estimate, Position, Split, Summary};

/// Sizes within this share of the smallest count as equal, since a build lands anywhere in the last 1% of its budget.
const EQUAL_SIZE: f64 = 0.01;

/// The positions of one window or case.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CaseScore {
    /// The case's name.
    pub id: String,
    /// Its language, if known.
    pub language: Option<String>,
    /// Its split.
    pub split: Split,
    /// Its scored positions.
    pub positions: Vec<Position>,
}

/// One candidate's results.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Scores(pub Vec<CaseScore>);

/// A mean KL over calibration cases alone. Only [`Scores::calibration_kl`] makes one, so nothing held out can reach
/// [`select`].
///
/// ```compile_fail
/// quantloom_metrics::CalibrationKl(0.1);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct CalibrationKl(f64);

impl CalibrationKl {
    /// The KL.
    pub fn nats(self) -> f64 {
        self.0
    }
}

impl Scores {
    /// The figures over the cases that `keep` accepts.
    ///
    /// # Errors
    /// [`Error::Shape`] if they have no position.
    pub fn summary(&self, keep: impl Fn(&CaseScore) -> bool) -> Result<Summary, Error> {
        let windows: Vec<_> = self.0.iter().filter(|case| keep(case)).map(|case| &case.positions[..]).collect();
        Summary::of(&windows)
    }

    /// The languages of the cases, sorted.
    pub fn languages(&self) -> Vec<&str> {
        let languages = self.0.iter().filter_map(|case| case.language.as_deref());
        languages.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
    }

    /// The mean KL of the calibration cases, if there are any.
    pub fn calibration_kl(&self) -> Option<CalibrationKl> {
        self.summary(|case| case.split == Split::Calibration).ok().map(|summary| CalibrationKl(summary.kl))
    }

    /// The paired test of this candidate's KL minus another's on the cases that `keep` accepts, with only the cases
    /// taken as independent.
    ///
    /// # Errors
    /// [`Error::Shape`] unless both were scored on those cases, in the same order.
    pub fn kl_difference(&self, other: &Self, keep: impl Fn(&CaseScore) -> bool) -> Result<Estimate, Error> {
        let [ours, theirs] = [self, other].map(|scores| Vec::from_iter(scores.0.iter().filter(|case| keep(case))));
        let alike = |(a, b): (&&CaseScore, &&CaseScore)| a.id == b.id && a.positions.len() == b.positions.len();
        if ours.len() != theirs.len() || !ours.iter().zip(&theirs).all(alike) {
            return Err(Error::Shape("the two candidates were not scored on the same cases in the same order".into()));
        }
        let mut differences: Vec<Vec<f64>> = Vec::new();
        for (ours, theirs) in ours.into_iter().zip(theirs) {
            let pairs = ours.positions.iter().zip(&theirs.positions);
            differences.push(pairs.map(|(ours, theirs)| ours.kl - theirs.kl).collect());
        }
        Ok(Estimate::clustered(&differences))
    }
}

/// The outcome of [`select`], as indices of candidates.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Selection {
    /// The one chosen.
    pub selected: usize,
    /// Those that were too large to compete.
    pub controls: Vec<usize>,
}

/// Among the candidates within 1% of the smallest size in bytes, chooses the least calibration KL, the first on a tie.
pub fn select(candidates: &[(u64, CalibrationKl)]) -> Option<Selection> {
    let (sizes, kls): (Vec<u64>, Vec<CalibrationKl>) = candidates.iter().copied().unzip();
    let limit = *sizes.iter().min()? as f64 / (1.0 - EQUAL_SIZE);
    let (rivals, controls): (Vec<_>, _) = (0..sizes.len()).partition(|&index| sizes[index] as f64 <= limit);
    let selected = rivals.into_iter().min_by(|&a, &b| kls[a].nats().total_cmp(&kls[b].nats()))?;
    Some(Selection { selected, controls })
}
