//! Tokens that are found whole in a text, before it is split into words.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Value, json};

use crate::Error;
use crate::fields::Fields;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct AddedToken {
    pub content: String,
    pub single_word: bool,
    pub lstrip: bool,
    pub rstrip: bool,
    /// Whether it is looked for after the normalizer has run.
    pub normalized: bool,
    pub special: bool,
}

impl AddedToken {
    pub fn special(content: &str) -> Self {
        Self { content: content.to_owned(), special: true, ..Self::default() }
    }

    /// From an object with `content` and any flags. `special` is that flag's default.
    pub fn read(token: &Value, special: bool) -> Result<Self, Error> {
        let fields = Fields::new(token);
        let special = fields.flag_or("special", special)?;
        Ok(Self {
            content: fields.text("content")?.to_owned(),
            single_word: fields.flag_or("single_word", false)?,
            lstrip: fields.flag_or("lstrip", false)?,
            rstrip: fields.flag_or("rstrip", false)?,
            normalized: fields.flag_or("normalized", !special)?,
            special,
        })
    }

    pub fn to_json(&self) -> Value {
        let Self { content, single_word, lstrip, rstrip, normalized, special } = self;
        json!({
            "content": content, "single_word": single_word, "lstrip": lstrip, "rstrip": rstrip,
            "normalized": normalized, "special": special,
        })
    }
}

/// Added tokens, numbered as the `tokenizers` library numbers them: it heeds no id that a file states.
#[derive(Clone)]
pub(super) struct Numbering<'a> {
    vocabulary: &'a HashMap<String, u64>,
    ids: HashMap<String, u64>,
    pub tokens: BTreeMap<u64, AddedToken>,
}

impl<'a> Numbering<'a> {
    pub fn new(vocabulary: &'a HashMap<String, u64>) -> Self {
        Self { vocabulary, ids: HashMap::new(), tokens: BTreeMap::new() }
    }

    pub fn is_added(&self, content: &str) -> bool {
        self.ids.contains_key(content)
    }

    pub fn id(&self, content: &str) -> Option<u64> {
        self.ids.get(content).or(self.vocabulary.get(content)).copied()
    }

    /// Whether this has each of `other`'s added tokens, under the same id.
    pub fn covers(&self, other: &Self) -> bool {
        other.ids.iter().all(|(content, id)| self.ids.get(content) == Some(id))
    }

    /// A known token keeps its id and takes the new flags. Any other gets the next id.
    pub fn add(&mut self, token: AddedToken) {
        if token.content.is_empty() {
            return;
        }
        let after_added = self.tokens.last_key_value().map_or(0, |(id, _)| id.saturating_add(1));
        let id = self.id(&token.content).unwrap_or(after_added.max(self.vocabulary.len() as u64));
        self.ids.insert(token.content.clone(), id);
        self.tokens.insert(id, token);
    }
}
