//! What each architecture's file provides.

use serde_json::Value;

use crate::Error;
use crate::builder::Builder;
use crate::fields::Fields;
use crate::settings::Settings;

pub(crate) struct Architecture {
    /// The `model_type` in config.json.
    pub model_type: &'static str,
    /// The `general.architecture` in GGUF.
    pub gguf: &'static str,
    /// The entry of `architectures` in config.json.
    pub class: &'static str,
    /// Whether the text model's fields are in `text_config`, and mlx-lm reads RoPE's from `rope_parameters`.
    pub nested: bool,
    /// GGUF's sizes beyond the common ones, and the config fields that they fill.
    pub gguf_sizes: &'static [(&'static str, &'static str)],
    /// The other GGUF keys that `from_gguf` knows.
    pub gguf_keys: &'static [&'static str],
    /// Adds the config fields that are no plain copy of a size.
    pub from_gguf: fn(Fields, &mut Value) -> Result<(), Error>,
    /// The config fields of its releases, beyond those that all models have.
    pub fields: &'static [&'static str],
    /// Endings of tensor names that some files have, each with the ending that `describe` uses for it.
    pub spellings: &'static [(&'static str, &'static str)],
    /// Makes the fields say to mlx-lm what they say to the source's runtime, or refuses them.
    pub settle: fn(&mut Settings) -> Result<(), Error>,
    /// Lays out the network of settled fields.
    pub describe: fn(&mut Builder) -> Result<(), Error>,
}
