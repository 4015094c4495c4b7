//! Runs models on a trial, and compares their predictions position by position.

use ndarray::Axis;
use rayon::prelude::*;

use super::trial::{Trial, TrialCase};
use crate::arch::Weights;
use crate::error::At;
use crate::forward::{Batch, HeadBand, Matrix, Route, Runner, Tape};
use crate::metrics::{self, CaseScore, Comparison, Scores};
use crate::progress::Meter;
use crate::source::Source;
use crate::{Result, Runtime, Stage};

/// The most tokens in a batch. Calibration always takes so many, so that no sum depends on the memory limit.
pub(crate) const BATCH_ROWS: usize = 4096;
/// Positions whose logits one thread holds, a band of the vocabulary wide.
pub(super) const LOGIT_ROWS: usize = 512;

/// Models on one trial. The first is the reference, and a model's index is its slot on the tape.
pub(super) struct Contest<'a> {
    pub models: &'a [&'a Source],
    pub trial: &'a Trial,
    pub batches: Vec<Batch>,
    /// Under `(slot, batch)`, a model's final states.
    pub tape: Tape,
    pub runtime: &'a Runtime<'a>,
}

/// A position that is scored.
struct Scored {
    /// Its row in the batch.
    row: usize,
    case: usize,
    /// The token that follows it.
    target: Option<u32>,
}

/// A build's scores on some windows. The tape keeps up to `memory` bytes.
pub(crate) fn kl_of_build(
    source: &Source,
    build: &Source,
    windows: &[Vec<u32>],
    memory: u64,
    runtime: &Runtime,
) -> Result<Scores> {
    let trial = Trial::of_windows(windows.to_vec());
    let models = [source, build];
    let contest = Contest::new(&models, &trial, BATCH_ROWS, memory, runtime);
    (0..models.len()).try_for_each(|slot| contest.run(slot))?;
    Ok(contest.compare()?.swap_remove(0))
}

impl<'a> Contest<'a> {
    pub fn new(models: &'a [&'a Source], trial: &'a Trial, rows: usize, memory: u64, runtime: &'a Runtime) -> Self {
        Self { models, trial, batches: trial.batches(rows), tape: Tape::new(memory, &runtime.scratch), runtime }
    }

    /// Leaves one model's final states on the tape.
    pub fn run(&self, slot: usize) -> Result<()> {
        let model = self.models[slot];
        let name = format!("running {}", model.path().file_name().unwrap_or_default().display());
        let meter = self.runtime.begin(Stage::Running, &name, model.model().blocks.len() * self.batches.len())?;
        let runner = Runner::new(model).within(model.activation_limit());
        runner.try_run(&self.batches, &self.tape, slot, &|| meter.advance(1)).at(model.path())
    }

    /// Streams every model's head over its final states, and compares each later model with the first.
    pub fn compare(&self) -> Result<Vec<Scores>> {
        let unscored = |case: &TrialCase| CaseScore {
            id: case.id.clone(),
            language: case.language.clone(),
            split: case.split,
            positions: Vec::new(),
        };
        let mut scores = vec![Scores(self.trial.cases.iter().map(unscored).collect()); self.models.len() - 1];
        let bands = Runner::new(self.models[0]).vocabulary_bands().count();
        let meter = self.runtime.begin(Stage::Comparing, "comparing logits", self.batches.len() * bands)?;
        for (index, batch) in self.batches.iter().enumerate() {
            let scored = self.scored(batch);
            let pieces = self.compare_batch(index, &scored, &meter)?;
            for (comparisons, scored) in pieces.into_iter().zip(scored.chunks(LOGIT_ROWS)) {
                for (scores, comparison) in scores.iter_mut().zip(comparisons) {
                    for (position, scored) in comparison.finish()?.into_iter().zip(scored) {
                        scores.0[scored.case].positions.push(position);
                    }
                }
            }
        }
        Ok(scores)
    }

    fn scored(&self, batch: &Batch) -> Vec<Scored> {
        let mut scored = Vec::new();
        for (row, (case, position)) in batch.places().enumerate() {
            let TrialCase { tokens, scored: positions, .. } = &self.trial.cases[case];
            if positions.contains(&position) {
                scored.push(Scored { row, case, target: tokens.get(position + 1).copied() });
            }
        }
        scored
    }

    /// For each piece of [`LOGIT_ROWS`] positions, one comparison per candidate.
    fn compare_batch(&self, index: usize, scored: &[Scored], meter: &Meter) -> Result<Vec<Vec<Comparison>>> {
        if scored.is_empty() {
            return Ok(Vec::new());
        }
        let route = Route { rows: scored.iter().map(|scored| scored.row).collect(), ..Route::default() };
        let mut states = Vec::new();
        for slot in 0..self.models.len() {
            states.push(route.gather(self.tape.get((slot, index))?.view()).into_owned());
        }
        let targets: Vec<Option<u32>> = scored.iter().map(|scored| scored.target).collect();
        let begin = |targets| vec![Comparison::new(targets); self.models.len() - 1];
        let mut pieces: Vec<Vec<Comparison>> = targets.chunks(LOGIT_ROWS).map(begin).collect();
        for tokens in Runner::new(self.models[0]).vocabulary_bands() {
            let bands = self.models.par_iter().map(|&model| Runner::new(model).head_band(tokens.clone()));
            let bands: Vec<HeadBand> = bands.collect::<Result<_, _>>()?;
            let add = |(piece, comparisons): (usize, &mut Vec<_>)| self.add_band(piece, &bands, &states, comparisons);
            pieces.par_iter_mut().enumerate().try_for_each(add)?;
            meter.advance(1)?;
        }
        Ok(pieces)
    }

    fn add_band(
        &self,
        piece: usize,
        bands: &[HeadBand],
        states: &[Matrix],
        comparisons: &mut [Comparison],
    ) -> Result<()> {
        let rows = piece * LOGIT_ROWS..states[0].nrows().min((piece + 1) * LOGIT_ROWS);
        let logits = |slot: usize| bands[slot].logits(states[slot].slice_axis(Axis(0), rows.clone().into()));
        let reference = logits(0);
        for (slot, comparison) in (1..).zip(comparisons) {
            let added = comparison.add_band(reference.view(), logits(slot).view());
            let at_fault = if matches!(added, Err(metrics::Error::NotFinite("reference"))) { 0 } else { slot };
            added.at(self.models[at_fault].path())?;
        }
        Ok(())
    }
}
