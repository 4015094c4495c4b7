use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use crate::{CaseScore, Error, Scores, Split, Summary};

/// The limits that a build must keep. By default they are 0.15, 0.30, 1.10, 1.25 and 0.80, in the order below.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gates {
    /// The most mean KL.
    pub kl: f64,
    /// The most mean KL of any one case.
    pub case_kl: f64,
    /// The most perplexity ratio.
    pub ppl_ratio: f64,
    /// The most perplexity ratio of any one case.
    pub case_ppl_ratio: f64,
    /// The least top-1 agreement, from 0 to 1.
    pub top1: f64,
}

impl Default for Gates {
    fn default() -> Self {
        Self { kl: 0.15, case_kl: 0.30, ppl_ratio: 1.10, case_ppl_ratio: 1.25, top1: 0.80 }
    }
}

/// A limit that was not kept.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    /// `all`, or such as `language de` or `case intro`.
    pub scope: String,
    /// The name of the field of [`Gates`].
    pub gate: String,
    /// What was measured.
    pub value: f64,
    /// The limit.
    pub limit: f64,
}

impl Gates {
    /// Checks the whole, each language and each case. Calibration cases flatter a build that was tuned or chosen on
    /// them, so they are judged only in a language that has no heldout case. Positions without a target have no
    /// perplexity, and meet only the other limits.
    ///
    /// # Errors
    /// [`Error::Shape`] if there is no case, or one has no position.
    pub fn check(&self, scores: &Scores) -> Result<Vec<Failure>, Error> {
        let heldout = scores.0.iter().filter(|case| case.split == Split::Heldout);
        let covered: HashSet<_> = heldout.map(|case| &case.language).collect();
        let is_judged = |case: &CaseScore| case.split == Split::Heldout || !covered.contains(&case.language);
        let mut failures = self.check_group("all", &scores.summary(is_judged)?);
        for language in scores.languages() {
            let summary = scores.summary(|case| is_judged(case) && case.language.as_deref() == Some(language))?;
            failures.extend(self.check_group(&format!("language {language}"), &summary));
        }
        for case in scores.0.iter().filter(|case| is_judged(case)) {
            failures.extend(self.check_case(&format!("case {}", case.id), &Summary::of(&[&case.positions])?));
        }
        Ok(failures)
    }

    fn check_group(&self, scope: &str, summary: &Summary) -> Vec<Failure> {
        let kl = at_most(scope, "kl", summary.kl, self.kl);
        let ratio = at_most(scope, "ppl_ratio", ppl_ratio(summary), self.ppl_ratio);
        let top1 = at_least(scope, "top1", summary.top1, self.top1);
        [kl, ratio, top1].into_iter().flatten().collect()
    }

    fn check_case(&self, scope: &str, summary: &Summary) -> Vec<Failure> {
        let kl = at_most(scope, "case_kl", summary.kl, self.case_kl);
        let ratio = at_most(scope, "case_ppl_ratio", ppl_ratio(summary), self.case_ppl_ratio);
        [kl, ratio].into_iter().flatten().collect()
    }
}

fn ppl_ratio(summary: &Summary) -> f64 {
    summary.perplexity.as_ref().map_or(0.0, |perplexity| perplexity.ppl_ratio)
}

/// A NaN keeps no limit, here or in [`at_least`].
fn at_most(scope: &str, gate: &str, value: f64, limit: f64) -> Option<Failure> {
    if value <= limit { None } else { Some(Failure { scope: scope.into(), gate: gate.into(), value, limit }) }
}

fn at_least(scope: &str, gate: &str, value: f64, limit: f64) -> Option<Failure> {
    if value >= limit { None } else { Some(Failure { scope: scope.into(), gate: gate.into(), value, limit }) }
}
