use serde_json::{Value, json};

use crate::architecture::Architecture;
use crate::builder::{Builder, Prefix};
use crate::cores::swiglu::ExpertNames;
use crate::fields::Fields;
use crate::settings::{Settings, head_dim};
use crate::{Block, Branch, Error, Scoring};

pub(super) const DENSE: Architecture = Architecture {
    model_type: "qwen3",
    gguf: "qwen3",
    class: "Qwen3ForCausalLM",
    nested: false,
    gguf_sizes: &[("feed_forward_length", "intermediate_size")],
    gguf_keys: &[],
    from_gguf: |_, _| Ok(()),
    fields: &[
        "decoder_sparse_step",
        "layer_types",
        "max_window_layers",
        "mlp_only_layers",
        "moe_intermediate_size",
        "norm_topk_prob",
        "num_experts",
        "num_experts_per_tok",
        "num_local_experts",
        "sliding_window",
        "use_sliding_window",
    ],
    spellings: &[],
    settle: settle_dense,
    describe: |builder| describe(builder, |b, _| b.mlp()),
};

pub(super) const MOE: Architecture = Architecture {
    model_type: "qwen3_moe",
    gguf: "qwen3moe",
    class: "Qwen3MoeForCausalLM",
    gguf_sizes: &[
        ("feed_forward_length", "intermediate_size"),
        ("expert_count", "num_experts"),
        ("expert_used_count", "num_experts_per_tok"),
    ],
    gguf_keys: &["expert_feed_forward_length"],
    from_gguf: experts_from_gguf,
    settle: settle_experts,
    describe: |builder| describe(builder, experts_or_mlp),
    ..DENSE
};

fn experts_from_gguf(metadata: Fields, config: &mut Value) -> Result<(), Error> {
    let fields = Fields::new(config);
    let share = fields.size("intermediate_size")? / fields.size("num_experts_per_tok")?;
    config["moe_intermediate_size"] = metadata.layer_size("expert_feed_forward_length")?.unwrap_or(share).into();
    config["norm_topk_prob"] = true.into();
    Ok(())
}

fn settle_dense(settings: &mut Settings) -> Result<(), Error> {
    settings.default_kv_heads(32);
    settings.default("head_dim", 128);
    let config = settings.fields();
    let has_late_layers = config.number_or("max_window_layers", 28.0)? < config.size("num_hidden_layers")? as f64;
    let can_slide = if config.get("layer_types").is_some() { settings.has_sliding_layer()? } else { has_late_layers };
    settle(settings, can_slide)
}

fn settle_experts(settings: &mut Settings) -> Result<(), Error> {
    settings.default_kv_heads(4);
    settings.name_expert_count();
    settings.default("head_dim", head_dim(settings.fields())?);
    settings.default("num_experts_per_tok", 8);
    settings.default("intermediate_size", 6144);
    settings.default("mlp_only_layers", json!([]));
    settings.default("decoder_sparse_step", 1);
    settle(settings, true)
}

/// `can_slide` says that some layer would take a window.
fn settle(settings: &mut Settings, can_slide: bool) -> Result<(), Error> {
    settings.default("max_position_embeddings", 32_768);
    if settings.is_mlx() {
        settings.overrule("attention_bias", false);
        settings.overrule("use_sliding_window", false);
    }
    let config = settings.fields();
    let is_biased = config.flag_or("attention_bias", false)?;
    config.support_only_if(!is_biased, "attention_bias", "must be false, since MLX ignores it")?;
    let has_window = settings.text.get("sliding_window") != Some(&Value::Null);
    let slides = config.flag_or("use_sliding_window", false)? && has_window && can_slide;
    config.support_only_if(!slides, "use_sliding_window", "must be false, since MLX ignores it")
}

fn describe(
    builder: &mut Builder,
    feed_forward: fn(&mut Builder, usize) -> Result<Branch, Error>,
) -> Result<(), Error> {
    let settings = builder.attention_settings()?;
    builder.trunk(Prefix::MODEL, Prefix::NONE, |b, layer| {
        let norm = b.norm("attn_norm", "input_layernorm");
        let attention = b.with_qk_norms(&settings);
        let mixer = Block { norm, branches: vec![b.attention(attention, false)?], post_norm: None };
        let norm = b.norm("ffn_norm", "post_attention_layernorm");
        Ok([mixer, Block { norm, branches: vec![feed_forward(b, layer)?], post_norm: None }])
    })
}

fn experts_or_mlp(b: &mut Builder, layer: usize) -> Result<Branch, Error> {
    let config = b.config;
    let is_normalized = config.flag_or("norm_topk_prob", false)?;
    config.support_only_if(
        is_normalized,
        "norm_topk_prob",
        "must be true: other weights for experts are not supported",
    )?;
    let is_dense = config.list("mlp_only_layers")?.contains(&json!(layer));
    if is_dense || !(layer + 1).is_multiple_of(config.size("decoder_sparse_step")?) {
        return b.mlp();
    }
    b.experts(&ExpertNames::MLP, ["num_experts", "moe_intermediate_size"], Scoring::Softmax, None)
}
