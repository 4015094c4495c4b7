use serde_json::Value;

use super::Architecture;
use crate::builder::{Builder, Prefix};
use crate::fields::Fields;
use crate::{Attention, Block, Branch, Error};

pub(super) const LLAMA: Architecture = Architecture {
    model_type: "llama",
    gguf: "llama",
    class: "LlamaForCausalLM",
    nested: false,
    keys: &[("feed_forward_length", "intermediate_size")],
    from_gguf,
    describe,
};

fn from_gguf(metadata: Fields, _: &mut Value) -> Result<(), Error> {
    metadata.require(
        metadata.count("expert_count")? == 0,
        "expert_count",
        "makes this a Mixtral, which is not supported",
    )
}

fn describe(builder: &mut Builder) -> Result<(), Error> {
    let attention = builder.attention_settings(Some(10_000.0))?;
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
