//! A model's tokenizer and chat templates.

use serde_json::Value;
use tokenizers::{DecodeOptions, EncodeOptions};

use crate::chat::{Chat, Rendered, Renderer};
use crate::{Error, Result};

/// A cut in a text changes fewer than this many of the tokens before it.
const TOKENS_NEAR_A_CUT: usize = 1024;

/// Turns text and chats into a model's tokens.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    renderer: Renderer,
    bos: Option<u32>,
}

fn failed(error: tokenizers::Error) -> Error {
    Error::Tokenizer(error.to_string())
}

impl Tokenizer {
    /// Takes the text of a `tokenizer.json`, and a `tokenizer_config.json` whose `chat_template`, if any, is a text
    /// or a list of objects with a `name` and a `template`.
    ///
    /// # Errors
    /// If the tokenizer is malformed. A malformed template fails only when a chat needs it.
    pub fn new(json: &str, config: &Value) -> Result<Self> {
        let inner = tokenizers::from_str(json).map_err(failed)?;
        let mut tokenizer = Self { inner, renderer: Renderer::new(config), bos: None };
        let plain = tokenizer.encode("a")?;
        let marked = tokenizer.encode_with("a", true)?;
        tokenizer.bos = marked.first().copied().filter(|first| plain.first() != Some(first));
        Ok(tokenizer)
    }

    /// The token that the tokenizer puts before every text, if any.
    pub fn bos(&self) -> Option<u32> {
        self.bos
    }

    /// `tokens` with BOS before them, if the model has one and they do not start with it.
    pub fn with_bos(&self, mut tokens: Vec<u32>) -> Vec<u32> {
        if let Some(bos) = self.bos.filter(|bos| tokens.first() != Some(bos)) {
            tokens.insert(0, bos);
        }
        tokens
    }

    /// The tokens of `text`, with none added.
    ///
    /// # Errors
    /// If the tokenizer fails.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, false)
    }

    /// The first `count` tokens of `text`, without the work of tokenizing it to its end.
    pub(crate) fn encode_start(&self, text: &str, count: usize) -> Result<Vec<u32>> {
        let enough = count.saturating_add(TOKENS_NEAR_A_CUT);
        let mut end = enough.saturating_mul(8);
        loop {
            let mut tokens = self.encode(&text[..text.floor_char_boundary(end)])?;
            if tokens.len() >= enough || end >= text.len() {
                tokens.truncate(count);
                return Ok(tokens);
            }
            end *= 2;
        }
    }

    fn encode_with(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let options =
            EncodeOptions::default().with_add_special_tokens(add_special_tokens).without_padding().without_truncation();
        let encodings = self.inner.encode(text, &options).wait().map_err(failed)?;
        Ok(encodings.iter().flat_map(|encoding| encoding.ids()).copied().collect())
    }

    /// The text of some tokens, special ones included.
    ///
    /// # Errors
    /// If the tokenizer fails.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.inner.decode(tokens, &DecodeOptions::keep_specials()).map_err(failed)
    }

    /// A token as the vocabulary spells it.
    pub fn spelling(&self, token: u32) -> Option<String> {
        self.inner.id_to_token(token)
    }

    /// Renders a chat as transformers' `apply_chat_template` does. `open` adds the start of the assistant's turn.
    ///
    /// Where the template would fail on the chat as it stands or lose some of it, `content` that is null or a list of
    /// parts is given to it as text, and the arguments of tool calls as an object or as JSON text.
    ///
    /// # Errors
    /// If there is no template, it fails, or the crate was built without the feature `templates`.
    pub fn render(&self, chat: &Chat, open: bool) -> Result<Rendered> {
        self.renderer.render(chat, open)
    }
}
