//! One conversion, from its checks to its last tensor.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::Value;

use super::compensate::Compensation;
use super::config::config;
use super::rounding::{Rounded, Rounder};
use super::sink::Sink;
use super::writer::Writer;
use crate::affine::FitStatistics;
use crate::arch::Weights;
use crate::calibrate::{Calibration, CalibrationText, Depth, Purpose, Statistics, needed_bytes};
use crate::checkpoint::{Journal, Shards, Staging};
use crate::plan::{Calibrating, Evidence, Method, Plan, PlanReport, Planned, Recipe, layout, plan_with};
use crate::score::kl_of_build;
use crate::source::{Companions, Source};
use crate::{Error, Result, Runtime, Stage};

/// What each thread holds while it rounds bands of rows alone.
const THREAD_BYTES: u64 = 8 << 20;

/// What a conversion made.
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

/// Converts `source` into `sink`, with no folder in between. The tensors have the bytes that
/// [`convert`](crate::convert()) would write. A `calibration` takes the place of the recipe's own.
///
/// No progress is saved, so after a cancellation or a kill it starts again. To keep the calibration, make it with
/// [`calibrate_fully`](crate::calibrate::calibrate_fully), which does resume, and [open](Calibration::open) that. To
/// keep the rounding too, convert into a folder.
///
/// With calibration the build is read back while it is made, from memory if that has room and otherwise from a nameless
/// scratch file.
///
/// # Errors
/// As [`plan`](crate::plan()), and if the memory limit is too small, a weight is not finite or does not fit the 16-bit
/// type, the calibration is another model's, or the sink fails.
pub fn convert_into(
    source: &Source,
    recipe: &Recipe,
    calibration: Option<&Calibration>,
    sink: &dyn Sink,
    runtime: &Runtime,
) -> Result<Converted> {
    let mut conversion = Conversion::prepare(source, recipe, calibration, runtime)?;
    Source::remember_contents(&[source])?;
    conversion.write_companions(Destination::Sink(sink))?;
    Ok(conversion.run(Destination::Sink(sink))?.converted)
}

/// Where a build goes.
#[derive(Clone, Copy)]
pub(crate) enum Destination<'a> {
    Folder(&'a Staging),
    Sink(&'a dyn Sink),
}

impl<'a> Destination<'a> {
    fn staging(self) -> Option<&'a Staging> {
        if let Self::Folder(staging) = self { Some(staging) } else { None }
    }

    fn sink(self) -> Option<&'a dyn Sink> {
        if let Self::Sink(sink) = self { Some(sink) } else { None }
    }

    fn journal(self) -> Option<&'a Journal> {
        self.staging().map(Staging::journal)
    }

    fn write_file(self, name: &str, text: &str) -> Result<()> {
        match self {
            Self::Folder(staging) => Ok(staging.write(name, text.as_bytes())?),
            Self::Sink(sink) => sink.file(name, text.as_bytes()).map_err(Error::Sink),
        }
    }
}

/// A conversion that has passed every check that needs no long work.
pub(crate) struct Conversion<'a> {
    source: &'a Source,
    pub recipe: Recipe,
    runtime: &'a Runtime<'a>,
    pub evidence: Evidence,
    calibrating: Option<Calibrating<'a>>,
    /// The tokenizer's files, until they are written.
    companions: BTreeMap<String, String>,
    stop_tokens: Vec<u64>,
    /// What may be cached beside the work.
    spare_memory: u64,
}

/// A build whose tensors are all written.
pub(crate) struct Built {
    pub converted: Converted,
    pub planned: Planned,
    /// A folder's, to commit.
    pub shards: Option<Shards>,
    pub fit_statistics: BTreeMap<String, FitStatistics>,
    pub calibration: Option<CalibrationText>,
}

impl<'a> Conversion<'a> {
    pub fn prepare(
        source: &'a Source,
        recipe: &Recipe,
        given: Option<&'a Calibration>,
        runtime: &'a Runtime<'a>,
    ) -> Result<Self> {
        let recipe = recipe.settled();
        if let count @ 1.. = source.dropped_vision_tensors() {
            let path = source.path().display();
            runtime.note(format!("{path}: dropped the vision tower ({count} tensors) and its config"));
        }
        let evidence = Evidence::gather(source, &recipe, given.is_some() || recipe.calibrates(), runtime)?;
        let calibrating = match given {
            Some(calibration) => Some(Calibrating::Given(calibration)),
            None if recipe.calibrates() => Some(Calibrating::for_recipe(source, &recipe, runtime)?),
            None => None,
        };

        let streaming = source.resident_bytes() + rayon::current_num_threads() as u64 * THREAD_BYTES;
        let spare_memory = match calibrating.as_ref().map(Calibrating::tokens) {
            Some(tokens) => {
                let needed = needed_bytes(source, tokens, depth(&recipe)).max(streaming);
                runtime.spare_memory(&format!("converting this model with {tokens} calibration tokens"), needed)?
            }
            None => runtime.spare_memory("converting this model", streaming)?,
        };
        let companions = source.has_companions().then(|| Companions::of(source)).transpose()?;
        let stop_tokens = companions.as_ref().map(|found| found.stop_tokens.clone()).unwrap_or_default();
        let companions = companions.map(Companions::into_build_files).unwrap_or_default();
        Ok(Self { source, recipe, runtime, evidence, calibrating, companions, stop_tokens, spare_memory })
    }

    /// Everything that shapes the build, but for the program and the contents of the source's files and the imatrix.
    pub fn fingerprint(&self) -> Result<String> {
        let calibration = match &self.calibrating {
            None => String::new(),
            Some(Calibrating::Text(corpus)) => format!("{:?}", corpus.identity()),
            Some(Calibrating::Saved(calibration)) => format!("{:?}", calibration.file_checksum()),
            Some(Calibrating::Given(calibration)) => {
                format!("{:?} {:?}", calibration.text(), calibration.model_digest())
            }
        };
        Ok(format!("{} {} {calibration}", self.source.fingerprint(self.runtime)?, self.recipe.settings()))
    }

    /// Writes the tokenizer's files, and the model's own code if it needs any.
    pub fn write_companions(&mut self, destination: Destination) -> Result<()> {
        for (name, text) in std::mem::take(&mut self.companions) {
            destination.write_file(&name, &text)?;
        }
        self.source.model().model_file.map_or(Ok(()), |(name, code)| destination.write_file(name, code))
    }

    /// Calibrates, plans, rounds and measures.
    pub fn run(&self, destination: Destination) -> Result<Built> {
        let Self { source, recipe, runtime, .. } = self;
        let purpose = Purpose {
            depth: depth(recipe),
            activation_limit: recipe.dtype().activation_limit(),
            output_bytes: destination.staging().map_or(0, |_| self.evidence.bytes),
            journal: destination.journal(),
        };
        let finished =
            self.calibrating.as_ref().map(|calibrating| calibrating.finish(source, purpose, runtime)).transpose()?;
        let calibration = finished.as_deref();

        // Stored sensitivities come first, so that the plan is the one that `plan --imatrix` showed.
        let planned_by = self.evidence.imatrix.as_ref().or(calibration.map(Calibration::statistics));
        let planned = plan_with(source, recipe, planned_by.unwrap_or(&Statistics::default()), false, runtime)?;
        let config = config(source, &planned.plan, &self.stop_tokens)?;

        let (shards, rounded) = self.open_shards(destination, &planned.plan, calibration.is_some())?;
        let build = shards
            .as_ref()
            .filter(|_| calibration.is_some())
            .map(|shards| self.read_back(shards, &config))
            .transpose()?;
        let calibrated = calibration.zip(build.as_ref());
        let fit_statistics = self.round(destination, &planned.plan, shards.as_ref(), rounded, calibrated)?;

        let mut converted = Converted::new(&planned.report, recipe.method(), &fit_statistics);
        if let Some((calibration, build)) = calibrated {
            self.measure(calibration, build, &mut converted)?;
        }
        source.check_unchanged()?;
        destination.write_file("config.json", &format!("{config:#}\n"))?;
        let calibration = calibration.map(|calibration| calibration.text().clone());
        Ok(Built { converted, planned, shards, fit_statistics, calibration })
    }

    /// A folder's shards with what was saved of them, or for a sink some to read the build back from.
    fn open_shards(
        &self,
        destination: Destination,
        plan: &Plan,
        is_read_back: bool,
    ) -> Result<(Option<Shards>, Rounded)> {
        let model = self.source.model();
        let layout = layout(model, plan);
        match destination {
            Destination::Folder(staging) => {
                let (shards, mut rounded): (Shards, Rounded) = staging.resume_shards(&layout)?;
                rounded.drop_damaged(model, plan, &shards, staging.journal(), self.runtime);
                Ok((Some(shards), rounded))
            }
            Destination::Sink(sink) => {
                sink.begin(&layout.tensors().cloned().collect::<Vec<_>>()).map_err(Error::Sink)?;
                let scratch = || Shards::scratch(&layout, self.tape_memory(), &self.runtime.scratch);
                Ok((is_read_back.then(scratch).transpose()?, Rounded::default()))
            }
        }
    }

    /// What each store beside the calibration's own tapes may keep in memory.
    fn tape_memory(&self) -> u64 {
        self.spare_memory / 4
    }

    fn read_back(&self, shards: &Shards, config: &Value) -> Result<Source> {
        Source::staged("the build".as_ref(), shards.reader()?, config, self.source.model())
    }

    fn round(
        &self,
        destination: Destination,
        plan: &Plan,
        shards: Option<&Shards>,
        rounded: Rounded,
        calibrated: Option<(&Calibration, &Source)>,
    ) -> Result<BTreeMap<String, FitStatistics>> {
        let Self { source, recipe, runtime, .. } = self;
        let compensating = calibrated.filter(|_| recipe.compensates());
        if let Some((calibration, _)) = compensating {
            calibration.check_bulk(runtime)?;
        }
        let waiting = rounded.waiting(source.model(), plan, compensating.is_some());
        let meter = runtime.begin(Stage::Rounding, "rounding", waiting.weights)?;
        let writer = Writer { source, plan, shards, sink: destination.sink(), meter };
        let rounder = Rounder::new(&writer, destination.staging(), rounded);

        let gathered = calibrated.map(|(calibration, _)| calibration.statistics());
        let fitted_by = gathered.or(self.evidence.imatrix.as_ref());
        rounder.round_alone(&waiting, recipe.lone_rounding(), fitted_by.unwrap_or(&Statistics::default()))?;
        if let Some((calibration, build)) = compensating {
            rounder.compensate(&Compensation {
                writer: &writer,
                build,
                calibration,
                tuning: recipe.tuning.for_tokens(calibration.text().tokens),
                journal: destination.journal(),
                tape_memory: self.tape_memory(),
                runtime,
            })?;
        }
        Ok(rounder.into_fit_statistics())
    }

    /// Scores the build on the windows that were held back.
    fn measure(&self, calibration: &Calibration, build: &Source, converted: &mut Converted) -> Result<()> {
        if calibration.held_back().is_empty() {
            return Ok(());
        }
        let scores = kl_of_build(self.source, build, calibration.held_back(), self.tape_memory(), self.runtime)?;
        converted.measured_kl = Some(scores.summary(|_| true)?.kl);
        for window in &scores.0 {
            converted.measured_kl_by_window.push(scores.summary(|case| case.id == window.id)?.kl);
        }
        Ok(())
    }
}

fn depth(recipe: &Recipe) -> Depth {
    if recipe.compensates() { Depth::Rounding } else { Depth::Backward }
}

impl Converted {
    fn new(report: &PlanReport, method: Method, fitted: &BTreeMap<String, FitStatistics>) -> Self {
        let fit_statistics = (!fitted.is_empty()).then(|| fitted.values().copied().sum());
        Self { plan: report.clone(), method, fit_statistics, measured_kl: None, measured_kl_by_window: Vec::new() }
    }
}
