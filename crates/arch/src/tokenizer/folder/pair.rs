//! A tokenizer that comes without tokenizer.json, as the pair vocab.json and merges.txt.

use std::collections::HashMap;

use super::files::{DEFINITION, Files, MERGES, VOCABULARY};
use crate::tokenizer::definition::{Definition, Stored};
use crate::tokenizer::tokenization::{InFile, TokenizerError};

/// Vocabularies that transformers would take before the pair, and that are not read here.
const OTHER_FORMATS: [(&str, &str); 4] = [
    ("tokenizer.model", "SentencePiece or tiktoken"),
    ("tiktoken.model", "tiktoken"),
    (".tiktoken", "tiktoken"),
    ("tekken.json", "Tekken"),
];

pub(super) fn missing_definition(cause: &str) -> TokenizerError {
    TokenizerError::new(DEFINITION, format!("it is missing, and {cause}"))
}

/// The definition, still without a pipeline. `names` are all the files of the folder.
pub(super) fn read<'a>(files: &'a Files, names: &[String]) -> Result<Stored<'a>, TokenizerError> {
    for (part, format) in OTHER_FORMATS {
        if let Some(name) = names.iter().find(|name| name.contains(part)) {
            return Err(missing_definition(&format!(
                "{name:?} ({format}) is not read; write it with transformers' \
                 AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
            )));
        }
    }
    let (Some(vocabulary), Some(merges)) = (files.text(VOCABULARY), files.text(MERGES)) else {
        return Err(missing_definition(
            "without it, or both vocab.json and merges.txt, MLX would load a wrong tokenizer",
        ));
    };
    let ids = serde_json::from_str(vocabulary).in_file(VOCABULARY)?;
    let merges = merges_to_json(merges, &ids).in_file(MERGES)?;
    Ok(Stored { definition: Definition::new(vocabulary.trim().into(), merges), ids, added: Vec::new() })
}

fn merges_to_json(text: &str, ids: &HashMap<String, u64>) -> Result<String, String> {
    let mut merges = Vec::new();
    for (line, number) in text.lines().zip(1..) {
        if line.starts_with("#version") || line.trim().is_empty() {
            continue;
        }
        let parts = line.trim_end_matches(' ').split_once(' ');
        let (left, right) = parts.ok_or_else(|| format!("line {number} must be two tokens with a space between"))?;
        let joined = format!("{left}{right}");
        if let Some(token) = [left, right, &joined].into_iter().find(|token| !ids.contains_key(*token)) {
            return Err(format!("line {number} needs the token {token:?}, which {VOCABULARY} lacks"));
        }
        merges.push([left, right]);
    }
    serde_json::to_string(&merges).map_err(|error| error.to_string())
}
