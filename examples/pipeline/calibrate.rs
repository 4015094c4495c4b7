//! Calibration: what it needs, and what it leaves behind.

use std::path::Path;

use serde::Serialize;

use crate::arch::{Model, Weights};
use crate::checkpoint::{self, Journal};
use crate::container::Files;
use crate::corpus::WINDOW;
use crate::forward::{self, Tape};
use crate::sweeps::Sweeps;
use crate::{CalibrationText, Corpus, Result, Runtime, Source, Statistics, Tool, Trial, compensate, gradients, score};

/// Tokens per batch. It is fixed, so that no sum depends on the memory limit.
pub(crate) const BATCH_ROWS: usize = 4096;

/// What the forward and backward sweeps found out about a source. Any number of builds can be made from it.
pub struct Calibration {
    pub(crate) sweeps: Sweeps,
    pub(crate) text: CalibrationText,
    held_back: Vec<Vec<u32>>,
    /// What each of two further tapes may keep in memory.
    pub(crate) tape_memory: u64,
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
/// After a kill, the same call goes on from the progress that was last saved.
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
    checkpoint::files::check_replaceable(output, "an imatrix", || Statistics::open(output).is_ok())?;
    let (model, mut journal) = (source.model(), Journal::claim(output)?);
    let (stamp, head) = (checkpoint::stamp(&source.files())?, model.mtp.is_some());
    let fingerprint = format!("{:?} {:?} {sensitivity} {head} {stamp}", Tool::running(), corpus.identity());
    runtime.note_resumption(output, journal.resume(&checkpoint::sha256(fingerprint.as_bytes()), runtime.save_every)?);
    let sweeps = if sensitivity {
        Calibration::sweep(source, corpus, false, Some(&journal), runtime, &|_| Ok(()))?.sweeps
    } else {
        let needed = source.resident_bytes()
            + statistics_bytes(model)
            + forward::working_bytes(model, corpus.tokens().min(BATCH_ROWS), WINDOW, false);
        Sweeps::run(
            source,
            corpus,
            false,
            runtime.spare_memory("calibrating this model", needed)?,
            Some(&journal),
            runtime,
        )?
    };
    let mut statistics = sweeps.gathered.statistics;
    for tensor in model.tensors().iter().filter(|_| matches!(source.trunk.store().files, Files::Gguf(_))) {
        source.trunk.stored_name(tensor.id).map(|name| statistics.alias(tensor, name)).transpose()?;
    }
    statistics.write(output, &corpus.name, corpus.windows.len(), corpus.tokens().min(WINDOW))?;
    journal.clear()?;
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
        Self::sweep(source, corpus, true, None, runtime, &|_| Ok(()))
    }

    /// The memory that the sweeps need. `rounding` says that compensated rounding will follow.
    pub(crate) fn needed_bytes(source: &Source, corpus: &Corpus, rounding: bool) -> u64 {
        let (model, tokens) = (source.model(), corpus.tokens());
        let backward =
            forward::working_bytes(model, tokens.min(BATCH_ROWS), WINDOW, true) + gradients::working_bytes(model);
        let working = backward.max(if rounding { compensate::working_bytes(model, tokens) } else { 0 });
        let token_norms = 2 * size_of::<f32>() * (model.blocks.len() + 1) * tokens;
        source.resident_bytes() + statistics_bytes(model) + token_norms as u64 + working
    }

    /// `check_disk` is told how much may go to disk.
    pub(crate) fn sweep(
        source: &Source,
        corpus: &Corpus,
        rounding: bool,
        journal: Option<&Journal>,
        runtime: &Runtime,
        check_disk: &dyn Fn(u64) -> Result<()>,
    ) -> Result<Self> {
        let (model, tokens) = (source.model(), corpus.tokens());
        let needed = Self::needed_bytes(source, corpus, rounding);
        let spare = runtime.spare_memory(&format!("calibrating this model on {tokens} tokens"), needed)?;
        let saved = (2 * (model.blocks.len() + 1) * tokens * model.hidden) as u64;
        // A journal keeps three saves of each of the two streams.
        check_disk(saved + gradients::kept_bytes(model) + (3 * 2 * size_of::<f32>() * tokens * model.hidden) as u64)?;
        let sweeps = Sweeps::run(source, corpus, true, spare, journal, runtime)?;
        Ok(Self { sweeps, text: corpus.identity(), held_back: corpus.held_back.clone(), tape_memory: spare / 4 })
    }

    /// Importance and sensitivity.
    pub fn statistics(&self) -> &Statistics {
        &self.sweeps.gathered.statistics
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
