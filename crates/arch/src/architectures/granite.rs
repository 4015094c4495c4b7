use serde_json::Value;

use super::llama;
use crate::architecture::Architecture;
use crate::builder::Builder;
use crate::cores::swiglu::ExpertNames;
use crate::fields::Fields;
use crate::settings::{Settings, head_dim};
use crate::{Attention, Error, Scoring};

pub(super) const GRANITE_MOE: Architecture = Architecture {
    model_type: "granitemoe",
    gguf: "granitemoe",
    class: "GraniteMoeForCausalLM",
    nested: false,
    gguf_sizes: &[
        ("feed_forward_length", "intermediate_size"),
        ("expert_count", "num_local_experts"),
        ("expert_used_count", "num_experts_per_tok"),
    ],
    gguf_keys: &["embedding_scale", "residual_scale", "attention.scale", "logit_scale"],
    from_gguf,
    fields: &[
        "num_local_experts",
        "num_experts_per_tok",
        "embedding_multiplier",
        "residual_multiplier",
        "attention_multiplier",
        "logits_scaling",
    ],
    spellings: &[
        ("moe.experts.gate_up_proj", "moe.input_linear.weight"),
        ("moe.experts.down_proj", "moe.output_linear.weight"),
        ("moe.router.weight", "moe.router.layer.weight"),
    ],
    settle,
    describe,
};

const EXPERTS: ExpertNames = ExpertNames {
    module: "block_sparse_moe",
    router: "router.layer",
    fused_gate_up: "input_linear.weight",
    fused_down: "output_linear.weight",
};

fn from_gguf(metadata: Fields, config: &mut Value) -> Result<(), Error> {
    let usual_scale = (head_dim(Fields::new(config))? as f64).powf(-0.5);
    metadata.real("logit_scale")?;
    for (key, field, default) in [
        ("embedding_scale", "embedding_multiplier", 1.0),
        ("residual_scale", "residual_multiplier", 1.0),
        ("attention.scale", "attention_multiplier", usual_scale),
        ("logit_scale", "logits_scaling", 1.0),
    ] {
        metadata.nonzero_or(key, default)?;
        config[field] = metadata.get(key).filter(|&value| value != 0.0).cloned().unwrap_or(default.into());
    }
    Ok(())
}

fn settle(settings: &mut Settings) -> Result<(), Error> {
    settings.default("tie_word_embeddings", settings.is_mlx());
    settings.default("max_position_embeddings", 2048);
    settings.default("num_local_experts", 8);
    settings.default("num_experts_per_tok", 2);
    for field in ["embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling"] {
        settings.default(field, 1.0);
    }
    settings.ignore_layer_types()?;
    let config = settings.fields();
    let fills_the_stream = head_dim(config)? == config.size("hidden_size")? / config.size("num_attention_heads")?;
    config.support_only_if(fills_the_stream, "head_dim", "must be hidden_size over the heads, since MLX ignores it")
}

fn describe(builder: &mut Builder) -> Result<(), Error> {
    let config = builder.config;
    builder.model.embedding_scale = config.real("embedding_multiplier")? as f32;
    builder.model.residual_scale = config.real("residual_multiplier")? as f32;
    builder.model.logit_scale = config.real("logits_scaling")?.recip() as f32;
    let scale = config.real("attention_multiplier")? as f32;
    let attention = Attention { scale, ..builder.attention_settings()? };
    llama::trunk(builder, &attention, |b| {
        b.experts(&EXPERTS, ["num_local_experts", "intermediate_size"], Scoring::Softmax, None)
    })
}
