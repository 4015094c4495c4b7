//! The cost table: what each format of each tensor would do to the model.

use std::collections::BTreeMap;
use std::path::Path;

use ndarray::Array2;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::affine::Format;
use crate::arch::{Model, Role, Tensor, Weights};
use crate::constraints::matrices;
use crate::imatrix::{sample_rows, typical_energy, weighted_squares};
use crate::output::{round_alone, rounding_error};
use crate::stored::{VERSION, each_named, read_versioned, write_json};
use crate::{Recipe, Result, Runtime, Source, Statistics};

/// What a table's costs measure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    /// Nats of KL per token, from measured sensitivity.
    Nats,
    /// Error relative to the tensor's own output, times a weight for its role.
    RoleWeighted,
    /// Mean squared output error.
    Raw,
}

/// The cost of one format.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cost {
    /// The format.
    pub format: Format,
    /// Its cost. Float costs nothing.
    pub cost: f64,
}

/// The cost of every format of every trunk matrix, by MLX module path.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CostTable {
    version: u32,
    /// What the costs measure.
    pub unit: Unit,
    /// The formats on offer, and their costs.
    #[serde(deserialize_with = "each_named")]
    pub tensors: BTreeMap<String, Vec<Cost>>,
}

/// The KL that a given relative error in this tensor causes, up to a factor. `docs/method.md` has the source.
fn role_weight(model: &Model, tensor: &Tensor) -> f64 {
    let by_role = match tensor.role {
        Role::Head => 2.5 * model.layers as f64,
        Role::Embedding => 0.2 * model.layers as f64,
        Role::AttnQ | Role::AttnK => 0.4,
        Role::SsmQkv | Role::ExpertUp | Role::SharedGate | Role::SharedUp => 1.5,
        Role::MlpGate | Role::MlpUp => 2.3,
        Role::MlpDown | Role::ExpertDown | Role::SharedDown | Role::SsmOut => 2.5,
        _ => 1.0,
    };
    // The first and the last layers matter most.
    by_role * tensor.layer.map_or(1.0, |layer| 0.6 + 4.0 * (layer as f64 / model.layers as f64 - 0.55).powi(2))
}

/// The factor on value and output projections up to a layer whose experts build the attention sink. A first token
/// attends only to itself, and where those are coarse, about one in a hundred is routed past the sink's expert and ruins
/// its whole window. That is a cliff, so no gradient shows it. A dense layer has none.
const BEFORE_SINK: f64 = 6.0;
/// Without compensation, 2-bit rows shrink and the shrinkage adds up over layers, which no squared error shows.
const UNCOMPENSATED_2_BITS: f64 = 2.0;

impl CostTable {
    /// Rounds a sample of each tensor's rows in every format, and prices the errors.
    ///
    /// # Errors
    /// If weights or statistics cannot be read, or a weight does not fit the 16-bit type.
    pub fn measure(source: &Source, statistics: &Statistics, recipe: &Recipe, runtime: &Runtime) -> Result<Self> {
        let unit = recipe.unit(statistics.has_sensitivity());
        let matrices: Vec<&Tensor> = matrices(source.model()).collect();
        let model = source.model();
        let sink = statistics.sink_block(model)?.map(|block| &model[model.blocks[block].branches[0].output]);
        let sink = sink.filter(|output| output.experts() > 1).and_then(|output| output.layer);
        runtime.progress.stage("pricing formats", matrices.len() as u64);
        let price = |tensor: &Tensor| {
            let mut costs = tensor_costs(source, statistics, tensor, unit, recipe)?;
            let feeds_sink = matches!(tensor.role, Role::AttnV | Role::AttnOut) && tensor.layer <= sink;
            for Cost { format, cost } in costs.iter_mut().filter(|_| unit != Unit::Raw) {
                *cost *= if feeds_sink { BEFORE_SINK } else { 1.0 };
                *cost *= if format.bits() == 2 && !recipe.compensates() { UNCOMPENSATED_2_BITS } else { 1.0 };
            }
            runtime.progress.advance(1);
            Ok((tensor.module().to_owned(), costs))
        };
        Ok(Self { version: VERSION, unit, tensors: matrices.into_par_iter().map(price).collect::<Result<_>>()? })
    }

    /// A table in which every format is free: enough to learn what the constraints allow.
    pub(crate) fn blank(model: &Model, unit: Unit) -> Self {
        let free = |t: &Tensor| {
            (t.module().to_owned(), Format::all_for(t.columns()).map(|format| Cost { format, cost: 0.0 }).collect())
        };
        Self { version: VERSION, unit, tensors: matrices(model).map(free).collect() }
    }

    /// Reads a cost table.
    ///
    /// # Errors
    /// If it is malformed or has another version.
    pub fn read(path: &Path) -> Result<Self> {
        read_versioned(path)
    }

    /// Writes a cost table.
    ///
    /// # Errors
    /// If the file system fails.
    pub fn write(&self, path: &Path) -> Result<()> {
        write_json(path, self)
    }
}

fn tensor_costs(
    source: &Source,
    statistics: &Statistics,
    tensor: &Tensor,
    unit: Unit,
    recipe: &Recipe,
) -> Result<Vec<Cost>> {
    let sensitivity = match (unit, statistics.sensitivity(tensor)?) {
        (Unit::Nats, None) => {
            return Err(crate::Error::Refused(format!("the imatrix has no sensitivity for {:?}", tensor.gguf_name)));
        }
        (Unit::Nats, sensitivity) => sensitivity,
        _ => None,
    };
    // An expert counts as much as it is used. One that calibration never reached will still be used a little.
    let mut shares = match (&sensitivity, statistics.importance(tensor)?) {
        (Some(sensitivity), _) => sensitivity.expert_totals(),
        (None, Some(importance)) => importance.counts().iter().map(|count| count + 1.0).collect(),
        (None, None) => vec![1.0; tensor.experts()],
    };
    let total = shares.iter().sum::<f32>().max(f32::MIN_POSITIVE);
    shares.iter_mut().for_each(|share| *share /= total);
    let (importance, experts) =
        (statistics.columns(source, tensor, recipe.fit)?, sample_rows(&shares, (recipe.sample_rows / 4).max(1)));
    let rows_each = recipe.sample_rows.saturating_mul(experts.len().min(2)).div_ceil(experts.len().max(1));

    let mut costs: Vec<Cost> = Format::all_for(tensor.columns()).map(|format| Cost { format, cost: 0.0 }).collect();
    for (expert, mass) in experts {
        let columns = importance[expert].clone().unwrap_or_else(|| vec![1.0; tensor.columns()]);
        // Nats need the sensitivity's own columns, whatever the fit is weighted by.
        let priced = sensitivity.as_ref().and_then(|s| s.columns(expert)).unwrap_or_else(|| columns.clone());
        let rows =
            sensitivity.as_ref().map_or_else(|| vec![1.0; tensor.outputs()], |sensitivity| sensitivity.rows(expert));
        let (mut errors, mut energy) = (vec![0.0; costs.len()], 0.0);
        for sample in sample_rows(&rows, rows_each).chunks(256) {
            let mut weights = Array2::zeros((sample.len(), tensor.columns()));
            for (out, (row, _)) in weights.rows_mut().into_iter().zip(sample) {
                let row = tensor.expert_rows(expert).start + row;
                source.read_rows(tensor.id, row..row + 1, out.into_slice().expect("rows are contiguous"))?;
            }
            let scaled_up =
                |values: Vec<f64>| values.iter().zip(sample).map(|(value, (_, mass))| value * mass).sum::<f64>();
            energy += scaled_up(typical_energy(weights.view(), &columns));
            for (error, cost) in errors.iter_mut().zip(&costs) {
                let packed =
                    round_alone(weights.view(), cost.format, recipe.dtype(), recipe.lone_fit(), Some(&columns));
                let decoded = packed.map_err(|error| rounding_error(source, tensor, &error))?.0.decode();
                *error += scaled_up(weighted_squares((decoded - &weights).view(), &priced));
            }
        }
        for (cost, error) in costs.iter_mut().zip(errors) {
            cost.cost += match &sensitivity {
                Some(sensitivity) => {
                    let share =
                        if recipe.compensates() { sensitivity.compensated_share(cost.format.bits()) } else { 1.0 };
                    error * mass / f64::from(shares[expert]) * f64::from(share)
                }
                None if unit == Unit::Raw => error * mass,
                None => error / energy.max(f64::MIN_POSITIVE) * mass * role_weight(source.model(), tensor),
            };
        }
    }
    Ok(costs)
}
