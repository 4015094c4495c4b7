//! Stored names, by what is left of them without the prefixes and spellings that exports differ in.

use std::borrow::Cow;
use std::collections::HashMap;

use crate::settings::Loader;
use crate::{Error, Model, Store, architectures};

const VISION_PREFIXES: [&str; 5] = ["visual.", "vision_tower.", "multi_modal_projector.", "v.", "mm."];

/// A name without the wrappers that the class which saved it puts around the text model.
pub(super) fn bare(mut name: &str) -> &str {
    while let Some(rest) = name.strip_prefix("model.").or_else(|| name.strip_prefix("language_model.")) {
        name = rest;
    }
    name
}

pub(super) fn is_vision(name: &str) -> bool {
    VISION_PREFIXES.iter().any(|prefix| bare(name).starts_with(prefix))
}

pub(super) struct Names<'a> {
    stored: HashMap<Cow<'a, str>, &'a str>,
}

impl<'a> Names<'a> {
    pub fn new(model: &Model, store: &'a impl Store) -> Result<Self, Error> {
        let spellings = architectures::named(model.model_type)?.spellings;
        let names = store.names();
        let mut stored = HashMap::with_capacity(names.len());
        for name in names.into_iter().filter(|name| !is_vision(name)) {
            if model.reading.loader == Loader::MlxLm && !has_a_prefix_for_mlx(name) {
                return Err(Error::tensor(name, "has a prefix with which mlx-lm does not load it"));
            }
            let key = bare(name);
            let respelled =
                spellings.iter().find_map(|(theirs, ours)| Some([key.strip_suffix(theirs)?, ours].concat()));
            if let Some(other) = stored.insert(respelled.map_or(key.into(), Cow::Owned), name) {
                return Err(Error::tensor(name, format!("is stored a second time, as {other:?}")));
            }
        }
        Ok(Self { stored })
    }

    /// The stored name that means the same as `name`.
    pub fn find(&self, name: &str) -> Option<&'a str> {
        self.stored.get(bare(name)).copied()
    }
}

fn has_a_prefix_for_mlx(name: &str) -> bool {
    let prefix = &name[..name.len() - bare(name).len()];
    let is_in_the_body = ["layers.", "embed_tokens.", "norm."].iter().any(|part| bare(name).starts_with(part));
    !is_in_the_body || ["model.", "language_model.model.", "model.language_model."].contains(&prefix)
}
