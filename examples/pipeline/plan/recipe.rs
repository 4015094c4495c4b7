//! What to make, and how.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::costs::{CostTable, Unit};
use super::file::Plan;
use super::tuning::Tuning;
use crate::affine::{Dtype, Fit, Format, Rounding};
use crate::alloc::{Policy, Solver};
use crate::calibrate::Statistics;
use crate::{gguf, mtp};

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
    /// Text, chats or a suite to calibrate on in place of the built-in text, or a
    /// [saved calibration](crate::Calibration::save).
    pub calibration: Option<PathBuf>,
    /// How many tokens to calibrate on. By default 32,768, up to twice that for a model that is cheap to run, and enough
    /// for each expert to see 2,048 on average.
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

    /// The method asked for, or the best that the inputs allow. That is `compensated`, but `fit` where the classic one
    /// is asked for, or with only an imatrix that holds no sensitivities.
    pub fn method(&self) -> Method {
        if let Some(method) = self.method {
            return method;
        }
        let is_plain = |path: &PathBuf| {
            !(gguf::is_gguf(path) && Statistics::open(path).is_ok_and(|found| found.has_sensitivity()))
        };
        let only_plain_imatrix = !self.asks_for_calibration() && self.imatrix.as_ref().is_some_and(is_plain);
        if only_plain_imatrix || self.fit == Fit::Classic { Method::Fit } else { Method::Compensated }
    }

    /// The same with the method that an imatrix leads to, so that the file is not opened each time that is asked.
    pub(crate) fn settled(&self) -> Self {
        let method = if self.imatrix.is_some() { Some(self.method()) } else { self.method };
        Self { method, ..self.clone() }
    }

    /// Everything that shapes a build, but for the contents of files. Where those are does not matter.
    pub(crate) fn settings(&self) -> String {
        let unnamed = |path: &Option<PathBuf>| path.as_ref().map(|_| PathBuf::new());
        let (imatrix, calibration) = (unnamed(&self.imatrix), unnamed(&self.calibration));
        format!("{:?}", Self { imatrix, calibration, floors_from: Vec::new(), ..self.clone() })
    }

    pub(crate) fn dtype(&self) -> Dtype {
        self.dtype.unwrap_or(if let Target::Plan(plan) = &self.target { plan.dtype } else { Dtype::default() })
    }

    pub(crate) fn has_budget(&self) -> bool {
        matches!(self.target, Target::Size(_) | Target::BitsPerWeight(_))
    }

    /// The unit of the costs that this recipe measures.
    pub(crate) fn unit(&self, with_sensitivity: bool) -> Unit {
        match self.metric {
            Metric::Raw => Unit::Raw,
            Metric::Best if with_sensitivity => Unit::Nats,
            Metric::Best => Unit::RoleWeighted,
        }
    }

    /// A plan that is fixed without costs is not worth a calibration that nobody asked for.
    pub(crate) fn needs_costs(&self) -> bool {
        self.has_budget() || self.asks_for_calibration() || self.method == Some(Method::Compensated)
    }

    pub(crate) fn compensates(&self) -> bool {
        self.method() == Method::Compensated
    }

    pub(crate) fn calibrates(&self) -> bool {
        let lacks_moments = self.fit == Fit::Classic && self.imatrix.is_none();
        self.compensates() || self.asks_for_calibration() || lacks_moments
    }

    /// How groups are rounded where they are rounded alone.
    pub(crate) fn lone_rounding(&self) -> Rounding {
        if self.method() == Method::Stock { Rounding::Stock } else { Rounding::Fit(self.fit) }
    }
}
