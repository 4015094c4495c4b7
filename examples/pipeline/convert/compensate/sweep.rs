//! The sweep's way through the model, and how far it has come.

use serde::{Deserialize, Serialize};

use super::block::BlockRounding;
use super::inputs::Inputs;
use super::matrix::{Correction, MatrixRounding};
use super::stream::Streams;
use crate::arch::{Branch, Model, Tensor, Weights};
use crate::calibrate::Calibration;
use crate::checkpoint::Journal;
use crate::convert::writer::Writer;
use crate::error::abridged;
use crate::forward::{Batch, Matrix, Runner, Stop, Tape, TapeIndex, Traversal, Visitor};
use crate::plan::Tuning;
use crate::score::BATCH_ROWS;
use crate::source::Source;
use crate::{Error, Result, Runtime};

const STREAM: &str = "stream";

/// How far the sweep has come.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Position {
    /// The stops that are written: the embedding, and then one block each.
    stops: usize,
    stream: TapeIndex,
    repaired: Vec<String>,
}

impl Position {
    /// The matrices at those stops.
    pub fn passed<'m>(&self, model: &'m Model) -> impl Iterator<Item = &'m Tensor> + use<'m> {
        let embedding = (self.stops > 0).then_some(model.embedding);
        let branches = model.blocks[..self.stops.saturating_sub(1)].iter().flat_map(|block| &block.branches);
        embedding.into_iter().chain(branches.flat_map(Branch::matrices)).map(|id| &model[id])
    }

    pub fn has_intact_stream(&self, journal: &Journal) -> bool {
        Tape::lasting(0, &journal.path(STREAM), self.stream.clone()).is_intact()
    }
}

/// What the sweep works with.
pub(crate) struct Compensation<'a> {
    pub writer: &'a Writer<'a>,
    /// Reads what `writer` writes, and already holds the tensors that stay in float.
    pub build: &'a Source,
    pub calibration: &'a Calibration,
    pub tuning: Tuning,
    pub journal: Option<&'a Journal>,
    /// For its two tapes together.
    pub tape_memory: u64,
    pub runtime: &'a Runtime<'a>,
}

impl Compensation<'_> {
    /// Rounds and writes every quantized matrix of the trunk from `start` on, and calls `save` when the journal is due.
    pub fn run(&self, start: Position, save: &dyn Fn(Position) -> Result<()>) -> Result<()> {
        let model = self.writer.source.model();
        let sink_block = self.calibration.statistics().sink_block(model)?.unwrap_or(0);
        let batches = [self.calibration.batches.clone(), self.lone_first_tokens(sink_block)].concat();
        let tape = match self.journal {
            Some(journal) => Tape::lasting(self.tape_memory / 2, &journal.path(STREAM), start.stream),
            None => Tape::new(self.tape_memory / 2, &self.runtime.scratch),
        };
        let streams = Streams {
            source: Runner::new(self.writer.source).approximate(),
            build: Runner::new(self.build).approximate().within(self.writer.plan.dtype.activation_limit()),
            calibration: self.calibration,
            tuning: &self.tuning,
            batches: &batches,
            tape,
        };
        let matrices = MatrixRounding::new(self.writer, &self.tuning, start.repaired);
        let waiting = Tape::new(self.tape_memory / 2, &self.runtime.scratch);
        let mut sweep = Sweep { job: self, sink_block, streams, matrices, waiting, stops: start.stops, save };
        Traversal::forward(&model.blocks).after(start.stops).run(&batches, &mut sweep)?;

        let repaired = sweep.matrices.repaired();
        if !repaired.is_empty() {
            self.runtime.note(format!("ill-conditioned Hessians were damped further: {}", abridged(&repaired)));
        }
        Ok(())
    }

    /// A text starts with few distinct tokens, and any that misses the attention sink ruins its window.
    fn lone_first_tokens(&self, sink_block: usize) -> Vec<Batch> {
        let most = self.tuning.first_tokens.min(self.calibration.text().tokens / 4);
        let count = if sink_block > 0 { most } else { 0 };
        Batch::pack(&quantloom_text::lone_tokens(count, self.writer.source.model().vocabulary), BATCH_ROWS)
    }
}

struct Sweep<'a> {
    job: &'a Compensation<'a>,
    /// Lone first tokens go as far as this block.
    sink_block: usize,
    streams: Streams<'a>,
    matrices: MatrixRounding<'a>,
    /// What an output projection reads, until it is rounded.
    waiting: Tape,
    stops: usize,
    save: &'a dyn Fn(Position) -> Result<()>,
}

impl Visitor for Sweep<'_> {
    /// At a block, the sum of its rounded branches for each batch that comes so far.
    type Visit = std::vec::IntoIter<Matrix>;
    type Error = Error;

    /// Rounds what stands at the stop.
    fn arrive(&mut self, stop: Stop) -> Result<Self::Visit> {
        let (model, calibration) = (self.streams.source.model(), self.job.calibration);
        match stop {
            Stop::Entry => {
                let mut hessian = calibration.embedding_hessian().clone();
                hessian.shrink(None, self.job.tuning.shrinkage);
                self.matrices.round(&[model.embedding], 0, &hessian, Correction::None, &[])?;
            }
            Stop::Block(number, block) => {
                if number >= self.sink_block {
                    self.streams.drop_lone_tokens();
                }
                return Ok(BlockRounding::run(&self.streams, &self.matrices, &self.waiting, number, block)?.into_iter());
            }
            Stop::Exit if model.head != model.embedding => {
                let inputs =
                    Inputs::gather(&self.streams, model.blocks.len(), model.final_norm, calibration.head_norms())?;
                self.matrices.round(&[model.head], 0, &inputs.hessian, inputs.correction(), &[])?;
            }
            Stop::Exit => {}
        }
        Ok(Vec::new().into_iter())
    }

    fn cross(&mut self, stop: Stop, sums: &mut Self::Visit, index: usize, batch: &Batch) -> Result<()> {
        match stop {
            Stop::Entry => self.streams.embed(index, batch)?,
            Stop::Block(_, block) if let Some(sum) = sums.next() => self.streams.advance(block, index, batch, sum)?,
            _ => {}
        }
        self.job.runtime.check_cancelled()
    }

    fn leave(&mut self, stop: Stop, _: Self::Visit) -> Result<()> {
        self.stops += 1;
        if matches!(stop, Stop::Block(..)) && self.job.journal.is_some_and(Journal::is_due) {
            let stream = self.streams.tape.save()?;
            (self.save)(Position { stops: self.stops, stream, repaired: self.matrices.repaired() })?;
        }
        Ok(())
    }
}
