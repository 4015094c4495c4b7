//! Measures an MTP head's greedy acceptance.

use super::compare::Contest;
use crate::arch::Weights;
use crate::error::At;
use crate::forward::{Batch, Runner};
use crate::mtp::{Acceptance, AcceptanceCounter};
use crate::{Result, Stage};

const DEPTHS: usize = 3;

/// The acceptance at each depth, if the model in `slot` has a head. Its final states must be on the tape.
pub(super) fn acceptance(contest: &Contest, slot: usize) -> Result<Option<Vec<Acceptance>>> {
    let model = contest.models[slot];
    if model.model().mtp.is_none() {
        return Ok(None);
    }
    let choices = greedy_choices(contest, slot).at(model.path())?;
    let mut counter = AcceptanceCounter::default();
    for (row, (sequence, position)) in contest.batches.iter().flat_map(Batch::places).enumerate() {
        let case = &contest.trial.cases[sequence];
        let depths = (1..=DEPTHS).take_while(|depth| case.scored.contains(&(position + depth)));
        counter.add(depths.map(|depth| {
            let drafted = choices[depth][row];
            let trunks = choices[0][row + depth];
            (drafted, trunks, case.tokens.get(position + depth + 1).copied())
        }));
    }
    Ok(Some(counter.rates(DEPTHS)))
}

/// The trunk's most likely token at every row of every batch, and then each depth's.
fn greedy_choices(contest: &Contest, slot: usize) -> Result<Vec<Vec<u32>>> {
    let meter = contest.runtime.begin(Stage::Drafting, "drafting", contest.batches.len())?;
    let runner = Runner::new(contest.models[slot]);
    let sequences = contest.trial.sequences();
    let mut carries = Vec::new();
    let mut choices = vec![Vec::new(); 1 + DEPTHS];
    for (index, batch) in contest.batches.iter().enumerate() {
        let states = contest.tape.get((slot, index))?;
        let drafts = runner.drafts(batch, &states, &batch.following(&sequences, DEPTHS), &mut carries)?;
        for (choices, states) in choices.iter_mut().zip([&states].into_iter().chain(&drafts)) {
            choices.extend(runner.greedy(states.view())?);
        }
        meter.advance(1)?;
    }
    Ok(choices)
}
