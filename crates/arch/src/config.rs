//! config.json: from GGUF metadata, and in the form that MLX loaders read.

use serde_json::{Value, json};

use crate::fields::Fields;
use crate::{Error, Model, Store, architectures, rope};

const COMMON_KEYS: [(&str, &str); 4] = [
    ("embedding_length", "hidden_size"),
    ("context_length", "max_position_embeddings"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
];

/// Fields that describe an earlier quantization, code to run, or the vision tower.
const NEVER_CARRIED: [&str; 11] = [
    "quantization",
    "quantization_config",
    "mererun_quantization",
    "model_file",
    "auto_map",
    "_name_or_path",
    "vision_config",
    "image_token_id",
    "video_token_id",
    "vision_start_token_id",
    "vision_end_token_id",
];

/// Rebuilds a Hugging Face config from a GGUF's metadata, given as a JSON object, and its tensors.
///
/// # Errors
/// [`Error::Architecture`] for an unknown architecture, [`Error::Field`] for a missing or malformed key, and
/// [`Error::Tensor`] for RoPE frequency factors that no `rope_scaling` reproduces.
pub fn config_from_gguf(metadata: &Value, store: &impl Store) -> Result<Value, Error> {
    let architecture = architectures::by_gguf_name(metadata)?;
    let prefix = format!("{}.", architecture.gguf);
    let keys = Fields::prefixed(metadata, &prefix);
    let mut config = json!({"architectures": [architecture.class], "model_type": architecture.model_type});
    for (key, field) in COMMON_KEYS.iter().chain(architecture.keys) {
        keys.real(key)?;
        config[field] = keys.get(key).cloned().into();
    }
    let heads = keys.size("attention.head_count")?;
    let head_dim = keys.size_or("attention.key_length", keys.size("embedding_length")? / heads)?;
    let theta = keys.real_or("rope.freq_base", 10_000.0)?;
    let vocabulary = match store.shape("token_embd.weight") {
        Some(&[rows, _]) => rows,
        _ => Fields::new(metadata).list("tokenizer.ggml.tokens")?.len(),
    };
    config["num_hidden_layers"] = keys.size("block_count")?.saturating_sub(keys.count("nextn_predict_layers")?).into();
    config["num_key_value_heads"] = keys.size_or("attention.head_count_kv", heads)?.into();
    config["head_dim"] = head_dim.into();
    config["vocab_size"] = vocabulary.into();
    config["rope_theta"] = theta.into();
    config["tie_word_embeddings"] = store.shape("output.weight").is_none().into();
    for (field, tensor) in [("attention_bias", "blk.0.attn_q.bias"), ("mlp_bias", "blk.0.ffn_up.bias")] {
        if store.shape(tensor).is_some() {
            config[field] = true.into();
        }
    }
    if let Some(id) = metadata.get("tokenizer.ggml.bos_token_id") {
        config["bos_token_id"] = id.clone();
    }
    let whole_head = architecture.nested || keys.size_or("rope.dimension_count", head_dim)? == head_dim;
    keys.require(whole_head, "rope.dimension_count", "must equal the head's width: MLX rotates all of it")?;
    let stated = rope::scaling_from_gguf(keys)?;
    if let Some(scaling) = frequency_factors(store, head_dim, theta, stated.is_some())?.or(stated) {
        config["rope_scaling"] = scaling;
    }
    (architecture.from_gguf)(keys, &mut config)?;
    Ok(config)
}

fn frequency_factors(store: &impl Store, head_dim: usize, theta: f64, scaled: bool) -> Result<Option<Value>, Error> {
    const NAME: &str = "rope_freqs.weight";
    let Some(shape) = store.shape(NAME) else { return Ok(None) };
    let refusal = || Error::tensor(NAME, "holds frequency factors that no rope_scaling of MLX reproduces");
    if shape != [head_dim / 2] || scaled {
        return Err(refusal());
    }
    let mut divisors = vec![0.0; head_dim / 2];
    store.read(NAME, 0, &mut divisors)?;
    rope::scaling_from_divisors(&divisors, theta).map(Some).ok_or_else(refusal)
}

/// The config that mlx-lm reads rightly for `model`, without `quantization`, stop tokens or MTP keys of its own.
///
/// # Errors
/// [`Error::Architecture`] for an unknown `model_type`, and [`Error::Field`] for a missing head count.
pub fn mlx_config(source: &Value, model: &Model) -> Result<Value, Error> {
    let architecture = architectures::by_model_type(source)?;
    let cleaned = |config: &Value| {
        let kept = config.as_object().into_iter().flatten().filter(|(key, _)| !NEVER_CARRIED.contains(&key.as_str()));
        kept.map(|(key, value)| (key.clone(), value.clone())).collect::<serde_json::Map<_, _>>()
    };
    let fields = Fields::new(source.get("text_config").unwrap_or(source));
    let (heads, mut rope) = (fields.size("num_attention_heads")?, rope::parameters(fields));
    let mut text = cleaned(source.get("text_config").unwrap_or(source));
    text.retain(|key, _| !["rope_parameters", "rope_scaling", "rope_theta"].contains(&key.as_str()));
    text.extend(model.spelled_out.clone());
    let mut text = Value::from(text);
    let tied = model.head == model.embedding;
    // mlx-lm's defaults for these are not transformers'.
    text["tie_word_embeddings"] = tied.into();
    text["num_key_value_heads"] = fields.size_or("num_key_value_heads", heads)?.into();
    text["attention_bias"] = fields.flag_or("attention_bias", false)?.into();
    if let Some((name, _)) = model.model_file {
        text["model_file"] = name.into();
    }
    if architecture.nested {
        text["model_type"] = format!("{}_text", architecture.model_type).into();
        text["rope_parameters"] = rope;
        let mut outer = if source.get("text_config").is_some() { cleaned(source).into() } else { json!({}) };
        outer["architectures"] = json!([architecture.class]);
        outer["model_type"] = architecture.model_type.into();
        outer["tie_word_embeddings"] = tied.into();
        outer["text_config"] = text;
        return Ok(outer);
    }
    text["rope_theta"] =
        rope.as_object_mut().and_then(|rope| rope.shift_remove("rope_theta")).unwrap_or(json!(10_000.0));
    if rope["rope_type"] != "default" {
        text["rope_scaling"] = rope;
    }
    Ok(text)
}

/// States which modules are quantized, as `(path, bits, group)`, under both keys that loaders read.
/// The most common format becomes the default, and every other module gets an entry of its own. A path is a
/// [`Tensor::module`](crate::Tensor::module). Start from [`mlx_config`], since mlx-lm has other defaults than
/// transformers.
///
/// # Errors
/// [`Error::Field`] if `config` is no object, a path ends in `.weight`, or MLX lacks the bits or the group.
pub fn set_quantization(config: &mut Value, modules: &[(&str, usize, usize)]) -> Result<(), Error> {
    Fields::new(config).require(config.is_object(), "quantization", "can be set only in an object")?;
    for &(path, bits, group) in modules {
        let plausible =
            !path.ends_with(".weight") && [2, 3, 4, 5, 6, 8].contains(&bits) && [32, 64, 128].contains(&group);
        Fields::new(config).require(plausible, path, "needs a module's path, then bits and a group that MLX has")?;
    }
    let mut counts = std::collections::BTreeMap::new();
    modules.iter().for_each(|&(_, bits, group)| *counts.entry((bits, group)).or_insert(0) += 1);
    let Some((default, _)) = counts.into_iter().max_by_key(|&(_, count)| count) else { return Ok(()) };
    let mut table = json!({"group_size": default.1, "bits": default.0, "mode": "affine"});
    for &(path, bits, group) in modules.iter().filter(|module| (module.1, module.2) != default) {
        table[path] = json!({"group_size": group, "bits": bits});
    }
    config["quantization"] = table.clone();
    config["quantization_config"] = table;
    Ok(())
}

/// The bits and group that a config gives to a module that has scales.
///
/// # Errors
/// [`Error::Field`] if the config states no quantization, or a mode other than affine.
pub fn module_quantization(config: &Value, path: &str) -> Result<(usize, usize), Error> {
    let table = Fields::new(config).get("quantization").ok_or_else(|| Error::field("quantization", "is missing"))?;
    let entry = Fields::new(table.get(path).filter(|entry| entry.is_object()).unwrap_or(table));
    entry.require(entry.get("mode").is_none_or(|mode| mode == "affine"), "mode", "must be \"affine\"")?;
    Ok((entry.size_or("bits", 4)?, entry.size_or("group_size", 64)?))
}
