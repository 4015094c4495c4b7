//! The tokenizer and generation files that go with a model's weights.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use crate::container::Files;
use crate::error::At;
use crate::source::gguf_metadata;
use crate::{Error, Result, Source, arch, checkpoint};

pub(crate) const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const GENERATION_CONFIG: &str = "generation_config.json";
const TEMPLATE: &str = "chat_template.jinja";
const OTHER_TEXTS: [&str; 4] = ["special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"];

pub(crate) struct Companions {
    /// Text files by name, ready to be written, apart from the two configs below.
    pub texts: BTreeMap<&'static str, String>,
    pub tokenizer_config: Value,
    /// With every stop token.
    generation: Value,
    pub stop_tokens: Vec<u64>,
    /// The id of the tokenizer's own end token.
    pub eos: Option<u64>,
}

/// A special token's text, which configs give bare or inside an object.
pub(crate) fn special_token<'a>(config: &'a Value, key: &str) -> Option<&'a str> {
    config[key].as_str().or(config[key]["content"].as_str())
}

#[derive(serde::Deserialize)]
struct Vocabulary {
    #[serde(default)]
    added_tokens: Vec<Value>,
    model: VocabularyModel,
}

#[derive(serde::Deserialize)]
struct VocabularyModel {
    vocab: Value,
}

impl Companions {
    pub fn of(source: &Source) -> Result<Self> {
        let (path, mut texts) = (source.path(), BTreeMap::new());
        let (mut tokenizer_config, mut generation, eos) = match &source.trunk.store().files {
            Files::Gguf(gguf) => {
                let metadata = gguf_metadata(gguf, |_| true);
                let files = arch::tokenizer_from_gguf(&metadata).at(path)?;
                texts.insert(TOKENIZER, files.tokenizer.to_string());
                (
                    files.config,
                    arch::generation_config_from_gguf(&metadata),
                    metadata["tokenizer.ggml.eos_token_id"].as_u64(),
                )
            }
            Files::Safetensors(_) => {
                for name in [TOKENIZER, TEMPLATE].into_iter().chain(OTHER_TEXTS).filter(|name| path.join(name).exists())
                {
                    texts.insert(name, checkpoint::files::read_text(&path.join(name))?);
                }
                let object = |name: &str| {
                    let file =
                        path.join(name).exists().then(|| checkpoint::files::read_json::<Map<_, _>>(&path.join(name)));
                    file.transpose().map(|object| Value::from(object.unwrap_or_default()))
                };
                let missing = || {
                    Error::file(&path.join(TOKENIZER), "it is missing, and without it MLX would load a wrong tokenizer")
                };
                let known: Vocabulary =
                    checkpoint::files::parse_json(&path.join(TOKENIZER), texts.get(TOKENIZER).ok_or_else(missing)?)?;
                let (mut config, specials) = (object(TOKENIZER_CONFIG)?, object(OTHER_TEXTS[0])?);
                for (key, fallback) in [
                    ("chat_template", &object("chat_template.json")?),
                    ("eos_token", &specials),
                    ("bos_token", &specials),
                ] {
                    if config[key].is_null() && !fallback[key].is_null() {
                        config[key] = fallback[key].clone();
                    }
                }
                let id = |eos| {
                    known
                        .added_tokens
                        .iter()
                        .find(|t| t["content"] == eos)
                        .map_or(&known.model.vocab[eos], |t| &t["id"])
                        .as_u64()
                };
                let eos = special_token(&config, "eos_token").and_then(id);
                (config, object(GENERATION_CONFIG)?, eos)
            }
        };
        if let Some(fields) = tokenizer_config.as_object_mut() {
            // transformers saves where it loaded the tokenizer from.
            fields.retain(|key, _| !key.ends_with("name_or_path") && !key.ends_with("_file"));
        }
        // The file wins in current loaders, and older ones read only the field.
        match (texts.get(TEMPLATE), tokenizer_config["chat_template"].as_str()) {
            (Some(template), _) => tokenizer_config["chat_template"] = template.as_str().into(),
            (None, Some(template)) => drop(texts.insert(TEMPLATE, template.to_owned())),
            (None, None) => {}
        }
        let stop_tokens = arch::stop_tokens(&generation, &source.config, eos);
        if !stop_tokens.is_empty() {
            generation["eos_token_id"] = stop_tokens.clone().into();
        }
        Ok(Self { texts, tokenizer_config, generation, stop_tokens, eos })
    }

    pub fn write(self, staging: &checkpoint::Staging) -> Result<()> {
        let configs = [(TOKENIZER_CONFIG, self.tokenizer_config), (GENERATION_CONFIG, self.generation)];
        for (name, text) in self.texts.into_iter().chain(configs.map(|(name, config)| (name, format!("{config:#}\n"))))
        {
            staging.write(name, text.as_bytes())?;
        }
        Ok(())
    }
}
