//! From a source to a finished MLX folder.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use crate::affine::FitStatistics;
use crate::arch::{Tensor, Weights};
use crate::calibrate::Purpose;
use crate::checkpoint::audit::MANIFEST_FILE;
use crate::checkpoint::{self, FileDigest, Reader, Shards, Staging, Watch};
use crate::companions::Companions;
use crate::output::{self, Writer};
use crate::planning::{Prepared, plan_with, prepare};
use crate::stored::VERSION;
use crate::{
    Allocation, Calibration, Corpus, Error, Licence, Manifest, Method, Origin, PlanReport, Planned, Recipe, Result,
    Runtime, Source, Statistics, Tool, card, compensate,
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
/// As [`plan`](crate::plan), and if `output` exists without `force`, is no MLX build or holds an input, the disk or the
/// memory limit is too small, or a weight is not finite or does not fit the 16-bit type.
pub fn convert(source: &Source, recipe: &Recipe, output: &Path, force: bool, runtime: &Runtime) -> Result<Converted> {
    build(source, recipe, None, output, force, runtime)
}

/// [`convert`] with a calibration that was run before, so that many recipes can share it. It saves no progress.
///
/// # Errors
/// As `convert`, and if the calibration was made with another model.
pub fn convert_calibrated(
    source: &Source,
    recipe: &Recipe,
    calibration: &Calibration,
    output: &Path,
    force: bool,
    runtime: &Runtime,
) -> Result<Converted> {
    calibration.check_model(source)?;
    build(source, recipe, Some(calibration), output, force, runtime)
}

/// What the rounding has finished. It is saved with the shards.
#[derive(Default, Serialize, Deserialize)]
struct Rounded {
    /// The tensors that were rounded alone or copied, by module.
    streamed: BTreeMap<String, FitStatistics>,
    compensated: compensate::Position,
}

/// A conversion that has passed every check that needs no long work, and has claimed its output.
struct Job<'a> {
    source: &'a Source,
    recipe: &'a Recipe,
    output: &'a Path,
    runtime: Runtime<'a>,
    staging: Staging,
    prepared: Prepared,
    /// The text to calibrate on, unless there is no calibration to run.
    corpus: Option<Corpus>,
    licence: Licence,
    stop_tokens: Vec<u64>,
    /// The source's files and the imatrix. Other inputs are read once, and what was read is what counts.
    inputs: Arc<Watch>,
}

/// The filled shards, and what was found on the way.
struct Written {
    planned: Planned,
    shards: Shards,
    files: Vec<FileDigest>,
    fit_statistics: BTreeMap<String, FitStatistics>,
    held_back: (Option<f64>, Vec<f64>),
}

fn build(
    source: &Source,
    recipe: &Recipe,
    given: Option<&Calibration>,
    output: &Path,
    force: bool,
    runtime: &Runtime,
) -> Result<Converted> {
    let recipe = &recipe.settled();
    let job = Job::begin(source, recipe, given.is_some(), output, force, runtime)?;
    let work = || {
        let own = job.calibrate()?;
        let calibration = given.or(own.as_ref());
        Ok::<_, Error>((job.write(calibration)?, calibration.map(|calibration| calibration.text.clone())))
    };
    let (origins, done) = rayon::join(|| job.hash_inputs(), work);
    let (written, text) = done?;
    job.finish(written, origins?, text)
}

/// Only a manifest says which files are a build's own. Any other model may be the only copy of its weights.
fn check_is_ours(output: &Path) -> Result<()> {
    let Ok(reader) = Reader::open(output) else { return check_has_manifest(output) };
    let is_packed = reader.entries().keys().any(|name| name.ends_with(".biases"));
    if reader.metadata("format") != Some("mlx") && !is_packed {
        return Err(Error::file(output, "it holds a model that is not an MLX build, so it is never replaced"));
    }
    check_has_manifest(output)
}

fn check_has_manifest(output: &Path) -> Result<()> {
    if output.join("config.json").exists() && !output.join(MANIFEST_FILE).exists() {
        let cause =
            format!("it has no {MANIFEST_FILE} that lists its files, so it is never replaced; delete it yourself");
        return Err(Error::file(output, cause));
    }
    Ok(())
}

impl<'a> Job<'a> {
    fn begin(
        source: &'a Source,
        recipe: &'a Recipe,
        calibrated: bool,
        output: &'a Path,
        force: bool,
        runtime: &'a Runtime,
    ) -> Result<Self> {
        let named = [&recipe.imatrix, &recipe.calibration].into_iter().flatten().chain(&recipe.floors_from).cloned();
        let inputs: Vec<PathBuf> = named.filter(|path| path.exists()).chain(source.files()).collect();
        let mut staging = Staging::begin(output, force, &inputs.iter().map(AsRef::as_ref).collect::<Vec<_>>())?;
        check_is_ours(output)?;
        ["bits.svg", "kl.svg"].into_iter().try_for_each(|name| staging.check_name(name))?;
        let inputs = Arc::new(Watch::begin(&Vec::from_iter(source.files().into_iter().chain(recipe.imatrix.clone())))?);
        let runtime = runtime.spilling_to(staging.journal().scratch());
        if let count @ 1.. = source.trunk.dropped_vision_tensors() {
            runtime.note(format!(
                "{}: dropped the vision tower ({count} tensors) and its config",
                source.path().display()
            ));
        }
        // Whatever can be refused is, before an earlier run's progress is given up.
        let prepared = prepare(source, recipe, calibrated || recipe.calibrates(), &runtime)?;
        let corpus =
            (!calibrated && recipe.calibrates()).then(|| Corpus::for_recipe(source, recipe, &runtime)).transpose()?;
        let streaming = source.resident_bytes() + rayon::current_num_threads() as u64 * (8 << 20);
        let calibrating = corpus.as_ref().map(|corpus| Calibration::needed_bytes(source, corpus, recipe.compensates()));
        let task = corpus.as_ref().map(|corpus| format!(" with {} calibration tokens", corpus.tokens()));
        runtime.spare_memory(
            &format!("converting this model{}", task.unwrap_or_default()),
            streaming.max(calibrating.unwrap_or(0)),
        )?;
        let (companions, (licence, notices)) = (Companions::of(source)?, Licence::of(source, &runtime)?);
        card::existing(output)?;
        staging.watch(inputs.clone());
        if !calibrated {
            let (text, head) = (corpus.as_ref().map(Corpus::identity), source.model().mtp.is_some());
            let fingerprint = format!("{:?} {} {text:?} {head}", Tool::running(), recipe.settings());
            let resumption = staging.resume(&checkpoint::sha256(fingerprint.as_bytes()), runtime.save_every)?;
            runtime.note_resumption(output, resumption);
        }
        staging.check_space(prepared.bytes)?;
        let stop_tokens = companions.stop_tokens.clone();
        companions.write(&staging)?;
        notices.iter().try_for_each(|(name, contents)| staging.write(name, contents))?;
        source.model().model_file.iter().try_for_each(|(name, code)| staging.write(name, code.as_bytes()))?;
        Ok(Self { source, recipe, output, runtime, staging, prepared, corpus, licence, stop_tokens, inputs })
    }

    fn calibrate(&self) -> Result<Option<Calibration>> {
        let purpose = Purpose {
            rounding: self.recipe.compensates(),
            activation_limit: self.recipe.dtype().activation_limit(),
            output_bytes: self.prepared.bytes,
        };
        let journal = Some(self.staging.journal());
        let sweep = |corpus| Calibration::sweep(self.source, corpus, purpose, journal, &self.runtime);
        self.corpus.as_ref().map(sweep).transpose()
    }

    /// The source, its MTP head if that comes from elsewhere, and the imatrix.
    fn hash_inputs(&self) -> Result<(Origin, Option<Origin>, Option<FileDigest>)> {
        self.inputs.digest()?;
        let imatrix = self.recipe.imatrix.as_deref();
        Ok((Origin::of(self.source)?, Origin::of_head(self.source)?, imatrix.map(FileDigest::of).transpose()?))
    }

    fn write(&self, calibration: Option<&Calibration>) -> Result<Written> {
        let (Self { source, recipe, staging, runtime, .. }, nothing) = (self, Statistics::default());
        let (imatrix, gathered) = (self.prepared.imatrix.as_ref(), calibration.map(Calibration::statistics));
        // Stored sensitivities come first, so that the plan is the one that `plan --imatrix` showed.
        let planned = plan_with(source, recipe, imatrix.or(gathered).unwrap_or(&nothing), false, runtime)?;
        let config = output::config(source, &planned.plan, &self.stop_tokens)?;
        let (shards, rounded) = staging.resume_shards(&output::layout(source.model(), &planned.plan))?;
        let writer = Writer { source, plan: &planned.plan, shards: &shards, runtime };
        let build =
            calibration.map(|_| Source::staged(self.output, shards.reader()?, &config, source.model())).transpose()?;
        let (calibrated, statistics) = (calibration.zip(build.as_ref()), gathered.or(imatrix).unwrap_or(&nothing));
        let compensating = calibrated.filter(|_| recipe.compensates());
        let fit_statistics = round(&writer, staging, recipe, statistics, compensating, rounded)?;
        let held_back =
            calibrated.map(|(calibration, build)| calibration.measure(source, build, runtime)).transpose()?;
        staging.write("config.json", format!("{config:#}\n").as_bytes())?;
        runtime.progress.stage("hashing the build", 1);
        let files = std::thread::scope(|scope| {
            let flushing = scope.spawn(|| shards.flush());
            let files = staging.digests();
            flushing.join().expect("a flush does not panic").and(files)
        })?;
        Ok(Written { planned, shards, files, fit_statistics, held_back: held_back.unwrap_or_default() })
    }

    /// Adds the manifest and the card, and puts the folder in its place.
    fn finish(
        self,
        Written { planned, shards, files, fit_statistics, held_back: (measured_kl, measured_kl_by_window) }: Written,
        (origin, mtp_source, imatrix): (Origin, Option<Origin>, Option<FileDigest>),
        calibration: Option<crate::CalibrationText>,
    ) -> Result<Converted> {
        let Self { source, recipe, .. } = self;
        self.inputs.check()?;
        let converted = Converted {
            plan: planned.report.clone(),
            method: recipe.method(),
            fit_statistics: Some(fit_statistics.values().copied().sum()).filter(|sum: &FitStatistics| sum.groups > 0),
            measured_kl,
            measured_kl_by_window,
        };
        let manifest = Manifest {
            version: VERSION,
            quality_qualified: false,
            tool: Tool::running(),
            source: origin,
            licence: self.licence,
            mtp_source,
            grafted_by: None,
            dropped_vision: source.trunk.dropped_vision_tensors() > 0,
            imatrix_superseded: imatrix.is_some() && self.prepared.imatrix.is_none(),
            imatrix,
            calibration,
            allocation: Some(Allocation::of(recipe)),
            method: recipe.method(),
            fit: recipe.fit,
            tuning: recipe.compensates().then_some(recipe.tuning),
            frontier: planned.predicted_frontier(),
            plan: planned.plan,
            // The reasons name the user's policy by its path.
            report: PlanReport { overruled: Vec::new(), ..planned.report },
            fit_statistics,
            held_back_kl: measured_kl,
            results: Vec::new(),
            files,
        };
        manifest.seal(&self.staging, self.output)?;
        self.staging.commit(shards)?;
        Ok(converted)
    }
}

/// Fills the shards from where `rounded` left off, and returns what the fit did to each module.
fn round(
    writer: &Writer,
    staging: &Staging,
    recipe: &Recipe,
    statistics: &Statistics,
    compensating: Option<(&Calibration, &Source)>,
    mut rounded: Rounded,
) -> Result<BTreeMap<String, FitStatistics>> {
    let tensors = writer.source.model().tensors().iter();
    for tensor in tensors.filter(|tensor| !writer.is_complete(tensor)) {
        rounded.streamed.remove(tensor.module());
    }
    let can_go_on = rounded.compensated.is_intact(writer, staging.journal());
    if !can_go_on {
        rounded.compensated = compensate::Position::default();
    }
    if !can_go_on || writer.shards.damaged() > 0 {
        writer.runtime.note("some of the saved rounding was damaged, so it is done again");
    }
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
