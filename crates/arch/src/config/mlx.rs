//! A build's config.

use serde_json::{Map, Value, json};

use crate::{Error, Model, architectures, describe};

/// Fields that describe an earlier quantization, the source's files, code to run, or the vision tower.
const NEVER_CARRIED: [&str; 14] = [
    "quantization",
    "quantization_config",
    "compression_config",
    "mererun_quantization",
    "quantize_activations",
    "transformers_weights",
    "model_file",
    "auto_map",
    "_name_or_path",
    "vision_config",
    "image_token_id",
    "video_token_id",
    "vision_start_token_id",
    "vision_end_token_id",
];

/// The config with which mlx-lm computes `model`, which was described from `source`. It has no `quantization`, and
/// no stop tokens or MTP keys of its own.
///
/// # Errors
/// As [`Model::from_config`].
pub fn mlx_config(source: &Value, model: &Model) -> Result<Value, Error> {
    let architecture = architectures::by_model_type(source)?;
    let settings = describe::settle(architecture, source, model.reading.loader)?;
    let mut text = carried(&settings.text);
    text.insert("tie_word_embeddings".into(), model.is_tied().into());
    if let Some((name, _)) = model.model_file {
        text.insert("model_file".into(), name.into());
    }
    if !architecture.nested {
        flatten_rope(&mut text);
        return Ok(text.into());
    }
    text.insert("model_type".into(), format!("{}_text", architecture.model_type).into());
    let mut outer = if source.get("text_config").is_some() { carried(source).into() } else { json!({}) };
    outer["architectures"] = json!([architecture.class]);
    outer["model_type"] = architecture.model_type.into();
    outer["tie_word_embeddings"] = model.is_tied().into();
    outer["text_config"] = text.into();
    Ok(outer)
}

fn carried(config: &Value) -> Map<String, Value> {
    let mut fields = config.as_object().cloned().unwrap_or_default();
    fields.retain(|key, _| !NEVER_CARRIED.contains(&key.as_str()));
    fields
}

/// Most of mlx-lm's models ignore `rope_parameters`.
fn flatten_rope(fields: &mut Map<String, Value>) {
    let Some(Value::Object(mut rope)) = fields.shift_remove("rope_parameters") else { return };
    fields.extend(rope.shift_remove_entry("rope_theta"));
    if rope["rope_type"] != "default" {
        fields.insert("rope_scaling".into(), rope.into());
    }
}
