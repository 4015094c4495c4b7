//! The two calibrations that end in a file: an imatrix, and a whole [`Calibration`].

use std::path::Path;

use quantloom_text::WINDOW;
use serde::Serialize;

use super::calibration::{self, Calibration};
use super::corpus::Corpus;
use super::memory::{Depth, statistics_bytes};
use super::statistics::Statistics;
use super::sweeps::{self, Purpose, tape_bytes};
use crate::arch::Weights;
use crate::checkpoint::{self, Journal};
use crate::source::Source;
use crate::stored::Tool;
use crate::{Result, Runtime};

/// What [`calibrate()`] or [`calibrate_fully`] wrote.
#[derive(Clone, Debug, Serialize)]
pub struct Calibrated {
    /// The tokens used.
    pub tokens: usize,
    /// The tensors with an entry.
    pub entries: usize,
    /// Whether sensitivities are included.
    pub sensitivity: bool,
}

impl Calibrated {
    fn new(corpus: &Corpus, statistics: &Statistics) -> Self {
        Self {
            tokens: corpus.tokens(),
            entries: statistics.entries().count(),
            sensitivity: statistics.has_sensitivity(),
        }
    }
}

/// Runs `corpus` through the source and writes an imatrix GGUF, with the backward sweep's findings if `sensitivity`.
/// After a kill, the same call goes on from the progress that was last saved.
///
/// # Errors
/// If the job does not fit the memory limit or the disk, the model cannot be run or its files change, or `output` is
/// something other than an imatrix or cannot be written.
pub fn calibrate(
    source: &Source,
    corpus: &Corpus,
    sensitivity: bool,
    output: &Path,
    runtime: &Runtime,
) -> Result<Calibrated> {
    checkpoint::files::check_replaceable(output, "an imatrix", || Statistics::open(output).is_ok())?;
    let depth = if sensitivity { Depth::Backward } else { Depth::Forward };
    let journal = resume(source, corpus, depth, output, runtime)?;
    let purpose =
        Purpose { output_bytes: statistics_bytes(source.model()), journal: Some(&journal), ..Purpose::new(depth) };
    let (findings, _) = sweeps::run(source, corpus, purpose, &runtime.spilling_to(journal.scratch()))?;

    let mut statistics = findings.statistics;
    for tensor in source.model().tensors() {
        if let Some(name) = source.stored_gguf_name(tensor) {
            statistics.alias(tensor, name)?;
        }
    }
    statistics.write(output, &corpus.name, corpus.windows.len(), corpus.tokens().min(WINDOW))?;
    journal.clear()?;
    Ok(Calibrated::new(corpus, &statistics))
}

/// [`Calibration::run`] and [`Calibration::save`] as one job, which goes on after a kill as [`calibrate()`] does. The
/// file serves as a [recipe's `calibration`](crate::Recipe::calibration).
///
/// # Errors
/// As those two.
pub fn calibrate_fully(source: &Source, corpus: &Corpus, output: &Path, runtime: &Runtime) -> Result<Calibrated> {
    calibration::check_target(output)?;
    let (model, depth) = (source.model(), Depth::Backward);
    let journal = resume(source, corpus, depth, output, runtime)?;
    let runtime = &runtime.spilling_to(journal.scratch());
    let bulk = tape_bytes(model, corpus.tokens(), depth);
    let output_bytes = statistics_bytes(model) + bulk.states + bulk.panels;
    let purpose = Purpose { output_bytes, journal: Some(&journal), ..Purpose::new(depth) };
    let calibration = Calibration::sweep(source, corpus, purpose, runtime)?.tied_to(source, runtime)?;
    calibration.save(output)?;
    journal.clear()?;
    Ok(Calibrated::new(corpus, calibration.statistics()))
}

/// Claims `output`, and keeps what an earlier run of the same job saved toward it.
fn resume(source: &Source, corpus: &Corpus, depth: Depth, output: &Path, runtime: &Runtime) -> Result<Journal> {
    let mut journal = Journal::claim(output)?;
    Source::remember_contents(&[source])?;
    source.watches().iter().for_each(|watch| journal.watch(watch.clone()));
    let goes_back = depth > Depth::Forward;
    let fingerprint =
        format!("{:?} {} {:?} {goes_back}", Tool::running(), source.fingerprint(runtime)?, corpus.identity());
    runtime.note_resumption(output, journal.resume(&fingerprint, runtime.save_every)?);
    Ok(journal)
}
