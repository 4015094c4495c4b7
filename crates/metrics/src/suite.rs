use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Error;

const VERSION: u64 = 1;
const MAX_CASES: usize = 100_000;
const ONE_PROMPT: &str =
    "it needs exactly one of \"text\", \"messages\" (with any \"tools\") and \"tokens\", not empty";

/// What a case may be used for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Split {
    /// Statistics and selection.
    Calibration,
    /// Only the final verdict.
    Heldout,
}

/// What comes before the scored tokens.
#[derive(Clone, Debug, PartialEq)]
pub enum Prompt {
    /// Plain text.
    Text(String),
    /// Messages and tools for the model's chat template.
    Chat {
        /// Objects with a `role`, as the template takes them.
        messages: Vec<Value>,
        /// Tool definitions.
        tools: Option<Vec<Value>>,
    },
    /// Token ids.
    Tokens(Vec<u32>),
}

/// The continuation that is scored, with an end-of-sequence token after it.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(untagged, expecting = "\"target\" must be a text or a list of token ids")]
pub enum Target {
    /// Plain text.
    Text(String),
    /// Token ids.
    Tokens(Vec<u32>),
}

/// One prompt and its continuation.
#[derive(Clone, Debug, PartialEq)]
pub struct Case {
    /// A name that is unique in the suite.
    pub id: String,
    /// The language, in lower case.
    pub language: String,
    /// What it may be used for.
    pub split: Split,
    /// What the model is given.
    pub prompt: Prompt,
    /// What it should go on with.
    pub target: Target,
}

/// A case that statistics may be gathered on. Only [`Suite::calibration_cases`] makes one.
#[derive(Clone, Copy, Debug)]
pub struct CalibrationCase<'a>(&'a Case);

impl<'a> CalibrationCase<'a> {
    /// The case.
    pub fn case(self) -> &'a Case {
        self.0
    }
}

/// Checked cases.
#[derive(Clone, Debug, PartialEq)]
pub struct Suite {
    cases: Vec<Case>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SuiteFile {
    version: u64,
    #[serde(rename = "description")]
    _description: Option<String>,
    cases: Vec<Value>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CaseFile {
    id: String,
    language: String,
    split: String,
    text: Option<String>,
    messages: Option<Vec<Value>>,
    tools: Option<Vec<Value>>,
    tokens: Option<Vec<u32>>,
    target: Target,
}

impl CaseFile {
    fn into_case(self) -> Result<Case, String> {
        let prompt = match (self.text, self.messages, self.tools, self.tokens) {
            (Some(text), None, None, None) => Prompt::Text(text),
            (None, Some(messages), tools, None) => Prompt::Chat { messages, tools },
            (None, None, None, Some(tokens)) => Prompt::Tokens(tokens),
            _ => return Err(ONE_PROMPT.into()),
        };
        let split = match self.split.trim().to_lowercase().as_str() {
            "calibration" => Split::Calibration,
            "heldout" => Split::Heldout,
            other => return Err(format!("\"split\" must be \"calibration\" or \"heldout\", not {other:?}")),
        };
        Ok(Case { id: self.id, language: self.language, split, prompt, target: self.target })
    }
}

impl Case {
    fn check(&self) -> Result<(), &'static str> {
        if self.language.is_empty() || self.id.trim().is_empty() {
            return Err("\"id\" and \"language\" must not be empty");
        }
        match &self.prompt {
            Prompt::Text(text) if text.is_empty() => Err(ONE_PROMPT),
            Prompt::Tokens(tokens) if tokens.is_empty() => Err(ONE_PROMPT),
            Prompt::Chat { messages, .. } if messages.is_empty() => Err(ONE_PROMPT),
            Prompt::Chat { messages, .. } if !messages.iter().all(|m| m["role"].is_string()) => {
                Err("every message needs a \"role\"")
            }
            _ => Ok(()),
        }
    }
}

fn invalid(number: usize, id: Option<&str>, cause: &str) -> Error {
    Error::Suite(format!("case {number}{}: {cause}", id.map(|id| format!(" ({id:?})")).unwrap_or_default()))
}

impl Suite {
    /// Checks cases that were made in code, and puts their languages in lower case.
    ///
    /// # Errors
    /// [`Error::Suite`] with the case and the cause, if an id, a language or a prompt is empty, a message has no role,
    /// there are no cases or more than 100,000, an id repeats, or the same case stands in both splits.
    pub fn new(mut cases: Vec<Case>) -> Result<Self, Error> {
        if !(1..=MAX_CASES).contains(&cases.len()) {
            return Err(Error::Suite(format!("\"cases\" must hold 1 to {MAX_CASES} cases")));
        }
        let mut ids = HashSet::new();
        let mut splits = HashMap::new();
        for (number, case) in (1..).zip(&mut cases) {
            case.language = case.language.trim().to_lowercase();
            let invalid = |cause| invalid(number, Some(&case.id), cause);
            case.check().map_err(invalid)?;
            if !ids.insert(case.id.clone()) {
                return Err(invalid("an earlier case has the same id"));
            }
            let contents = format!("{:?}{:?}", case.prompt, case.target);
            let first_split = *splits.entry(contents).or_insert(case.split);
            if first_split != case.split {
                return Err(invalid("the same prompt and target stand in the other split, so it is not held out"));
            }
        }
        Ok(Self { cases })
    }

    /// Parses a suite's JSON. A case has exactly one of `text`, `messages` (with any `tools`) and `tokens`.
    ///
    /// ```
    /// let suite = quantloom_metrics::Suite::parse(r#"{"version": 1, "cases": [
    ///     {"id": "a", "language": "en", "split": "calibration", "text": "Two and two make", "target": " four."},
    ///     {"id": "b", "language": "en", "split": "heldout", "tokens": [5, 17], "target": [23]},
    ///     {"id": "c", "language": "de", "split": "heldout", "target": "Hallo!",
    ///      "messages": [{"role": "user", "content": "Hallo"}]}
    /// ]}"#)?;
    /// assert_eq!(suite.calibration_cases().count(), 1);
    /// # Ok::<(), quantloom_metrics::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Suite`] with the case and the cause, if a field is missing or unknown, the version is not 1, or
    /// [`new`](Self::new) refuses the cases.
    pub fn parse(json: &str) -> Result<Self, Error> {
        let file: SuiteFile = serde_json::from_str(json).map_err(|error| Error::Suite(error.to_string()))?;
        if file.version != VERSION {
            return Err(Error::Suite(format!(
                "it has version {}, and this release reads version {VERSION}",
                file.version
            )));
        }
        let mut cases = Vec::new();
        for (number, value) in (1..).zip(&file.cases) {
            let invalid = |cause: String| invalid(number, value["id"].as_str(), &cause);
            let fields = CaseFile::deserialize(value).map_err(|error| invalid(error.to_string()))?;
            cases.push(fields.into_case().map_err(invalid)?);
        }
        Self::new(cases)
    }

    /// Every case, for scoring.
    pub fn cases(&self) -> &[Case] {
        &self.cases
    }

    /// The cases that statistics may be gathered on.
    pub fn calibration_cases(&self) -> impl Iterator<Item = CalibrationCase<'_>> {
        self.cases.iter().filter(|case| case.split == Split::Calibration).map(CalibrationCase)
    }
}
