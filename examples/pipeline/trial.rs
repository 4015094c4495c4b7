//! The token sequences that builds are scored on.

use std::ops::Range;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::error::At;
use crate::forward::Batch;
use crate::metrics::{Split, Suite};
use crate::{Error, Result, Text, checkpoint};

pub(crate) const BUILT_IN_SUITE: &str = include_str!("texts/suite.json");

/// One window of a text, or one case of a suite.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TrialCase {
    /// Its name.
    pub id: String,
    /// Its language, if known.
    pub language: Option<String>,
    /// What it may be used for.
    pub split: Split,
    /// Its tokens.
    pub tokens: Vec<u32>,
    /// The positions whose predictions are scored. Each predicts the token after it.
    pub scored: Range<usize>,
}

/// What builds are scored on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trial {
    /// The cases.
    pub cases: Vec<TrialCase>,
}

pub(crate) fn is_built_in_suite(path: &Path) -> bool {
    path.as_os_str().eq_ignore_ascii_case("builtin") && !path.is_file()
}

/// A suite file, or the model-written English and German suite if `path` is `builtin`.
///
/// # Errors
/// If the file cannot be read or is malformed.
pub fn load_suite(path: &Path) -> Result<Suite> {
    Suite::parse(&if is_built_in_suite(path) { BUILT_IN_SUITE.to_owned() } else { checkpoint::files::read_text(path)? })
        .at(path)
}

/// The SHA-256 of token sequences as a JSON list of lists.
pub(crate) fn tokens_sha256(sequences: &[Vec<u32>]) -> String {
    checkpoint::sha256(serde_json::json!(sequences).to_string().as_bytes())
}

impl Trial {
    /// Scores every position of each window.
    pub fn of_windows(windows: Vec<Vec<u32>>) -> Self {
        let case = |(number, tokens): (usize, Vec<u32>)| TrialCase {
            id: format!("window {number}"),
            language: None,
            split: Split::Heldout,
            scored: 0..tokens.len(),
            tokens,
        };
        Self { cases: (1..).zip(windows).map(case).collect() }
    }

    /// The first `windows` windows of `length` tokens of a text file.
    ///
    /// # Errors
    /// If the file cannot be read or is too short, or there would be nothing to score.
    pub fn of_text(text: &Text, path: &Path, windows: usize, length: usize) -> Result<Self> {
        if windows == 0 || length < 2 {
            return Err(Error::Refused("scoring needs at least one window of two tokens".into()));
        }
        let needed = windows.saturating_mul(length);
        let tokens = text.encode_start(&checkpoint::files::read_text(path)?, needed)?;
        if tokens.len() < needed {
            return Err(Error::file(
                path,
                format!(
                    "it has {} tokens, and {windows} windows of {length} need {needed}; ask for fewer (--windows) or shorter ones (--length)",
                    tokens.len()
                ),
            ));
        }
        Ok(Self::of_windows(tokens.chunks(length).take(windows).map(<[u32]>::to_vec).collect()))
    }

    /// A suite's cases, of which only the targets and the end tokens after them are scored.
    ///
    /// # Errors
    /// If a case needs a chat template or an end token that the model lacks, or the template fails.
    pub fn of_suite(text: &Text, suite: &Suite) -> Result<Self> {
        let cases = suite.cases().iter().map(|case| {
            let (tokens, prompt) =
                text.case(case).map_err(|error| Error::Refused(format!("case {:?}: {error}", case.id)))?;
            let (id, language) = (case.id.clone(), Some(case.language.clone()));
            Ok(TrialCase { id, language, split: case.split, scored: prompt - 1..tokens.len() - 1, tokens })
        });
        Ok(Self { cases: cases.collect::<Result<_>>()? })
    }

    pub(crate) fn check(&self, vocabulary: usize) -> Result<()> {
        for TrialCase { id, tokens, scored, .. } in &self.cases {
            if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
                return Err(Error::Refused(format!(
                    "case {id:?}: token {token} is outside the vocabulary of {vocabulary}"
                )));
            }
            if scored.is_empty() || scored.end > tokens.len() {
                return Err(Error::Refused(format!("case {id:?}: it has no positions {scored:?} to score")));
            }
        }
        Ok(())
    }

    pub(crate) fn sequences(&self) -> Vec<Vec<u32>> {
        self.cases.iter().map(|case| case.tokens.clone()).collect()
    }

    pub(crate) fn batches(&self, rows: usize) -> Vec<Batch> {
        Batch::pack(&self.sequences(), rows)
    }
}
