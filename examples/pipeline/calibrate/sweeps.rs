//! Runs the two sweeps within a job's memory and disk, from where a journal left off.

use super::backward::BackwardSweep;
use super::corpus::Corpus;
use super::findings::{Findings, Ledger, Tapes};
use super::forward::ForwardSweep;
use super::memory::{Depth, needed_bytes, panel_bytes};
use crate::arch::{Model, Weights};
use crate::checkpoint::Journal;
use crate::forward::{Batch, Runner, Tape, TapeIndex, Traversal};
use crate::score::BATCH_ROWS;
use crate::source::Source;
use crate::{Result, Runtime, Stage};

/// A journal keeps this many saves of a stream.
const SAVES: u64 = 3;

/// What the sweeps are run for.
#[derive(Clone, Copy)]
pub(crate) struct Purpose<'a> {
    pub depth: Depth,
    /// The largest activation that the build's type can hold.
    pub activation_limit: Option<f32>,
    /// What the job will write to the same disk.
    pub output_bytes: u64,
    /// Where progress is saved.
    pub journal: Option<&'a Journal>,
}

impl Purpose<'_> {
    pub fn new(depth: Depth) -> Self {
        Self { depth, activation_limit: None, output_bytes: 0, journal: None }
    }
}

pub(super) fn run(source: &Source, corpus: &Corpus, purpose: Purpose, runtime: &Runtime) -> Result<(Findings, Tapes)> {
    let (model, tokens) = (source.model(), corpus.tokens());
    let needed = needed_bytes(source, tokens, purpose.depth);
    let spare = runtime.spare_memory(&format!("calibrating this model on {tokens} tokens"), needed)?;
    let goes_back = purpose.depth > Depth::Forward;
    let memory = Tapes { states: spare / 2, flow: if goes_back { spare / 4 } else { spare }, panels: spare / 4 };
    // Much of what a resumed job needs is its own already.
    if !purpose.journal.is_some_and(Journal::has_records) {
        runtime.check_scratch(purpose.output_bytes + disk_bytes(model, tokens, purpose, &memory))?;
    }

    let there = Traversal::forward(&model.blocks);
    let stops = there.stops().len();
    let tape = |name, memory, index| match purpose.journal {
        Some(journal) => Tape::lasting(memory, &journal.path(name), index),
        None => Tape::new(memory, &runtime.scratch),
    };
    let tapes = |indexes: Tapes<TapeIndex>| Tapes {
        states: tape("states", memory.states, indexes.states),
        flow: tape("flow", memory.flow, indexes.flow),
        panels: tape("panels", memory.panels, indexes.panels),
    };
    let note_damage = || runtime.note("the saved calibration was damaged, so it is done again");
    let mut ledger = Ledger::open(purpose.journal, if goes_back { 2 * stops } else { stops }, tapes, note_damage)?;
    let batches = Batch::pack(&corpus.windows, BATCH_ROWS);

    let there = there.after(ledger.findings.stops);
    let meter = runtime.begin(Stage::ForwardSweep, "forward sweep", there.stops().len() * batches.len())?;
    let runner = Runner::new(source).approximate().within(purpose.activation_limit);
    let windows = &corpus.windows;
    there.run(&batches, &mut ForwardSweep { runner, windows, keeps_states: goes_back, ledger: &mut ledger, meter })?;
    if goes_back {
        let back = Traversal::backward(&model.blocks).after(ledger.findings.stops - stops);
        let meter = runtime.begin(Stage::BackwardSweep, "backward sweep", back.stops().len() * batches.len())?;
        back.run(&batches, &mut BackwardSweep { source, tokens, ledger: &mut ledger, meter })?;
    }
    source.check_unchanged()?;
    ledger.findings.statistics.review_gathered(model, runtime)?;
    Ok((ledger.findings, ledger.tapes))
}

/// What each tape holds at most.
pub(super) fn tape_bytes(model: &Model, tokens: usize, depth: Depth) -> Tapes<u64> {
    let flow = (size_of::<f32>() * tokens * model.hidden) as u64;
    if depth == Depth::Forward {
        return Tapes { flow, ..Tapes::default() };
    }
    let states = (model.blocks.len() as u64 + 1) * flow / 2;
    Tapes { states, flow, panels: model.blocks.iter().map(|block| panel_bytes(model, block)).sum() }
}

/// With a journal, everything goes to disk. Without one, only what does not fit in `memory`.
fn disk_bytes(model: &Model, tokens: usize, purpose: Purpose, memory: &Tapes<u64>) -> u64 {
    let Tapes { states, flow, panels } = tape_bytes(model, tokens, purpose.depth);
    if purpose.journal.is_none() {
        return states.saturating_sub(memory.states)
            + flow.saturating_sub(memory.flow)
            + panels.saturating_sub(memory.panels);
    }
    let streams = if purpose.depth == Depth::Rounding { 2 } else { 1 };
    states + panels + SAVES * streams * flow
}
