//! Which of a repository's files make up its model.

use std::collections::BTreeSet;
use std::path::Path;

use quantloom_checkpoint::INDEX_FILE;
use quantloom_checkpoint::files::{is_model_file, read_json};
use serde_json::Value;

use crate::error::{Error, Result};
use crate::shards::ShardName;
use crate::{Repository, ggufs};

const CONFIG: &str = "config.json";
const LONE_WEIGHTS: &str = "model.safetensors";

pub(crate) struct Selection {
    /// The first GGUF shard, or `None` for a safetensors folder.
    pub gguf: Option<String>,
    /// The files that are known by their names alone. [`named_in`] gives the rest.
    pub files: BTreeSet<String>,
}

impl Selection {
    pub fn of(paths: &[&str], repository: &Repository) -> Result<Self> {
        let is_indexed = paths.contains(&INDEX_FILE) && paths.iter().any(|path| path.ends_with(".safetensors"));
        let has_weights = is_indexed || paths.iter().any(|path| is_weights(path));
        if repository.gguf().is_none() && has_weights && paths.contains(&CONFIG) {
            let files = paths.iter().filter(|path| is_weights(path) || is_mtp_head(path) || is_side_file(path));
            return Ok(Self { gguf: None, files: files.map(|&path| path.to_owned()).collect() });
        }
        if repository.gguf().is_none() && !paths.iter().any(|path| ggufs::is_gguf(path)) {
            return Err(Error::bad_input(why_no_model(paths, has_weights)));
        }
        let shards = ggufs::choose(paths, repository.id(), repository.gguf())?;
        if let Some(missing) = shards.iter().find(|shard| !paths.contains(&shard.as_str())) {
            return Err(Error::bad_input(format!("it lacks the shard {missing}")));
        }
        Ok(Self { gguf: shards.first().cloned(), files: shards.into_iter().collect() })
    }
}

/// mlx-lm loads all of these, whatever the index says.
fn is_weights(path: &str) -> bool {
    !path.contains('/') && path.starts_with("model") && path.ends_with(".safetensors")
}

/// Publishers add a head after the fact, under any name and often without touching the index.
fn is_mtp_head(path: &str) -> bool {
    !path.contains('/') && path.to_lowercase().contains("mtp") && path.ends_with(".safetensors")
}

/// Configs, tokenizers and templates. Those that cannot be converted must arrive too, to be refused.
fn is_side_file(path: &str) -> bool {
    let endings = ["config.json", ".jinja", ".tiktoken", "tiktoken.model", "tekken.json"];
    let has_such_a_name = path.starts_with("tokenizer") || endings.iter().any(|ending| path.ends_with(ending));
    is_model_file(path) || (has_such_a_name && !path.contains('/'))
}

fn why_no_model(paths: &[&str], has_weights: bool) -> String {
    let is_pickle = |path: &&&str| path.starts_with("pytorch_model") && path.ends_with(".bin");
    if has_weights {
        format!("it holds weights but no {CONFIG}")
    } else if let Some(pickle) = paths.iter().find(is_pickle) {
        format!("its weights are PyTorch pickles ({pickle}); save them as safetensors with transformers first")
    } else if paths.contains(&"adapter_config.json") {
        "it holds only an adapter (adapter_config.json); merge that into its base model first".into()
    } else {
        format!("it holds no model*.safetensors, no shards with a {INDEX_FILE}, and no GGUF")
    }
}

/// The files that the index and the config in `snapshot` name. What is malformed in those is for their reader to report.
pub(crate) fn named_in(snapshot: &Path) -> BTreeSet<String> {
    let read = |name: &str| read_json::<Value>(&snapshot.join(name)).unwrap_or_default();
    let config = read(CONFIG);
    let weights = config["transformers_weights"].as_str();
    let mut names: BTreeSet<String> =
        weights.into_iter().chain(config["model_file"].as_str()).map(Into::into).collect();
    for index in weights.into_iter().filter(|name| name.ends_with(".json")).chain([INDEX_FILE]) {
        let index = read(index);
        let shards = index["weight_map"].as_object().into_iter().flatten();
        names.extend(shards.filter_map(|(_, shard)| shard.as_str().map(Into::into)));
    }
    names
}

/// What a safetensors folder must hold, judged by its own `paths`, where no listing says what the repository has.
pub(crate) fn implied_by(paths: &[&str], snapshot: &Path) -> BTreeSet<String> {
    let weights = paths.iter().filter(|path| is_weights(path));
    let mut names: BTreeSet<_> = weights.flat_map(|path| ShardName::of(path).whole_set()).collect();
    // A lone file takes the place of whatever an index names.
    if !paths.contains(&LONE_WEIGHTS) {
        names.extend(named_in(snapshot));
        names.insert(INDEX_FILE.into());
    }
    names.insert("tokenizer_config.json".into());
    if !paths.contains(&"tokenizer.json") {
        names.insert(if paths.contains(&"vocab.json") { "merges.txt" } else { "tokenizer.json" }.into());
    }
    names
}
