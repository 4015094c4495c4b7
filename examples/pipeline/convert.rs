//! From a source to a finished MLX folder.

use std::path::Path;

use serde::Serialize;

use crate::arch::{Tensor, Weights};
use crate::checkpoint::Staging;
use crate::companions::Companions;
use crate::output::{self, Writer};
use crate::planning::{plan_with, prepare};
use crate::{Calibration, Method, PlanReport, Recipe, Result, Runtime, Source, Statistics, compensate};

/// What [`convert`] made.
#[derive(Clone, Debug, Serialize)]
pub struct Converted {
    /// Sizes, formats and predictions.
    #[serde(flatten)]
    pub plan: PlanReport,
    /// The rounding used.
    pub method: Method,
    /// The build's KL on calibration text that was kept out of the statistics.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub measured_kl: Option<f64>,
    /// The mean KL of each of those windows.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub measured_kl_by_window: Vec<f64>,
}

/// Converts `source` into the MLX folder `output`, which appears whole or not at all.
///
/// # Errors
/// As [`plan`](crate::plan), and if `output` exists without `force`, is no model or holds an input, the disk or the
/// memory limit is too small, or a weight is not finite or does not fit the 16-bit type.
pub fn convert(source: &Source, recipe: &Recipe, output: &Path, force: bool, runtime: &Runtime) -> Result<Converted> {
    build(source, recipe, None, output, force, runtime)
}

/// [`convert`] with a calibration that was run before, so that many recipes can share it.
///
/// # Errors
/// As `convert`.
pub fn convert_calibrated(
    source: &Source,
    recipe: &Recipe,
    calibration: &Calibration,
    output: &Path,
    force: bool,
    runtime: &Runtime,
) -> Result<Converted> {
    build(source, recipe, Some(calibration), output, force, runtime)
}

fn build(
    source: &Source,
    recipe: &Recipe,
    given: Option<&Calibration>,
    output: &Path,
    force: bool,
    runtime: &Runtime,
) -> Result<Converted> {
    let (model, method) = (source.model(), recipe.method());
    let inputs =
        [&recipe.imatrix, &recipe.calibration].into_iter().flatten().chain(&recipe.floors_from).map(AsRef::as_ref);
    let inputs: Vec<&Path> = inputs.chain(source.weight_files()).collect();
    let staging = Staging::begin(output, force, &inputs)?;
    let runtime = &runtime.spilling_to(staging.scratch());
    runtime.spare_memory(
        "converting this model",
        source.resident_bytes() + rayon::current_num_threads() as u64 * (8 << 20),
    )?;
    if let count @ 1.. = source.trunk.dropped_vision_tensors() {
        runtime.note(format!("{}: dropped the vision tower ({count} tensors) and its config", source.path().display()));
    }
    let (imatrix, about) = prepare(source, recipe, runtime)?;
    staging.check_space(about)?;
    let companions = Companions::of(source)?;
    let stop_tokens = companions.stop_tokens.clone();
    companions.write(&staging)?;

    let own = match given.is_none() && recipe.calibrates() {
        true => {
            Some(Calibration::for_recipe(source, recipe, runtime, &|spill| Ok(staging.check_space(about + spill)?))?)
        }
        false => None,
    };
    let calibration = given.or(own.as_ref());
    let statistics: &Statistics = calibration.map_or(&imatrix, Calibration::statistics);
    // Stored sensitivities come first, so that the plan is the one that `plan --imatrix` showed.
    let planned =
        plan_with(source, recipe, if imatrix.has_sensitivity() { &imatrix } else { statistics }, false, runtime)?;
    let config = output::config(source, &planned.plan, &stop_tokens)?;
    let shards = staging.shards(&output::layout(model, &planned.plan))?;

    runtime.progress.stage("rounding", model.tensors().iter().map(|tensor| tensor.values() as u64).sum());
    let writer = Writer { source, plan: &planned.plan, shards: &shards, runtime };
    let compensating = calibration.filter(|_| method == Method::Compensated);
    let streamed = |tensor: &&Tensor| compensating.is_none() || tensor.mtp || planned.plan.format(tensor).is_none();
    writer.write_tensors(model.tensors().iter().filter(streamed), method, statistics)?;
    let mut converted =
        Converted { plan: planned.report, method, measured_kl: None, measured_kl_by_window: Vec::new() };
    if let Some(calibration) = calibration {
        let build = Source::staged(output, shards.reader()?, &config, model)?;
        if compensating.is_some() {
            compensate::round_trunk(&writer, &build, calibration, &recipe.tuning)?;
        }
        (converted.measured_kl, converted.measured_kl_by_window) = calibration.measure(source, &build, runtime)?;
    }
    staging.write("config.json", format!("{config:#}\n").as_bytes())?;
    staging.commit(shards)?;
    Ok(converted)
}
