//! The record of one scoring run, from which it can be run again.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::job::{ScoreOptions, score};
use super::report::ScoreReport;
use super::trial::{Trial, TrialCase, tokens_sha256};
use crate::checkpoint::FileDigest;
use crate::metrics::Summary;
use crate::mtp::Acceptance;
use crate::source::{Origin, Source, Text};
use crate::stored::{Tool, VERSION, read_versioned, write_json};
use crate::{Error, Result, Runtime};

/// Another kind of CPU adds in another order, which now and then flips a router or a near tie.
const REPLAY_TOLERANCE: f64 = 0.01;

/// One window or case, as it was scored.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReceiptCase {
    /// Its tokens.
    #[serde(flatten)]
    pub case: TrialCase,
    /// The text that they spell, with the chat template's markup.
    pub text: String,
}

/// The models, the exact tokens and the figures of one [`score`] run. It holds the scored text, but no local path.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Receipt {
    version: u32,
    /// The program that scored.
    pub tool: Tool,
    /// The reference.
    pub source: Origin,
    /// The builds.
    pub candidates: Vec<Origin>,
    /// The name of the text or suite.
    pub trial: String,
    /// What was scored.
    pub cases: Vec<ReceiptCase>,
    /// The figures, gates and selection.
    pub report: ScoreReport,
}

/// What a receipt found for one build, without the text.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Measured {
    /// The receipt.
    pub receipt: FileDigest,
    /// The model that the build was compared with.
    pub reference: Origin,
    /// The name of the text or suite.
    pub trial: String,
    /// The SHA-256 of its tokens, as a JSON list of lists.
    pub tokens_sha256: String,
    /// Its windows or cases.
    pub cases: usize,
    /// The figures over all of them, and then by split and language, each with its name.
    pub parts: Vec<(String, Summary)>,
    /// The MTP head's acceptance.
    pub mtp_acceptance: Option<Vec<Acceptance>>,
    /// How many gates failed, if any were applied.
    pub failed_gates: Option<usize>,
}

impl Receipt {
    /// The receipt for a `report` that [`score`] gave for these arguments. `name` stands for the trial.
    ///
    /// # Errors
    /// If a model's files cannot be read, or have changed since they were opened.
    pub fn new(
        source: &Source,
        candidates: &[Source],
        trial: &Trial,
        name: &str,
        report: &ScoreReport,
    ) -> Result<Self> {
        let text = Text::of(source)?;
        let mut report = report.clone();
        let candidates = candidates.iter().map(Origin::of).collect::<Result<Vec<_>>>()?;
        for (report, origin) in report.candidates.iter_mut().zip(&candidates) {
            report.name.clone_from(&origin.name);
        }
        let case = |case: &TrialCase| Ok(ReceiptCase { text: text.decode(&case.tokens)?, case: case.clone() });
        Ok(Self {
            version: VERSION,
            tool: Tool::running(),
            source: Origin::of(source)?,
            candidates,
            trial: name.to_owned(),
            cases: trial.cases.iter().map(case).collect::<Result<_>>()?,
            report,
        })
    }

    /// Reads a receipt.
    ///
    /// # Errors
    /// If it is malformed or has another version.
    pub fn read(path: &Path) -> Result<Self> {
        let receipt: Self = read_versioned(path)?;
        match receipt.candidates.len() == receipt.report.candidates.len() {
            true => Ok(receipt),
            false => Err(Error::file(path, "\"candidates\" and those of \"report\" differ in number")),
        }
    }

    /// Writes the receipt.
    ///
    /// # Errors
    /// If the file system fails.
    pub fn write(&self, path: &Path) -> Result<()> {
        write_json(path, self)
    }

    fn tokens(&self) -> Trial {
        Trial { cases: self.cases.iter().map(|case| case.case.clone()).collect() }
    }

    /// Scores the receipt's tokens again under its gates. Returns the new report, and each figure that differs by more
    /// than a hundredth or verdict that differs at all.
    ///
    /// # Errors
    /// As [`score`], and if these are not the receipt's models in its order.
    pub fn replay(
        &self,
        source: &Source,
        candidates: &[Source],
        runtime: &Runtime,
    ) -> Result<(ScoreReport, Vec<String>)> {
        if candidates.len() != self.candidates.len() {
            let names: Vec<_> = self.candidates.iter().map(|origin| origin.name.as_str()).collect();
            return Err(Error::Refused(format!("the receipt is for these candidates: {}", names.join(", "))));
        }
        for (model, recorded) in [(source, &self.source)].into_iter().chain(candidates.iter().zip(&self.candidates)) {
            if let Some(name) = recorded.differing_file(&Origin::of(model)?.files) {
                return Err(Error::file(
                    model.path(),
                    format!("it is not the receipt's {}: {name} differs", recorded.name),
                ));
            }
        }
        let options = ScoreOptions { gates: self.report.gates, ..ScoreOptions::default() };
        let report = score(source, candidates, &self.tokens(), &options, runtime)?;
        let mut differences = Vec::new();
        let [mut recorded, found] = [&self.report, &report].map(|report| serde_json::json!(report));
        for index in 0..candidates.len() {
            recorded["candidates"][index]["name"] = found["candidates"][index]["name"].clone();
        }
        compare("report", &recorded, &found, &mut differences);
        Ok((report, differences))
    }

    /// The figures of the candidate that consists of `files`. `path` is where the receipt was read from.
    pub(crate) fn measured(&self, path: &Path, files: &[FileDigest]) -> Result<Measured> {
        let Some(index) = self.candidates.iter().position(|candidate| candidate.differing_file(files).is_none()) else {
            return Err(Error::file(path, "none of its candidates is this build: the hashes differ"));
        };
        let report = &self.report.candidates[index];
        let splits = report.splits.iter().filter(|_| report.splits.len() > 1);
        let parts = splits.chain(&report.languages).map(|(name, summary)| (name.clone(), summary.clone()));
        Ok(Measured {
            receipt: FileDigest::of(path)?,
            reference: self.source.clone(),
            trial: self.trial.clone(),
            tokens_sha256: tokens_sha256(&self.tokens().sequences()),
            cases: self.cases.len(),
            parts: [("all".to_owned(), report.summary.clone())].into_iter().chain(parts).collect(),
            mtp_acceptance: report.mtp_acceptance.clone(),
            failed_gates: self.report.gates.map(|_| report.failures.len()),
        })
    }
}

/// Tests and extremes hang on single positions, and follow from the figures that are compared.
fn compare(at: &str, recorded: &Value, found: &Value, differences: &mut Vec<String>) {
    const UNSTABLE: [&str; 7] =
        ["top1_interval", "paired_by_token", "paired_by_window", "near_ties", "kl_max", "log_probability_max", "pairs"];
    match (recorded, found) {
        (Value::Object(fields), Value::Object(_)) => {
            for (key, value) in fields.iter().filter(|(key, _)| !UNSTABLE.contains(&key.as_str())) {
                compare(&format!("{at}.{key}"), value, &found[key], differences);
            }
        }
        (Value::Array(ours), Value::Array(theirs)) if ours.len() == theirs.len() => {
            for (index, (ours, theirs)) in ours.iter().zip(theirs).enumerate() {
                compare(&format!("{at}[{index}]"), ours, theirs, differences);
            }
        }
        _ if recorded == found || is_close(recorded, found) => {}
        _ => differences.push(format!(
            "{at} is {:.60}, and the receipt says {:.60}",
            found.to_string(),
            recorded.to_string()
        )),
    }
}

/// Counts must be equal, so only fractions can be close.
fn is_close(recorded: &Value, found: &Value) -> bool {
    let (Some(recorded), Some(fraction)) = (recorded.as_f64(), found.as_f64()) else { return false };
    found.is_f64() && (recorded - fraction).abs() <= REPLAY_TOLERANCE * recorded.abs() + 1e-7
}
