//! The keys of tokenizer_config.json that say how to load the tokenizer.

use serde_json::Value;

use super::files::CONFIG;
use crate::tokenizer::classes::Class;
use crate::tokenizer::tokenization::TokenizerError;

pub(super) const CLASS: &str = "tokenizer_class";

/// Keys that change tokens or prompts in ways that are not reproduced, with what each does.
const REFUSED: [(&str, &str); 7] = [
    ("fast_tokenizer_files", "picks another tokenizer file for each release of transformers"),
    ("init_inputs", "gives the tokenizer's class other arguments"),
    ("vocab", "replaces the vocabulary"),
    ("merges", "replaces the merges"),
    ("post_processor", "replaces the tokens that are put around a text"),
    ("gguf_file", "takes the tokenizer from a GGUF"),
    ("chat_template_type", "has mlx-lm write prompts with Python code"),
];

pub(super) fn check(config: &Value) -> Result<(), TokenizerError> {
    let is_set = |value: &Value| !value.is_null() && value.as_array().is_none_or(|list| !list.is_empty());
    match REFUSED.iter().find(|(key, _)| is_set(&config[key])) {
        Some((key, effect)) => {
            let cause =
                format!("field {key:?} {effect}, which is not supported; remove it if the other files are right");
            Err(TokenizerError::new(CONFIG, cause))
        }
        None => Ok(()),
    }
}

/// What decides the class that transformers' `AutoTokenizer` picks.
pub(super) struct Choice<'a> {
    pub model_type: &'a str,
    pub name: Option<String>,
    /// Whether the folder offers code of its own. Unless that is trusted, the named class is used.
    own_code: bool,
    /// The text of tokenizer.json.
    definition: Option<&'a str>,
}

impl<'a> Choice<'a> {
    pub fn new(model: &'a Value, config: &Value, definition: Option<&'a str>) -> Self {
        let name = [config, model].into_iter().find_map(|file| file[CLASS].as_str().filter(|name| !name.is_empty()));
        Self {
            model_type: model["model_type"].as_str().unwrap_or_default(),
            name: name.map(str::to_owned),
            own_code: config["auto_map"].is_array() || !config["auto_map"]["AutoTokenizer"].is_null(),
            definition,
        }
    }

    /// A build always has a tokenizer.json and a named class, and never code of its own or a `_text` model type.
    pub fn in_build(self, class: Class) -> Self {
        Self {
            model_type: self.model_type.trim_end_matches("_text"),
            name: self.name.or(Some(class.name().to_owned())),
            own_code: false,
            definition: self.definition.or(Some("")),
        }
    }

    pub fn class(&self) -> Result<Class, TokenizerError> {
        let imposed = Class::imposed_on(self.model_type).filter(|_| !self.own_code);
        let named = self.name.as_deref().and_then(Class::named);
        let is_byte_level = || self.definition.is_some_and(|text| text.contains("\"ByteLevel\""));
        let cause = match (imposed, named, &self.name) {
            // The generic class cannot read vocab.json, which leaves the named one.
            (Some(Class::Generic), Some(class), _) if self.definition.is_none() => return Ok(class),
            (Some(class), ..) => return Ok(class),
            (_, Some(Class::Llama), _) if !self.own_code && is_byte_level() => return Ok(Class::Generic),
            (_, Some(class), _) => return Ok(class),
            _ if self.own_code => "field \"auto_map\" names the model's own tokenizer code, which is never run".into(),
            (_, _, None) => return Ok(Class::usual_for(self.model_type)),
            (_, _, Some(name)) => format!("field {CLASS:?} is {name:?}, whose way of cutting text is not known"),
        };
        let generic = Class::Generic.name();
        let way_out = format!("if tokenizer.json alone gives the right tokens, set {CLASS:?} to {generic:?}");
        Err(TokenizerError::new(CONFIG, format!("{cause}; {way_out}")))
    }
}

/// Drops what points outside a build: code that it does not get, and the paths that transformers saves.
pub(super) fn drop_references(config: &mut Value) {
    if let Some(fields) = config.as_object_mut() {
        fields.retain(|key, _| key != "auto_map" && !key.ends_with("name_or_path") && !key.ends_with("_file"));
    }
}
