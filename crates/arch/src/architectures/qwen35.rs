use serde_json::{Value, json};

use crate::architecture::Architecture;
use crate::builder::{Builder, Prefix};
use crate::cores::swiglu::ExpertNames;
use crate::fields::Fields;
use crate::settings::Settings;
use crate::tensor::Form;
use crate::{Attention, Block, Branch, Error, Gate, MtpHead, Role, Scoring};

pub(super) const DENSE: Architecture = Architecture {
    model_type: "qwen3_5",
    gguf: "qwen35",
    class: "Qwen3_5ForConditionalGeneration",
    nested: true,
    gguf_sizes: &[("feed_forward_length", "intermediate_size")],
    gguf_keys: &[
        "attention.recurrent_layers",
        "full_attention_interval",
        "norm_top_k_prob",
        "rope.dimension_sections",
        "ssm.conv_kernel",
        "ssm.group_count",
        "ssm.inner_size",
        "ssm.state_size",
        "ssm.time_step_rank",
        "ssm.v_head_reordered",
    ],
    from_gguf,
    fields: &[
        "attn_output_gate",
        "full_attention_interval",
        "layer_types",
        "linear_conv_kernel_dim",
        "linear_key_head_dim",
        "linear_num_key_heads",
        "linear_num_value_heads",
        "linear_value_head_dim",
        "mamba_ssm_dtype",
        "mlp_only_layers",
        "moe_intermediate_size",
        "mtp_use_dedicated_embeddings",
        "num_experts",
        "num_experts_per_tok",
        "shared_expert_intermediate_size",
        "text_config",
        "vision_config",
    ],
    // Ollama's spelling.
    spellings: &[(".ssm_dt", ".ssm_dt.bias")],
    settle: settle_dense,
    describe: |builder| describe(builder, |b| Ok(vec![b.mlp()?])),
};

pub(super) const MOE: Architecture = Architecture {
    model_type: "qwen3_5_moe",
    gguf: "qwen35moe",
    class: "Qwen3_5MoeForConditionalGeneration",
    gguf_sizes: &[
        ("expert_count", "num_experts"),
        ("expert_used_count", "num_experts_per_tok"),
        ("expert_feed_forward_length", "moe_intermediate_size"),
        ("expert_shared_feed_forward_length", "shared_expert_intermediate_size"),
    ],
    settle: settle_experts,
    describe: |builder| describe(builder, experts),
    ..DENSE
};

const INTERVAL: &str = "full_attention_interval";
const BODY: Prefix = Prefix { hf: "model.language_model.", mlx: "language_model.model." };
const HEAD: Prefix = Prefix { hf: "", mlx: "language_model." };

fn from_gguf(metadata: Fields, config: &mut Value) -> Result<(), Error> {
    let value_heads = metadata.size("ssm.time_step_rank")?;
    config["linear_num_value_heads"] = value_heads.into();
    config["linear_num_key_heads"] = metadata.size("ssm.group_count")?.into();
    config["linear_key_head_dim"] = metadata.size("ssm.state_size")?.into();
    config["linear_value_head_dim"] = (metadata.size("ssm.inner_size")? / value_heads).into();
    config["linear_conv_kernel_dim"] = metadata.size("ssm.conv_kernel")?.into();
    config["full_attention_interval"] = metadata.size_or("full_attention_interval", 4)?.into();
    config["mtp_num_hidden_layers"] = metadata.count("nextn_predict_layers")?.into();
    let is_dealt = metadata.flag_or("ssm.v_head_reordered", true)?;
    metadata.support_only_if(
        is_dealt,
        "ssm.v_head_reordered",
        "must be true: llama.cpp and Ollama disagree on such a file",
    )?;
    let is_normalized = metadata.flag_or("norm_top_k_prob", true)?;
    metadata.support_only_if(
        is_normalized,
        "norm_top_k_prob",
        "must be true: llama.cpp and Ollama disagree on such a file",
    )?;
    rope_from_gguf(metadata, config)?;

    let layers = Fields::new(config).size("num_hidden_layers")?;
    let recurrent: Vec<bool> =
        match (metadata.get("attention.recurrent_layers"), metadata.get("attention.head_count_kv")) {
            (Some(Value::Array(flags)), _) => flags.iter().map(|flag| flag != false && flag != 0).collect(),
            (Some(_), _) => return Err(metadata.error("attention.recurrent_layers", "must be a list")),
            // Ollama gives a delta net no KV heads.
            (None, Some(Value::Array(heads))) if heads.contains(&json!(0)) => heads.iter().map(|n| n == 0).collect(),
            (None, _) => return Ok(()),
        };
    let kind = |recurrent| if recurrent { "linear_attention" } else { "full_attention" };
    config["layer_types"] = recurrent.into_iter().take(layers).map(kind).collect();
    Ok(())
}

/// Joins the rotary share to the scaling, since of two tables transformers reads only one.
fn rope_from_gguf(metadata: Fields, config: &mut Value) -> Result<(), Error> {
    let head_dim = Fields::new(config).size("head_dim")?;
    let mut rope = config["rope_scaling"].take();
    rope["partial_rotary_factor"] =
        (metadata.size_or("rope.dimension_count", head_dim)? as f64 / head_dim as f64).into();
    let sections = metadata.list_or_empty("rope.dimension_sections")?;
    // Text has the same position in the first three sections, and none in the fourth.
    let is_all_text = sections.iter().skip(3).all(|pairs| pairs == 0);
    metadata.support_only_if(is_all_text, "rope.dimension_sections", "has a fourth section, which MLX lacks")?;
    if !sections.is_empty() {
        rope["mrope_section"] = sections.iter().take(3).cloned().collect();
    }
    config["rope_parameters"] = rope;
    Ok(())
}

fn settle_dense(settings: &mut Settings) -> Result<(), Error> {
    if !settings.is_mlx() {
        // mlx-lm would build experts.
        settings.overrule("num_experts", 0);
    }
    settle(settings, 4)
}

fn settle_experts(settings: &mut Settings) -> Result<(), Error> {
    if !settings.is_mlx() {
        settings.overrule("norm_topk_prob", true);
        settings.default("num_experts_per_tok", 8);
    }
    settle(settings, 2)
}

fn settle(settings: &mut Settings, default_kv_heads: usize) -> Result<(), Error> {
    settings.default("linear_conv_kernel_dim", 4);
    settings.default("linear_num_key_heads", 16);
    settings.default("linear_value_head_dim", 128);
    if settings.is_mlx() {
        settings.default("num_key_value_heads", 8);
        settings.default("linear_num_value_heads", 64);
        settings.default("linear_key_head_dim", 192);
    } else {
        settings.default_kv_heads(default_kv_heads);
        settings.default("linear_num_value_heads", 32);
        settings.default("linear_key_head_dim", 128);
        settings.default("head_dim", 256);
        settings.default("max_position_embeddings", 32_768);
        interval_from_layer_types(settings)?;
    }
    let config = settings.fields();
    let attends = config.size_or(INTERVAL, 4)? <= config.size("num_hidden_layers")?;
    config.support_only_if(attends, INTERVAL, "leaves no layer of full attention, and MLX needs one")
}

/// transformers goes by `layer_types`, and mlx-lm by the interval alone.
fn interval_from_layer_types(settings: &mut Settings) -> Result<(), Error> {
    let config = settings.fields();
    if config.get("layer_types").is_none() {
        return Ok(());
    }
    let is_full = |kind: &Value| match kind.as_str() {
        Some("full_attention" | "attention") => Ok(true),
        Some("linear_attention" | "mamba") => Ok(false),
        _ => Err(config.error("layer_types", format!("holds {kind}, which this architecture lacks"))),
    };
    let full: Vec<bool> = config.list("layer_types")?.iter().map(is_full).collect::<Result<_, _>>()?;
    config.require(full.len() == config.size("num_hidden_layers")?, "layer_types", "must list every layer")?;
    let interval = full.iter().position(|&full| full).unwrap_or(full.len()) + 1;
    let is_regular = full.iter().zip(1usize..).all(|(&full, layer)| full == layer.is_multiple_of(interval));
    config.support_only_if(
        is_regular,
        "layer_types",
        "has no regular interval of full attention, which is all that MLX reads",
    )?;
    if config.size_or(INTERVAL, 4)? != interval {
        settings.set(INTERVAL, interval);
    }
    Ok(())
}

fn describe(builder: &mut Builder, feed_forward: fn(&mut Builder) -> Result<Vec<Branch>, Error>) -> Result<(), Error> {
    let config = builder.config;
    builder.norm_form = Form::ShiftedNorm;
    let settings = Attention { gated: true, ..builder.attention_settings()? };
    let layer = |b: &mut Builder, full: bool| {
        let norm = b.norm("attn_norm", "input_layernorm");
        let mixer = match full.then(|| b.with_qk_norms(&settings)) {
            Some(attention) => b.attention(attention, false)?,
            None => b.delta_net()?,
        };
        let mixer = Block { norm, branches: vec![mixer], post_norm: None };
        let norm = b.norm("post_attention_norm", "post_attention_layernorm");
        Ok([mixer, Block { norm, branches: feed_forward(b)?, post_norm: None }])
    };
    let interval = config.size_or(INTERVAL, 4)?;
    builder.trunk(BODY, HEAD, |b, index| layer(b, (index + 1).is_multiple_of(interval)))?;

    let heads = config.count("mtp_num_hidden_layers")?;
    config.support_only_if(heads <= 1, "mtp_num_hidden_layers", "is more than the one MTP layer that is supported")?;
    if heads == 0 {
        return Ok(());
    }
    let hidden = builder.model.hidden;
    builder.enter_mtp(HEAD, "mtp.");
    let embedding_norm = builder.norm("nextn.enorm", "pre_fc_norm_embedding");
    let hidden_norm = builder.norm("nextn.hnorm", "pre_fc_norm_hidden");
    let join = builder.matrix("nextn.eh_proj", "fc", Role::MtpJoin, hidden, 2 * hidden).id;
    let final_norm = builder.norm("nextn.shared_head_norm", "norm");
    builder.enter_mtp(HEAD, "mtp.layers.0.");
    let blocks = layer(builder, true)?.into();
    builder.model.mtp = Some(MtpHead { embedding_norm, hidden_norm, join, blocks, final_norm });
    Ok(())
}

fn experts(b: &mut Builder) -> Result<Vec<Branch>, Error> {
    b.config.require(b.config.flag_or("norm_topk_prob", true)?, "norm_topk_prob", "must be true")?;
    let routed = b.experts(&ExpertNames::MLP, ["num_experts", "moe_intermediate_size"], Scoring::Softmax, None)?;
    let gate = b.matrix("ffn_gate_inp_shexp", "mlp.shared_expert_gate", Role::Router, 1, b.model.hidden).id;
    Ok(vec![routed, Branch { gate: Gate::Sigmoid(gate), ..b.shared_expert("mlp.shared_expert")? }])
}
