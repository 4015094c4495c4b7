//! Rebuilds a byte-level BPE tokenizer from GGUF metadata.

use serde_json::{Map, Value, json};

use crate::Error;
use crate::fields::Fields;

/// The contents of a checkpoint's tokenizer files.
#[derive(Clone, Debug)]
pub struct TokenizerFiles {
    /// tokenizer.json.
    pub tokenizer: Value,
    /// tokenizer_config.json, with the chat template if there is one.
    pub config: Value,
}

const CONTROL: u64 = 3;
const USER_DEFINED: u64 = 4;
const FILLER: u64 = 5;

fn byte_level(use_regex: bool) -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": use_regex})
}

/// GPT-4's way to split, with `letters` as the classes that make a word and `digits` as the length of a number.
fn split(letters: &str, digits: &str) -> Value {
    let word = if letters == r"\p{L}" { letters.to_owned() } else { format!("[{letters}]") };
    let pattern = format!(
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{word}+|\p{{N}}{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    );
    let split = json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    json!({"type": "Sequence", "pretokenizers": [split, byte_level(false)]})
}

/// Rebuilds tokenizer.json and tokenizer_config.json from a GGUF's metadata, given as a JSON object.
///
/// # Errors
/// [`Error::Field`] if the tokenizer is not byte-level BPE, its splitting rule is unknown, or its lists are malformed.
pub fn tokenizer_from_gguf(metadata: &Value) -> Result<TokenizerFiles, Error> {
    let keys = Fields::prefixed(metadata, "tokenizer.ggml.");
    let (model, pre) = (keys.text("model")?, keys.text("pre").unwrap_or("default"));
    if model != "gpt2" {
        return Err(
            keys.error("model", format!("is {model:?}; only \"gpt2\" can be rebuilt, so convert from safetensors"))
        );
    }
    let pre_tokenizer = match pre {
        "qwen35" => split(r"\p{L}\p{M}", ""),
        "qwen2" => split(r"\p{L}", ""),
        "llama-bpe" => split(r"\p{L}", "{1,3}"),
        "smollm" => {
            json!({"type": "Sequence", "pretokenizers": [{"type": "Digits", "individual_digits": true}, byte_level(true)]})
        }
        "refact" | "gpt-2" => byte_level(true),
        _ => return Err(keys.error("pre", format!("names the splitting rule {pre:?}, which is not known"))),
    };
    let (tokens, kinds, merges) = (keys.list("tokens")?, keys.list("token_type")?, keys.list("merges")?);
    keys.require(kinds.len() == tokens.len(), "token_type", "must have one entry per token")?;
    let (mut vocabulary, mut added) = (Map::new(), Vec::new());
    for (id, (token, kind)) in tokens.iter().zip(kinds).enumerate().filter(|(_, (_, kind))| **kind != FILLER) {
        let text = token.as_str().ok_or_else(|| keys.error("tokens", format!("has no string at index {id}")))?;
        vocabulary.entry(text).or_insert(id.into());
        if *kind == CONTROL || *kind == USER_DEFINED {
            added.push(json!({
                "id": id, "content": text, "single_word": false, "lstrip": false, "rstrip": false,
                "normalized": false, "special": *kind == CONTROL,
            }));
        }
    }
    let pair = |merge: &Value| merge.as_str().is_some_and(|merge| merge.split(' ').count() == 2);
    keys.require(merges.iter().all(pair), "merges", "must hold two parts and one space in each entry")?;

    let mut config = json!({"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": false});
    for (key, field) in [("bos", "bos_token"), ("eos", "eos_token"), ("padding", "pad_token"), ("unknown", "unk_token")]
    {
        let key = format!("{key}_token_id");
        if keys.get(&key).is_some() {
            config[field] =
                tokens.get(keys.count(&key)?).ok_or_else(|| keys.error(&key, "is past the last token"))?.clone();
        }
    }
    if let Some(template) = metadata.get("tokenizer.chat_template") {
        config["chat_template"] = template.clone();
    }
    let add_bos = keys.flag_or("add_bos_token", pre == "llama-bpe")?;
    config["add_bos_token"] = add_bos.into();
    let post_processor = match (add_bos, config["bos_token"].as_str()) {
        (false, _) => Value::Null,
        (true, Some(bos)) => prepend(bos, keys.count("bos_token_id")?),
        (true, None) => return Err(keys.error("bos_token_id", "is missing, though the tokenizer adds that token")),
    };
    let nfc = keys.flag_or("normalizer.nfc", pre.starts_with("qwen"))?;
    let mut tokenizer = json!({
        "version": "1.0", "truncation": null, "padding": null, "added_tokens": added,
        "normalizer": nfc.then(|| json!({"type": "NFC"})),
        "pre_tokenizer": pre_tokenizer, "post_processor": post_processor, "decoder": byte_level(true),
        "model": {
            "type": "BPE", "dropout": null, "unk_token": null, "continuing_subword_prefix": null,
            "end_of_word_suffix": null, "fuse_unk": false, "byte_fallback": false, "ignore_merges": pre == "llama-bpe",
        },
    });
    tokenizer["model"]["vocab"] = vocabulary.into();
    tokenizer["model"]["merges"] = merges.into();
    Ok(TokenizerFiles { tokenizer, config })
}

/// The post-processor that puts `bos` before each sequence.
fn prepend(bos: &str, id: usize) -> Value {
    let sequence = |name: &str, type_id: u8| {
        [
            json!({"SpecialToken": {"id": bos, "type_id": type_id}}),
            json!({"Sequence": {"id": name, "type_id": type_id}}),
        ]
    };
    let pair = [sequence("A", 0), sequence("B", 1)].concat();
    json!({
        "type": "TemplateProcessing", "single": sequence("A", 0), "pair": pair,
        "special_tokens": {bos: {"id": bos, "ids": [id], "tokens": [bos]}},
    })
}
