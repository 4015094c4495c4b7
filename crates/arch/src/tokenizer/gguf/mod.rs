//! Rebuilds a byte-level BPE tokenizer from GGUF metadata, so that it gives llama.cpp's tokens.

mod prompts;
mod rules;
mod vocabulary;

use serde_json::{Value, json};

use self::rules::Rule;
use self::vocabulary::Vocabulary;
use super::classes::{self, Class};
use super::definition::Definition;
use super::steps::{Pipeline, surround};
use super::stops;
use super::templates::Templates;
use super::tokenization::Tokenization;
use crate::fields::Fields;
use crate::{Error, architectures};

const PREFIX: &str = "tokenizer.ggml.";
const WAY_OUT: &str = "so convert from safetensors";

/// The contents of a checkpoint's tokenizer files.
#[derive(Clone, Debug)]
pub struct TokenizerFiles {
    /// tokenizer.json.
    pub tokenizer: Value,
    /// tokenizer_config.json, with the chat template if there is one.
    pub config: Value,
}

impl Tokenization {
    /// Reads a GGUF's metadata, given as a JSON object, as llama.cpp does.
    ///
    /// # Errors
    /// [`Error::Field`] if the tokenizer is not byte-level BPE, its splitting rule is unknown, or its lists are malformed.
    pub fn from_gguf(metadata: &Value) -> Result<Self, Error> {
        let keys = Fields::prefixed(metadata, PREFIX);
        let model_type = architectures::by_gguf_name(metadata).map_or("", |architecture| architecture.model_type);
        let rule = rule(keys)?;
        let mut vocabulary = Vocabulary::read(keys)?;
        let first = token_around(keys, &vocabulary, "bos", rule.adds_bos)?;
        let last = token_around(keys, &vocabulary, "eos", false)?;

        let mut config = json!({"clean_up_tokenization_spaces": false});
        config["add_bos_token"] = first.is_some().into();
        config["add_eos_token"] = last.is_some().into();
        let mut templates = prompts::read(metadata)?;
        if let Some(bos) = first.filter(|_| !templates.0.is_empty()) {
            // A prompt can give the token only by its text.
            vocabulary.make_whole(bos);
            templates.0.values_mut().for_each(|template| prompts::start_with(template, vocabulary.text(bos)));
        }
        name_special_tokens(&vocabulary, &mut config, &mut templates);
        let files = templates.store(&mut config);

        // Qwen3.5's tokenizer normalizes in every MLX loader, and older files do not say that it does.
        let nfc = keys.flag_or("normalizer.nfc", Class::imposed_on(model_type) == Some(Class::Qwen35))?;
        let mut pipeline = Pipeline::byte_level(rule.patterns, nfc, false);
        pipeline.model.ignore_merges = rule.ignore_merges;
        classes::take_as_written(&mut config, model_type, Some(&pipeline));

        let with_text = |id| (vocabulary.text(id), id as u64);
        let mut definition = Definition::new(vocabulary.to_json()?.into(), vocabulary.merges_to_json()?);
        definition.set_pipeline(pipeline);
        definition.set_post_processor(surround(first.map(with_text), last.map(with_text)));
        definition.added = vocabulary.added_tokens();
        strip_as_phi3(metadata, &mut definition);
        Ok(Self {
            definition: definition.to_text(),
            config,
            generation: generation_config(metadata, &vocabulary),
            eos: vocabulary.stated("eos").map(|id| id as u64),
            stop_tokens: vocabulary.endings,
            files,
        })
    }
}

fn rule(keys: Fields) -> Result<&'static Rule, Error> {
    let model = keys.text("model")?;
    if model != "gpt2" {
        let kind = if model == "llama" { " (SentencePiece)" } else { "" };
        return Err(keys.unsupported("model", format!("is {model:?}{kind}; only \"gpt2\" can be rebuilt, {WAY_OUT}")));
    }
    const PREPEND: &str = "metaspace.prepend_scheme";
    let plain = keys.get(PREPEND).is_none_or(|scheme| scheme == "never");
    keys.support_only_if(plain, PREPEND, &format!("is for SentencePiece, which cannot be rebuilt, {WAY_OUT}"))?;

    let stated = keys.get("pre").is_some_and(|name| name != "");
    let name = if stated { keys.text("pre")? } else { "default" };
    let unknown =
        || keys.unsupported("pre", format!("names the splitting rule {name:?}, which is not known, {WAY_OUT}"));
    Rule::named(name).ok_or_else(unknown)
}

/// The token of this role, if the tokenizer puts it before or after every text.
fn token_around(keys: Fields, vocabulary: &Vocabulary, role: &str, default: bool) -> Result<Option<usize>, Error> {
    if !keys.flag_or(&format!("add_{role}_token"), default)? {
        return Ok(None);
    }
    let missing = "is missing or past the last token, though the tokenizer adds that token";
    vocabulary.stated(role).map(Some).ok_or_else(|| keys.error(&format!("{role}_token_id"), missing))
}

/// transformers finds any token that the config names whole in a text, so an ordinary one is told to templates alone.
fn name_special_tokens(vocabulary: &Vocabulary, config: &mut Value, templates: &mut Templates) {
    for (role, field) in
        [("bos", "bos_token"), ("eos", "eos_token"), ("padding", "pad_token"), ("unknown", "unk_token")]
    {
        let Some(id) = vocabulary.stated(role) else { continue };
        if vocabulary.is_whole(id) {
            config[field] = vocabulary.text(id).into();
        } else {
            templates.0.values_mut().for_each(|template| prompts::define(template, field, vocabulary.text(id)));
        }
    }
}

/// llama.cpp drops the white space after most special tokens of any model that has Phi-3 in its name.
fn strip_as_phi3(metadata: &Value, definition: &mut Definition) {
    let name = metadata["general.name"].as_str().unwrap_or_default().to_ascii_lowercase();
    if name.contains("phi-3") || name.contains("phi3") {
        for token in definition.added.values_mut() {
            token.rstrip = !["<unk>", "<s>", "<|endoftext|>"].contains(&token.content.as_str());
        }
    }
}

fn generation_config(metadata: &Value, vocabulary: &Vocabulary) -> Value {
    let mut config = json!({});
    if !vocabulary.endings.is_empty() {
        config[stops::FIELD] = json!(vocabulary.endings);
    }
    for (role, field) in [("bos", "bos_token_id"), ("padding", "pad_token_id")] {
        if let Some(id) = vocabulary.stated(role) {
            config[field] = id.into();
        }
    }
    let copied = [
        ("general.sampling.temp", "temperature"),
        ("general.sampling.top_k", "top_k"),
        ("general.sampling.top_p", "top_p"),
        ("general.sampling.min_p", "min_p"),
        ("general.sampling.penalty_repeat", "repetition_penalty"),
        ("tokenizer.ggml.suppress_tokens", "suppress_tokens"),
    ];
    for (key, field) in copied {
        if let Some(value) = metadata.get(key) {
            config[field] = value.clone();
        }
    }
    if ["temperature", "top_k", "top_p", "min_p"].iter().any(|field| config.get(field).is_some()) {
        config["do_sample"] = true.into();
    }
    config
}

/// Rebuilds tokenizer.json and tokenizer_config.json from a GGUF's metadata, given as a JSON object.
///
/// # Errors
/// As [`Tokenization::from_gguf`].
pub fn tokenizer_from_gguf(metadata: &Value) -> Result<TokenizerFiles, Error> {
    let Tokenization { definition, config, .. } = Tokenization::from_gguf(metadata)?;
    let tokenizer = serde_json::from_str(&definition).map_err(|error| Error::Store(error.into()))?;
    Ok(TokenizerFiles { tokenizer, config })
}

/// Rebuilds generation_config.json from a GGUF's metadata, with every token that ends a turn or a text. It is empty if
/// the list of tokens is malformed.
pub fn generation_config_from_gguf(metadata: &Value) -> Value {
    let vocabulary = Vocabulary::read(Fields::prefixed(metadata, PREFIX));
    vocabulary.map_or(json!({}), |vocabulary| generation_config(metadata, &vocabulary))
}
