//! The forward and backward sweeps as one list of steps, whose state can be saved after any of them.

use std::sync::Mutex;

use ndarray::ArrayView2;
use serde::{Deserialize, Serialize};

use crate::arch::{Model, Weights};
use crate::calibrate::BATCH_ROWS;
use crate::checkpoint::Journal;
use crate::forward::{Batch, Carry, Matrix, Observer, Precision, Runner, Site, Tape, TapeIndex};
use crate::gradients::Findings;
use crate::imatrix::Importance;
use crate::{Corpus, Result, Runtime, Source, Statistics, drafts};

const RECORD: &str = "calibration";
/// An expert that saw fewer tokens is reported.
const FEW_TOKENS: f32 = 32.0;

#[derive(Clone, Copy)]
enum Step {
    Embed,
    Forward(usize),
    /// The inputs of the head and of the MTP block.
    Heads,
    HeadBackward,
    Backward(usize),
    EmbeddingBackward,
}

/// What the steps so far have found.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Gathered {
    steps: usize,
    #[serde(with = "crate::statistics::gathered")]
    pub statistics: Statistics,
    pub findings: Findings,
}

pub(crate) struct Sweeps {
    pub batches: Vec<Batch>,
    pub gathered: Gathered,
    /// Under `(block, batch)`, the source's input to that block, or after the last block its output.
    pub states: Tape,
    /// Under `(0, batch)`, the states on their way forward, and then the gradients on their way back.
    pub flow: Tape,
    /// Under `(tensor, panel)`, the second moments of the gradients at a projection's outputs.
    pub panels: Tape,
    activation_limit: Option<f32>,
}

/// The second moments of every projection's inputs.
struct Moments<'a>(&'a Model, Vec<Mutex<Option<Importance>>>);

impl Observer for Moments<'_> {
    fn inputs(&self, site: Site, inputs: ArrayView2<f32>) {
        let (tensor, mut entry) = (&self.0[site.tensor], self.1[site.tensor].lock().expect("no observer panics"));
        entry.get_or_insert_with(|| Importance::new(tensor.experts(), tensor.columns())).add(site.expert, inputs);
    }
}

impl Sweeps {
    /// Takes the steps that `journal` has no record of. The tapes keep up to `memory` bytes between them.
    pub fn run(
        source: &Source,
        corpus: &Corpus,
        backward: bool,
        activation_limit: Option<f32>,
        memory: u64,
        journal: Option<&Journal>,
        runtime: &Runtime,
    ) -> Result<Self> {
        let saved = journal.map(|journal| journal.load::<(Gathered, [TapeIndex; 3])>(RECORD)).transpose()?;
        let tape = |name, memory, index| match journal {
            Some(journal) => Tape::lasting(memory, &journal.path(name), index),
            None => Tape::new(memory, &runtime.scratch),
        };
        let open = |(gathered, [states, flow, panels]): (Gathered, [TapeIndex; 3])| Self {
            batches: Batch::pack(&corpus.windows, BATCH_ROWS),
            gathered,
            states: tape("states", memory / 2, states),
            flow: tape("flow", if backward { memory / 4 } else { memory }, flow),
            panels: tape("panels", memory / 4, panels),
            activation_limit,
        };
        let mut sweeps = open(saved.flatten().unwrap_or_default());
        if ![&sweeps.states, &sweeps.flow, &sweeps.panels].into_iter().all(Tape::is_intact) {
            runtime.note("the saved calibration was damaged, so it is done again");
            sweeps = open(Default::default());
        }
        let blocks = 0..source.model().blocks.len();
        let there = [Step::Embed].into_iter().chain(blocks.clone().map(Step::Forward)).chain([Step::Heads]);
        let back =
            [Step::HeadBackward].into_iter().chain(blocks.rev().map(Step::Backward)).chain([Step::EmbeddingBackward]);
        let stages =
            [("forward sweep", there.collect::<Vec<_>>()), ("backward sweep", back.filter(|_| backward).collect())];
        let (mut passed, total) = (sweeps.gathered.steps, stages.iter().map(|stage| stage.1.len()).sum::<usize>());
        for (name, steps) in stages {
            let waiting = &steps[passed.min(steps.len())..];
            passed = passed.saturating_sub(steps.len());
            runtime.progress.stage(name, (waiting.len() * sweeps.batches.len()) as u64);
            for &step in waiting {
                sweeps.take(step, source, corpus, backward, runtime)?;
                sweeps.gathered.steps += 1;
                let last = sweeps.gathered.steps == total;
                if let Some(journal) = journal.filter(|journal| journal.is_due() || (last && journal.has_records())) {
                    journal.save(
                        RECORD,
                        &(&sweeps.gathered, [sweeps.states.save()?, sweeps.flow.save()?, sweeps.panels.save()?]),
                    )?;
                }
            }
        }
        sweeps.gathered.statistics.review(source.model(), FEW_TOKENS, runtime.progress)?;
        Ok(sweeps)
    }

    /// How much of the states, the flow and the panels does not fit in `memory`.
    pub fn spilled_bytes([states, flow, panels]: [u64; 3], memory: u64) -> u64 {
        states.saturating_sub(memory / 2) + flow.saturating_sub(memory / 4) + panels.saturating_sub(memory / 4)
    }

    pub fn tokens(&self) -> usize {
        self.batches.last().map_or(0, |batch| batch.span().end)
    }

    /// Calls `work` on each batch in turn.
    pub fn each_batch(&self, runtime: &Runtime, mut work: impl FnMut(usize, &Batch) -> Result<()>) -> Result<()> {
        self.batches
            .iter()
            .enumerate()
            .try_for_each(|(index, batch)| work(index, batch).map(|()| runtime.progress.advance(1)))
    }

    fn take(&mut self, step: Step, source: &Source, corpus: &Corpus, backward: bool, runtime: &Runtime) -> Result<()> {
        let model = source.model();
        let moments = Moments(model, model.tensors().iter().map(|_| Mutex::default()).collect());
        let runner = Runner::new(source).approximate().within(self.activation_limit).observed_by(&moments);
        let pass_on = |sweeps: &Self, block, index, states: Matrix| {
            if backward {
                sweeps.states.put((block, index), states.clone(), Precision::Half)?;
            }
            Ok(sweeps.flow.put((0, index), states, Precision::Exact)?)
        };
        match step {
            Step::Embed => {
                self.each_batch(runtime, |index, batch| pass_on(self, 0, index, runner.embed(&batch.tokens)?))
            }
            Step::Forward(number) => self.each_batch(runtime, |index, batch| {
                let states =
                    runner.block(&model.blocks[number], batch, self.flow.take((0, index))?, &mut Carry::default())?;
                pass_on(self, number + 1, index, states)
            }),
            Step::Heads => self.each_batch(runtime, |index, batch| {
                let last = runner.norm(model.final_norm, self.flow.take((0, index))?)?;
                moments.inputs(model.head.into(), last.view());
                if model.mtp.is_some() {
                    runner.drafts(batch, &last, &drafts::following(batch, &corpus.windows, 1), &mut Vec::new())?;
                }
                Ok(())
            }),
            Step::HeadBackward => self.head_backward(source, runtime),
            Step::Backward(number) => self.block_backward(source, number, runtime),
            Step::EmbeddingBackward => self.embedding_backward(source, runtime),
        }?;
        for (tensor, entry) in model.tensors().iter().zip(moments.1) {
            if let Some(importance) = entry.into_inner().expect("no observer panics") {
                self.gathered.statistics.insert_importance(tensor, importance);
            }
        }
        Ok(())
    }
}
