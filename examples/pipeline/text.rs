//! Turns text, chats and suite cases into a model's tokens.

use std::path::PathBuf;

use serde_json::{Value, json};
use tokenizers::{EncodeOptions, Override, Tokenizer};

use crate::arch::Weights;
use crate::companions::{Companions, TOKENIZER, special_token};
use crate::error::At;
use crate::metrics::{Case, Prompt, Target};
use crate::{Error, Result, Source, chat};

/// A model's tokenizer and chat template.
pub struct Text {
    path: PathBuf,
    tokenizer: Tokenizer,
    config: Value,
    eos: Option<u32>,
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
        let tokenizer = tokenizers::from_str(&companions.texts[TOKENIZER])
            .map_err(|error| format!("tokenizer: {error}"))
            .at(&path)?;
        let eos = companions.eos.or(companions.stop_tokens.first().copied()).and_then(|id| id.try_into().ok());
        Ok(Self { path, tokenizer, config: companions.tokenizer_config, eos })
    }

    /// The tokens of `text`, with none added.
    ///
    /// # Errors
    /// If the tokenizer fails.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, false)
    }

    /// At least the first `count` tokens of `text`, if it has them, without reading on to its end.
    pub(crate) fn encode_start(&self, text: &str, count: usize) -> Result<Vec<u32>> {
        // A cut changes only the tokens just before it.
        let wanted = count.saturating_add(1024);
        let mut end = wanted.saturating_mul(8);
        loop {
            let tokens = self.encode(&text[..text.floor_char_boundary(end)])?;
            if tokens.len() >= wanted || end >= text.len() {
                return Ok(tokens);
            }
            end *= 4;
        }
    }

    fn encode_with(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let mut options = EncodeOptions::default();
        (options.add_special_tokens, options.padding, options.truncation) =
            (add_special_tokens, Override::Off, Override::Off);
        let encodings = self.tokenizer.encode(text, &options).wait().at(&self.path)?;
        Ok(encodings.iter().flat_map(|encoding| encoding.ids()).copied().collect())
    }

    /// The token that the tokenizer puts before every text, if any.
    pub(crate) fn bos(&self) -> Result<Option<u32>> {
        let (plain, marked) = (self.encode("a")?, self.encode_with("a", true)?);
        Ok(marked.first().copied().filter(|first| plain.first() != Some(first)))
    }

    fn template(&self, tools: bool) -> Option<&str> {
        let template = &self.config["chat_template"];
        let named = |name: &str| template.as_array()?.iter().find(|entry| entry["name"] == name)?["template"].as_str();
        template.as_str().or(named("tool_use").filter(|_| tools)).or(named("default"))
    }

    /// Renders messages through the model's template. `open` adds the start of the assistant's turn.
    ///
    /// # Errors
    /// If there is no template, or it fails.
    pub fn render(&self, messages: &[Value], tools: Option<&[Value]>, open: bool) -> Result<String> {
        let template =
            self.template(tools.is_some()).ok_or_else(|| Error::file(&self.path, "the model has no chat template"))?;
        let mut variables =
            json!({"messages": messages, "tools": tools, "documents": null, "add_generation_prompt": open});
        // Templates compare roles exactly, and would pass a typed "User" through as some other speaker.
        for (index, role) in messages.iter().enumerate().filter_map(|(index, m)| Some((index, m["role"].as_str()?))) {
            variables["messages"][index]["role"] = role.trim().to_lowercase().into();
        }
        for key in ["bos_token", "eos_token", "pad_token", "unk_token"] {
            special_token(&self.config, key).inspect(|&token| variables[key] = token.into());
        }
        chat::render(template, &variables).map_err(|error| format!("chat template: {error}")).at(&self.path)
    }

    /// A case's tokens, with the end token after its target, and how many of them are the prompt.
    pub(crate) fn case(&self, case: &Case) -> Result<(Vec<u32>, usize)> {
        let mut tokens = match &case.prompt {
            Prompt::Text(text) => Vec::from_iter(self.bos()?.into_iter().chain(self.encode(text)?)),
            Prompt::Chat { messages, tools } => self.encode(&self.render(messages, tools.as_deref(), true)?)?,
            Prompt::Tokens(tokens) => tokens.clone(),
        };
        let prompt = tokens.len();
        match &case.target {
            Target::Text(text) => tokens.extend(self.encode(text)?),
            Target::Tokens(target) => tokens.extend(target),
        }
        tokens.push(self.eos.ok_or_else(|| Error::file(&self.path, "the model names no end-of-sequence token"))?);
        if prompt == 0 { Err(Error::Refused("its prompt has no tokens".into())) } else { Ok((tokens, prompt)) }
    }

    /// The text of some tokens, special ones included.
    pub(crate) fn decode(&self, tokens: &[u32]) -> Result<String> {
        let mut options = tokenizers::DecodeOptions::default();
        options.skip_special_tokens = false;
        self.tokenizer.decode(tokens, &options).at(&self.path)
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
            if let (Some(ours), Some(theirs)) = (self.tokenizer.id_to_token(id), other.tokenizer.id_to_token(id))
                && ours != theirs
            {
                return Err(differs(format!("token {id} is {theirs:?}, not {ours:?}")));
            }
        }
        if self.encode(sample)? == other.encode(sample)? {
            Ok(())
        } else {
            Err(differs("it cuts the text differently".into()))
        }
    }
}
