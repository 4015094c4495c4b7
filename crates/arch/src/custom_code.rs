//! A field that transformers does not read is harmless, unless the source brings code that may read it.

use serde_json::Value;

use crate::Error;
use crate::architecture::Architecture;

/// What every architecture here reads, and what only describes a file, its training or its sampling.
const COMMON_FIELDS: &str = "add_cross_attention architectures attention_bias attention_dropout auto_map \
    chunk_size_feed_forward do_sample dtype gradient_checkpointing head_dim hidden_act hidden_size id2label \
    initializer_range intermediate_size is_causal is_decoder is_encoder_decoder label2id max_length \
    max_position_embeddings model_type mtp_num_hidden_layers num_attention_heads num_hidden_layers \
    num_key_value_heads original_max_position_embeddings output_attentions output_hidden_states \
    output_router_logits partial_rotary_factor pretraining_tp problem_type quantization_config repetition_penalty \
    return_dict rms_norm_eps rope_parameters rope_scaling rope_theta router_aux_loss_coef temperature \
    tie_word_embeddings tokenizer_class top_k top_p torch_dtype transformers.js_config transformers_weights \
    unsloth_fixed use_cache vocab_size";

/// Whether `auto_map` names code for the model, and not only for its tokenizer or processor.
pub(crate) fn is_named_by(config: &Value) -> bool {
    let mut classes = config["auto_map"].as_object().into_iter().flat_map(|map| map.keys());
    classes.any(|class| class == "AutoConfig" || class.starts_with("AutoModel"))
}

pub(crate) fn refuse_unknown_fields(architecture: &Architecture, config: &Value) -> Result<(), Error> {
    let is_known = |field: &str| {
        let is_bookkeeping = field.starts_with('_') || field.ends_with("_version") || field.ends_with("_token_id");
        is_bookkeeping || architecture.fields.contains(&field) || COMMON_FIELDS.split(' ').any(|known| known == field)
    };
    let levels = [config, &config["text_config"]].into_iter().filter_map(Value::as_object);
    match levels.flatten().find(|(field, value)| !value.is_null() && !is_known(field)) {
        None => Ok(()),
        Some((field, _)) => Err(Error::field(
            field,
            format!(
                "is unknown to {}, and the code that auto_map names may read it; if that code computes the same, \
                 remove auto_map",
                architecture.class
            ),
        )),
    }
}
