//! The figures of a scoring run.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::arch::Weights;
use crate::metrics::{self, CaseScore, Estimate, Failure, Gates, Scores, Selection, Split, Summary};
use crate::mtp::Acceptance;
use crate::source::Source;

/// What [`score`](crate::score()) found.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ScoreReport {
    /// Each candidate's figures, in the order given.
    pub candidates: Vec<CandidateReport>,
    /// Each pair of candidates.
    pub pairs: Vec<Pair>,
    /// The choice among them, if there are several and the trial has calibration cases.
    pub selection: Option<Selection>,
    /// The acceptance of the source's own MTP head, if a candidate has one too.
    pub source_mtp_acceptance: Option<Vec<Acceptance>>,
    /// The limits that were checked.
    pub gates: Option<Gates>,
    /// Whether every candidate kept them.
    pub passed: bool,
}

/// One candidate's figures.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CandidateReport {
    /// Its path as given.
    pub name: String,
    /// The size of its trunk's tensors.
    pub bytes: u64,
    /// Its bits per weight.
    pub bpw: f64,
    /// The figures over all cases.
    #[serde(flatten)]
    pub summary: Summary,
    /// Whether perplexity sees no difference although KL does.
    pub perplexity_is_blind: bool,
    /// The figures of each language.
    pub languages: BTreeMap<String, Summary>,
    /// The figures of each split.
    pub splits: BTreeMap<String, Summary>,
    /// The figures of each case.
    pub cases: Vec<CaseReport>,
    /// Its MTP head's greedy acceptance at depths 1 to 3.
    pub mtp_acceptance: Option<Vec<Acceptance>>,
    /// The limits that it did not keep.
    pub failures: Vec<Failure>,
}

/// One window's or case's figures.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CaseReport {
    /// Its name.
    pub id: String,
    /// Its scored positions.
    pub positions: usize,
    /// Its mean KL.
    pub kl: f64,
    /// Its top-1 agreement.
    pub top1: f64,
    /// Its perplexity ratio.
    pub ppl_ratio: Option<f64>,
}

/// Two candidates on the same positions.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pair {
    /// Their indices.
    pub candidates: [usize; 2],
    /// The first one's KL minus the second's.
    pub kl_difference: Estimate,
}

impl ScoreReport {
    pub(super) fn new(
        candidates: Vec<CandidateReport>,
        scores: &[Scores],
        source_mtp_acceptance: Option<Vec<Acceptance>>,
        gates: Option<Gates>,
    ) -> Result<Self> {
        let mut pairs = Vec::new();
        for first in 0..scores.len() {
            for second in first + 1..scores.len() {
                let kl_difference = scores[first].kl_difference(&scores[second], |_| true)?;
                pairs.push(Pair { candidates: [first, second], kl_difference });
            }
        }
        let rivals =
            candidates.iter().zip(scores).map(|(report, scores)| Some((report.bytes, scores.calibration_kl()?)));
        let rivals = rivals.collect::<Option<Vec<_>>>().filter(|rivals| rivals.len() > 1);
        let selection = rivals.and_then(|rivals| metrics::select(&rivals));
        let passed = candidates.iter().all(|report| report.failures.is_empty());
        Ok(Self { candidates, pairs, selection, source_mtp_acceptance, gates, passed })
    }
}

impl CandidateReport {
    pub(super) fn new(
        candidate: &Source,
        scores: &Scores,
        mtp_acceptance: Option<Vec<Acceptance>>,
        gates: Option<Gates>,
    ) -> Result<Self> {
        let mut languages = BTreeMap::new();
        for language in scores.languages() {
            let summary = scores.summary(|case| case.language.as_deref() == Some(language))?;
            languages.insert(language.to_owned(), summary);
        }
        let mut splits = BTreeMap::new();
        for (name, split) in [("calibration", Split::Calibration), ("heldout", Split::Heldout)] {
            if let Ok(summary) = scores.summary(|case| case.split == split) {
                splits.insert(name.to_owned(), summary);
            }
        }
        let summary = scores.summary(|_| true)?;
        let bytes = candidate.trunk_bytes();
        Ok(Self {
            name: candidate.path().display().to_string(),
            bytes,
            bpw: candidate.model().bits_per_weight(bytes),
            perplexity_is_blind: summary.perplexity_is_blind(),
            summary,
            languages,
            splits,
            cases: scores.0.iter().map(CaseReport::new).collect::<Result<_>>()?,
            mtp_acceptance,
            failures: gates.map(|gates| gates.check(scores)).transpose()?.unwrap_or_default(),
        })
    }
}

impl CaseReport {
    fn new(case: &CaseScore) -> Result<Self> {
        let Summary { positions, kl, top1, perplexity, .. } = Summary::of(&[&case.positions])?;
        let ppl_ratio = perplexity.map(|perplexity| perplexity.ppl_ratio);
        Ok(Self { id: case.id.clone(), positions, kl, top1, ppl_ratio })
    }
}
