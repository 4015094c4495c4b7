//! The tokens that calibration runs on.

use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use crate::arch::{Model, Weights};
use crate::checkpoint::FileDigest;
use crate::error::At;
use crate::trial::{BUILT_IN_SUITE, is_built_in_suite, load_suite, tokens_sha256};
use crate::{CalibrationText, Error, Recipe, Result, Runtime, Source, Text, checkpoint};

const BUILT_IN_TEXT: &str = include_str!("texts/calibration.txt");
const BUILT_IN_CHATS: &str = include_str!("texts/chats.jsonl");

pub(crate) const WINDOW: usize = 512;
const SHORT_WINDOW: usize = 32;
const HELD_BACK_WINDOWS: usize = 8;
const MIN_TOKENS: usize = 32;
const MAX_TOKENS: usize = 1 << 24;

/// Windows of tokens to gather statistics on, and others to check the result on.
#[derive(Clone, Debug)]
pub struct Corpus {
    /// The text's file name.
    pub(crate) name: String,
    file: Option<FileDigest>,
    pub(crate) windows: Vec<Vec<u32>>,
    pub(crate) held_back: Vec<Vec<u32>>,
}

#[derive(Deserialize)]
struct Line {
    text: Option<String>,
    messages: Option<Vec<Value>>,
    tools: Option<Vec<Value>>,
}

/// 32,768, or more where each expert would otherwise see under 2,048.
fn advised_tokens(model: &Model) -> usize {
    (2048.0 * model.sparsity()).max(32_768.0) as usize
}

/// More tokens always help, so a model that is cheap to run gets as many as a fixed amount of work buys, up to 65,536.
fn default_tokens(model: &Model) -> usize {
    let weights_per_token: f64 = model.trunk().map(|tensor| tensor.values() as f64 * model.read_share(tensor)).sum();
    advised_tokens(model).max((1e13 / weights_per_token).min(65_536.0) as usize / WINDOW * WINDOW)
}

impl Corpus {
    /// The first `tokens` tokens of a text in windows of 512, as llama-imatrix takes them, with none held back.
    ///
    /// The text is the built-in one, or a file: plain text, JSON Lines (`.jsonl`) with `messages` or `text` on each
    /// line, or a suite (`.json`, or `builtin`), of which only the calibration cases are read.
    ///
    /// # Errors
    /// If the file is malformed or has under 32 tokens, or `tokens` is outside 32 to 2^24.
    pub fn leading(source: &Source, path: Option<&Path>, tokens: Option<usize>, runtime: &Runtime) -> Result<Self> {
        let (mut corpus, wanted) = Self::whole(source, path, tokens, runtime)?;
        corpus.windows.truncate(wanted.div_ceil(WINDOW));
        Ok(corpus.cut_to(wanted))
    }

    /// As [`leading`](Self::leading), but with windows from all over the text, up to eight of them held back, and
    /// `short_share` of the rest cut into windows of 32 for their many first tokens.
    ///
    /// # Errors
    /// As `leading`.
    pub fn spread(
        source: &Source,
        path: Option<&Path>,
        tokens: Option<usize>,
        short_share: f32,
        runtime: &Runtime,
    ) -> Result<Self> {
        let (mut corpus, wanted) = Self::whole(source, path, tokens, runtime)?;
        let held = (corpus.windows.len() / 12).min(HELD_BACK_WINDOWS);
        let (held_back, mut rest) = take_evenly(std::mem::take(&mut corpus.windows), held);
        // A short text cannot spare a whole window.
        let kept = rest[0].len() * 7 / 8;
        corpus.held_back = if held > 0 { held_back } else { vec![rest[0].split_off(kept)] };
        corpus.windows = take_evenly(rest, wanted.div_ceil(WINDOW)).0;
        let mut corpus = corpus.cut_to(wanted);
        let short = (corpus.windows.len() as f32 * short_share) as usize;
        let (short, long) = take_evenly(corpus.windows, short);
        corpus.windows = long
            .into_iter()
            .chain(short.iter().flat_map(|window| window.chunks(SHORT_WINDOW).map(<[u32]>::to_vec)))
            .collect();
        Ok(corpus)
    }

    pub(crate) fn for_recipe(source: &Source, recipe: &Recipe, runtime: &Runtime) -> Result<Self> {
        Self::spread(source, recipe.calibration.as_deref(), recipe.tokens, recipe.tuning.short_share, runtime)
    }

    pub(crate) fn identity(&self) -> CalibrationText {
        CalibrationText { file: self.file.clone(), tokens: self.tokens(), tokens_sha256: tokens_sha256(&self.windows) }
    }

    /// The number of tokens that statistics are gathered on.
    pub fn tokens(&self) -> usize {
        self.windows.iter().map(Vec::len).sum()
    }

    fn cut_to(mut self, wanted: usize) -> Self {
        let surplus = self.tokens().saturating_sub(wanted);
        if let Some(last) = self.windows.last_mut() {
            last.truncate(last.len() - surplus);
        }
        self
    }

    fn whole(source: &Source, path: Option<&Path>, tokens: Option<usize>, runtime: &Runtime) -> Result<(Self, usize)> {
        let (text, wanted) = (Text::of(source)?, tokens.unwrap_or(default_tokens(source.model())));
        if !(MIN_TOKENS..=MAX_TOKENS).contains(&wanted) {
            return Err(Error::Refused(format!("calibration takes {MIN_TOKENS} to {MAX_TOKENS} tokens, not {wanted}")));
        }
        let stream = match path {
            Some(path) => file_tokens(&text, path)?,
            None => built_in_tokens(&text)?,
        };
        let name = path
            .and_then(Path::file_name)
            .map_or("the built-in text".into(), |name| name.to_string_lossy().into_owned());
        if stream.len() < MIN_TOKENS {
            return Err(Error::file(
                path.unwrap_or(name.as_ref()),
                format!("it has {} tokens, and calibration needs {MIN_TOKENS}", stream.len()),
            ));
        }
        if let Some(token) = stream.iter().find(|&&token| token as usize >= source.model().vocabulary) {
            let cause = format!("token {token} is outside the vocabulary of {}", source.model().vocabulary);
            return Err(Error::file(path.unwrap_or(source.path()), cause));
        }
        let (found, advised) = (stream.len(), tokens.unwrap_or(advised_tokens(source.model())));
        if found < advised {
            runtime.note(format!(
                "{name}: only {found} of the {advised} calibration tokens wanted are there; more text would do better"
            ));
        }
        let mut windows: Vec<Vec<u32>> = stream.chunks(WINDOW).map(<[u32]>::to_vec).collect();
        if let Some(bos) = text.bos()? {
            windows.iter_mut().for_each(|window| window[0] = bos);
        }
        let file = match path {
            Some(path) if is_built_in_suite(path) => {
                Some(FileDigest::of_stream("builtin suite", BUILT_IN_SUITE.as_bytes()).at(path)?)
            }
            _ => path.filter(|path| path.is_file()).map(FileDigest::of).transpose()?,
        };
        Ok((Self { name, file, windows, held_back: Vec::new() }, wanted))
    }
}

/// `count` evenly spaced items, and the others.
fn take_evenly<T>(items: Vec<T>, count: usize) -> (Vec<T>, Vec<T>) {
    let (total, count, mut index) = (items.len(), count.min(items.len()), 0);
    items.into_iter().partition(|_| {
        index += 1;
        (index * count + total / 2) / total > ((index - 1) * count + total / 2) / total
    })
}

fn file_tokens(text: &Text, path: &Path) -> Result<Vec<u32>> {
    let (extension, mut tokens) = (path.extension().unwrap_or_default().to_ascii_lowercase(), Vec::new());
    match extension.to_str() {
        kind if kind == Some("json") || is_built_in_suite(path) => {
            for case in load_suite(path)?.calibration_cases().map(|case| case.case()) {
                tokens.extend(text.case(case).map_err(|error| format!("case {:?}: {error}", case.id)).at(path)?.0);
            }
        }
        Some("jsonl" | "ndjson") => {
            for (number, line) in
                (1..).zip(checkpoint::files::read_text(path)?.lines()).filter(|(_, line)| !line.trim().is_empty())
            {
                tokens.extend(line_tokens(text, line).map_err(|error| format!("line {number}: {error}")).at(path)?);
            }
        }
        _ => tokens = text.encode(&checkpoint::files::read_text(path)?)?,
    }
    Ok(tokens)
}

fn line_tokens(text: &Text, line: &str) -> Result<Vec<u32>> {
    match serde_json::from_str(line).map_err(|error| Error::Refused(error.to_string()))? {
        Line { text: None, messages: Some(messages), tools } => {
            text.encode(&text.render(&messages, tools.as_deref(), false)?)
        }
        Line { text: Some(plain), messages: None, .. } => text.encode(&format!("{plain}\n\n")),
        _ => Err(Error::Refused("it needs either \"messages\" or \"text\"".into())),
    }
}

/// The text's pieces with the chats dealt in between. A model whose template cannot show a chat reads it as JSON.
fn built_in_tokens(text: &Text) -> Result<Vec<u32>> {
    let (pieces, mut chats, mut tokens) =
        (Vec::from_iter(BUILT_IN_TEXT.split_inclusive("\n\n\n")), BUILT_IN_CHATS.lines(), Vec::new());
    for run in pieces.chunks((pieces.len() / BUILT_IN_CHATS.lines().count()).max(1)) {
        tokens.extend(text.encode(&run.concat())?);
        if let Some(chat) = chats.next() {
            tokens.extend(line_tokens(text, chat).or_else(|_| text.encode(chat))?);
        }
    }
    Ok(tokens)
}
