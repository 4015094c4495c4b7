//! From a config to a [`Model`], by way of settled fields.

use serde_json::Value;

use crate::architecture::Architecture;
use crate::builder::Builder;
use crate::fields::Fields;
use crate::settings::{Loader, Reading, Settings};
use crate::{Error, Model, architectures, custom_code, rope};

const MAX_LAYERS: usize = 1024;

impl Model {
    /// Describes the model that transformers makes of a `config.json`, with the MTP head that it declares.
    ///
    /// # Errors
    /// [`Error::Architecture`] for an unknown `model_type`. [`Error::Field`] if a field that changes the numbers is
    /// missing, inconsistent or beyond mlx-lm, a size passes 2^20, or there are more than 1024 layers.
    pub fn from_config(config: &Value) -> Result<Self, Error> {
        read(config, Loader::Transformers)
    }

    /// The same for an MLX build's config, as mlx-lm reads it. It has other defaults, and ignores other fields.
    ///
    /// # Errors
    /// As [`from_config`](Self::from_config), and if the build names a model file of its own.
    pub fn from_mlx_config(config: &Value) -> Result<Self, Error> {
        let model = read(config, Loader::MlxLm)?;
        let fields = Fields::new(config);
        let is_ours = fields.get("model_file").is_none_or(|file| model.model_file.is_some_and(|ours| file == ours.0));
        fields.require(
            is_ours,
            "model_file",
            "names code that decides what the build computes, which is not run here",
        )?;
        Ok(model)
    }

    /// The same model with an MTP head, if its architecture has one. The trunk's tensors keep their ids.
    ///
    /// # Errors
    /// [`Error::Field`] if the config describes a head that is not supported.
    pub fn with_mtp(&self) -> Result<Self, Error> {
        self.with("mtp_num_hidden_layers", 1.into())
    }

    /// The same model with a head of its own.
    pub(crate) fn untied(&self) -> Result<Self, Error> {
        self.with("tie_word_embeddings", false.into())
    }

    fn with(&self, field: &str, value: Value) -> Result<Self, Error> {
        let mut fields = self.fields.clone();
        fields[field] = value;
        let model = lay_out(architectures::named(self.model_type)?, fields)?;
        Ok(Self { reading: self.reading, remarks: self.remarks.clone(), ..model })
    }
}

fn read(config: &Value, loader: Loader) -> Result<Model, Error> {
    let architecture = architectures::by_model_type(config)?;
    let custom_code = loader == Loader::Transformers && custom_code::is_named_by(config);
    let mut settings = settle(architecture, config, loader)?;
    if custom_code {
        custom_code::refuse_unknown_fields(architecture, config)?;
        let class = architecture.class;
        settings.remarks.push(format!("the code that auto_map names is not run: the model is transformers' {class}"));
    }
    let levels = [config, &config["text_config"]];
    let quantized = levels.iter().any(|level| level["quantization_config"]["quant_method"].is_string());
    let model = lay_out(architecture, settings.text)?;
    Ok(Model { reading: Reading { loader, custom_code, quantized }, remarks: settings.remarks, ..model })
}

fn lay_out(architecture: &Architecture, fields: Value) -> Result<Model, Error> {
    let mut builder = Builder::new(architecture.model_type, &fields)?;
    (architecture.describe)(&mut builder)?;
    let model = builder.model;
    Ok(Model { fields, ..model })
}

/// The text model's fields, such that mlx-lm computes from them what `loader` computes from `config`.
pub(crate) fn settle(architecture: &Architecture, config: &Value, loader: Loader) -> Result<Settings, Error> {
    let outer = Fields::new(config);
    let text = outer.get("text_config").filter(|_| architecture.nested).unwrap_or(config);
    outer.require(text.is_object(), "text_config", "must be an object")?;
    let mut settings = Settings { loader, text: text.clone(), remarks: Vec::new() };
    let layers = settings.fields().size("num_hidden_layers")?;
    outer.support_only_if(layers <= MAX_LAYERS, "num_hidden_layers", "passes the limit of 1024")?;
    if settings.is_mlx() {
        settings.overrule("hidden_act", "silu");
        settings.overrule("is_causal", true);
        settings.remove("per_layer_config");
    } else {
        refuse_what_mlx_ignores(settings.fields())?;
        // Each of transformers' two classes for a nested config reads its own level. The tensors have the last word.
        if outer.flag_or("tie_word_embeddings", false)? {
            settings.set("tie_word_embeddings", true);
        }
    }
    settings.default("rms_norm_eps", 1e-6);
    settings.default("attention_bias", false);
    (architecture.settle)(&mut settings)?;
    settings.default("num_key_value_heads", settings.fields().size("num_attention_heads")?);
    rope::config::settle(&mut settings, architecture.model_type, architecture.nested)?;
    Ok(settings)
}

fn refuse_what_mlx_ignores(config: Fields) -> Result<(), Error> {
    let is_silu = config.get("hidden_act").is_none_or(|name| name == "silu" || name == "swish");
    config.support_only_if(is_silu, "hidden_act", "must be \"silu\", since MLX ignores it")?;
    config.support_only_if(config.flag_or("is_causal", true)?, "is_causal", "must be true, since MLX ignores it")?;
    let is_uniform =
        config.get("per_layer_config").is_none_or(|layers| layers.as_object().is_some_and(|l| l.is_empty()));
    config.support_only_if(is_uniform, "per_layer_config", "must be absent, since MLX ignores it")
}
