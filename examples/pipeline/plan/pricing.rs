//! Fills a cost table from statistics, and adds what no statistics show.

use ndarray::ArrayView2;
use rayon::prelude::*;

use super::costs::{Cost, CostTable, Unit};
use super::recipe::Recipe;
use crate::affine::Format;
use crate::arch::{Model, Role, Tensor, Weights};
use crate::calibrate::Statistics;
use crate::imatrix::{Measure, Pricing};
use crate::source::Source;
use crate::{Error, Result, Runtime, Stage};

/// The factor on value and output projections up to a layer whose experts build the attention sink. A first token
/// attends only to itself, and where those are coarse, about one in a hundred is routed past the sink's expert and ruins
/// its whole window. That is a cliff, so no gradient shows it. A dense layer has none.
const BEFORE_SINK: f64 = 6.0;
/// Without compensation, 2-bit rows shrink and the shrinkage adds up over layers, which no squared error shows.
const UNCOMPENSATED_2_BITS: f64 = 2.0;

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

impl CostTable {
    /// Rounds a sample of each tensor's rows in every format, and prices the errors.
    ///
    /// # Errors
    /// If weights or statistics cannot be read, or a weight does not fit the 16-bit type.
    pub fn measure(source: &Source, statistics: &Statistics, recipe: &Recipe, runtime: &Runtime) -> Result<Self> {
        let model = source.model();
        let unit = recipe.unit(statistics.has_sensitivity());
        let sink_output = statistics.sink_block(model)?.map(|block| &model[model.blocks[block].branches[0].output]);
        let sink_layer = sink_output.filter(|output| output.experts() > 1).and_then(|output| output.layer);
        let pricer = Pricer { source, statistics, recipe, unit, sink_layer };

        let matrices: Vec<&Tensor> = model.matrices().collect();
        let meter = runtime.begin(Stage::Pricing, "pricing formats", matrices.len())?;
        let priced = matrices.into_par_iter().map(|tensor| {
            let costs = pricer.costs(tensor)?;
            meter.advance(1)?;
            Ok((tensor.module().to_owned(), costs))
        });
        Ok(Self::new(unit, priced.collect::<Result<_>>()?))
    }
}

struct Pricer<'a> {
    source: &'a Source,
    statistics: &'a Statistics,
    recipe: &'a Recipe,
    unit: Unit,
    /// The layer whose experts build the attention sink.
    sink_layer: Option<usize>,
}

impl Pricer<'_> {
    fn costs(&self, tensor: &Tensor) -> Result<Vec<Cost>> {
        let Self { source, statistics, recipe, .. } = *self;
        let sensitivity = statistics.sensitivity(tensor)?;
        let measure = match (self.unit, &sensitivity) {
            (Unit::Raw, _) => Measure::Raw,
            (Unit::RoleWeighted, _) => Measure::Relative(role_weight(source.model(), tensor)),
            (Unit::Nats, Some(sensitivity)) => Measure::Kl(sensitivity),
            (Unit::Nats, None) => {
                return Err(Error::Refused(format!("the imatrix has no sensitivity for {:?}", tensor.gguf_name)));
            }
        };
        let importance = statistics.importance(tensor)?;
        let pricing = Pricing {
            shape: [tensor.experts(), tensor.outputs(), tensor.columns()],
            importance: importance.as_ref(),
            columns: &statistics.columns(source, tensor, recipe.fit)?,
            measure,
            rows: recipe.sample_rows,
        };

        let formats: Vec<Format> = Format::all_for(tensor.columns()).collect();
        let (rounding, compensates) = (recipe.lone_rounding(), recipe.compensates());
        let gains = sensitivity.as_ref().filter(|_| compensates);
        let kept: Vec<f32> =
            formats.iter().map(|format| gains.map_or(1.0, |gains| gains.compensated_share(format.bits()))).collect();
        let read = |row: usize, out: &mut [f32]| Ok(source.read_rows(tensor.id, row..row + 1, out)?);
        let round = |offer: usize, weights: ArrayView2<f32>, columns: &[f32]| match rounding.round(
            weights,
            formats[offer],
            recipe.dtype(),
            Some(columns),
        ) {
            Ok((packed, _)) => Ok(packed.decode()),
            Err(error) => Err(source.tensor_error(tensor, &error)),
        };
        let measured = pricing.costs(&kept, read, round)?;
        let corrected = |(format, cost)| Cost { format, cost: self.corrected(cost, tensor, format, compensates) };
        Ok(formats.iter().copied().zip(measured).map(corrected).collect())
    }

    fn corrected(&self, mut cost: f64, tensor: &Tensor, format: Format, compensates: bool) -> f64 {
        if self.unit == Unit::Raw {
            return cost;
        }
        if matches!(tensor.role, Role::AttnV | Role::AttnOut) && tensor.layer <= self.sink_layer {
            cost *= BEFORE_SINK;
        }
        if format.bits() == 2 && !compensates {
            cost *= UNCOMPENSATED_2_BITS;
        }
        cost
    }
}
