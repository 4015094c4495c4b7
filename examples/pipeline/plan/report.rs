//! What follows from a plan: sizes and predictions.

use serde::{Deserialize, Serialize};

use super::costs::Unit;
use super::file::Plan;
use super::layout::{layout, tensor_bytes};
use crate::affine::Format;
use crate::arch::{MemoryEstimate, Model};

/// Sizes and predictions.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PlanReport {
    /// The size of all weight files.
    pub bytes: u64,
    /// The trunk's tensor bits over its parameters.
    pub bpw: f64,
    /// The tensor bytes of the MTP head.
    pub mtp_bytes: u64,
    /// The bytes that decoding one token reads.
    pub read_bytes_per_token: u64,
    /// What running the build takes.
    pub memory: MemoryEstimate,
    /// The Python file that mlx-lm must be allowed to run, where it lacks the architecture.
    pub model_file: Option<String>,
    /// The KL that measured sensitivity predicts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub predicted_kl: Option<f64>,
    /// The plan's total cost.
    pub cost: Option<f64>,
    /// What that measures.
    pub cost_unit: Option<Unit>,
    /// Whether the costs are the user's own. They then predict no KL, whatever their unit.
    #[serde(default)]
    pub costs_given: bool,
    /// The share of the cost that a better plan could still remove, at most.
    pub gap: Option<f64>,
    /// The cost at the same size without floors, pins, orderings and ties.
    pub unconstrained_cost: Option<f64>,
    /// The cost at the same size without the cap on bytes read.
    pub uncapped_cost: Option<f64>,
    /// Where a constraint overruled the metric.
    pub overruled: Vec<Overruled>,
    /// Every matrix.
    pub tensors: Vec<PlannedTensor>,
}

/// One matrix of a plan.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PlannedTensor {
    /// The MLX module path.
    pub name: String,
    /// Its role.
    pub role: String,
    /// Its layer.
    pub layer: Option<usize>,
    /// Whether it belongs to the MTP head.
    pub mtp: bool,
    /// Its format, or `None` for float.
    pub format: Option<Format>,
    /// Its weights.
    pub parameters: u64,
    /// Its size.
    pub bytes: u64,
}

impl PlannedTensor {
    /// The bits per weight of these tensors together, or `None` if there are none.
    pub fn bits_per_weight<'a>(tensors: impl IntoIterator<Item = &'a Self>) -> Option<f64> {
        let (bytes, weights) = tensors.into_iter().fold((0, 0), |sum, t| (sum.0 + t.bytes, sum.1 + t.parameters));
        (weights > 0).then(|| 8.0 * bytes as f64 / weights as f64)
    }
}

/// A tensor whose format the metric alone would have chosen against a constraint.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Overruled {
    /// The MLX module path.
    pub name: String,
    /// The constraint.
    pub reason: String,
    /// What the metric wanted.
    pub wanted: Option<Format>,
    /// What it got.
    pub given: Option<Format>,
    /// The bytes that this took from other tensors.
    pub extra_bytes: i64,
}

/// The least cost at one size.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct FrontierPoint {
    /// About the size of all weight files.
    pub bytes: u64,
    /// The trunk's bits per weight.
    pub bpw: f64,
    /// The cost.
    pub cost: f64,
}

pub(crate) fn describe(model: &Model, plan: &Plan, context: usize) -> PlanReport {
    let mut report = PlanReport { bytes: layout(model, plan).file_bytes(), ..PlanReport::default() };
    let mut trunk_bytes = 0;
    for tensor in model.tensors() {
        let format = plan.format(tensor);
        let bytes = tensor_bytes(tensor, format);
        if tensor.mtp {
            report.mtp_bytes += bytes;
        } else {
            trunk_bytes += bytes;
            report.read_bytes_per_token += (bytes as f64 * model.read_share(tensor)).ceil() as u64;
        }
        if tensor.is_matrix() {
            report.tensors.push(PlannedTensor {
                name: tensor.module().to_owned(),
                role: tensor.role.name().to_owned(),
                layer: tensor.layer,
                mtp: tensor.mtp,
                format,
                parameters: tensor.values() as u64,
                bytes,
            });
        }
    }
    report.bpw = model.bits_per_weight(trunk_bytes);
    report.memory = MemoryEstimate::of(model, report.bytes, context);
    report.model_file = model.model_file.map(|(name, _)| name.into());
    report
}
