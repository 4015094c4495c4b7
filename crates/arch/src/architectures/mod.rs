//! One short file per architecture, and the table of them.

mod granite;
mod kolibri;
mod llama;
mod qwen3;
mod qwen35;

use serde_json::Value;

use crate::Error;
use crate::architecture::Architecture;
use crate::fields::Fields;

const ALL: [&Architecture; 7] =
    [&qwen35::MOE, &qwen35::DENSE, &qwen3::MOE, &qwen3::DENSE, &llama::LLAMA, &granite::GRANITE_MOE, &kolibri::KOLIBRI];

fn find(found: &str, name: fn(&Architecture) -> &'static str) -> Result<&'static Architecture, Error> {
    let unknown = || Error::Architecture { found: found.to_owned(), supported: ALL.map(name).join(", ") };
    ALL.into_iter().find(|architecture| name(architecture) == found).ok_or_else(unknown)
}

pub(crate) fn named(model_type: &str) -> Result<&'static Architecture, Error> {
    find(model_type, |a| a.model_type)
}

/// A text-only export of a multimodal model adds `_text` to its type.
pub(crate) fn by_model_type(config: &Value) -> Result<&'static Architecture, Error> {
    let found = Fields::new(config).text("model_type")?;
    match named(found.trim_end_matches("_text")) {
        Ok(architecture) if architecture.nested => Ok(architecture),
        _ => named(found),
    }
}

pub(crate) fn by_gguf_name(metadata: &Value) -> Result<&'static Architecture, Error> {
    find(Fields::new(metadata).text("general.architecture")?, |a| a.gguf)
}
