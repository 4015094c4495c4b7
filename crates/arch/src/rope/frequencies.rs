//! What mlx-lm computes from settled `rope_parameters`.

use std::f64::consts::TAU;

use serde_json::Value;

use crate::Error;
use crate::fields::Fields;

/// Turns the pair `(j, j + pairs)` of a head by `position * frequencies[j]`.
#[derive(Clone, Debug)]
pub struct Rope {
    /// Radians per position, one per pair. `Err` holds the name of a scaling that an MLX build has and keeps, but
    /// that cannot be run here.
    pub frequencies: Result<Vec<f64>, String>,
    /// The factor on the rotated entries.
    pub amplitude: f32,
}

impl Rope {
    pub(crate) fn from_config(config: Fields, head_dim: usize) -> Result<Self, Error> {
        let rope = Fields::new(config.get("rope_parameters").unwrap_or(&Value::Null));
        let theta = rope.real("rope_theta")?;
        let kind = rope.text("rope_type")?;
        let width = (head_dim as f64 * rope.real_or("partial_rotary_factor", 1.0)?) as usize;
        let fits = (2..=head_dim).contains(&width) && width.is_multiple_of(2) && head_dim.is_multiple_of(2);
        rope.require(fits, "head_dim", "must leave an even number of entries to rotate")?;
        // Proportional RoPE spreads its pairs over the whole head, and leaves the last ones still.
        let plain = plain_frequencies(theta, if kind == "proportional" { head_dim } else { width });
        let divisors = match kind {
            "default" => vec![1.0; plain.len()],
            "linear" => vec![rope.real("factor")?; plain.len()],
            "proportional" => {
                let mut divisors = vec![rope.real_or("factor", 1.0)?; width / 2];
                divisors.resize(plain.len(), f64::INFINITY);
                divisors
            }
            "llama3" => llama3_divisors(rope, &plain)?,
            "yarn" => yarn_divisors(rope, theta, width)?,
            other => return Ok(Self { frequencies: Err(other.to_owned()), amplitude: 1.0 }),
        };
        let amplitude = if kind == "yarn" { yarn_amplitude(rope)? } else { 1.0 };
        let frequencies = plain.iter().zip(divisors).map(|(plain, divisor)| plain / divisor).collect();
        Ok(Self { frequencies: Ok(frequencies), amplitude: amplitude as f32 })
    }
}

pub(super) fn plain_frequencies(theta: f64, width: usize) -> Vec<f64> {
    (0..width / 2).map(|pair| theta.powf(-2.0 * pair as f64 / width as f64)).collect()
}

/// The divisor that keeps `kept` of a frequency and stretches the rest by `factor`.
fn blend(kept: f64, factor: f64) -> f64 {
    let kept = kept.clamp(0.0, 1.0);
    1.0 / (kept + (1.0 - kept) / factor)
}

pub(super) fn llama3_divisors(rope: Fields, frequencies: &[f64]) -> Result<Vec<f64>, Error> {
    let low = rope.real_or("low_freq_factor", 1.0)?;
    let high = rope.real_or("high_freq_factor", 4.0)?;
    rope.require(low <= high, "low_freq_factor", "must not be above high_freq_factor")?;
    let factor = rope.real("factor")?;
    let context = rope.real_or("original_max_position_embeddings", 8192.0)?;
    Ok(frequencies.iter().map(|frequency| blend((context * frequency / TAU - low) / (high - low), factor)).collect())
}

fn yarn_divisors(rope: Fields, theta: f64, width: usize) -> Result<Vec<f64>, Error> {
    let factor = rope.real("factor")?;
    let context = rope.real_or("original_max_position_embeddings", 4096.0)?;
    rope.require(theta > 1.0, "rope_theta", "must be above 1 for YaRN")?;
    let pair_with_turns = |turns: f64| width as f64 * (context / (turns * TAU)).ln() / (2.0 * theta.ln());
    let first = pair_with_turns(rope.real_or("beta_fast", 32.0)?).floor().max(0.0);
    let last = pair_with_turns(rope.real_or("beta_slow", 1.0)?).ceil().min(width as f64 - 1.0);
    let ramp = if first == last { 1e-3 } else { last - first };
    Ok((0..width / 2).map(|pair| blend(1.0 - (pair as f64 - first) / ramp, factor)).collect())
}

/// YaRN's correction of attention for a context that is stretched by `factor`.
pub(super) fn yarn_gain(factor: f64, strength: f64) -> f64 {
    1.0 + 0.1 * strength * factor.max(1.0).ln()
}

pub(super) fn yarn_amplitude(rope: Fields) -> Result<f64, Error> {
    let factor = rope.real("factor")?;
    Ok(yarn_gain(factor, rope.number_or("mscale", 1.0)?) / yarn_gain(factor, rope.number_or("mscale_all_dim", 0.0)?))
}
