//! Scores builds against their source.

use std::collections::HashMap;
use std::path::PathBuf;

use super::compare::{BATCH_ROWS, Contest, LOGIT_ROWS};
use super::drafts::acceptance;
use super::reference::{self, Identity};
use super::report::{CandidateReport, ScoreReport};
use super::trial::Trial;
use crate::arch::{Role, Weights};
use crate::metrics::Gates;
use crate::source::{Source, Text};
use crate::{Error, Result, Runtime, forward};

const MIN_BATCH_ROWS: usize = 64;

/// How to score.
#[derive(Clone, Debug, Default)]
pub struct ScoreOptions {
    /// The limits to check.
    pub gates: Option<Gates>,
    /// A saved reference to use in place of running the source's layers.
    pub reference: Option<PathBuf>,
    /// Where to save one.
    pub save_reference: Option<PathBuf>,
}

/// Runs the source once and each candidate once, a block at a time, and compares their predictions.
///
/// # Errors
/// If a candidate has another architecture, shape or tokenizer, a model gives values that are not finite or that its
/// type cannot hold, a model's files change, a saved reference belongs to other tokens or another source, or the job
/// cannot fit the memory limit.
pub fn score(
    source: &Source,
    candidates: &[Source],
    trial: &Trial,
    options: &ScoreOptions,
    runtime: &Runtime,
) -> Result<ScoreReport> {
    let models: Vec<&Source> = [source].into_iter().chain(candidates).collect();
    trial.check(source.model().vocabulary)?;
    let rows = largest_batch(&models, trial, runtime);
    let tape_memory = runtime.spare_memory("scoring these models", needed_bytes(&models, trial, rows))?;
    check_comparable(source, candidates, trial)?;
    options.save_reference.as_deref().map(reference::check_target).transpose()?;
    Source::remember_contents(&models)?;

    let contest = Contest::new(&models, trial, rows, tape_memory, runtime);
    run_reference(&contest, options)?;
    (1..models.len()).try_for_each(|slot| contest.run(slot))?;
    let scores = contest.compare()?;

    let mut reports = Vec::new();
    for (slot, scores) in (1..).zip(&scores) {
        reports.push(CandidateReport::new(models[slot], scores, acceptance(&contest, slot)?, options.gates)?);
    }
    let any_drafts = reports.iter().any(|report| report.mtp_acceptance.is_some());
    let source_acceptance = if any_drafts { acceptance(&contest, 0)? } else { None };
    models.iter().try_for_each(|model| model.check_unchanged())?;
    ScoreReport::new(reports, &scores, source_acceptance, options.gates)
}

/// Puts the source's final states on the tape, from a saved reference or by running it.
fn run_reference(contest: &Contest, options: &ScoreOptions) -> Result<()> {
    if options.reference.is_none() && options.save_reference.is_none() {
        return contest.run(0);
    }
    let source = contest.models[0];
    let identity = Identity::of(source, contest.trial, contest.runtime)?;
    let hidden = source.model().hidden;
    match &options.reference {
        Some(path) => reference::load(path, &identity, hidden, &contest.batches, &contest.tape)?,
        None => contest.run(0)?,
    }
    if let Some(path) = &options.save_reference {
        source.check_unchanged()?;
        reference::save(path, &identity, hidden, &contest.batches, &contest.tape)?;
    }
    Ok(())
}

/// The figures are the same at any batch size.
fn largest_batch(models: &[&Source], trial: &Trial, runtime: &Runtime) -> usize {
    let mut rows = BATCH_ROWS;
    while rows > MIN_BATCH_ROWS && needed_bytes(models, trial, rows) > runtime.max_memory {
        rows /= 2;
    }
    rows
}

fn needed_bytes(models: &[&Source], trial: &Trial, rows: usize) -> u64 {
    let lengths = trial.cases.iter().map(|case| case.tokens.len());
    let longest = lengths.clone().max().unwrap_or(0);
    let tokens: usize = lengths.sum();
    let rows = rows.min(tokens);
    let hidden = models[0].model().hidden;

    // Two tokenizers may be loaded at once, to compare them.
    let resident = 2 * models.iter().map(|model| model.resident_bytes()).max().unwrap_or(0);
    let figures = 128 * tokens * models.len();
    let states_and_bands = models.len() * (2 * rows + 512) * hidden;
    let logits = rayon::current_num_threads() * 2 * LOGIT_ROWS * 512;
    let comparing = 4 * (states_and_bands + logits) as u64;
    let blocks = models.iter().map(|model| forward::working_bytes(model.model(), rows, longest, false));
    let running = blocks.max().unwrap_or(0) + 16 * (rows * hidden) as u64;
    resident + figures as u64 + comparing.max(running)
}

fn check_comparable(source: &Source, candidates: &[Source], trial: &Trial) -> Result<()> {
    let expected = shapes(source);
    let sample: Vec<u32> = trial.cases.iter().flat_map(|case| case.tokens.iter().copied()).take(1 << 16).collect();
    for candidate in candidates {
        let found = shapes(candidate);
        let differing = expected.keys().chain(found.keys()).filter(|name| expected.get(*name) != found.get(*name));
        if let Some(name) = differing.min() {
            let shown = |shape: Option<&&[usize]>| shape.map_or("missing".into(), |shape| format!("{shape:?}"));
            let (theirs, ours) = (shown(found.get(name)), shown(expected.get(name)));
            let cause = format!("it is another model: tensor {name:?} is {theirs} here, and {ours} in the source");
            return Err(Error::file(candidate.path(), cause));
        }
        Text::check_shared(source, candidate, &sample)?;
    }
    Ok(())
}

/// Without an untied head, since one model may tie its head where the other stores a copy.
fn shapes(source: &Source) -> HashMap<&str, &[usize]> {
    let model = source.model();
    let tensors = model.trunk().filter(|tensor| tensor.role != Role::Head || tensor.id == model.embedding);
    tensors.map(|tensor| (tensor.name.as_str(), tensor.shape.as_slice())).collect()
}
