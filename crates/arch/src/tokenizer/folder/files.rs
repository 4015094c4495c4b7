//! The files of a folder that bear on tokens.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use crate::tokenizer::templates::{self, Templates};
use crate::tokenizer::tokenization::{InFile, Tokenization, TokenizerError};

pub(super) const DEFINITION: &str = Tokenization::DEFINITION_FILE;
pub(super) const CONFIG: &str = Tokenization::CONFIG_FILE;
pub(super) const GENERATION: &str = Tokenization::GENERATION_FILE;
pub(super) const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub(super) const ADDED_TOKENS: &str = "added_tokens.json";
pub(super) const VOCABULARY: &str = "vocab.json";
pub(super) const MERGES: &str = "merges.txt";
/// A multimodal model's processor reads its template from here.
const PROCESSOR_TEMPLATE: &str = "chat_template.json";

/// Those that a build gets as they are.
pub(super) const COPIED: [&str; 4] = [SPECIAL_TOKENS, ADDED_TOKENS, VOCABULARY, MERGES];

pub(super) fn is_read(path: &str) -> bool {
    [DEFINITION, CONFIG, GENERATION, PROCESSOR_TEMPLATE].contains(&path)
        || COPIED.contains(&path)
        || templates::name_of(path).is_some()
}

/// Texts by path.
pub(super) struct Files(pub BTreeMap<String, String>);

impl Files {
    pub fn text(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// The JSON object in a file, or an empty one if there is no such file.
    pub fn object(&self, name: &'static str) -> Result<Map<String, Value>, TokenizerError> {
        serde_json::from_str(self.text(name).unwrap_or("{}")).in_file(name)
    }

    /// Any template in a file of its own hides all of those in the config.
    pub fn templates(&self, config: &Value) -> Result<Templates, TokenizerError> {
        let mut found = Templates::default();
        // In reverse, so that a `default.jinja` among the additional ones wins.
        for (path, template) in self.0.iter().rev() {
            found.0.extend(templates::name_of(path).map(|name| (name.to_owned(), template.clone())));
        }
        if found.0.is_empty() {
            found = Templates::from_field(config).in_file(CONFIG)?;
        }
        if found.0.is_empty() {
            found = Templates::from_field(&self.object(PROCESSOR_TEMPLATE)?.into()).in_file(PROCESSOR_TEMPLATE)?;
        }
        Ok(found)
    }
}
