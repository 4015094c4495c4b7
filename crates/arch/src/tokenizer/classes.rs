//! transformers' tokenizer classes. Most take only the vocabulary and merges from tokenizer.json and bring their own
//! pipeline. mlx-lm loads through transformers, so this decides how a build is read as well as a source.

use serde_json::Value;

use super::steps::{GPT2, Pipeline, QWEN2, QWEN35};
use super::tokenization::special_token;

/// With this key in tokenizer_config.json, any class takes tokenizer.json as it is. Loaders grant no trust for it: they
/// take that from their caller alone.
const AS_WRITTEN: &str = "trust_remote_code";
const END_OF_TEXT: &str = "<|endoftext|>";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Class {
    /// Takes tokenizer.json as it is.
    Generic,
    Gpt2,
    GptNeoX,
    Qwen2,
    Qwen35,
    Llama,
    CodeLlama,
    Gemma,
}

const NAMES: [(&str, Class); 12] = [
    ("PreTrainedTokenizerFast", Class::Generic),
    ("PreTrainedTokenizer", Class::Generic),
    ("TokenizersBackend", Class::Generic),
    ("PythonBackend", Class::Generic),
    ("BloomTokenizer", Class::Generic),
    ("GPT2Tokenizer", Class::Gpt2),
    ("GPTNeoXTokenizer", Class::GptNeoX),
    ("Qwen2Tokenizer", Class::Qwen2),
    ("Qwen3_5Tokenizer", Class::Qwen35),
    ("LlamaTokenizer", Class::Llama),
    ("CodeLlamaTokenizer", Class::CodeLlama),
    ("GemmaTokenizer", Class::Gemma),
];

impl Class {
    pub fn named(name: &str) -> Option<Self> {
        NAMES.iter().find(|(known, _)| *known == name.trim_end_matches("Fast")).map(|&(_, class)| class)
    }

    pub fn name(self) -> &'static str {
        NAMES.iter().find(|(_, class)| *class == self).map_or(NAMES[0].0, |(name, _)| name)
    }

    /// The class that a model type gets whichever one its files name.
    pub fn imposed_on(model_type: &str) -> Option<Self> {
        match model_type {
            "qwen3_5" | "qwen3_5_moe" | "qwen3_5_moe_text" => Some(Self::Qwen35),
            "granitemoe" => Some(Self::Generic),
            _ => None,
        }
    }

    /// The class that a model type gets if its files name none.
    pub fn usual_for(model_type: &str) -> Self {
        match model_type {
            "qwen3" | "qwen3_moe" => Self::Qwen2,
            "qwen3_5_text" => Self::Qwen35,
            _ => Self::imposed_on(model_type).unwrap_or(Self::Generic),
        }
    }

    pub fn is_byte_level(self) -> bool {
        matches!(self, Self::Gpt2 | Self::GptNeoX | Self::Qwen2 | Self::Qwen35)
    }

    /// The special tokens that it has unless the config has their keys.
    pub fn default_tokens(self) -> &'static [(&'static str, &'static str)] {
        const GPT: [(&str, &str); 4] = [
            ("bos_token", END_OF_TEXT),
            ("eos_token", END_OF_TEXT),
            ("unk_token", END_OF_TEXT),
            ("pad_token", "<|padding|>"),
        ];
        const LLAMA: [(&str, &str); 8] = [
            ("bos_token", "<s>"),
            ("eos_token", "</s>"),
            ("unk_token", "<unk>"),
            ("prefix_token", "▁<PRE>"),
            ("middle_token", "▁<MID>"),
            ("suffix_token", "▁<SUF>"),
            ("eot_token", "▁<EOT>"),
            ("fill_token", "<FILL_ME>"),
        ];
        match self {
            Self::Generic => &[],
            Self::Gpt2 => &GPT[..3],
            Self::GptNeoX => &GPT,
            Self::Qwen2 | Self::Qwen35 => {
                &[("eos_token", END_OF_TEXT), ("unk_token", END_OF_TEXT), ("pad_token", END_OF_TEXT)]
            }
            Self::Llama => &LLAMA[..3],
            Self::CodeLlama => &LLAMA,
            Self::Gemma => &[
                ("bos_token", "<bos>"),
                ("eos_token", "<eos>"),
                ("unk_token", "<unk>"),
                ("pad_token", "<pad>"),
                ("mask_token", "<mask>"),
            ],
        }
    }

    /// What it puts in the place of tokenizer.json's pipeline, given tokenizer_config.json.
    pub fn pipeline(self, config: &Value) -> Option<Pipeline> {
        let prefix_space = config["add_prefix_space"].as_bool().unwrap_or(!self.is_byte_level());
        let unknown = special_token(config, "unk_token");
        Some(match self {
            Self::Generic => return None,
            Self::Gpt2 => Pipeline::byte_level(&[GPT2], false, prefix_space),
            Self::GptNeoX => Pipeline::byte_level(&[GPT2], true, prefix_space),
            Self::Qwen2 => Pipeline::byte_level(&[QWEN2], true, prefix_space),
            Self::Qwen35 => Pipeline::byte_level(&[QWEN35], true, prefix_space),
            Self::Llama if !prefix_space => Pipeline::metaspace("never", None),
            Self::Llama if config["legacy"] == true => Pipeline::metaspace("always", None),
            Self::Llama => Pipeline::metaspace("first", None),
            Self::CodeLlama if prefix_space => Pipeline::metaspace("first", unknown),
            Self::CodeLlama | Self::Gemma => Pipeline::metaspace("never", unknown),
        })
    }
}

/// Whether a tokenizer config keeps every class from bringing its own pipeline.
pub(super) fn is_taken_as_written(config: &Value) -> bool {
    config[AS_WRITTEN] == true
}

/// Makes the tokenizer config of a build such that transformers reads `pipeline`, or tokenizer.json as it is if that is
/// `None`, and adds no token of its own.
pub(super) fn take_as_written(config: &mut Value, model_type: &str, pipeline: Option<&Pipeline>) {
    config["tokenizer_class"] = Class::Generic.name().into();
    let imposed = Class::imposed_on(model_type).unwrap_or(Class::Generic);
    for &(key, _) in imposed.default_tokens() {
        if config.get(key).is_none() {
            config[key] = Value::Null;
        }
    }
    if imposed.pipeline(config).is_some_and(|theirs| Some(&theirs) != pipeline) {
        config[AS_WRITTEN] = true.into();
    }
}
