//! From a source to a finished MLX folder.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use serde::{Deserialize, Serialize};

use crate::affine::FitStatistics;
use crate::arch::{Tensor, Weights};
use crate::checkpoint::{self, FileDigest, Staging};
use crate::companions::Companions;
use crate::output::{self, Writer};
use crate::plan::VERSION;
use crate::planning::{plan_with, prepare};
use crate::{
    Calibration, Corpus, Error, Licence, Manifest, Method, Origin, PlanReport, Recipe, Result, Runtime, Source,
    Statistics, Tool, card, compensate,
};

/// What [`convert`] made.
#[derive(Clone, Debug, Serialize)]
pub struct Converted {
    /// Sizes, formats and predictions.
    #[serde(flatten)]
    pub plan: PlanReport,
    /// The rounding used.
    pub method: Method,
    /// What the fit changed, over all tensors that it rounded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fit_statistics: Option<FitStatistics>,
    /// The build's KL on calibration text that was kept out of the statistics.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub measured_kl: Option<f64>,
    /// The mean KL of each of those windows.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub measured_kl_by_window: Vec<f64>,
}

/// Converts `source` into the MLX folder `output`, which appears whole or not at all, with a [`Manifest`] and a model
/// card. After a kill or a failure, the same call goes on from the progress that was last saved.
///
/// # Errors
/// As [`plan`](crate::plan), and if `output` exists without `force`, is no model or holds an input, the disk or the
/// memory limit is too small, or a weight is not finite or does not fit the 16-bit type.
pub fn convert(source: &Source, recipe: &Recipe, output: &Path, force: bool, runtime: &Runtime) -> Result<Converted> {
    build(source, recipe, None, output, force, runtime)
}

/// [`convert`] with a calibration that was run before, so that many recipes can share it. It saves no progress.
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

/// What the rounding has finished. It is saved with the shards.
#[derive(Default, Serialize, Deserialize)]
struct Rounded {
    /// The tensors that were rounded alone or copied, by module.
    streamed: BTreeMap<String, FitStatistics>,
    compensated: compensate::Position,
}

fn build(
    source: &Source,
    recipe: &Recipe,
    given: Option<&Calibration>,
    output: &Path,
    force: bool,
    runtime: &Runtime,
) -> Result<Converted> {
    let named = [&recipe.imatrix, &recipe.calibration].into_iter().flatten().chain(&recipe.floors_from).cloned();
    let inputs: Vec<PathBuf> = named.filter(|path| path.exists()).chain(source.files()).collect();
    let mut staging = Staging::begin(output, force, &inputs.iter().map(AsRef::as_ref).collect::<Vec<_>>())?;
    let runtime = &runtime.spilling_to(staging.journal().scratch());
    runtime.spare_memory(
        "converting this model",
        source.resident_bytes() + rayon::current_num_threads() as u64 * (8 << 20),
    )?;
    if let count @ 1.. = source.trunk.dropped_vision_tensors() {
        runtime.note(format!("{}: dropped the vision tower ({count} tensors) and its config", source.path().display()));
    }
    // Whatever can be refused is, before an earlier run's progress is given up.
    let (imatrix, about) = prepare(source, recipe, runtime)?;
    let (companions, (licence, notices)) = (Companions::of(source)?, Licence::of(source, runtime)?);
    let corpus =
        (given.is_none() && recipe.calibrates()).then(|| Corpus::for_recipe(source, recipe, runtime)).transpose()?;
    card::existing(output)?;
    let stamp = checkpoint::stamp(&inputs)?;
    if given.is_none() {
        let (text, head) = (corpus.as_ref().map(Corpus::identity), source.model().mtp.is_some());
        let fingerprint = format!("{:?} {recipe:?} {text:?} {head} {stamp}", Tool::running());
        runtime
            .note_resumption(output, staging.resume(&checkpoint::sha256(fingerprint.as_bytes()), runtime.save_every)?);
    }
    staging.check_space(about)?;
    let stop_tokens = companions.stop_tokens.clone();
    companions.write(&staging)?;
    notices.iter().try_for_each(|(name, contents)| staging.write(name, contents))?;
    source.model().model_file.iter().try_for_each(|(name, code)| staging.write(name, code.as_bytes()))?;

    let (rounding, check_disk) =
        (recipe.method() == Method::Compensated, |spill| Ok(staging.check_space(about + spill)?));
    let own = corpus
        .map(|corpus| Calibration::sweep(source, &corpus, rounding, Some(staging.journal()), runtime, &check_disk));
    let own = own.transpose()?;
    let calibration = given.or(own.as_ref());
    let statistics: &Statistics = calibration.map_or(&imatrix, Calibration::statistics);
    let origins = || {
        Ok::<_, Error>((
            Origin::of(source)?,
            Origin::of_head(source)?,
            recipe.imatrix.as_deref().map(FileDigest::of).transpose()?,
        ))
    };
    let (origins, written) = rayon::join(origins, || {
        // Stored sensitivities come first, so that the plan is the one that `plan --imatrix` showed.
        let planned =
            plan_with(source, recipe, if imatrix.has_sensitivity() { &imatrix } else { statistics }, false, runtime)?;
        let config = output::config(source, &planned.plan, &stop_tokens)?;
        let (shards, rounded) = staging.resume_shards(&output::layout(source.model(), &planned.plan))?;
        let writer = Writer { source, plan: &planned.plan, shards: &shards, runtime };
        let build =
            calibration.map(|_| Source::staged(output, shards.reader()?, &config, source.model())).transpose()?;
        let calibrated = calibration.zip(build.as_ref());
        let fitted = round(&writer, &staging, recipe, statistics, calibrated.filter(|_| rounding), rounded)?;
        let measured =
            calibrated.map(|(calibration, build)| calibration.measure(source, build, runtime)).transpose()?;
        staging.write("config.json", format!("{config:#}\n").as_bytes())?;
        Ok::<_, Error>((planned, shards, fitted, measured.unwrap_or_default()))
    });
    let (planned, shards, fit_statistics, (measured_kl, measured_kl_by_window)) = written?;
    let (origin, mtp_source, imatrix) = origins?;
    if checkpoint::stamp(&inputs)? != stamp {
        return Err(Error::file(source.path(), "it or another input changed during the conversion"));
    }
    let converted = Converted {
        plan: planned.report.clone(),
        method: recipe.method(),
        fit_statistics: Some(fit_statistics.values().copied().sum()).filter(|sum: &FitStatistics| sum.groups > 0),
        measured_kl,
        measured_kl_by_window,
    };
    runtime.progress.stage("hashing the build", 1);
    let manifest = Manifest {
        version: VERSION,
        quality_qualified: false,
        tool: Tool::running(),
        source: origin,
        licence,
        mtp_source,
        grafted_by: None,
        dropped_vision: source.trunk.dropped_vision_tensors() > 0,
        imatrix,
        calibration: calibration.map(|calibration| calibration.text.clone()),
        method: recipe.method(),
        fit: recipe.fit,
        tuning: rounding.then_some(recipe.tuning),
        frontier: planned.predicted_frontier(),
        plan: planned.plan,
        // The reasons name the user's policy by its path.
        report: PlanReport { overruled: Vec::new(), ..planned.report },
        fit_statistics,
        held_back_kl: measured_kl,
        results: Vec::new(),
        files: Vec::new(),
    };
    manifest.seal(&staging, output)?;
    staging.commit(shards)?;
    Ok(converted)
}

/// Fills the shards from where `rounded` left off, and returns what the fit did to each module.
fn round(
    writer: &Writer,
    staging: &Staging,
    recipe: &Recipe,
    statistics: &Statistics,
    compensating: Option<(&Calibration, &Source)>,
    rounded: Rounded,
) -> Result<BTreeMap<String, FitStatistics>> {
    let (model, start) = (writer.source.model(), rounded.compensated.clone());
    let waiting = model.tensors().iter().filter(|tensor| !rounded.streamed.contains_key(tensor.module()));
    let (alone, together): (Vec<&Tensor>, Vec<_>) =
        waiting.partition(|tensor| compensating.is_none() || tensor.mtp || writer.plan.format(tensor).is_none());
    let together = together.into_iter().filter(|tensor| !start.has_passed(model, tensor));
    writer
        .runtime
        .progress
        .stage("rounding", alone.iter().copied().chain(together).map(|tensor| tensor.values() as u64).sum());

    let rounded = Mutex::new(rounded);
    let locked = || rounded.lock().expect("nothing panics under this lock");
    writer.write_tensors(&alone, recipe.lone_fit(), statistics, |tensor, fitted| {
        let mut rounded = locked();
        rounded.streamed.insert(tensor.module().to_owned(), fitted);
        if staging.journal().is_due() {
            staging.save_shards(writer.shards, &*rounded)?;
        }
        Ok(())
    })?;
    if let Some((calibration, build)) = compensating {
        compensate::round_trunk(writer, build, calibration, &recipe.tuning, staging.journal(), start, &|position| {
            let mut rounded = locked();
            rounded.compensated = position;
            Ok(staging.save_shards(writer.shards, &*rounded)?)
        })?;
    }
    Ok(std::mem::take(&mut locked().streamed).into_iter().filter(|(_, fitted)| fitted.groups > 0).collect())
}
