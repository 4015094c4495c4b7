//! What to make, and how.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::affine::{Dtype, Effort, Fit, Format};
use crate::alloc::{Policy, Solver};
use crate::{CostTable, Plan, mtp};

/// What decides each tensor's format.
#[derive(Clone, Debug)]
pub enum Target {
    /// The most bytes of all weight files together, headers and MTP head included.
    Size(u64),
    /// The most bits per weight of the trunk's tensors.
    BitsPerWeight(f64),
    /// One format wherever the policy and the floors leave a choice. Routers keep 8 bits.
    Uniform(Format),
    /// A finished plan.
    Plan(Plan),
}

/// How weights become codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Method {
    /// MLX's own rounding.
    Stock,
    /// Each group's scale and bias by weighted least squares.
    Fit,
    /// Error feedback under Hessians from calibration.
    Compensated,
}

/// What the solver minimises.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Metric {
    /// Predicted KL where sensitivity was measured, and otherwise relative error weighed by role.
    #[default]
    Best,
    /// The imatrix's squared output error as it is, without the default constraints. For experiments.
    Raw,
}

/// Everything that shapes a build.
#[derive(Clone, Debug)]
pub struct Recipe {
    /// What decides the formats.
    pub target: Target,
    /// Constraints on them.
    pub policy: Option<Policy>,
    /// GGUF builds whose types are floors.
    pub floors_from: Vec<PathBuf>,
    /// The most bytes that decoding one token may read.
    pub max_read_bytes: Option<u64>,
    /// An imatrix.
    pub imatrix: Option<PathBuf>,
    /// Text, chat JSON Lines or a suite to calibrate on, in place of the built-in text.
    pub calibration: Option<PathBuf>,
    /// How many tokens to calibrate on.
    pub tokens: Option<usize>,
    /// The rounding. See [`Recipe::method`] for the default.
    pub method: Option<Method>,
    /// How a fit searches.
    pub fit: Fit,
    /// The type of scales and floats. By default the plan's, or bf16.
    pub dtype: Option<Dtype>,
    /// The bits of the MTP head.
    pub mtp_bits: usize,
    /// What the solver minimises.
    pub metric: Metric,
    /// How it searches.
    pub solver: Solver,
    /// Costs to use in place of measured ones.
    pub costs: Option<CostTable>,
    /// The rows per tensor that costs are estimated from.
    pub sample_rows: usize,
    /// The settings of calibration and compensated rounding.
    pub tuning: Tuning,
    /// The tokens of context that the memory estimate assumes.
    pub context: usize,
}

impl Recipe {
    /// The defaults for a target.
    pub fn new(target: Target) -> Self {
        Self {
            target,
            policy: None,
            floors_from: Vec::new(),
            max_read_bytes: None,
            imatrix: None,
            calibration: None,
            tokens: None,
            method: None,
            fit: Fit::Best,
            dtype: None,
            mtp_bits: mtp::DEFAULT_BITS,
            metric: Metric::Best,
            solver: Solver::Exact,
            costs: None,
            sample_rows: 64,
            tuning: Tuning::default(),
            context: 8192,
        }
    }

    fn asks_for_calibration(&self) -> bool {
        self.calibration.is_some() || self.tokens.is_some()
    }

    /// The method asked for, or the best that the inputs allow: `fit` with only an imatrix or where the classic
    /// one is asked for, else `compensated`.
    pub fn method(&self) -> Method {
        let only_imatrix = self.imatrix.is_some() && !self.asks_for_calibration();
        self.method.unwrap_or(if only_imatrix || self.fit == Fit::Classic { Method::Fit } else { Method::Compensated })
    }

    pub(crate) fn dtype(&self) -> Dtype {
        self.dtype.unwrap_or(if let Target::Plan(plan) = &self.target { plan.dtype } else { Dtype::default() })
    }

    pub(crate) fn has_budget(&self) -> bool {
        matches!(self.target, Target::Size(_) | Target::BitsPerWeight(_))
    }

    /// A plan that is fixed without them is not worth a calibration that nobody asked for.
    pub(crate) fn needs_costs(&self) -> bool {
        self.has_budget() || self.asks_for_calibration() || self.method == Some(Method::Compensated)
    }

    pub(crate) fn calibrates(&self) -> bool {
        let lacks_moments = self.fit == Fit::Classic && self.imatrix.is_none();
        self.method() == Method::Compensated || self.asks_for_calibration() || lacks_moments
    }

    /// How groups are rounded where they are rounded alone: by a fit, or with `None` as MLX does.
    pub(crate) fn lone_fit(&self) -> Option<Fit> {
        (self.method() != Method::Stock).then_some(self.fit)
    }
}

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
    /// The ridge of those regressions, in tokens per column.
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

    pub(crate) fn effort(&self) -> Effort {
        Effort { grids: self.grids, sweeps: self.sweeps, restore_gain_to_bits: self.restore_gain_to_bits }
    }
}
