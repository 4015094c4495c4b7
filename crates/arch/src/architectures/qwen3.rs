use serde_json::{Value, json};

use super::Architecture;
use crate::builder::{Builder, ExpertNames, Prefix};
use crate::{Block, Branch, Error, Scoring, rope};

pub(super) const DENSE: Architecture = Architecture {
    model_type: "qwen3",
    gguf: "qwen3",
    class: "Qwen3ForCausalLM",
    nested: false,
    keys: &[("feed_forward_length", "intermediate_size")],
    from_gguf: |_, _| Ok(()),
    describe: |builder| describe(builder, |b, _| b.mlp()),
};

pub(super) const MOE: Architecture = Architecture {
    model_type: "qwen3_moe",
    gguf: "qwen3moe",
    class: "Qwen3MoeForCausalLM",
    keys: &[
        ("feed_forward_length", "intermediate_size"),
        ("expert_count", "num_experts"),
        ("expert_used_count", "num_experts_per_tok"),
        ("expert_feed_forward_length", "moe_intermediate_size"),
    ],
    from_gguf: |_, config| {
        config["norm_topk_prob"] = true.into();
        Ok(())
    },
    describe: |builder| describe(builder, experts_or_mlp),
    ..DENSE
};

fn describe(
    builder: &mut Builder,
    feed_forward: fn(&mut Builder, usize) -> Result<Branch, Error>,
) -> Result<(), Error> {
    let (config, settings) = (builder.config, builder.attention_settings(None)?);
    for key in ["attention_bias", "use_sliding_window"] {
        config.require(!config.flag_or(key, false)?, key, "must be false, since MLX ignores it")?;
    }
    builder.spell_out("head_dim", settings.head_dim);
    builder.spell_out("max_position_embeddings", config.size_or("max_position_embeddings", 32_768)?);
    builder.trunk(Prefix::MODEL, Prefix::NONE, |b, layer| {
        let (norm, attention) = (b.norm("attn_norm", "input_layernorm"), b.with_qk_norms(&settings));
        let mixer = Block { norm, branches: vec![b.attention(attention, false)?], post_norm: None };
        let norm = b.norm("ffn_norm", "post_attention_layernorm");
        Ok([mixer, Block { norm, branches: vec![feed_forward(b, layer)?], post_norm: None }])
    })
}

fn experts_or_mlp(b: &mut Builder, layer: usize) -> Result<Branch, Error> {
    let config = b.config;
    config.require(config.flag_or("norm_topk_prob", false)?, "norm_topk_prob", "must be true")?;
    let unscaled = rope::parameters(config)["rope_type"] == "default";
    config.require(unscaled, "rope_scaling", "must be absent, since MLX ignores it in this architecture")?;
    // transformers 5 saves the count under its second name.
    let count = if config.get("num_local_experts").is_some() { "num_local_experts" } else { "num_experts" };
    let dense: &[Value] = config.get("mlp_only_layers").map_or(Ok(&[][..]), |_| config.list("mlp_only_layers"))?;
    let step = config.size_or("decoder_sparse_step", 1)?;
    b.spell_out("num_experts", config.size(count)?);
    b.spell_out("mlp_only_layers", dense);
    b.spell_out("decoder_sparse_step", step);
    if dense.contains(&json!(layer)) || !(layer + 1).is_multiple_of(step) {
        return b.mlp();
    }
    b.experts(&ExpertNames::MLP, [count, "moe_intermediate_size"], Scoring::Softmax, None)
}
