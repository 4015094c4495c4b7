//! A source's tokenizer, wired to files and suite cases.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use quantloom_text::{Chat, Coverage, Excerpt, Omission, Reader, Tokenizer};
use serde_json::Value;

use super::companions::{Companions, TOKENIZER};
use super::model::Source;
use crate::arch::Weights;
use crate::error::At;
use crate::metrics::{Case, Prompt, Target};
use crate::{Error, Result, Runtime};

/// The most memory that a byte of text or JSON takes on its way to windows.
pub(crate) const MEMORY_PER_BYTE: u64 = 48;

/// A model's tokenizer and chat template.
pub struct Text {
    path: PathBuf,
    pub(crate) tokenizer: Tokenizer,
    eos: Option<u32>,
}

/// A suite's case as the model reads it.
pub(crate) struct CaseTokens {
    /// The prompt, the target and the end token.
    pub tokens: Vec<u32>,
    /// How many of them are the prompt.
    pub prompt: usize,
    pub omissions: BTreeSet<Omission>,
}

pub(crate) fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned()
}

pub(crate) fn note_omissions(name: &str, omissions: &BTreeSet<Omission>, runtime: &Runtime) {
    for omission in omissions {
        runtime.note(format!("{name}: {omission}"));
    }
}

/// Refuses to hold more of a file than the memory limit allows. The least that any job reads is in its own estimate.
pub(crate) fn check_memory(path: &Path, most_bytes: usize, runtime: &Runtime) -> Result<()> {
    let file = path.metadata().ok().filter(|found| found.is_file());
    let bytes = file.map_or(u64::MAX, |file| file.len()).min(most_bytes as u64);
    if bytes > Reader::budget(0) as u64 {
        runtime.spare_memory(&format!("reading {}", path.display()), bytes.saturating_mul(MEMORY_PER_BYTE))?;
    }
    Ok(())
}

impl Text {
    /// Loads them from a model's files or GGUF metadata.
    ///
    /// # Errors
    /// If the tokenizer is missing or malformed.
    pub fn of(source: &Source) -> Result<Self> {
        Self::load(source, Companions::of(source)?)
    }

    fn load(source: &Source, companions: Companions) -> Result<Self> {
        let path = source.path().to_owned();
        let tokenizer = Tokenizer::new(&companions.texts[TOKENIZER], &companions.tokenizer_config).at(&path)?;
        let eos = companions.eos.or(companions.stop_tokens.first().copied()).and_then(|id| id.try_into().ok());
        Ok(Self { path, tokenizer, eos })
    }

    /// The tokens of `text`, with none added.
    ///
    /// # Errors
    /// If the tokenizer fails.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.tokenizer.encode(text).at(&self.path)
    }

    /// Renders messages through the model's template. `open` adds the start of the assistant's turn.
    ///
    /// # Errors
    /// If there is no template, or it fails.
    pub fn render(&self, messages: &[Value], tools: Option<&[Value]>, open: bool) -> Result<String> {
        let chat = Chat { messages: messages.to_vec(), tools: tools.map(<[Value]>::to_vec) };
        Ok(self.tokenizer.render(&chat, open).at(&self.path)?.text)
    }

    /// Reads as much of the text at `path` as a job of `tokens` tokens needs.
    pub(crate) fn excerpt(
        &self,
        reader: &mut Reader,
        path: &Path,
        coverage: Coverage,
        tokens: usize,
        runtime: &Runtime,
    ) -> Result<Excerpt> {
        check_memory(path, Reader::budget(tokens), runtime)?;
        let excerpt = reader.excerpt(&self.tokenizer, coverage, tokens).at(path)?;
        note_omissions(&file_name(path), excerpt.omissions(), runtime);
        Ok(excerpt)
    }

    pub(crate) fn case(&self, case: &Case) -> Result<CaseTokens> {
        self.case_tokens(case).map_err(|error| Error::Refused(format!("case {:?}: {error}", case.id)))
    }

    fn case_tokens(&self, case: &Case) -> Result<CaseTokens> {
        let (mut tokens, omissions) = self.prompt(&case.prompt)?;
        let prompt = tokens.len();
        if prompt == 0 {
            return Err(Error::Refused("its prompt has no tokens".into()));
        }
        match &case.target {
            Target::Text(text) => tokens.extend(self.encode(text)?),
            Target::Tokens(target) => tokens.extend(target),
        }
        tokens.push(self.eos.ok_or_else(|| Error::file(&self.path, "the model names no end-of-sequence token"))?);
        Ok(CaseTokens { tokens, prompt, omissions })
    }

    fn prompt(&self, prompt: &Prompt) -> Result<(Vec<u32>, BTreeSet<Omission>)> {
        match prompt {
            Prompt::Text(text) => Ok((self.tokenizer.with_bos(self.encode(text)?), BTreeSet::new())),
            Prompt::Tokens(tokens) => Ok((tokens.clone(), BTreeSet::new())),
            Prompt::Chat { messages, tools } => {
                let chat = Chat { messages: messages.clone(), tools: tools.clone() };
                let rendered = self.tokenizer.render(&chat, true).at(&self.path)?;
                Ok((self.encode(&rendered.text)?, rendered.omissions))
            }
        }
    }

    /// The text of some tokens, special ones included.
    pub(crate) fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.tokenizer.decode(tokens).at(&self.path)
    }

    /// Refuses a candidate whose tokenizer gives an id another meaning than the source's, or cuts the text of `sample`
    /// differently.
    pub(crate) fn check_shared(source: &Source, candidate: &Source, sample: &[u32]) -> Result<()> {
        let (ours, theirs) = rayon::join(|| Companions::of(source), || Companions::of(candidate));
        let (ours, theirs) = (ours?, theirs?);
        if ours.texts[TOKENIZER] == theirs.texts[TOKENIZER] {
            return Ok(());
        }
        let (ours, theirs) = rayon::join(|| Self::load(source, ours), || Self::load(candidate, theirs));
        let ours = ours?;
        ours.check_same(&theirs?, source.model().vocabulary, &ours.decode(sample)?)
    }

    fn check_same(&self, other: &Self, vocabulary: usize, sample: &str) -> Result<()> {
        let differs =
            |cause| Error::file(&other.path, format!("its tokenizer is not that of {}: {cause}", self.path.display()));
        for id in 0..vocabulary as u32 {
            if let (Some(ours), Some(theirs)) = (self.tokenizer.spelling(id), other.tokenizer.spelling(id))
                && ours != theirs
            {
                return Err(differs(format!("token {id} is {theirs:?}, not {ours:?}")));
            }
        }
        // llama.cpp and transformers cut a run of spaces before a digit differently, with the same tokenizer.
        let sample = sample.split_whitespace().collect::<Vec<_>>().join(" ");
        if self.encode(&sample)? == other.encode(&sample)? {
            Ok(())
        } else {
            Err(differs("it cuts the text differently".into()))
        }
    }
}
