use serde_json::Value;

use super::Architecture;
use crate::builder::{Builder, ExpertNames, Prefix};
use crate::fields::Fields;
use crate::{Attention, Block, Error, Role, Scoring};

pub(super) const KOLIBRI: Architecture = Architecture {
    model_type: "kolibri1",
    gguf: "kolibri1",
    class: "Kolibri1ForCausalLM",
    nested: false,
    keys: &[
        ("expert_count", "num_experts"),
        ("expert_used_count", "num_experts_per_tok"),
        ("expert_feed_forward_length", "moe_intermediate_size"),
        ("expert_shared_feed_forward_length", "shared_expert_intermediate_size"),
        ("attention.sliding_window", "sliding_window"),
    ],
    from_gguf,
    describe,
};

fn from_gguf(metadata: Fields, config: &mut Value) -> Result<(), Error> {
    config["norm_topk_prob"] = metadata.flag_or("expert_weights_norm", false)?.into();
    let kind = |sliding: &Value| if sliding == true { "sliding_attention" } else { "full_attention" };
    config["layer_types"] = metadata.list("attention.sliding_window_pattern")?.iter().map(kind).collect();
    Ok(())
}

fn describe(builder: &mut Builder) -> Result<(), Error> {
    let config = builder.config;
    builder.model.model_file = Some(("kolibri1.py", include_str!("kolibri1.py")));
    config.list("layer_types")?;
    let (settings, experts) = (builder.attention_settings(None)?, config.size("num_experts")?);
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
        (bias.hf_name, bias.keep_f32) = (hf_name, true);
        let bias = Some(bias.id);
        let routed = b.experts(&ExpertNames::MLP, ["num_experts", "moe_intermediate_size"], scoring, bias)?;
        let branches = vec![routed, b.shared_expert("mlp.shared_experts")?];
        Ok([mixer, Block { norm, branches, post_norm: Some(b.norm("post_ffw_norm", "post_ffn_norm")) }])
    })
}
