//! What a source says about tokens, and the files that say the same in a build.

use std::collections::BTreeMap;

use serde_json::Value;

/// A model's tokenizer, chat templates and stop tokens, as its own runtime reads them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tokenization {
    /// A tokenizer.json that gives the runtime's ids with no other file.
    pub definition: String,
    /// The build's tokenizer_config.json. It names every special token, and its `chat_template` is a string or a list
    /// of `name` and `template`.
    pub config: Value,
    /// The build's generation_config.json.
    pub generation: Value,
    /// Every token that ends a turn or a text.
    pub stop_tokens: Vec<u64>,
    /// The id of the tokenizer's own end token.
    pub eos: Option<u64>,
    /// The build's other files, by path. Unless tokenizer.json is among them, the build's is `definition`.
    pub files: BTreeMap<String, String>,
}

impl Tokenization {
    /// The name of the file that defines a tokenizer.
    pub const DEFINITION_FILE: &str = "tokenizer.json";
    /// The name of the file that `config` is for.
    pub const CONFIG_FILE: &str = "tokenizer_config.json";
    /// The name of the file that `generation` is for.
    pub const GENERATION_FILE: &str = "generation_config.json";
    /// The folder that holds chat templates other than the default one.
    pub const TEMPLATE_FOLDER: &str = "additional_chat_templates";
}

/// Why a folder's tokenizer could not be read.
#[derive(Debug, thiserror::Error)]
#[error("{file}: {cause}")]
#[non_exhaustive]
pub struct TokenizerError {
    /// The file's path inside the folder.
    pub file: &'static str,
    /// What is wrong with it.
    pub cause: String,
}

impl TokenizerError {
    pub(super) fn new(file: &'static str, cause: impl ToString) -> Self {
        Self { file, cause: cause.to_string() }
    }
}

/// Names the file in an error that does not.
pub(super) trait InFile<T> {
    fn in_file(self, file: &'static str) -> Result<T, TokenizerError>;
}

impl<T, E: ToString> InFile<T> for Result<T, E> {
    fn in_file(self, file: &'static str) -> Result<T, TokenizerError> {
        self.map_err(|cause| TokenizerError::new(file, cause))
    }
}

/// The text of a special token such as `eos_token`, which tokenizer configs give bare or inside an object.
pub fn special_token<'a>(config: &'a Value, key: &str) -> Option<&'a str> {
    config[key].as_str().or(config[key]["content"].as_str())
}
