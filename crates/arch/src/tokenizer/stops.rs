//! generation_config.json, and the tokens that end a turn or a text.

use serde_json::{Value, json};

use crate::fields::Fields;

/// Rebuilds generation_config.json from a GGUF's metadata, with every token that ends a turn or a text.
pub fn generation_config_from_gguf(metadata: &Value) -> Value {
    // A GGUF keeps one or two stop ids; llama.cpp recognises the rest by their text.
    const ENDINGS: [&str; 6] =
        ["<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"];
    let tokenizer = Fields::prefixed(metadata, "tokenizer.ggml.");
    let stated =
        ["eos_token_id", "eot_token_id", "eom_token_id"].into_iter().filter_map(|key| tokenizer.get(key)?.as_u64());
    let tokens =
        tokenizer.list("tokens").unwrap_or_default().iter().zip(tokenizer.list("token_type").unwrap_or_default());
    let named = (0..).zip(tokens).filter(|(_, (token, kind))| *kind == 3 && ENDINGS.iter().any(|end| *token == end));
    let mut config = json!({"eos_token_id": distinct(stated.chain(named.map(|(id, _)| id)))});
    let copied = [
        ("tokenizer.ggml.bos_token_id", "bos_token_id"),
        ("tokenizer.ggml.padding_token_id", "pad_token_id"),
        ("general.sampling.temp", "temperature"),
        ("general.sampling.top_k", "top_k"),
        ("general.sampling.top_p", "top_p"),
    ];
    for (key, field) in copied {
        if let Some(value) = metadata.get(key) {
            config[field] = value.clone();
        }
    }
    if ["temperature", "top_k", "top_p"].iter().any(|field| config.get(field).is_some()) {
        config["do_sample"] = true.into();
    }
    config
}

/// Every stop token that the generation config, the config or the tokenizer names, once each and in that order.
pub fn stop_tokens(generation: &Value, config: &Value, tokenizer_eos: Option<u64>) -> Vec<u64> {
    let fields = [generation, config, &config["text_config"]].map(|object| &object["eos_token_id"]);
    let ids = fields.into_iter().flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
    distinct(ids.filter_map(Value::as_u64).chain(tokenizer_eos))
}

fn distinct(ids: impl Iterator<Item = u64>) -> Vec<u64> {
    let mut seen = std::collections::HashSet::new();
    ids.filter(|&id| seen.insert(id)).collect()
}
