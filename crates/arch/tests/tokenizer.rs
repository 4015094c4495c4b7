//! Tokenizer files and metadata that are odd or malformed.

use std::collections::BTreeMap;

use quantloom_arch::serde_json::{self, Value, json};
use quantloom_arch::{Tokenization, TokenizerError};

const DEFINITION: &str = r#"{"added_tokens": [], "model": {"type": "BPE", "vocab": {"a": 0, "\"}": 1}, "merges": []}}"#;

fn folder(files: &[(&str, &str)]) -> Result<Tokenization, TokenizerError> {
    let texts = BTreeMap::from_iter(files.iter().map(|&(name, text)| (name.to_owned(), text.to_owned())));
    let names = Vec::from_iter(texts.keys().cloned());
    Tokenization::from_folder(&json!({"model_type": "llama"}), &names, texts)
}

fn metadata(tokens: &[&str], merges: &[&str]) -> Value {
    json!({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.tokens": tokens, "tokenizer.ggml.merges": merges})
}

fn definition(read: &Tokenization) -> Value {
    serde_json::from_str(&read.definition).unwrap()
}

#[test]
fn a_definition_is_read_whole_or_refused() {
    let whole = folder(&[("tokenizer.json", DEFINITION)]).unwrap();
    assert_eq!(definition(&whole)["model"]["vocab"], json!({"a": 0, "\"}": 1}));

    let cuts = (0..DEFINITION.len()).map(|end| DEFINITION[..end].to_owned());
    let faults = [DEFINITION.replace("[]}}", r#"["a" "a"]}}"#), format!("{DEFINITION}}}"), "{\"a\":".repeat(100_000)];
    for text in cuts.chain(faults) {
        let error = folder(&[("tokenizer.json", &text)]).unwrap_err().to_string();
        assert!(error.starts_with("tokenizer.json: ") && error.contains("line 1"), "{error}");
    }
}

#[test]
fn a_merge_that_the_vocabulary_lacks_is_named_by_its_line() {
    let config = ("tokenizer_config.json", r#"{"tokenizer_class": "GPT2Tokenizer"}"#);
    let error = folder(&[config, ("vocab.json", r#"{"a": 0, "aa": 1}"#), ("merges.txt", "a a\naa a")]).unwrap_err();
    assert_eq!(error.to_string(), "merges.txt: line 2 needs the token \"aaa\", which vocab.json lacks");
}

#[test]
fn a_stop_string_that_is_a_token_becomes_a_stop_token() {
    let config = ("tokenizer_config.json", r#"{"eos_token": "a", "additional_special_tokens": ["<end>"]}"#);
    let generation = ("generation_config.json", r#"{"stop_strings": ["<end>"]}"#);
    assert_eq!(folder(&[("tokenizer.json", DEFINITION), config, generation]).unwrap().stop_tokens, [0, 2]);

    let generation = ("generation_config.json", r#"{"eos_token_id": "<end>"}"#);
    let error = folder(&[("tokenizer.json", DEFINITION), generation]).unwrap_err().to_string();
    assert!(error.starts_with("generation_config.json: field \"eos_token_id\""), "{error}");
}

#[test]
fn a_template_whose_name_makes_no_safe_file_stays_in_the_config() {
    for name in ["../../x", "/x", "", "Default"] {
        let mut metadata = metadata(&["a"], &[]);
        metadata["tokenizer.chat_template"] = json!("one");
        metadata[format!("tokenizer.chat_template.{name}")] = json!("two");
        let read = Tokenization::from_gguf(&metadata).unwrap();
        assert_eq!(read.files, BTreeMap::new());
        let both = json!([{"name": name, "template": "two"}, {"name": "default", "template": "one"}]);
        assert_eq!(read.config["chat_template"], both);
    }
}

#[test]
fn only_the_merges_that_llama_cpp_can_apply_are_kept() {
    let tokens = ["a", "b", "ab", "ba"];
    let read = Tokenization::from_gguf(&metadata(&tokens, &["a b", "b a", "a b", "c a"])).unwrap();
    assert_eq!(definition(&read)["model"]["merges"], json!(["a b", "b a"]));

    let error = Tokenization::from_gguf(&metadata(&tokens, &["a b", "a a"])).unwrap_err().to_string();
    assert!(error.contains("tokenizer.ggml.merges") && error.contains("index 1"), "{error}");
}

#[test]
fn sentencepiece_is_refused_by_name() {
    let mut metadata = metadata(&["a"], &[]);
    metadata["tokenizer.ggml.model"] = json!("llama");
    let error = Tokenization::from_gguf(&metadata).unwrap_err().to_string();
    assert!(error.contains("SentencePiece") && error.contains("convert from safetensors"), "{error}");
}
