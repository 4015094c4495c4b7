use serde_json::Value;

use super::Architecture;
use crate::builder::{Builder, ExpertNames, Prefix};
use crate::fields::Fields;
use crate::tensor::{Form, Order};
use crate::{Attention, Block, Branch, Core, Delta, Error, Gate, MtpHead, Role, Scoring, rope};

pub(super) const DENSE: Architecture = Architecture {
    model_type: "qwen3_5",
    gguf: "qwen35",
    class: "Qwen3_5ForConditionalGeneration",
    nested: true,
    keys: &[("feed_forward_length", "intermediate_size")],
    from_gguf,
    describe: |builder| describe(builder, |b| Ok(vec![b.mlp()?])),
};

pub(super) const MOE: Architecture = Architecture {
    model_type: "qwen3_5_moe",
    gguf: "qwen35moe",
    class: "Qwen3_5MoeForConditionalGeneration",
    keys: &[
        ("expert_count", "num_experts"),
        ("expert_used_count", "num_experts_per_tok"),
        ("expert_feed_forward_length", "moe_intermediate_size"),
        ("expert_shared_feed_forward_length", "shared_expert_intermediate_size"),
    ],
    describe: |builder| describe(builder, experts),
    ..DENSE
};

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
    let share = metadata.size("rope.dimension_count")? as f64 / Fields::new(config).size("head_dim")? as f64;
    config["rope_parameters"] = serde_json::json!({ "partial_rotary_factor": share });
    if let Ok(sections) = metadata.list("rope.dimension_sections") {
        config["rope_parameters"]["mrope_section"] = sections.iter().take(3).cloned().collect();
    }
    if let Ok(recurrent) = metadata.list("attention.recurrent_layers") {
        let kind = |recurrent: &Value| if recurrent == true { "linear_attention" } else { "full_attention" };
        config["layer_types"] =
            recurrent.iter().take(Fields::new(config).size("num_hidden_layers")?).map(kind).collect();
    }
    Ok(())
}

fn describe(builder: &mut Builder, feed_forward: fn(&mut Builder) -> Result<Vec<Branch>, Error>) -> Result<(), Error> {
    let config = builder.config;
    builder.norm_form = Form::ShiftedNorm;
    Fields::new(&rope::parameters(config)).real("partial_rotary_factor")?;
    let settings = Attention { gated: true, ..builder.attention_settings(None)? };
    let layer = |b: &mut Builder, full: bool| {
        let norm = b.norm("attn_norm", "input_layernorm");
        let mixer = match full.then(|| b.with_qk_norms(&settings)) {
            Some(attention) => b.attention(attention, false)?,
            None => delta_net(b)?,
        };
        let mixer = Block { norm, branches: vec![mixer], post_norm: None };
        let norm = b.norm("post_attention_norm", "post_attention_layernorm");
        Ok([mixer, Block { norm, branches: feed_forward(b)?, post_norm: None }])
    };
    let interval = config.size_or("full_attention_interval", 4)?;
    builder.trunk(BODY, HEAD, |b, index| {
        let full = (index + 1).is_multiple_of(interval);
        let agrees = config.get("layer_types").is_none_or(|types| (types[index] == "full_attention") == full);
        config.require(agrees, "layer_types", "disagrees with full_attention_interval, which is all that MLX reads")?;
        layer(b, full)
    })?;

    let heads = config.count("mtp_num_hidden_layers")?;
    config.require(heads <= 1, "mtp_num_hidden_layers", "is more than the one MTP layer that is supported")?;
    if heads == 1 {
        let (hidden, b) = (builder.model.hidden, builder);
        b.enter_mtp(HEAD, "mtp.");
        let embedding_norm = b.norm("nextn.enorm", "pre_fc_norm_embedding");
        let hidden_norm = b.norm("nextn.hnorm", "pre_fc_norm_hidden");
        let join = b.matrix("nextn.eh_proj", "fc", Role::MtpJoin, hidden, 2 * hidden).id;
        let final_norm = b.norm("nextn.shared_head_norm", "norm");
        b.enter_mtp(HEAD, "mtp.layers.0.");
        b.model.mtp = Some(MtpHead { embedding_norm, hidden_norm, join, blocks: layer(b, true)?.into(), final_norm });
    }
    Ok(())
}

fn experts(b: &mut Builder) -> Result<Vec<Branch>, Error> {
    b.config.require(b.config.flag_or("norm_topk_prob", true)?, "norm_topk_prob", "must be true")?;
    let routed = b.experts(&ExpertNames::MLP, ["num_experts", "moe_intermediate_size"], Scoring::Softmax, None)?;
    let gate = b.matrix("ffn_gate_inp_shexp", "mlp.shared_expert_gate", Role::Router, 1, b.model.hidden).id;
    Ok(vec![routed, Branch { gate: Gate::Sigmoid(gate), ..b.shared_expert("mlp.shared_expert")? }])
}

fn delta_net(b: &mut Builder) -> Result<Branch, Error> {
    let (config, hidden) = (b.config, b.model.hidden);
    let (key_heads, value_heads) = (config.size("linear_num_key_heads")?, config.size("linear_num_value_heads")?);
    let (key_dim, value_dim) = (config.size("linear_key_head_dim")?, config.size("linear_value_head_dim")?);
    config.require(value_heads.is_multiple_of(key_heads), "linear_num_key_heads", "must divide the value heads")?;
    let (keys, values) = (2 * key_heads * key_dim, value_heads * value_dim);
    let dealt = |first, width| Order::ValueHeads { first, width, key_heads, per_key: value_heads / key_heads };

    let inputs = [
        ("attn_qkv", "qkv", Role::SsmQkv, keys + values, dealt(keys, value_dim)),
        ("attn_gate", "z", Role::SsmGate, values, dealt(0, value_dim)),
        ("ssm_alpha", "a", Role::SsmRate, value_heads, dealt(0, 1)),
        ("ssm_beta", "b", Role::SsmRate, value_heads, dealt(0, 1)),
    ]
    .map(|(gguf, x, role, rows, order)| {
        let matrix = b.matrix(gguf, &format!("linear_attn.in_proj_{x}"), role, rows, hidden);
        matrix.gguf_rows = order;
        matrix.id
    });
    b.may_join("attn_qkv_gate", &inputs[..2]);
    b.may_join("ssm_beta_alpha", &[inputs[3], inputs[2]]);

    let taps = config.size("linear_conv_kernel_dim")?;
    let tensor = b.weight("ssm_conv1d", "linear_attn.conv1d", Role::Small, &[keys + values, taps, 1]);
    (tensor.form, tensor.gguf_rows) = (Form::Convolution, dealt(keys, value_dim));
    let convolution = tensor.id;
    let tensor = b.tensor("ssm_a", "linear_attn.A_log", Role::Small, &[value_heads]);
    (tensor.form, tensor.gguf_columns, tensor.keep_f32) = (Form::LogDecay, dealt(0, 1), true);
    let a_log = tensor.id;
    let tensor = b.tensor("ssm_dt.bias", "linear_attn.dt_bias", Role::Small, &[value_heads]);
    tensor.gguf_columns = dealt(0, 1);
    let dt_bias = tensor.id;
    let norm = b.weight("ssm_norm", "linear_attn.norm", Role::Small, &[value_dim]).id;
    let output = b.matrix("ssm_out", "linear_attn.out_proj", Role::SsmOut, hidden, values);
    output.gguf_columns = dealt(0, value_dim);

    let delta = Delta { key_heads, value_heads, key_dim, value_dim, convolution, a_log, dt_bias, norm };
    Ok(Branch { inputs: inputs.into(), core: Core::Delta(delta), output: output.id, gate: Gate::Open })
}
