//! The tokens that calibration runs on.

use std::collections::BTreeSet;
use std::path::Path;

use quantloom_text::{Chat, Consumed, Coverage, Omission, Reader, Request, Selection, WINDOW};

use super::identity::CalibrationText;
use super::saved::is_saved_calibration;
use crate::arch::{Model, Weights};
use crate::checkpoint::FileDigest;
use crate::error::At;
use crate::score::{is_built_in_suite, open_text, parse_suite, tokens_sha256};
use crate::source::{Source, Text, file_name, note_omissions};
use crate::{Error, Result, Runtime};

const BUILT_IN_NAME: &str = "the built-in text";
const BUILT_IN_TEXT: &str = include_str!("texts/calibration.txt");
const BUILT_IN_CHATS: &str = include_str!("texts/chats.jsonl");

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
    built_in_tokens: usize,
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
    /// The text is the built-in one, or a file: plain text, chats, or a suite (or `builtin`), of which only the
    /// calibration cases are read. A file that mostly repeats itself or has few distinct tokens is made up from the
    /// built-in text, with a note. For the default of `tokens`, see [`Recipe::tokens`](crate::Recipe::tokens).
    ///
    /// # Errors
    /// If the file is malformed or has under 32 tokens, or `tokens` is outside 32 to 2^24.
    pub fn leading(source: &Source, path: Option<&Path>, tokens: Option<usize>, runtime: &Runtime) -> Result<Self> {
        Self::new(source, path, tokens, Coverage::Leading, 0.0, runtime)
    }

    /// As [`leading`](Self::leading), but with windows from all over the text, up to eight of them held back, and
    /// `short_share` of the rest cut into windows of 32 for their many first tokens. A short or narrow text is made up
    /// too. A [`Recipe`](crate::Recipe) does this, with its [`short_share`](crate::plan::Tuning::short_share).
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
        Self::new(source, path, tokens, Coverage::Spread, short_share, runtime)
    }

    /// Exactly these windows, for a caller that has tokens of its own. `held_back` may be empty, and is what builds
    /// are then measured on. Nothing makes up for a poor choice.
    ///
    /// # Errors
    /// If there are under 32 or over 2^24 tokens, a window is empty or longer than 512, or a token is outside the
    /// vocabulary.
    pub fn of_windows(source: &Source, windows: Vec<Vec<u32>>, held_back: Vec<Vec<u32>>) -> Result<Self> {
        let name = "the caller's tokens";
        if windows.iter().chain(&held_back).any(|window| !(1..=WINDOW).contains(&window.len())) {
            return Err(Error::Refused(format!("a calibration window has 1 to {WINDOW} tokens")));
        }
        let tokens = windows.concat();
        check_count(tokens.len())?;
        check_tokens(&[tokens, held_back.concat()].concat(), source, name.as_ref())?;
        let file = FileDigest::of_stream(name, serde_json::json!(windows).to_string().as_bytes()).at(name.as_ref())?;
        Ok(Self { name: name.into(), file: Some(file), windows, held_back, built_in_tokens: 0 })
    }

    pub(crate) fn identity(&self) -> CalibrationText {
        CalibrationText {
            file: self.file.clone(),
            tokens: self.tokens(),
            built_in_tokens: if self.file.is_some() { self.built_in_tokens } else { 0 },
            tokens_sha256: tokens_sha256(&self.windows),
        }
    }

    /// The number of tokens that statistics are gathered on.
    pub fn tokens(&self) -> usize {
        self.windows.iter().map(Vec::len).sum()
    }

    fn new(
        source: &Source,
        path: Option<&Path>,
        tokens: Option<usize>,
        coverage: Coverage,
        short_share: f32,
        runtime: &Runtime,
    ) -> Result<Self> {
        let wanted = tokens.unwrap_or(default_tokens(source.model()));
        check_count(wanted)?;
        let request = Request { tokens: wanted, coverage, short_share };
        let text = Text::of(source)?;
        let built_in = BuiltIn::new(&text)?;
        let name = path.map_or(BUILT_IN_NAME.into(), file_name);

        let mut file = None;
        let (selection, found) = match path {
            Some(path) if is_saved_calibration(path) => {
                return Err(Error::file(path, "it is a saved calibration, and no text"));
            }
            Some(path) => {
                let mut reader = open_text(path)?;
                let own = file_tokens(&text, &mut reader, path, &request, runtime)?;
                file = Some(digest(path, reader.consumed())?);
                check_tokens(&own, source, path)?;
                let selection = Selection::of(&text.tokenizer, &own, &built_in.tokens, &request).at(path)?;
                let found = own.len() - selection.repeats + selection.general_tokens;
                (selection, found)
            }
            None => (Selection::of_general(&text.tokenizer, &built_in.tokens, &request), built_in.tokens.len()),
        };
        if selection.general_tokens > 0 {
            check_tokens(&built_in.tokens, source, source.path())?;
            built_in.note(runtime);
        }
        note_changes(&name, &selection, runtime);
        let advised = tokens.unwrap_or(advised_tokens(source.model()));
        if found < advised && selection.weakness.is_none() {
            runtime.note(format!(
                "{name}: only {found} of the {advised} calibration tokens wanted are there; more text would do better"
            ));
        }

        let Selection { windows, held_back, general_tokens, .. } = selection;
        Ok(Self { name, file, windows, held_back, built_in_tokens: general_tokens })
    }
}

fn file_tokens(
    text: &Text,
    reader: &mut Reader,
    path: &Path,
    request: &Request,
    runtime: &Runtime,
) -> Result<Vec<u32>> {
    if !reader.is_suite() {
        let excerpt = text.excerpt(reader, path, request.coverage, request.tokens, runtime)?;
        // Past the leading windows, tokens are needed only to take the place of repeats.
        let count = if request.coverage == Coverage::Leading { 8 * request.tokens } else { usize::MAX };
        return excerpt.tokens(&text.tokenizer, count).at(path);
    }
    let mut tokens = Vec::new();
    let mut omissions = BTreeSet::new();
    for case in parse_suite(reader, path, runtime)?.calibration_cases() {
        let encoded = text.case(case.case()).at(path)?;
        tokens.extend(encoded.tokens);
        omissions.extend(encoded.omissions);
    }
    note_omissions(&file_name(path), &omissions, runtime);
    Ok(tokens)
}

fn check_count(tokens: usize) -> Result<()> {
    let is_within = (MIN_TOKENS..=MAX_TOKENS).contains(&tokens);
    is_within
        .ok_or_else(|| Error::Refused(format!("calibration takes {MIN_TOKENS} to {MAX_TOKENS} tokens, not {tokens}")))
}

fn check_tokens(tokens: &[u32], source: &Source, path: &Path) -> Result<()> {
    if tokens.len() < MIN_TOKENS {
        return Err(Error::file(path, format!("it has {} tokens, and calibration needs {MIN_TOKENS}", tokens.len())));
    }
    let vocabulary = source.model().vocabulary;
    match tokens.iter().find(|&&token| token as usize >= vocabulary) {
        Some(token) => Err(Error::file(path, format!("token {token} is outside the vocabulary of {vocabulary}"))),
        None => Ok(()),
    }
}

fn note_changes(name: &str, selection: &Selection, runtime: &Runtime) {
    if selection.repeats > 0 {
        runtime.note(format!("{name}: {} tokens repeat earlier passages, and were dropped", selection.repeats));
    }
    if let Some(weakness) = selection.weakness {
        let added = selection.general_tokens;
        runtime.note(format!("{name}: {weakness} to calibrate on alone, so {added} tokens come from {BUILT_IN_NAME}"));
    }
}

/// A pipe cannot be read again, so it is known by what came out of it.
fn digest(path: &Path, consumed: Consumed) -> Result<FileDigest> {
    if path.is_file() && !consumed.is_whole {
        return Ok(FileDigest::of(path)?);
    }
    let name = if is_built_in_suite(path) { "builtin suite".into() } else { file_name(path) };
    Ok(FileDigest { name, bytes: consumed.bytes, sha256: consumed.sha256 })
}

/// The built-in text's pieces, with the built-in chats dealt in between.
#[derive(Default)]
struct BuiltIn {
    tokens: Vec<u32>,
    omissions: BTreeSet<Omission>,
    /// Why each chat that the template refused was refused.
    refusals: Vec<String>,
}

impl BuiltIn {
    fn new(text: &Text) -> Result<Self> {
        let mut built_in = Self::default();
        let pieces: Vec<_> = BUILT_IN_TEXT.split_inclusive("\n\n\n").collect();
        let mut chats = BUILT_IN_CHATS.lines();
        for run in pieces.chunks((pieces.len() / BUILT_IN_CHATS.lines().count()).max(1)) {
            built_in.tokens.extend(text.encode(&run.concat())?);
            if let Some(line) = chats.next() {
                let chat = serde_json::from_str(line).expect("the built-in chats are well formed");
                let shown = built_in.show(text, &chat);
                built_in.tokens.extend(text.encode(&shown)?);
            }
        }
        Ok(built_in)
    }

    /// A chat through the model's template or, where that cannot be, what is said in it as paragraphs.
    fn show(&mut self, text: &Text, chat: &Chat) -> String {
        match text.tokenizer.render(chat, false) {
            Ok(rendered) => {
                self.omissions.extend(rendered.omissions);
                return rendered.text;
            }
            Err(quantloom_text::Error::NoTemplate) => {}
            Err(error) => self.refusals.push(error.to_string()),
        }
        let spoken = chat.messages.iter().filter(|message| message["role"] != "tool");
        let said = spoken.filter_map(|message| message["content"].as_str()).filter(|said| !said.is_empty());
        said.flat_map(|said| [said, "\n\n"]).collect()
    }

    fn note(&self, runtime: &Runtime) {
        note_omissions(BUILT_IN_NAME, &self.omissions, runtime);
        if let Some(cause) = self.refusals.first() {
            runtime.note(format!("{BUILT_IN_NAME}: {} of its chats are read as prose: {cause}", self.refusals.len()));
        }
    }
}
