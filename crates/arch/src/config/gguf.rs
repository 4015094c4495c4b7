//! The config with which transformers computes what llama.cpp computes from a GGUF.

use serde_json::{Value, json};

use crate::architecture::Architecture;
use crate::fields::Fields;
use crate::{Error, Store, architectures, rope};

/// The keys that llama.cpp reads for every architecture. Those that are not read below cannot change logits.
const COMMON_KEYS: [&str; 30] = [
    "attention.causal",
    "attention.head_count",
    "attention.head_count_kv",
    "attention.key_length",
    "attention.key_length_swa",
    "attention.layer_norm_rms_epsilon",
    "attention.value_length",
    "block_count",
    "classifier.output_labels",
    "context_length",
    "embedding_length",
    "embedding_length_out",
    "expert_count",
    "expert_group_count",
    "expert_group_used_count",
    "expert_used_count",
    "feed_forward_length",
    "nextn_predict_layers",
    "pooling_type",
    "rope.dimension_count",
    "rope.dimension_count_swa",
    "rope.freq_base",
    "rope.scale_linear",
    "rope.scaling.attn_factor",
    "rope.scaling.factor",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "rope.scaling.type",
    "rope.section_order",
    "vocab_size",
];

/// Rebuilds a Hugging Face config from a GGUF's metadata, given as a JSON object, and its tensors.
///
/// # Errors
/// [`Error::Architecture`] for an unknown architecture, [`Error::Field`] for a missing or malformed key or one that
/// makes llama.cpp compute what MLX cannot, and [`Error::Tensor`] for RoPE frequency factors that no `rope_scaling`
/// reproduces.
pub fn config_from_gguf(metadata: &Value, store: &impl Store) -> Result<Value, Error> {
    let architecture = architectures::by_gguf_name(metadata)?;
    let prefix = format!("{}.", architecture.gguf);
    let keys = Fields::prefixed(metadata, &prefix);
    refuse_what_mlx_lacks(Fields::new(metadata), keys)?;

    let mut config = json!({"architectures": [architecture.class], "model_type": architecture.model_type});
    for (key, field) in [
        ("embedding_length", "hidden_size"),
        ("context_length", "max_position_embeddings"),
        ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ] {
        keys.real(key)?;
        config[field] = keys.get(key).cloned().into();
    }
    let size = |key| keys.layer_size(key)?.ok_or_else(|| keys.error(key, "is missing"));
    let heads = size("attention.head_count")?;
    config["num_attention_heads"] = heads.into();
    for &(key, field) in architecture.gguf_sizes {
        config[field] = size(key)?.into();
    }
    let head_dim = keys.size_or("attention.key_length", keys.size("embedding_length")? / heads)?;
    config["num_hidden_layers"] = keys.size("block_count")?.saturating_sub(keys.count("nextn_predict_layers")?).into();
    config["num_key_value_heads"] = keys.layer_size("attention.head_count_kv")?.unwrap_or(heads).into();
    config["head_dim"] = head_dim.into();
    config["vocab_size"] = match store.shape("token_embd.weight") {
        Some(&[rows, _]) => rows.into(),
        _ => Fields::new(metadata).list("tokenizer.ggml.tokens")?.len().into(),
    };
    config["tie_word_embeddings"] = store.shape("output.weight").is_none().into();
    declare_biases(store, &mut config);
    if let Some(id) = metadata.get("tokenizer.ggml.bos_token_id") {
        config["bos_token_id"] = id.clone();
    }
    require_whole_heads(architecture, keys, head_dim)?;
    rope::gguf::declare(keys, store, head_dim, &mut config)?;
    (architecture.from_gguf)(keys, &mut config)?;
    Ok(config)
}

/// The keys under the architecture's name that llama.cpp does not read for it, so that neither do we.
pub fn ignored_gguf_keys(metadata: &Value) -> Vec<String> {
    let Ok(architecture) = architectures::by_gguf_name(metadata) else { return Vec::new() };
    let prefix = format!("{}.", architecture.gguf);
    let is_ignored = |key: &str| {
        let is_size = architecture.gguf_sizes.iter().any(|&(size, _)| size == key);
        let is_about_images = ["vision", "image_", "mrope"].iter().any(|word| key.contains(word));
        !(is_size || is_about_images || COMMON_KEYS.contains(&key) || architecture.gguf_keys.contains(&key))
    };
    let keys = metadata.as_object().into_iter().flat_map(|object| object.keys());
    keys.filter(|key| key.strip_prefix(&prefix).is_some_and(is_ignored)).cloned().collect()
}

fn refuse_what_mlx_lacks(metadata: Fields, keys: Fields) -> Result<(), Error> {
    let is_adapter = metadata.get("general.type").is_some_and(|kind| kind == "adapter");
    metadata.support_only_if(
        !is_adapter,
        "general.type",
        "makes this a LoRA adapter; merge it into its base model first",
    )?;
    let rotation = "prism.hadamard.version";
    metadata.support_only_if(
        metadata.get(rotation).is_none(),
        rotation,
        "asks for rotated activations, which MLX lacks",
    )?;
    keys.support_only_if(
        keys.flag_or("attention.causal", true)?,
        "attention.causal",
        "must be true: MLX attends causally",
    )?;
    let groups = "expert_group_count";
    keys.support_only_if(keys.count(groups)? <= 1, groups, "asks for experts chosen by group, which MLX's model lacks")
}

/// llama.cpp applies whichever biases it finds, and MLX has one switch for each kind.
fn declare_biases(store: &impl Store, config: &mut Value) {
    for name in store.names().into_iter().filter(|name| name.starts_with("blk.")) {
        match name.strip_suffix(".bias").and_then(|module| module.rsplit('.').next()) {
            Some("attn_q" | "attn_k" | "attn_v" | "attn_output") => config["attention_bias"] = true.into(),
            Some("ffn_gate" | "ffn_up" | "ffn_down") => config["mlp_bias"] = true.into(),
            _ => {}
        }
    }
}

fn require_whole_heads(architecture: &Architecture, keys: Fields, head_dim: usize) -> Result<(), Error> {
    let mut widths = vec!["attention.value_length", "attention.key_length_swa"];
    if !architecture.nested {
        widths.extend(["rope.dimension_count", "rope.dimension_count_swa"]);
    }
    widths.into_iter().try_for_each(|key| {
        keys.support_only_if(
            keys.size_or(key, head_dim)? == head_dim,
            key,
            "must equal the width of a key head, as in MLX",
        )
    })
}
