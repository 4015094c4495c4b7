use serde_json::Value;

use crate::architecture::Architecture;
use crate::builder::{Builder, Prefix};
use crate::cores::swiglu::ExpertNames;
use crate::fields::Fields;
use crate::settings::Settings;
use crate::{Attention, Block, Error, Role, Scoring};

pub(super) const KOLIBRI: Architecture = Architecture {
    model_type: "kolibri1",
    gguf: "kolibri1",
    class: "Kolibri1ForCausalLM",
    nested: false,
    gguf_sizes: &[
        ("expert_count", "num_experts"),
        ("expert_used_count", "num_experts_per_tok"),
        ("expert_feed_forward_length", "moe_intermediate_size"),
        ("expert_shared_feed_forward_length", "shared_expert_intermediate_size"),
        ("attention.sliding_window", "sliding_window"),
    ],
    gguf_keys: &[
        "attention.sliding_window_pattern",
        "expert_gating_func",
        "expert_shared_count",
        "expert_weights_norm",
    ],
    from_gguf,
    fields: &[
        "head_dtype",
        "layer_types",
        "moe_intermediate_size",
        "norm_topk_prob",
        "num_experts",
        "num_experts_per_tok",
        "num_local_experts",
        "shared_expert_intermediate_size",
        "sliding_window",
        "use_sliding_window",
    ],
    spellings: &[
        ("mlp.gate.e_score_correction_bias", "mlp.expert_bias"),
        ("post_self_attn_layernorm.weight", "post_attn_norm.weight"),
        ("post_mlp_layernorm.weight", "post_ffn_norm.weight"),
    ],
    settle,
    describe,
};

/// llama.cpp's number for a sigmoid on the router's logits.
const SIGMOID: usize = 2;

fn layer_type(sliding: bool) -> &'static str {
    if sliding { "sliding_attention" } else { "full_attention" }
}

fn from_gguf(metadata: Fields, config: &mut Value) -> Result<(), Error> {
    let is_sigmoid = metadata.size_or("expert_gating_func", SIGMOID)? == SIGMOID;
    metadata.support_only_if(is_sigmoid, "expert_gating_func", "must be 2, a sigmoid: the model file has no other")?;
    config["norm_topk_prob"] = metadata.flag_or("expert_weights_norm", false)?.into();
    let pattern = metadata.list("attention.sliding_window_pattern")?;
    config["layer_types"] = pattern.iter().map(|sliding| layer_type(sliding != false && sliding != 0)).collect();
    Ok(())
}

fn settle(settings: &mut Settings) -> Result<(), Error> {
    if settings.is_mlx() {
        return settings.fields().list("layer_types").map(drop);
    }
    settings.overrule("attention_bias", false);
    settings.default_kv_heads(4);
    settings.name_expert_count();
    for (field, size) in [("head_dim", 128), ("sliding_window", 513), ("num_experts_per_tok", 6)] {
        settings.default(field, size);
    }
    settings.default("max_position_embeddings", 262_144);
    let layers = 1..=settings.fields().size("num_hidden_layers")?;
    settings.default("layer_types", Value::from_iter(layers.map(|layer| layer_type(!layer.is_multiple_of(5)))));
    Ok(())
}

fn describe(builder: &mut Builder) -> Result<(), Error> {
    let config = builder.config;
    builder.model.model_file = Some(("kolibri1.py", include_str!("kolibri1.py")));
    let settings = builder.attention_settings()?;
    let experts = config.size("num_experts")?;
    let scoring = if config.flag_or("norm_topk_prob", false)? { Scoring::NormalizedSigmoid } else { Scoring::Sigmoid };
    builder.trunk(Prefix::MODEL, Prefix::NONE, |b, layer| {
        let norm = b.norm("attn_norm", "input_layernorm");
        let window = b.window(layer)?;
        // Only the sliding layers know positions.
        let attention = Attention { window, rope: window.and(settings.rope.clone()), ..b.with_qk_norms(&settings) };
        let branches = vec![b.attention(attention, false)?];
        let mixer = Block { norm, branches, post_norm: Some(b.norm("post_attention_norm", "post_attn_norm")) };

        let norm = b.norm("ffn_norm", "post_attention_layernorm");
        let hf_name = b.hf_name("moe.router.expert_bias");
        let bias = b.tensor("exp_probs_b.bias", "mlp.expert_bias", Role::Small, &[experts]);
        bias.hf_name = hf_name;
        bias.keep_f32 = true;
        let bias = Some(bias.id);
        let routed = b.experts(&ExpertNames::MLP, ["num_experts", "moe_intermediate_size"], scoring, bias)?;
        let branches = vec![routed, b.shared_expert("mlp.shared_experts")?];
        Ok([mixer, Block { norm, branches, post_norm: Some(b.norm("post_ffw_norm", "post_ffn_norm")) }])
    })
}
