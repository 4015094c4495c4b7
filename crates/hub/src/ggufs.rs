//! Picks one model among a repository's GGUFs, by their names.

use std::collections::BTreeMap;

use crate::error::{Error, Result};
use crate::shards::ShardName;

/// A GGUF, or a set of shards.
#[derive(Clone)]
struct Choice<'a> {
    /// One of its files.
    path: &'a str,
    /// Its path without the shard's number and the extension.
    stem: &'a str,
    /// The same in lower case.
    key: String,
}

impl Choice<'_> {
    fn file_name(&self) -> &str {
        self.key.rsplit('/').next().unwrap_or_default()
    }

    fn words(&self) -> impl Iterator<Item = &str> {
        self.key.split(|c: char| !c.is_ascii_alphanumeric())
    }

    /// A vision projector or an imatrix. Models made with an imatrix may say so too, but they also name their quant.
    fn is_accessory(&self) -> bool {
        let is_quant =
            |word: &str| word.trim_start_matches(['i', 't']).strip_prefix('q').is_some_and(starts_with_digit);
        let is_imatrix = self.key.contains("imatrix") && !self.words().any(is_quant);
        self.key.contains("mmproj") || self.file_name().starts_with("imatrix") || is_imatrix
    }
}

fn starts_with_digit(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_digit())
}

pub(crate) fn is_gguf(path: &str) -> bool {
    let is_hidden = path.rsplit('/').next().is_some_and(|name| name.starts_with('.'));
    path.to_lowercase().ends_with(".gguf") && !is_hidden
}

/// The shards of the model that `wanted` names by file or by quant, or without it of the only model.
pub(crate) fn choose(paths: &[&str], id: &str, wanted: Option<&str>) -> Result<Vec<String>> {
    let ggufs = paths.iter().copied().filter(|path| is_gguf(path));
    let sets: BTreeMap<_, _> = ggufs.map(|path| (ShardName::of(path).stem, path)).collect();
    let all: Vec<_> = sets.into_iter().map(|(stem, path)| Choice { path, stem, key: stem.to_lowercase() }).collect();
    let models = models(&all);
    let found = match wanted {
        Some(name) if is_gguf(name) => by_name(&all, ShardName::of(name).stem),
        Some(quant) => by_quant(&models, &quant.to_lowercase()),
        None => models.clone(),
    };
    let (problem, choices) = match (&found[..], wanted) {
        ([only], _) => return Ok(ShardName::of(only.path).whole_set()),
        ([], Some(wanted)) if all.is_empty() => {
            return Err(Error::bad_input(format!("it holds no GGUF, so leave out \":{wanted}\"")));
        }
        ([], Some(wanted)) => {
            (format!("it holds no GGUF model {wanted:?}"), if models.is_empty() { all } else { models })
        }
        ([], None) => ("none of its GGUFs is named like a model".to_owned(), all),
        _ => ("it holds several GGUFs that fit".to_owned(), found),
    };
    let names: Vec<_> = choices.iter().map(|choice| format!("{}.gguf", choice.stem)).collect();
    Err(Error::bad_input(format!("{problem}; name one as {id}:QUANT or {id}:FILE.gguf: {}", names.join(", "))))
}

/// Keeps the `choices` that pass `test`, unless none does.
fn prefer(choices: &mut Vec<Choice>, test: impl Fn(&Choice) -> bool) {
    if choices.iter().any(&test) {
        choices.retain(test);
    }
}

fn models<'a>(all: &[Choice<'a>]) -> Vec<Choice<'a>> {
    let mut models: Vec<_> = all.iter().filter(|choice| !choice.is_accessory()).cloned().collect();
    // Where every name says MTP, these are whole models with a head, or heads to graft.
    prefer(&mut models, |choice| !choice.file_name().starts_with("mtp"));
    prefer(&mut models, |choice| choice.words().all(|word| word != "mtp"));
    models
}

fn by_name<'a>(all: &[Choice<'a>], stem: &str) -> Vec<Choice<'a>> {
    let key = stem.to_lowercase();
    let mut found: Vec<_> =
        all.iter().filter(|choice| choice.key == key || choice.file_name() == key).cloned().collect();
    prefer(&mut found, |choice| choice.stem == stem);
    found
}

fn by_quant<'a>(models: &[Choice<'a>], quant: &str) -> Vec<Choice<'a>> {
    let mut found: Vec<_> = models.iter().filter(|choice| names_quant(&choice.key, quant)).cloned().collect();
    prefer(&mut found, |choice| names_quant(choice.file_name(), quant));
    // `UD-Q4_K_M` is a quant of its own, beside `Q4_K_M`.
    prefer(&mut found, |choice| !names_quant(&choice.key, &format!("ud-{quant}")));
    found
}

/// Whether `quant` stands in `name` as a whole: `f16` is not in `bf16`, nor `q6_k` in `q6_k_l`.
fn names_quant(name: &str, quant: &str) -> bool {
    name.match_indices(quant).any(|(start, _)| {
        let is_begun = name[..start].ends_with(|c: char| c.is_ascii_alphanumeric());
        let goes_on = name[start + quant.len()..].starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_');
        !is_begun && !goes_on
    })
}
