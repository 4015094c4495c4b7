use super::{Architecture, llama};
use crate::builder::{Builder, ExpertNames};
use crate::{Attention, Error, Scoring};

pub(super) const GRANITE_MOE: Architecture = Architecture {
    model_type: "granitemoe",
    gguf: "granitemoe",
    class: "GraniteMoeForCausalLM",
    nested: false,
    keys: &[
        ("feed_forward_length", "intermediate_size"),
        ("expert_count", "num_local_experts"),
        ("expert_used_count", "num_experts_per_tok"),
        ("embedding_scale", "embedding_multiplier"),
        ("residual_scale", "residual_multiplier"),
        ("attention.scale", "attention_multiplier"),
        ("logit_scale", "logits_scaling"),
    ],
    from_gguf: |_, _| Ok(()),
    describe,
};

const EXPERTS: ExpertNames = ExpertNames {
    module: "block_sparse_moe",
    router: "router.layer",
    fused_gate_up: "input_linear.weight",
    fused_down: "output_linear.weight",
};

fn describe(builder: &mut Builder) -> Result<(), Error> {
    let config = builder.config;
    builder.model.embedding_scale = config.real("embedding_multiplier")? as f32;
    builder.model.residual_scale = config.real("residual_multiplier")? as f32;
    builder.model.logit_scale = config.real("logits_scaling")?.recip() as f32;
    let attention =
        Attention { scale: config.real("attention_multiplier")? as f32, ..builder.attention_settings(None)? };
    llama::trunk(builder, &attention, |b| {
        b.experts(&EXPERTS, ["num_local_experts", "intermediate_size"], Scoring::Softmax, None)
    })
}
