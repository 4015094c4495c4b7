//! Calibration: what it needs, and what it leaves behind.

use std::path::Path;

use serde::Serialize;

use crate::arch::{Model, Weights};
use crate::checkpoint::{self, Journal};
use crate::container::Files;
use crate::corpus::WINDOW;
use crate::forward::{self, Tape};
use crate::sweeps::Sweeps;
use crate::{
    CalibrationText, Corpus, Error, Result, Runtime, Source, Statistics, Tool, Trial, compensate, gradients, identity,
    score,
};

/// Tokens per batch. It is fixed, so that no sum depends on the memory limit.
pub(crate) const BATCH_ROWS: usize = 4096;

/// What the forward and backward sweeps found out about a source. Any number of builds can be made from it.
pub struct Calibration {
    pub(crate) sweeps: Sweeps,
    pub(crate) text: CalibrationText,
    held_back: Vec<Vec<u32>>,
    /// What each of two further tapes may keep in memory.
    pub(crate) tape_memory: u64,
    /// The digest of the model, if the calibration may meet another.
    model_digest: Option<u128>,
}

/// What the sweeps are run for.
#[derive(Clone, Copy, Default)]
pub(crate) struct Purpose {
    /// Whether compensated rounding will follow.
    pub rounding: bool,
    /// The largest activation that the build's type can hold.
    pub activation_limit: Option<f32>,
    /// What the job will write to the same disk.
    pub output_bytes: u64,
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
    let model = source.model();
    let mut journal = Journal::claim(output)?;
    let runtime = &runtime.spilling_to(journal.scratch());
    let purpose = Purpose { output_bytes: statistics_bytes(model), ..Purpose::default() };
    let watch = identity::watch(&[source])?;
    journal.watch(watch.clone());
    let fingerprint = format!("{:?} {:?} {sensitivity} {}", Tool::running(), corpus.identity(), model.mtp.is_some());
    runtime.note_resumption(output, journal.resume(&fingerprint, runtime.save_every)?);
    let sweeps = if sensitivity {
        Calibration::sweep(source, corpus, purpose, Some(&journal), runtime)?.sweeps
    } else {
        let needed = source.resident_bytes()
            + statistics_bytes(model)
            + forward::working_bytes(model, corpus.tokens().min(BATCH_ROWS), WINDOW, false);
        let spare = runtime.spare_memory("calibrating this model", needed)?;
        check_disk(SAVES * stream_bytes(model, corpus) + purpose.output_bytes, Some(&journal), runtime)?;
        Sweeps::run(source, corpus, false, None, spare, Some(&journal), runtime)?
    };
    watch.check()?;
    let mut statistics = sweeps.gathered.statistics;
    for tensor in model.tensors().iter().filter(|_| matches!(source.trunk.store().files, Files::Gguf(_))) {
        source.trunk.stored_name(tensor.id).map(|name| statistics.alias(tensor, name)).transpose()?;
    }
    statistics.write(output, &corpus.name, corpus.windows.len(), corpus.tokens().min(WINDOW))?;
    journal.clear()?;
    Ok(Calibrated { tokens: corpus.tokens(), entries: statistics.entries().count(), sensitivity })
}

/// A journal keeps this many saves of a stream.
const SAVES: u64 = 3;

/// The residual stream of all tokens at one depth.
fn stream_bytes(model: &Model, corpus: &Corpus) -> u64 {
    (size_of::<f32>() * corpus.tokens() * model.hidden) as u64
}

/// Refuses a job whose scratch files would fill the disk. Much of what a resumed job needs is its own already.
fn check_disk(bytes: u64, journal: Option<&Journal>, runtime: &Runtime) -> Result<()> {
    if bytes > 0 && !journal.is_some_and(Journal::has_records) {
        checkpoint::files::check_space(&runtime.scratch, bytes, &runtime.scratch)?;
    }
    Ok(())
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
        let watch = identity::watch(&[source])?;
        let calibration = Self::sweep(source, corpus, Purpose { rounding: true, ..Purpose::default() }, None, runtime)?;
        let model_digest = Some(source.digest()?);
        watch.check()?;
        Ok(Self { model_digest, ..calibration })
    }

    /// Refuses any model but the one that was calibrated.
    pub(crate) fn check_model(&self, source: &Source) -> Result<()> {
        let is_same = self.model_digest == Some(source.digest()?);
        is_same.ok_or_else(|| Error::file(source.path(), "the calibration was made with another model"))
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

    pub(crate) fn sweep(
        source: &Source,
        corpus: &Corpus,
        purpose: Purpose,
        journal: Option<&Journal>,
        runtime: &Runtime,
    ) -> Result<Self> {
        let (model, tokens) = (source.model(), corpus.tokens());
        let needed = Self::needed_bytes(source, corpus, purpose.rounding);
        let spare = runtime.spare_memory(&format!("calibrating this model on {tokens} tokens"), needed)?;
        let stream = stream_bytes(model, corpus);
        let states = (model.blocks.len() as u64 + 1) * stream / 2;
        let panels = gradients::kept_bytes(model);
        let scratch = match journal {
            Some(_) => states + panels + SAVES * 2 * stream,
            None => Sweeps::spilled_bytes([states, stream, panels], spare),
        };
        check_disk(scratch + purpose.output_bytes, journal, runtime)?;
        Ok(Self {
            sweeps: Sweeps::run(source, corpus, true, purpose.activation_limit, spare, journal, runtime)?,
            text: corpus.identity(),
            held_back: corpus.held_back.clone(),
            tape_memory: spare / 4,
            model_digest: None,
        })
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
