//! Measures an MTP head's greedy acceptance.

use crate::arch::Weights;
use crate::forward::{Batch, Runner, Tape};
use crate::mtp::{Acceptance, AcceptanceCounter};
use crate::{Result, Runtime, Source, Trial};

const DEPTHS: usize = 3;

/// For each depth, the token that many places after each row, or 0 past the end, where no draft is judged.
pub(crate) fn following(batch: &Batch, sequences: &[Vec<u32>], depths: usize) -> Vec<Vec<u32>> {
    let ahead = |depth: usize| {
        batch.places().map(|(sequence, at)| sequences[sequence].get(at + depth).copied().unwrap_or(0)).collect()
    };
    (1..=depths).map(ahead).collect()
}

/// The acceptance at each depth, if the model has a head. Its final states are on the tape under `slot`.
pub(crate) fn acceptance(
    model: &Source,
    trial: &Trial,
    batches: &[Batch],
    tape: &Tape,
    slot: usize,
    runtime: &Runtime,
) -> Result<Option<Vec<Acceptance>>> {
    if model.model().mtp.is_none() {
        return Ok(None);
    }
    runtime.progress.stage("drafting", batches.len() as u64);
    let (runner, sequences, mut carries) = (Runner::new(model), trial.sequences(), Vec::new());
    // The trunk's greedy token at every row of every batch, and then each depth's.
    let mut choices = vec![Vec::new(); 1 + DEPTHS];
    for (index, batch) in batches.iter().enumerate() {
        let states = tape.get((slot, index))?;
        let drafts = runner.drafts(batch, &states, &following(batch, &sequences, DEPTHS), &mut carries)?;
        for (choices, states) in choices.iter_mut().zip([&states].into_iter().chain(&drafts)) {
            choices.extend(runner.greedy(states.view())?);
        }
        runtime.progress.advance(1);
    }
    let mut counter = AcceptanceCounter::default();
    for (row, (sequence, position)) in batches.iter().flat_map(Batch::places).enumerate() {
        let case = &trial.cases[sequence];
        let depths = (1..=DEPTHS).take_while(|depth| case.scored.contains(&(position + depth)));
        counter.add(depths.map(|depth| {
            (choices[depth][row], choices[0][row + depth], case.tokens.get(position + depth + 1).copied())
        }));
    }
    Ok(Some(counter.rates(DEPTHS)))
}
