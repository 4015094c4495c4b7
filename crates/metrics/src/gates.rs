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
        let covered: std::collections::HashSet<_> = heldout.map(|case| &case.language).collect();
        let judged = |case: &CaseScore| case.split == Split::Heldout || !covered.contains(&case.language);
        let mut failures = Vec::new();
        let mut check = |scope: &str, summary: Summary, [kl, ratio]: [(&str, f64); 2], top1: f64| {
            let ppl_ratio = summary.perplexity.map_or(0.0, |perplexity| perplexity.ppl_ratio);
            let checks = [
                (kl, summary.kl, summary.kl <= kl.1),
                (ratio, ppl_ratio, ppl_ratio <= ratio.1),
                (("top1", top1), summary.top1, summary.top1 >= top1),
            ];
            for ((gate, limit), value, _) in checks.into_iter().filter(|(_, _, kept)| !kept) {
                failures.push(Failure { scope: scope.to_owned(), gate: gate.to_owned(), value, limit });
            }
        };
        let means = [("kl", self.kl), ("ppl_ratio", self.ppl_ratio)];
        check("all", scores.summary(judged)?, means, self.top1);
        for language in scores.languages() {
            let summary = scores.summary(|case| judged(case) && case.language.as_deref() == Some(language))?;
            check(&format!("language {language}"), summary, means, self.top1);
        }
        for case in scores.0.iter().filter(|case| judged(case)) {
            let limits = [("case_kl", self.case_kl), ("case_ppl_ratio", self.case_ppl_ratio)];
            check(&format!("case {}", case.id), Summary::of(&[&case.positions])?, limits, 0.0);
        }
        Ok(failures)
    }
}
