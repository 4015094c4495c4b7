//! The steps of a tokenizer, as tokenizer.json spells them.

use serde_json::{Map, Value, json};

/// The pattern that a `ByteLevel` step has built in.
pub(super) const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
pub(super) const QWEN2: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
pub(super) const QWEN35: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
pub(super) const DIGIT: &str = r"\p{N}";

/// All that turns text into tokens and back, apart from the vocabulary and the tokens put around a text.
#[derive(PartialEq)]
pub(super) struct Pipeline {
    pub normalizer: Value,
    pub pre_tokenizer: Value,
    pub model: Bpe,
    pub decoder: Value,
}

#[derive(Default, PartialEq)]
pub(super) struct Bpe {
    /// A word that is a token is taken whole.
    pub ignore_merges: bool,
    /// A character that is no token is spelt in `<0xNN>` tokens, as in SentencePiece.
    pub byte_fallback: bool,
    pub unknown: Option<String>,
}

impl Bpe {
    pub fn to_json(&self) -> Map<String, Value> {
        let members = [
            ("type", json!("BPE")),
            ("dropout", Value::Null),
            ("unk_token", json!(self.unknown)),
            ("continuing_subword_prefix", Value::Null),
            ("end_of_word_suffix", Value::Null),
            ("fuse_unk", json!(self.byte_fallback)),
            ("byte_fallback", json!(self.byte_fallback)),
            ("ignore_merges", json!(self.ignore_merges)),
        ];
        members.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
    }
}

impl Pipeline {
    /// Byte-level BPE, in which each of `patterns` cuts the pieces that the one before it left.
    pub fn byte_level(patterns: &[&str], nfc: bool, prefix_space: bool) -> Self {
        let before_gpt2 = patterns.strip_suffix(&[GPT2]);
        let mut steps = Vec::from_iter(before_gpt2.unwrap_or(patterns).iter().copied().map(split));
        let bytes = byte_level(before_gpt2.is_some(), prefix_space);
        let pre_tokenizer = if steps.is_empty() {
            bytes
        } else {
            steps.push(bytes);
            json!({"type": "Sequence", "pretokenizers": steps})
        };
        let normalizer = if nfc { json!({"type": "NFC"}) } else { Value::Null };
        Self { normalizer, pre_tokenizer, model: Bpe::default(), decoder: byte_level(true, false) }
    }

    /// SentencePiece's BPE. `prepend` says which pieces get a space before them: `first`, `always` or `never`.
    pub fn metaspace(prepend: &str, unknown: Option<&str>) -> Self {
        let mut decoders = vec![replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
        if prepend != "never" {
            decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
        }
        Self {
            normalizer: Value::Null,
            pre_tokenizer: json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend, "split": false}),
            model: Bpe { byte_fallback: true, unknown: unknown.map(str::to_owned), ..Bpe::default() },
            decoder: json!({"type": "Sequence", "decoders": decoders}),
        }
    }
}

fn byte_level(use_regex: bool, prefix_space: bool) -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": false, "use_regex": use_regex})
}

fn split(pattern: &str) -> Value {
    match pattern {
        DIGIT => json!({"type": "Digits", "individual_digits": true}),
        _ => json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false}),
    }
}

fn replace(from: &str, to: &str) -> Value {
    json!({"type": "Replace", "pattern": {"String": from}, "content": to})
}

/// The post-processor that puts these tokens, each a text and its id, before and after every text.
pub(super) fn surround(before: Option<(&str, u64)>, after: Option<(&str, u64)>) -> Value {
    if before.is_none() && after.is_none() {
        return Value::Null;
    }
    let sequence = |name: &str, type_id: u8| {
        let special = |(text, _): (&str, u64)| json!({"SpecialToken": {"id": text, "type_id": type_id}});
        let text = json!({"Sequence": {"id": name, "type_id": type_id}});
        Vec::from_iter([before.map(special), Some(text), after.map(special)].into_iter().flatten())
    };
    let pair = [sequence("A", 0), sequence("B", 1)].concat();
    let entry = |(text, id): (&str, u64)| (text.to_owned(), json!({"id": text, "ids": [id], "tokens": [text]}));
    let tokens = Map::from_iter(before.into_iter().chain(after).map(entry));
    json!({"type": "TemplateProcessing", "single": sequence("A", 0), "pair": pair, "special_tokens": tokens})
}
