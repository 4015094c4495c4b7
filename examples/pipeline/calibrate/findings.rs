//! What the sweeps have found so far. It can be saved after any stop.

use std::collections::BTreeMap;
use std::sync::Mutex;

use serde::{Deserialize, Serialize};

use super::statistics::Statistics;
use crate::Result;
use crate::arch::{Block, TensorId};
use crate::checkpoint::Journal;
use crate::forward::{Matrix, Tape, TapeIndex};
use crate::imatrix::{Hessian, Sensitivity};

const RECORD: &str = "calibration";

/// Each token's squared gradient norm at one block.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BlockNorms {
    /// At the outputs of the projections that read the block's input, per unit of route weight.
    pub inputs: Vec<f32>,
    /// At the sum of its branches.
    pub outputs: Vec<f32>,
}

/// What is small enough to stay in memory.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Findings {
    /// The stops that are done, of both sweeps together.
    pub stops: usize,
    #[serde(with = "super::statistics::gathered")]
    pub statistics: Statistics,
    /// By block. The backward sweep fills it from the end.
    pub token_norms: Vec<BlockNorms>,
    /// The same at the logits.
    pub head_norms: Vec<f32>,
    /// The Hessian of the embedding's columns: over its lookups and, if it is tied, its use as the head.
    pub embedding: Option<Hessian>,
    /// Where the panels of each module lie on their tape.
    pub panels: BTreeMap<String, PanelKeys>,
    /// Of the head and the embedding, until the gradients have come all the way back.
    pub unfinished: BTreeMap<TensorId, Mutex<Sensitivity>>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct PanelKeys {
    pub tensor: TensorId,
    pub count: usize,
}

/// The projections whose output errors interact. Those in front of a SwiGLU hardly do: its gating decorrelates them.
pub(super) fn with_panels(block: &Block) -> impl Iterator<Item = TensorId> {
    let mixers = block.branches.iter().filter(|branch| branch.core.mixes_tokens());
    let outputs = block.branches.iter().map(|branch| branch.output);
    mixers.flat_map(|branch| branch.inputs.iter().copied()).chain(outputs)
}

/// One value for each of the three tapes.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Tapes<T = Tape> {
    /// Under `(block, batch)`, the source's input to that block, or after the last block its output.
    pub states: T,
    /// Under `(0, batch)`, the states on their way forward, and then the gradients on their way back.
    pub flow: T,
    /// Under `(tensor, panel)`, the second moments of the gradients at a projection's outputs.
    pub panels: T,
}

impl Tapes {
    pub fn panels_of(&self, keys: PanelKeys) -> Result<Vec<Matrix>> {
        (0..keys.count).map(|panel| Ok(self.panels.get((keys.tensor, panel))?)).collect()
    }
}

/// The findings and the tapes, and where they are saved.
pub(super) struct Ledger<'a> {
    pub findings: Findings,
    pub tapes: Tapes,
    journal: Option<&'a Journal>,
    /// The stops of both sweeps together.
    total_stops: usize,
}

impl<'a> Ledger<'a> {
    /// What `journal` has saved, or else a fresh start. `tapes` opens the tapes at their indexes.
    pub fn open(
        journal: Option<&'a Journal>,
        total_stops: usize,
        tapes: impl Fn(Tapes<TapeIndex>) -> Tapes,
        note_damage: impl FnOnce(),
    ) -> Result<Self> {
        let saved = journal.map(|journal| journal.load(RECORD)).transpose()?.flatten();
        let (findings, indexes) = saved.unwrap_or_default();
        let saved = tapes(indexes);
        if [&saved.states, &saved.flow, &saved.panels].into_iter().all(Tape::is_intact) {
            return Ok(Self { findings, tapes: saved, journal, total_stops });
        }
        note_damage();
        Ok(Self { findings: Findings::default(), tapes: tapes(Tapes::default()), journal, total_stops })
    }

    /// Counts one more stop as done, and saves if it is time. A run that has saved before also saves at the end.
    pub fn end_stop(&mut self) -> Result<()> {
        self.findings.stops += 1;
        let Some(journal) = self.journal else { return Ok(()) };
        let is_last = self.findings.stops == self.total_stops;
        if journal.is_due() || (is_last && journal.has_records()) {
            let Tapes { states, flow, panels } = &mut self.tapes;
            let indexes = Tapes { states: states.save()?, flow: flow.save()?, panels: panels.save()? };
            journal.save(RECORD, &(&self.findings, indexes))?;
        }
        Ok(())
    }
}
