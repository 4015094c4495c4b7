//! One short file per architecture, and the table of them.

mod granite;
mod kolibri;
mod llama;
mod qwen3;
mod qwen35;

use serde_json::Value;

use crate::Error;
use crate::builder::Builder;
use crate::fields::Fields;

const ALL: [&Architecture; 7] =
    [&qwen35::MOE, &qwen35::DENSE, &qwen3::MOE, &qwen3::DENSE, &llama::LLAMA, &granite::GRANITE_MOE, &kolibri::KOLIBRI];

pub(crate) struct Architecture {
    /// The `model_type` in config.json.
    pub model_type: &'static str,
    /// The `general.architecture` in GGUF.
    pub gguf: &'static str,
    /// The entry of `architectures` in config.json.
    pub class: &'static str,
    /// Whether mlx-lm reads the text model's fields from `text_config`, and RoPE's from `rope_parameters`.
    pub nested: bool,
    /// GGUF keys and the config fields that they fill, beyond the common ones.
    pub keys: &'static [(&'static str, &'static str)],
    /// Adds the config fields that are no plain copy of a key.
    pub from_gguf: fn(Fields, &mut Value) -> Result<(), Error>,
    pub describe: fn(&mut Builder) -> Result<(), Error>,
}

fn find(found: &str, name: fn(&Architecture) -> &'static str) -> Result<&'static Architecture, Error> {
    let unknown = || Error::Architecture { found: found.to_owned(), supported: ALL.map(name).join(", ") };
    ALL.into_iter().find(|architecture| name(architecture) == found).ok_or_else(unknown)
}

/// A text-only export of a multimodal model adds `_text` to its type.
pub(crate) fn by_model_type(config: &Value) -> Result<&'static Architecture, Error> {
    let found = Fields::new(config).text("model_type")?;
    let nested = find(found.trim_end_matches("_text"), |a| a.model_type).ok().filter(|a| a.nested);
    nested.map_or_else(|| find(found, |a| a.model_type), Ok)
}

pub(crate) fn by_gguf_name(metadata: &Value) -> Result<&'static Architecture, Error> {
    find(Fields::new(metadata).text("general.architecture")?, |a| a.gguf)
}
