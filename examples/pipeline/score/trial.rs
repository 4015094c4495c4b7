//! The token sequences that builds are scored on.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;

use quantloom_text::{Coverage, Omission, Reader};
use serde::{Deserialize, Serialize};

use crate::error::At;
use crate::forward::Batch;
use crate::metrics::{Split, Suite};
use crate::source::{MEMORY_PER_BYTE, Text, check_memory, file_name, note_omissions};
use crate::{Error, Result, Runtime, checkpoint};

const BUILT_IN_SUITE: &str = include_str!("suite.json");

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

/// Opens a text or a suite. `builtin` is the built-in suite.
pub(crate) fn open_text(path: &Path) -> Result<Reader<'static>> {
    let opened = if is_built_in_suite(path) { Reader::new(BUILT_IN_SUITE.as_bytes()) } else { Reader::open(path) };
    opened.at(path)
}

/// Unlike a text, a suite is held whole.
pub(crate) fn parse_suite(reader: &mut Reader, path: &Path, runtime: &Runtime) -> Result<Suite> {
    let limit = usize::try_from(runtime.max_memory / MEMORY_PER_BYTE).unwrap_or(usize::MAX).max(Reader::budget(0));
    if path.is_file() {
        check_memory(path, usize::MAX, runtime)?;
    }
    let json = reader.whole(limit).at(path)?;
    let json = json.ok_or_else(|| Error::file(path, "the suite is too large for the memory limit (--max-memory)"))?;
    Suite::parse(&json).at(path)
}

/// A suite file, or the model-written English and German suite if `path` is `builtin`.
///
/// # Errors
/// If the file cannot be read or is malformed.
pub fn load_suite(path: &Path) -> Result<Suite> {
    parse_suite(&mut open_text(path)?, path, &Runtime::default())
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

    /// The first `windows` windows of `length` tokens of a file of plain text or chats.
    ///
    /// # Errors
    /// If the file cannot be read, is malformed or too short, or there would be nothing to score.
    pub fn of_text(text: &Text, path: &Path, windows: usize, length: usize) -> Result<Self> {
        Self::read_text(text, path, windows, length, &Runtime::default())
    }

    /// As [`of_text`](Self::of_text), within a job's memory limit and with notes to its listener.
    ///
    /// # Errors
    /// As `of_text`, and if so many tokens do not fit the limit.
    pub fn read_text(text: &Text, path: &Path, windows: usize, length: usize, runtime: &Runtime) -> Result<Self> {
        if windows == 0 || length < 2 {
            return Err(Error::Refused("scoring needs at least one window of two tokens".into()));
        }
        let mut reader = open_text(path)?;
        if reader.is_suite() {
            return Err(Error::file(path, "it is a suite; score it with --suite"));
        }
        let needed = windows.saturating_mul(length);
        let excerpt = text.excerpt(&mut reader, path, Coverage::Leading, needed, runtime)?;
        // A window may pass over a token, so as not to double BOS.
        let tokens = excerpt.tokens(&text.tokenizer, needed.saturating_mul(2)).at(path)?;
        let mut found = quantloom_text::cut(&tokens, length, text.tokenizer.bos());
        found.truncate(windows);
        let count: usize = found.iter().map(Vec::len).sum();
        if count < needed {
            let advice = "ask for fewer (--windows) or shorter ones (--length)";
            let cause = format!("it has {count} tokens, and {windows} windows of {length} need {needed}; {advice}");
            return Err(Error::file(path, cause));
        }
        Ok(Self::of_windows(found))
    }

    /// A suite's cases, of which only the targets and the end tokens after them are scored.
    ///
    /// # Errors
    /// If a case needs a chat template or an end token that the model lacks, or the template fails.
    pub fn of_suite(text: &Text, suite: &Suite) -> Result<Self> {
        Ok(Self::with_omissions(text, suite)?.0)
    }

    /// As [`load_suite`] and [`of_suite`](Self::of_suite), within a job's memory limit and with notes to its listener.
    ///
    /// # Errors
    /// As those, and if the suite does not fit the limit.
    pub fn read_suite(text: &Text, path: &Path, runtime: &Runtime) -> Result<Self> {
        let suite = parse_suite(&mut open_text(path)?, path, runtime)?;
        let (trial, omissions) = Self::with_omissions(text, &suite).at(path)?;
        note_omissions(&file_name(path), &omissions, runtime);
        Ok(trial)
    }

    fn with_omissions(text: &Text, suite: &Suite) -> Result<(Self, BTreeSet<Omission>)> {
        let mut cases = Vec::new();
        let mut omissions = BTreeSet::new();
        for case in suite.cases() {
            let encoded = text.case(case)?;
            omissions.extend(encoded.omissions);
            cases.push(TrialCase {
                id: case.id.clone(),
                language: Some(case.language.clone()),
                split: case.split,
                scored: encoded.prompt - 1..encoded.tokens.len() - 1,
                tokens: encoded.tokens,
            });
        }
        Ok((Self { cases }, omissions))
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
