use serde::{Deserialize, Serialize};

use crate::affine::Effort;
use crate::imatrix::Ridge;

/// The levers of calibration and compensated rounding. `docs/method.md` says what each is worth.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tuning {
    /// The share of the calibration tokens that is cut into short windows, for their many first tokens.
    pub short_share: f32,
    /// See [`token_weights`](crate::imatrix::token_weights).
    pub token_power: f32,
    /// The share of its diagonal that is added to an input Hessian.
    pub damping: f32,
    /// How far a Hessian is shrunk toward its layer's, in tokens per column.
    pub shrinkage: f32,
    /// The share of its diagonal that is added to an output Hessian. `None` leaves rows independent.
    pub output_damping: Option<f32>,
    /// How much of the predictable drift in a block's input its input projections undo.
    pub input_correction: f32,
    /// How much of the predictable error in its own inputs an output projection undoes.
    pub output_correction: f32,
    /// How much of the predictable error in the residual stream it undoes.
    pub stream_correction: f32,
    /// The most that one token's error counts in those two, in median errors.
    pub clip: f32,
    /// How many lone first tokens, spread over the vocabulary, join the text until the attention sink is built.
    pub first_tokens: usize,
    /// How much each of them counts, in mean tokens.
    pub first_token_weight: f32,
    /// The ridge of the three corrections' regressions, in tokens per column.
    pub ridge: f32,
    /// See [`Effort::grids`].
    pub grids: usize,
    /// See [`Effort::sweeps`].
    pub sweeps: usize,
    /// See [`Effort::restore_gain_to_bits`].
    pub restore_gain_to_bits: usize,
}

impl Default for Tuning {
    fn default() -> Self {
        let Effort { grids, sweeps, restore_gain_to_bits } = Effort::default();
        Self {
            short_share: 0.25,
            token_power: 0.35,
            damping: 0.05,
            shrinkage: 2.0,
            output_damping: Some(0.2),
            input_correction: 0.7,
            output_correction: 0.6,
            stream_correction: 1.0,
            clip: 3.0,
            first_tokens: 8192,
            first_token_weight: 1.0,
            ridge: 2.0,
            grids,
            sweeps,
            restore_gain_to_bits,
        }
    }
}

impl Tuning {
    /// These settings for a calibration of `tokens`. Hessians from under 16,384 are noisy, and are damped further.
    pub(crate) fn for_tokens(self, tokens: usize) -> Self {
        let scarcity = (16_384.0 / tokens as f32).max(1.0);
        let output_damping = self.output_damping.map(|damping| damping * scarcity);
        Self { damping: self.damping * scarcity.sqrt(), output_damping, ..self }
    }

    pub(crate) fn ridge(&self) -> Ridge {
        Ridge { damping: self.damping, tokens: self.ridge }
    }

    pub(crate) fn effort(&self) -> Effort {
        Effort { grids: self.grids, sweeps: self.sweeps, restore_gain_to_bits: self.restore_gain_to_bits }
    }
}
