//! Reads a folder's tokenizer as transformers does, which takes far more than tokenizer.json into account.
//!
//! mlx-lm loads a build through transformers too, so the source's files are kept wherever they will be read the same.

mod declared;
mod files;
mod load;
mod pair;
mod settings;

use std::collections::BTreeMap;

use serde_json::Value;

use self::files::{CONFIG, COPIED, DEFINITION, Files, GENERATION};
use self::load::{Loaded, load};
use super::stops::{self, distinct, items, stop_tokens};
use super::tokenization::{InFile, Tokenization, TokenizerError};

impl Tokenization {
    /// Whether [`from_folder`](Self::from_folder) needs the text of the file at this path inside the folder.
    pub fn reads(path: &str) -> bool {
        files::is_read(path)
    }

    /// Reads a safetensors or MLX folder as transformers does. `model` is its config.json, `names` are the paths of its
    /// files, those in [`TEMPLATE_FOLDER`](Self::TEMPLATE_FOLDER) included, and `texts` holds each that this
    /// [`reads`](Self::reads).
    ///
    /// # Errors
    /// If there is no tokenizer, a file is malformed, or a setting changes tokens in a way that is not known.
    pub fn from_folder(
        model: &Value,
        names: &[String],
        texts: BTreeMap<String, String>,
    ) -> Result<Self, TokenizerError> {
        let mut files = Files(texts);
        let mut config = Value::from(files.object(CONFIG)?);
        let mut generation = Value::from(files.object(GENERATION)?);
        settings::check(&config)?;
        let templates = files.templates(&config)?;
        let loaded = load(&files, names, model, &mut config)?;

        let stop_tokens = all_stop_tokens(&generation, model, &loaded).in_file(GENERATION)?;
        if !stop_tokens.is_empty() {
            generation[stops::FIELD] = stop_tokens.clone().into();
        }
        files.0.retain(|name, _| name == DEFINITION || COPIED.contains(&name.as_str()));
        files.0.extend(loaded.rewritten.map(|text| (DEFINITION.to_owned(), text)));
        files.0.extend(templates.store(&mut config));
        Ok(Self { definition: loaded.definition, config, generation, stop_tokens, eos: loaded.eos, files: files.0 })
    }
}

/// mlx-lm reads no `stop_strings`, but one that is a token can be among the ids.
fn all_stop_tokens(generation: &Value, model: &Value, loaded: &Loaded) -> Result<Vec<u64>, String> {
    if let Some(odd) = items(&generation[stops::FIELD]).iter().find(|id| !id.is_i64()) {
        return Err(format!(
            "field {:?} must be an id or a list of ids, but has {:.60}",
            stops::FIELD,
            odd.to_string()
        ));
    }
    let strings = items(&generation["stop_strings"]);
    let spelt = loaded.added.iter().filter(|(_, token)| strings.iter().any(|text| *text == *token.content));
    Ok(distinct(stop_tokens(generation, model, loaded.eos).into_iter().chain(spelt.map(|(&id, _)| id))))
}
