//! The forward sweep of calibration, and what the sweeps leave behind.

use std::path::Path;
use std::sync::Mutex;

use ndarray::ArrayView2;
use serde::Serialize;

use crate::arch::{Model, Weights};
use crate::container::Files;
use crate::corpus::WINDOW;
use crate::forward::{self, Batch, Matrix, Observer, Precision, Runner, Site, Tape};
use crate::gradients::{self, Findings};
use crate::imatrix::Importance;
use crate::{Corpus, Method, Recipe, Result, Runtime, Source, Statistics, Trial, compensate, drafts, score};

/// Tokens per batch. It is fixed, so that no sum depends on the memory limit.
pub(crate) const BATCH_ROWS: usize = 4096;
/// An expert that saw fewer tokens is reported.
const FEW_TOKENS: f32 = 32.0;

/// What the forward and backward sweeps found out about a source. Any number of builds can be made from it.
pub struct Calibration {
    pub(crate) batches: Vec<Batch>,
    held_back: Vec<Vec<u32>>,
    /// Under `(block, batch)`, the source's input to that block, or after the last block its output.
    pub(crate) states: Tape,
    pub(crate) findings: Findings,
    /// What each of two further tapes may keep in memory.
    pub(crate) tape_memory: u64,
    statistics: Statistics,
}

/// What [`calibrate`] wrote.
#[derive(Clone, Debug, Serialize)]
pub struct Calibrated {
    /// The tokens used.
    pub tokens: usize,
    /// The tensors with an entry.
    pub entries: usize,
    /// Whether sensitivities are included.
    pub sensitivity: bool,
}

/// Runs `corpus` through the source and writes an imatrix GGUF, with the backward sweep's findings if `sensitivity`.
///
/// # Errors
/// If the job does not fit the memory limit, the model cannot be run, or `output` is something other than an imatrix
/// or cannot be written.
pub fn calibrate(
    source: &Source,
    corpus: &Corpus,
    sensitivity: bool,
    output: &Path,
    runtime: &Runtime,
) -> Result<Calibrated> {
    crate::checkpoint::check_replaceable(output, "an imatrix", || Statistics::open(output).is_ok())?;
    let model = source.model();
    let mut statistics = if sensitivity {
        Calibration::sweep(source, corpus, false, runtime, &|_| Ok(()))?.statistics
    } else {
        let needed = source.resident_bytes()
            + statistics_bytes(model)
            + forward::working_bytes(model, corpus.tokens().min(BATCH_ROWS), WINDOW, false);
        let tape = Tape::new(runtime.spare_memory("calibrating this model", needed)?, &runtime.scratch);
        forward_sweep(source, corpus, &Batch::pack(&corpus.windows, BATCH_ROWS), &tape, None, runtime)?
    };
    for tensor in model.tensors().iter().filter(|_| matches!(source.trunk.store().files, Files::Gguf(_))) {
        source.trunk.stored_name(tensor.id).map(|name| statistics.alias(tensor, name)).transpose()?;
    }
    statistics.write(output, &corpus.name, corpus.windows.len(), corpus.tokens().min(WINDOW))?;
    Ok(Calibrated { tokens: corpus.tokens(), entries: statistics.entries().count(), sensitivity })
}

/// Importance and sensitivity of every matrix, and one copy while they are read.
fn statistics_bytes(model: &Model) -> u64 {
    model
        .tensors()
        .iter()
        .filter(|tensor| tensor.is_matrix())
        .map(|t| 4 * (2 * t.experts() * t.columns() + t.rows()) as u64)
        .sum()
}

impl Calibration {
    /// Runs both sweeps over `corpus`.
    ///
    /// # Errors
    /// If the job, compensated rounding included, does not fit the memory limit, or the model cannot be run.
    pub fn run(source: &Source, corpus: &Corpus, runtime: &Runtime) -> Result<Self> {
        Self::sweep(source, corpus, true, runtime, &|_| Ok(()))
    }

    pub(crate) fn for_recipe(
        source: &Source,
        recipe: &Recipe,
        runtime: &Runtime,
        check_disk: &dyn Fn(u64) -> Result<()>,
    ) -> Result<Self> {
        let corpus =
            Corpus::spread(source, recipe.calibration.as_deref(), recipe.tokens, recipe.tuning.short_share, runtime)?;
        Self::sweep(source, &corpus, recipe.method() == Method::Compensated, runtime, check_disk)
    }

    /// `rounding` says that compensated rounding will follow. `check_disk` is told how much may spill.
    fn sweep(
        source: &Source,
        corpus: &Corpus,
        rounding: bool,
        runtime: &Runtime,
        check_disk: &dyn Fn(u64) -> Result<()>,
    ) -> Result<Self> {
        let (model, tokens) = (source.model(), corpus.tokens());
        let backward =
            forward::working_bytes(model, tokens.min(BATCH_ROWS), WINDOW, true) + gradients::working_bytes(model);
        let working = backward.max(if rounding { compensate::working_bytes(model, tokens) } else { 0 });
        let per_token = 8 * (model.blocks.len() + 1) * tokens;
        let spare = runtime.spare_memory(
            &format!("calibrating this model on {tokens} tokens"),
            source.resident_bytes() + statistics_bytes(model) + per_token as u64 + working,
        )?;
        let saved = (2 * (model.blocks.len() + 1) * tokens * model.hidden) as u64;
        check_disk(
            saved.saturating_sub(spare / 2) + gradients::kept_bytes(model) + 8 * (tokens * model.hidden) as u64,
        )?;

        let (batches, states) = (Batch::pack(&corpus.windows, BATCH_ROWS), Tape::new(spare / 2, &runtime.scratch));
        let scratch = Tape::new(spare / 4, &runtime.scratch);
        let mut statistics = forward_sweep(source, corpus, &batches, &scratch, Some(&states), runtime)?;
        let kept = Tape::new(spare / 4, &runtime.scratch);
        let findings = gradients::sweep(source, &batches, [&states, &scratch], kept, &mut statistics, runtime)?;
        Ok(Self { batches, held_back: corpus.held_back.clone(), states, findings, tape_memory: spare / 4, statistics })
    }

    /// Importance and sensitivity.
    pub fn statistics(&self) -> &Statistics {
        &self.statistics
    }

    /// A build's mean KL on the windows that were held back, and that of each window.
    pub(crate) fn measure(
        &self,
        source: &Source,
        build: &Source,
        runtime: &Runtime,
    ) -> Result<(Option<f64>, Vec<f64>)> {
        if self.held_back.is_empty() {
            return Ok((None, Vec::new()));
        }
        let (trial, tape) = (Trial::of_windows(self.held_back.clone()), Tape::new(self.tape_memory, &runtime.scratch));
        let (batches, models) = (trial.batches(BATCH_ROWS), [source, build]);
        for (slot, model) in models.iter().enumerate() {
            score::run_trunk(model, &batches, &tape, slot, runtime)?;
        }
        let scores = score::compare(&models, &trial, &batches, &tape, runtime)?.swap_remove(0);
        let by_window =
            scores.0.iter().map(|case| Ok(scores.summary(|other| other.id == case.id)?.kl)).collect::<Result<_>>()?;
        Ok((Some(scores.summary(|_| true)?.kl), by_window))
    }
}

/// The second moments of every projection's inputs.
struct Moments<'a>(&'a Model, Vec<Mutex<Option<Importance>>>);

impl Observer for Moments<'_> {
    fn inputs(&self, site: Site, inputs: ArrayView2<f32>) {
        let (tensor, mut entry) = (&self.0[site.tensor], self.1[site.tensor].lock().expect("no observer panics"));
        entry.get_or_insert_with(|| Importance::new(tensor.experts(), tensor.columns())).add(site.expert, inputs);
    }
}

/// Gathers the imatrix, the head's and the MTP block's included. `states` receives each block's input.
fn forward_sweep(
    source: &Source,
    corpus: &Corpus,
    batches: &[Batch],
    scratch: &Tape,
    states: Option<&Tape>,
    runtime: &Runtime,
) -> Result<Statistics> {
    let model = source.model();
    let moments = Moments(model, model.tensors().iter().map(|_| Mutex::default()).collect());
    let runner = Runner::new(source).observed_by(&moments);
    runtime.progress.stage("forward sweep", ((model.blocks.len() + 1) * batches.len()) as u64);
    let mut save = |block, batch, input: &Matrix| {
        runtime.progress.advance(1);
        states.map_or(Ok(()), |states| states.put((block, batch), input.clone(), Precision::Half))
    };
    runner.run_saving(batches, scratch, 0, &mut save)?;
    for (index, batch) in batches.iter().enumerate() {
        let last = scratch.take((0, index))?;
        moments.inputs(model.head.into(), last.view());
        if model.mtp.is_some() {
            runner.drafts(batch, &last, &drafts::following(batch, &corpus.windows, 1), &mut Vec::new())?;
        }
    }
    let mut statistics = Statistics::default();
    for (tensor, entry) in model.tensors().iter().zip(moments.1) {
        if let Some(importance) = entry.into_inner().expect("no observer panics") {
            statistics.insert_importance(tensor, importance);
        }
    }
    statistics.review(model, FEW_TOKENS, runtime)?;
    Ok(statistics)
}
