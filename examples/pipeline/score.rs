//! Scores builds against their source.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use ndarray::Axis;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::arch::{Role, Weights};
use crate::calibrate::BATCH_ROWS;
use crate::error::At;
use crate::forward::{self, Batch, Runner, Tape};
use crate::metrics::{self, CaseScore, Comparison, Estimate, Failure, Gates, Scores, Selection, Split, Summary};
use crate::mtp::Acceptance;
use crate::reference::{self, Identity};
use crate::{Error, Result, Runtime, Source, Text, Trial, drafts, identity};

const MIN_BATCH_ROWS: usize = 64;
/// Positions whose logits one thread holds, a band of the vocabulary wide.
const LOGIT_ROWS: usize = 512;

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

/// What [`score`] found.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ScoreReport {
    /// Each candidate's figures, in the order given.
    pub candidates: Vec<CandidateReport>,
    /// Each pair of candidates.
    pub pairs: Vec<Pair>,
    /// The choice among them, if there are several and the trial has calibration cases.
    pub selection: Option<Selection>,
    /// The acceptance of the source's own MTP head, if a candidate has one too.
    pub source_mtp_acceptance: Option<Vec<Acceptance>>,
    /// The limits that were checked.
    pub gates: Option<Gates>,
    /// Whether every candidate kept them.
    pub passed: bool,
}

/// One candidate's figures.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CandidateReport {
    /// Its path as given.
    pub name: String,
    /// The size of its trunk's tensors.
    pub bytes: u64,
    /// Its bits per weight.
    pub bpw: f64,
    /// The figures over all cases.
    #[serde(flatten)]
    pub summary: Summary,
    /// Whether perplexity sees no difference although KL does.
    pub perplexity_is_blind: bool,
    /// The figures of each language.
    pub languages: BTreeMap<String, Summary>,
    /// The figures of each split.
    pub splits: BTreeMap<String, Summary>,
    /// The figures of each case.
    pub cases: Vec<CaseReport>,
    /// Its MTP head's greedy acceptance at depths 1 to 3.
    pub mtp_acceptance: Option<Vec<Acceptance>>,
    /// The limits that it did not keep.
    pub failures: Vec<Failure>,
}

/// One window's or case's figures.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CaseReport {
    /// Its name.
    pub id: String,
    /// Its scored positions.
    pub positions: usize,
    /// Its mean KL.
    pub kl: f64,
    /// Its top-1 agreement.
    pub top1: f64,
    /// Its perplexity ratio.
    pub ppl_ratio: Option<f64>,
}

/// Two candidates on the same positions.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pair {
    /// Their indices.
    pub candidates: [usize; 2],
    /// The first one's KL minus the second's.
    pub kl_difference: Estimate,
}

/// Runs the source once and each candidate once, a block at a time, and compares their predictions.
///
/// # Errors
/// If a candidate has another architecture, shape or tokenizer, a model gives values that are not finite, a saved
/// reference belongs to other tokens or another source, or the job cannot fit the memory limit.
pub fn score(
    source: &Source,
    candidates: &[Source],
    trial: &Trial,
    options: &ScoreOptions,
    runtime: &Runtime,
) -> Result<ScoreReport> {
    let (model, models) = (source.model(), Vec::from_iter([source].into_iter().chain(candidates)));
    trial.check(model.vocabulary)?;
    let (rows, tape_memory) = fit_memory(&models, trial, runtime)?;
    let watch = identity::watch(&models)?;
    check_comparable(source, candidates, trial)?;
    options.save_reference.as_deref().map(reference::check_target).transpose()?;
    let (batches, tape) = (trial.batches(rows), Tape::new(tape_memory, &runtime.scratch));

    let identity = (options.reference.is_some() || options.save_reference.is_some())
        .then(|| Identity::of(source, trial))
        .transpose()?;
    match options.reference.as_ref().zip(identity.as_ref()) {
        Some((path, identity)) => reference::load(path, identity, model.hidden, &batches, &tape)?,
        None => run_trunk(source, &batches, &tape, 0, runtime)?,
    }
    if let Some((path, identity)) = options.save_reference.as_ref().zip(identity.as_ref()) {
        watch.check()?;
        reference::save(path, identity, model.hidden, &batches, &tape)?;
    }
    for (slot, candidate) in (1..).zip(candidates) {
        run_trunk(candidate, &batches, &tape, slot, runtime)?;
    }
    let scores = compare(&models, trial, &batches, &tape, runtime)?;

    let acceptance =
        |slot: usize| drafts::acceptance(models[slot], trial, &batches, &tape, slot, runtime).at(models[slot].path());
    let report = |(index, scores)| describe(&candidates[index], scores, acceptance(index + 1)?, options.gates);
    let reports: Vec<CandidateReport> = scores.iter().enumerate().map(report).collect::<Result<_>>()?;
    let pairs = (0..scores.len()).flat_map(|first| (first + 1..scores.len()).map(move |second| [first, second]));
    let pairs = pairs.map(|candidates @ [a, b]| {
        Ok(Pair { candidates, kl_difference: scores[a].kl_difference(&scores[b], |_| true)? })
    });
    let rivals: Option<Vec<_>> =
        reports.iter().zip(&scores).map(|(report, scores)| Some((report.bytes, scores.calibration_kl()?))).collect();
    let any_drafts = reports.iter().any(|report| report.mtp_acceptance.is_some());
    let source_mtp_acceptance = if any_drafts { acceptance(0)? } else { None };
    watch.check()?;
    Ok(ScoreReport {
        pairs: pairs.collect::<Result<_>>()?,
        selection: rivals.filter(|rivals| rivals.len() > 1).and_then(|rivals| metrics::select(&rivals)),
        source_mtp_acceptance,
        gates: options.gates,
        passed: reports.iter().all(|report| report.failures.is_empty()),
        candidates: reports,
    })
}

/// The largest batch that fits, and what is then left for the tape. The figures are the same at any batch size.
fn fit_memory(models: &[&Source], trial: &Trial, runtime: &Runtime) -> Result<(usize, u64)> {
    let (model, lengths) = (models[0].model(), trial.cases.iter().map(|case| case.tokens.len()));
    let (longest, tokens) = (lengths.clone().max().unwrap_or(0), lengths.sum::<usize>());
    let fixed =
        models.iter().map(|model| model.resident_bytes()).max().unwrap_or(0) * 2 + (128 * tokens * models.len()) as u64;
    let needed = |rows: usize| {
        let (rows, threads) = (rows.min(tokens), rayon::current_num_threads());
        let heads = 4 * (models.len() * (2 * rows + 512) * model.hidden + threads * 2 * LOGIT_ROWS * 512) as u64;
        let layers = models
            .iter()
            .map(|m| forward::working_bytes(m.model(), rows, longest, false) + 16 * (rows * model.hidden) as u64);
        fixed + layers.fold(heads, u64::max)
    };
    let mut rows = BATCH_ROWS;
    while rows > MIN_BATCH_ROWS && needed(rows) > runtime.max_memory {
        rows /= 2;
    }
    Ok((rows, runtime.spare_memory("scoring these models", needed(rows))?))
}

fn check_comparable(source: &Source, candidates: &[Source], trial: &Trial) -> Result<()> {
    // One may tie its head where the other stores a copy.
    let shapes = |source: &Source| {
        let tensors =
            source.model().trunk().filter(|tensor| tensor.role != Role::Head || tensor.id == source.model().embedding);
        tensors.map(|tensor| (tensor.name.clone(), tensor.shape.clone())).collect::<HashMap<_, _>>()
    };
    let expected = shapes(source);
    let sample: Vec<u32> = trial.cases.iter().flat_map(|case| case.tokens.iter().copied()).take(1 << 16).collect();
    for candidate in candidates {
        let found = shapes(candidate);
        if let Some(name) =
            expected.keys().chain(found.keys()).filter(|name| expected.get(*name) != found.get(*name)).min()
        {
            let [ours, theirs] = [&expected, &found]
                .map(|shapes| shapes.get(name).map_or("missing".into(), |shape| format!("{shape:?}")));
            return Err(Error::file(
                candidate.path(),
                format!("it is another model: tensor {name:?} is {theirs} here, and {ours} in the source"),
            ));
        }
        Text::check_shared(source, candidate, &sample)?;
    }
    Ok(())
}

pub(crate) fn run_trunk(model: &Source, batches: &[Batch], tape: &Tape, slot: usize, runtime: &Runtime) -> Result<()> {
    let name = model.path().file_name().unwrap_or_default().display();
    runtime.progress.stage(&format!("running {name}"), (model.model().blocks.len() * batches.len()) as u64);
    Runner::new(model)
        .within(model.activation_limit())
        .run(batches, tape, slot, &|| runtime.progress.advance(1))
        .at(model.path())
}

/// Streams every model's head over its final states, and compares each later model with the first.
pub(crate) fn compare(
    models: &[&Source],
    trial: &Trial,
    batches: &[Batch],
    tape: &Tape,
    runtime: &Runtime,
) -> Result<Vec<Scores>> {
    let runners: Vec<Runner> = models.iter().map(|&model| Runner::new(model)).collect();
    let empty = |case: &crate::TrialCase| CaseScore {
        id: case.id.clone(),
        language: case.language.clone(),
        split: case.split,
        positions: Vec::new(),
    };
    let mut scores = vec![Scores(trial.cases.iter().map(empty).collect()); models.len() - 1];
    runtime.progress.stage("comparing logits", (batches.len() * runners[0].vocabulary_bands().count()) as u64);
    for (index, batch) in batches.iter().enumerate() {
        let scored =
            batch.places().enumerate().filter(|(_, (case, position))| trial.cases[*case].scored.contains(position));
        let (rows, places): (Vec<usize>, Vec<(usize, usize)>) = scored.unzip();
        let targets: Vec<Option<u32>> =
            places.iter().map(|&(case, position)| trial.cases[case].tokens.get(position + 1).copied()).collect();
        let route = forward::Route { rows, ..Default::default() };
        let states = (0..models.len())
            .map(|slot| Ok(route.gather(tape.get((slot, index))?.view()).into_owned()))
            .collect::<Result<Vec<_>>>()?;
        let mut pieces: Vec<Vec<Comparison>> =
            targets.chunks(LOGIT_ROWS).map(|targets| vec![Comparison::new(targets); scores.len()]).collect();
        for tokens in runners[0].vocabulary_bands().filter(|_| !targets.is_empty()) {
            let bands =
                runners.par_iter().map(|runner| runner.head_band(tokens.clone())).collect::<Result<Vec<_>, _>>()?;
            pieces.par_iter_mut().enumerate().try_for_each(|(piece, comparisons)| {
                let rows = piece * LOGIT_ROWS..targets.len().min((piece + 1) * LOGIT_ROWS);
                let logits = |slot: usize| bands[slot].logits(states[slot].slice_axis(Axis(0), rows.clone().into()));
                let reference = logits(0);
                (1..).zip(comparisons).try_for_each(|(slot, comparison)| {
                    let result = comparison.add_band(reference.view(), logits(slot).view());
                    let at_fault = if matches!(result, Err(metrics::Error::NotFinite("reference"))) { 0 } else { slot };
                    result.at(models[at_fault].path())
                })
            })?;
            runtime.progress.advance(1);
        }
        for (comparisons, places) in pieces.into_iter().zip(places.chunks(LOGIT_ROWS)) {
            for (scores, comparison) in scores.iter_mut().zip(comparisons) {
                comparison
                    .finish()?
                    .into_iter()
                    .zip(places)
                    .for_each(|(position, &(case, _))| scores.0[case].positions.push(position));
            }
        }
    }
    Ok(scores)
}

fn describe(
    candidate: &Source,
    scores: &Scores,
    mtp_acceptance: Option<Vec<Acceptance>>,
    gates: Option<Gates>,
) -> Result<CandidateReport> {
    let (summary, bytes) = (scores.summary(|_| true)?, candidate.trunk_bytes());
    let language =
        |language: &str| Ok((language.to_owned(), scores.summary(|case| case.language.as_deref() == Some(language))?));
    let splits = [("calibration", Split::Calibration), ("heldout", Split::Heldout)];
    let case = |case: &CaseScore| {
        let Summary { positions, kl, top1, perplexity, .. } = Summary::of(&[&case.positions])?;
        Ok(CaseReport {
            id: case.id.clone(),
            positions,
            kl,
            top1,
            ppl_ratio: perplexity.map(|perplexity| perplexity.ppl_ratio),
        })
    };
    Ok(CandidateReport {
        name: candidate.path().display().to_string(),
        bytes,
        bpw: candidate.model().bits_per_weight(bytes),
        perplexity_is_blind: summary.perplexity_is_blind(),
        summary,
        languages: scores.languages().into_iter().map(language).collect::<Result<_>>()?,
        splits: splits
            .into_iter()
            .filter_map(|(name, split)| Some((name.to_owned(), scores.summary(|case| case.split == split).ok()?)))
            .collect(),
        cases: scores.0.iter().map(case).collect::<Result<_>>()?,
        mtp_acceptance,
        failures: gates.map(|gates| gates.check(scores)).transpose()?.unwrap_or_default(),
    })
}
