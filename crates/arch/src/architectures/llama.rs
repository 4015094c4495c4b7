use serde_json::Value;

use crate::architecture::Architecture;
use crate::builder::{Builder, Prefix};
use crate::fields::Fields;
use crate::settings::Settings;
use crate::{Attention, Block, Branch, Error};

pub(super) const LLAMA: Architecture = Architecture {
    model_type: "llama",
    gguf: "llama",
    class: "LlamaForCausalLM",
    nested: false,
    gguf_sizes: &[("feed_forward_length", "intermediate_size")],
    gguf_keys: &[],
    from_gguf,
    fields: &["mlp_bias"],
    spellings: &[],
    settle,
    describe,
};

fn from_gguf(metadata: Fields, _: &mut Value) -> Result<(), Error> {
    let is_dense = metadata.count("expert_count")? == 0;
    metadata.support_only_if(is_dense, "expert_count", "makes this a Mixtral, which is not supported")
}

/// mlx-lm's llama has windows and a second layout of RoPE, which transformers' lacks.
fn settle(settings: &mut Settings) -> Result<(), Error> {
    if !settings.is_mlx() {
        settings.overrule("rope_traditional", false);
        return settings.ignore_layer_types();
    }
    settings.default("tie_word_embeddings", true);
    let config = settings.fields();
    let is_interleaved = config.flag_or("rope_traditional", false)?;
    config.support_only_if(!is_interleaved, "rope_traditional", "asks for interleaved RoPE, which is not supported")
}

fn describe(builder: &mut Builder) -> Result<(), Error> {
    let attention = builder.attention_settings()?;
    trunk(builder, &attention, |builder| {
        let mlp = builder.mlp()?;
        builder.biases_if("mlp_bias", &mlp)?;
        Ok(mlp)
    })
}

/// Llama's layers around any feed-forward branch.
pub(super) fn trunk(
    builder: &mut Builder,
    attention: &Attention,
    feed_forward: impl Fn(&mut Builder) -> Result<Branch, Error>,
) -> Result<(), Error> {
    builder.trunk(Prefix::MODEL, Prefix::NONE, |b, layer| {
        let norm = b.norm("attn_norm", "input_layernorm");
        let attention = b.attention(Attention { window: b.window(layer)?, ..attention.clone() }, true)?;
        let mixer = Block { norm, branches: vec![attention], post_norm: None };
        let norm = b.norm("ffn_norm", "post_attention_layernorm");
        Ok([mixer, Block { norm, branches: vec![feed_forward(b)?], post_norm: None }])
    })
}
