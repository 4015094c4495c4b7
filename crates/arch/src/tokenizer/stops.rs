//! The tokens that end a turn or a text.

use std::collections::HashSet;

use serde_json::Value;

pub(super) const FIELD: &str = "eos_token_id";

/// Every stop token that the generation config, the config or the tokenizer names, once each and in that order.
pub fn stop_tokens(generation: &Value, config: &Value, tokenizer_eos: Option<u64>) -> Vec<u64> {
    let listed = [generation, config, &config["text_config"]].into_iter().flat_map(|object| items(&object[FIELD]));
    distinct(listed.filter_map(Value::as_u64).chain(tokenizer_eos))
}

/// The items of a field that holds one value or a list of them.
pub(super) fn items(field: &Value) -> &[Value] {
    match field {
        Value::Null => &[],
        Value::Array(items) => items,
        one => std::slice::from_ref(one),
    }
}

pub(super) fn distinct(ids: impl IntoIterator<Item = u64>) -> Vec<u64> {
    let mut seen = HashSet::new();
    ids.into_iter().filter(|&id| seen.insert(id)).collect()
}
