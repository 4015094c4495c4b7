//! The RoPE that llama.cpp makes of a GGUF, as config fields.

use serde_json::{Value, json};

use super::frequencies::{llama3_divisors, plain_frequencies, yarn_gain};
use crate::fields::Fields;
use crate::store::read_whole;
use crate::{Error, Store};

/// The tensor that holds one divisor for each frequency.
pub(crate) const DIVISORS: &str = "rope_freqs.weight";

/// Sets `rope_theta`, and any `rope_scaling`.
pub(crate) fn declare(keys: Fields, store: &impl Store, head_dim: usize, config: &mut Value) -> Result<(), Error> {
    let theta = keys.real_or("rope.freq_base", 10_000.0)?;
    config["rope_theta"] = theta.into();
    let mut scaling = stated_scaling(keys)?;
    if let Some(shape) = store.shape(DIVISORS) {
        let refusal = || Error::tensor(DIVISORS, "holds frequency factors that no rope_scaling of MLX reproduces");
        if shape != [head_dim / 2] || scaling.is_some() {
            return Err(refusal());
        }
        scaling = Some(scaling_from_divisors(&read_whole(store, DIVISORS)?, theta).ok_or_else(refusal)?);
    }
    if let Some(scaling) = scaling {
        config["rope_scaling"] = scaling;
    }
    Ok(())
}

fn stated_scaling(keys: Fields) -> Result<Option<Value>, Error> {
    const KIND: &str = "rope.scaling.type";
    const GAIN: &str = "rope.scaling.attn_factor";
    let kind = if keys.get(KIND).is_some() { keys.text(KIND)? } else { "linear" };
    let factor_key =
        if keys.get("rope.scaling.factor").is_some() { "rope.scaling.factor" } else { "rope.scale_linear" };
    let factor = keys.nonzero_or(factor_key, 1.0)?;
    let gain = keys.real_or(GAIN, 1.0)?;
    let is_stretched = kind == "yarn" && factor > 1.0;
    keys.support_only_if(gain == 1.0 || is_stretched, GAIN, "must be 1 without YaRN, since MLX has no field for it")?;
    match kind {
        "none" => Ok(None),
        "linear" => Ok((factor != 1.0).then(|| json!({"rope_type": "linear", "factor": factor}))),
        "yarn" => {
            let context = match keys.count("rope.scaling.original_context_length")? {
                0 => keys.real("context_length")? as usize,
                stated => stated,
            };
            // llama.cpp reads none of the `yarn_*` keys for these architectures.
            let mut scaling = json!({
                "rope_type": "yarn",
                "factor": factor,
                "original_max_position_embeddings": context,
                "beta_fast": 32.0,
                "beta_slow": 1.0,
            });
            if gain != 1.0 {
                scaling["attention_factor"] = (gain * yarn_gain(factor, 1.0)).into();
            }
            Ok(Some(scaling))
        }
        _ => Err(keys.unsupported(KIND, format!("is {kind:?}, which MLX does not compute as llama.cpp does"))),
    }
}

/// The Llama 3 `rope_scaling` that gives these divisors, which are all that a GGUF keeps of it.
fn scaling_from_divisors(divisors: &[f32], theta: f64) -> Option<Value> {
    let plain = plain_frequencies(theta, 2 * divisors.len());
    let factor = divisors.iter().copied().fold(0.0, f32::max);
    let with_context = |power| {
        json!({
            "rope_type": "llama3",
            "factor": (f64::from(factor) * 1e4).round() / 1e4,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 1 << power,
        })
    };
    let is_close = |(ours, &stored): (&f64, &f32)| (ours / f64::from(stored) - 1.0).abs() < 1e-4;
    (4..=20).map(with_context).find(|scaling| {
        llama3_divisors(Fields::new(scaling), &plain).is_ok_and(|ours| ours.iter().zip(divisors).all(is_close))
    })
}
