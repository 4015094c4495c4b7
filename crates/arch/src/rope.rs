//! Rotary position embeddings: their frequencies from a config, and their config from GGUF.

use std::f64::consts::TAU;

use serde_json::{Value, json};

use crate::Error;
use crate::fields::Fields;

/// Turns the pair `(j, j + pairs)` of a head by `position * frequencies[j]`.
#[derive(Clone, Debug)]
pub struct Rope {
    /// Radians per position, one per pair. `Err` holds the name of a scaling that can be converted but not run.
    pub frequencies: Result<Vec<f64>, String>,
    /// The factor on the rotated entries.
    pub amplitude: f32,
}

/// `rope_theta`, the scaling and the rotary share in one object, from either layout that transformers writes.
pub(crate) fn parameters(config: Fields) -> Value {
    let tables = ["rope_scaling", "rope_parameters"].into_iter().filter_map(|key| config.get(key)?.as_object());
    let mut merged: serde_json::Map<_, _> = tables.flatten().map(|(key, value)| (key.clone(), value.clone())).collect();
    for key in ["rope_theta", "partial_rotary_factor"] {
        if let Some(value) = config.get(key) {
            merged.entry(key).or_insert_with(|| value.clone());
        }
    }
    let kind = merged.shift_remove("type").unwrap_or_else(|| "default".into());
    merged.entry("rope_type").or_insert(kind);
    merged.into()
}

impl Rope {
    /// `default_theta` is what transformers assumes for configs older than the field.
    pub(crate) fn from_config(config: Fields, head_dim: usize, default_theta: Option<f64>) -> Result<Self, Error> {
        let parameters = parameters(config);
        let fields = Fields::new(&parameters);
        let theta = fields.real_or("rope_theta", default_theta.filter(|_| config.get("rope_parameters").is_none()))?;
        let width = (head_dim as f64 * fields.real_or("partial_rotary_factor", 1.0)?) as usize;
        let fits = (2..=head_dim).contains(&width) && width.is_multiple_of(2);
        fields.require(fits, "head_dim", "must leave an even number of entries to rotate")?;
        let plain = (0..width / 2).map(|pair| theta.powf(-2.0 * pair as f64 / width as f64));
        let (divisors, amplitude) = match fields.text("rope_type")? {
            "default" => (vec![1.0; width / 2], 1.0),
            "linear" => (vec![fields.real("factor")?; width / 2], 1.0),
            "llama3" => (llama3_divisors(fields, plain.clone())?, 1.0),
            "yarn" => yarn_divisors(fields, theta, width)?,
            other => return Ok(Self { frequencies: Err(other.to_owned()), amplitude: 1.0 }),
        };
        Ok(Self { frequencies: Ok(plain.zip(divisors).map(|(plain, divisor)| plain / divisor).collect()), amplitude })
    }
}

/// The divisor that keeps `kept` of a frequency and stretches the rest by `factor`.
fn blend(kept: f64, factor: f64) -> f64 {
    let kept = kept.clamp(0.0, 1.0);
    1.0 / (kept + (1.0 - kept) / factor)
}

fn llama3_divisors(scaling: Fields, frequencies: impl Iterator<Item = f64>) -> Result<Vec<f64>, Error> {
    let (low, high) = (scaling.real_or("low_freq_factor", 1.0)?, scaling.real_or("high_freq_factor", 4.0)?);
    let (factor, context) = (scaling.real("factor")?, scaling.real_or("original_max_position_embeddings", 8192.0)?);
    Ok(frequencies.map(|frequency| blend((context * frequency / TAU - low) / (high - low), factor)).collect())
}

fn yarn_divisors(scaling: Fields, theta: f64, width: usize) -> Result<(Vec<f64>, f32), Error> {
    let (factor, context) = (scaling.real("factor")?, scaling.real("original_max_position_embeddings")?);
    let pair_with_turns = |turns: f64| width as f64 * (context / (turns * TAU)).ln() / (2.0 * theta.ln());
    let first = pair_with_turns(scaling.real_or("beta_fast", 32.0)?).floor().max(0.0);
    let last = pair_with_turns(scaling.real_or("beta_slow", 1.0)?).ceil().min(width as f64 - 1.0);
    let divisors = (0..width / 2).map(|pair| blend(1.0 - (pair as f64 - first) / (last - first).max(1e-3), factor));
    Ok((divisors.collect(), (1.0 + 0.1 * factor.max(1.0).ln()) as f32))
}

/// The `rope_scaling` that GGUF metadata states.
pub(crate) fn scaling_from_gguf(metadata: Fields) -> Result<Option<Value>, Error> {
    let kind = metadata.get("rope.scaling.type").map_or(Ok("linear"), |_| metadata.text("rope.scaling.type"))?;
    let factor = metadata.real_or("rope.scaling.factor", metadata.real_or("rope.scale_linear", 1.0)?)?;
    match kind {
        _ if kind == "none" || (kind == "linear" && factor == 1.0) => Ok(None),
        "linear" => Ok(Some(json!({"rope_type": "linear", "factor": factor}))),
        "yarn" => Ok(Some(json!({
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": metadata.size("rope.scaling.original_context_length")?,
            "beta_fast": metadata.real_or("rope.scaling.yarn_beta_fast", 32.0)?,
            "beta_slow": metadata.real_or("rope.scaling.yarn_beta_slow", 1.0)?,
        }))),
        _ => Err(metadata.error("rope.scaling.type", format!("is {kind:?}, which has no MLX equivalent here"))),
    }
}

/// The Llama 3 `rope_scaling` that gives these divisors, which are all that a GGUF keeps of it.
pub(crate) fn scaling_from_divisors(divisors: &[f32], theta: f64) -> Option<Value> {
    let plain = (0..divisors.len()).map(|pair| theta.powf(-(pair as f64) / divisors.len() as f64));
    let factor = divisors.iter().copied().fold(0.0, f32::max);
    let candidates = (4..=20).map(|power| {
        json!({
            "rope_type": "llama3",
            "factor": (f64::from(factor) * 1e4).round() / 1e4,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 1 << power,
        })
    });
    candidates.into_iter().find(|scaling| {
        let matches = |(ours, &stored): (&f64, &f32)| (ours / f64::from(stored) - 1.0).abs() < 1e-4;
        llama3_divisors(Fields::new(scaling), plain.clone()).is_ok_and(|ours| ours.iter().zip(divisors).all(matches))
    })
}
