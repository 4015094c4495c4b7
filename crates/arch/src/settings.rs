//! A config on its way to being settled: to saying the same to our forward pass, to mlx-lm and to its own runtime.
//!
//! A field that already does is left alone, since saved references hold a hash of the result.

use serde_json::Value;

use crate::Error;
use crate::fields::Fields;

/// The runtime that a config was written for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Loader {
    #[default]
    Transformers,
    MlxLm,
}

/// What a config says about how its tensors are loaded.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Reading {
    pub loader: Loader,
    /// The source brings code of its own, which may use what the stock class ignores.
    pub custom_code: bool,
    /// A quantizer loads the source, and may apply tensors that lie beside a weight.
    pub quantized: bool,
}

pub(crate) struct Settings {
    pub loader: Loader,
    /// The text model's fields. It is an object.
    pub text: Value,
    pub remarks: Vec<String>,
}

impl Settings {
    pub fn fields(&self) -> Fields<'_> {
        Fields::new(&self.text)
    }

    pub fn is_mlx(&self) -> bool {
        self.loader == Loader::MlxLm
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.text[key] = value.into();
    }

    /// Spells out the runtime's default, where mlx-lm has none or another.
    pub fn default(&mut self, key: &str, value: impl Into<Value>) {
        if self.fields().get(key).is_none() {
            self.set(key, value);
        }
    }

    /// States what the runtime computes whatever this field says.
    pub fn overrule(&mut self, key: &str, value: impl Into<Value>) {
        if self.text.get(key).is_some() {
            self.set(key, value);
        }
    }

    pub fn remove(&mut self, key: &str) -> Option<Value> {
        self.text.as_object_mut()?.shift_remove(key).filter(|value| !value.is_null())
    }

    /// Spells out transformers' default for the KV heads. A null means one for each query head.
    pub fn default_kv_heads(&mut self, heads: usize) {
        if self.text.get("num_key_value_heads").is_none() {
            self.set("num_key_value_heads", heads);
        }
    }

    /// Gives `num_experts` the count that transformers 5 saves, and prefers, under a second name.
    pub fn name_expert_count(&mut self) {
        if let Some(count) = self.fields().get("num_local_experts").filter(|_| !self.is_mlx()).cloned() {
            self.set("num_experts", count);
        }
    }

    /// Whether `layer_types` names a layer with a window.
    pub fn has_sliding_layer(&self) -> Result<bool, Error> {
        Ok(self.fields().list_or_empty("layer_types")?.iter().any(|kind| kind == "sliding_attention"))
    }

    /// Drops windows that the source's runtime does not apply.
    pub fn ignore_layer_types(&mut self) -> Result<(), Error> {
        let layers = self.fields().size("num_hidden_layers")?;
        let kinds = self.fields().list_or_empty("layer_types")?;
        if kinds.len() != layers || kinds.iter().any(|kind| kind != "full_attention") {
            self.remove("layer_types");
        }
        Ok(())
    }
}

/// The width of an attention head.
pub(crate) fn head_dim(config: Fields) -> Result<usize, Error> {
    let width = config.size_or("head_dim", config.size("hidden_size")? / config.size("num_attention_heads")?)?;
    config.support_only_if(width <= 4096, "head_dim", "passes the limit of 4096")?;
    Ok(width)
}
