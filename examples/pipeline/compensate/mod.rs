//! The third sweep: runs the calibration tokens through the build while it is being written, so that each block is
//! rounded for the inputs that it will really get, and can undo some of what the blocks before it did.

mod block;
mod matrix;

use std::sync::Mutex;

use serde::{Deserialize, Serialize};

use self::matrix::{BAND_WEIGHTS, Correction};
use crate::arch::{Branch, Model, Tensor, Weights};
use crate::calibrate::BATCH_ROWS;
use crate::checkpoint::Journal;
use crate::corpus::WINDOW;
use crate::error::abridged;
use crate::forward::{self, Batch, Precision, Runner, Tape, TapeIndex};
use crate::output::Writer;
use crate::{Calibration, Result, Source, Tuning};

/// The slots of the stream tape.
const BUILD: usize = 0;
const SOURCE: usize = 1;

/// An upper estimate of what the sweep holds, apart from its tapes.
pub(crate) fn working_bytes(model: &Model, tokens: usize) -> u64 {
    let (threads, hidden, tokens) = (rayon::current_num_threads(), model.hidden, tokens + tokens / 4);
    let floats = |branch: &Branch| {
        let (output, inner) = (&model[branch.output], model[branch.output].columns());
        let widest = branch.inputs.iter().map(|&input| model[input].outputs()).max().unwrap_or(0);
        let (at_once, share) =
            if output.experts() > 1 { (threads, (2.0 / model.sparsity()).min(1.0)) } else { (1, 0.0) };
        // Hessians with their factors, the weights with their corrections, and the outputs that wait to be summed.
        at_once
            * (5 * hidden.max(inner).pow(2)
                + 4 * hidden * widest.max(inner)
                + ((tokens * hidden) as f64 * share) as usize)
    };
    let unit = model.blocks.iter().flat_map(|block| &block.branches).map(floats).max().unwrap_or(0);
    let streams = 4 * tokens * hidden + 4 * hidden * hidden + 3 * BAND_WEIGHTS;
    4 * (unit + streams) as u64 + forward::working_bytes(model, tokens.min(BATCH_ROWS), WINDOW, false) / 2
}

/// How far the sweep has come.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Position {
    /// The blocks that are written. With the first, the embedding is too.
    blocks: usize,
    stream: TapeIndex,
    repaired: Vec<String>,
}

impl Position {
    /// Whether all that was saved up to here is still as it was.
    pub fn is_intact(&self, writer: &Writer, journal: &Journal) -> bool {
        let model = writer.source.model();
        let branches = model.blocks[..self.blocks].iter().flat_map(|block| &block.branches);
        let matrices = branches
            .flat_map(|branch| branch.inputs.iter().copied().chain(branch.gate.tensor()).chain([branch.output]));
        let mut written = matrices.chain((self.blocks > 0).then_some(model.embedding)).map(|id| &model[id]);
        written.all(|tensor| writer.plan.format(tensor).is_none() || writer.is_complete(tensor))
            && Tape::lasting(0, &journal.path("stream"), self.stream.clone()).is_intact()
    }

    pub fn has_passed(&self, model: &Model, tensor: &Tensor) -> bool {
        tensor.layer.map_or(self.blocks > 0 && tensor.id == model.embedding, |layer| 2 * layer + 2 <= self.blocks)
    }
}

/// Rounds and writes every quantized matrix of the trunk from `start` on, and calls `save` when `journal` is due.
/// `build` reads what `writer` writes, and already holds the tensors that stay in float.
pub(crate) fn round_trunk(
    writer: &Writer,
    build: &Source,
    calibration: &Calibration,
    tuning: &Tuning,
    journal: &Journal,
    start: Position,
    save: &dyn Fn(Position) -> Result<()>,
) -> Result<()> {
    let (model, text) = (writer.source.model(), &calibration.sweeps);
    let tuning = &tuning.for_tokens(text.tokens());
    let sink = calibration.statistics().sink_block(model)?.unwrap_or(0);
    let count = tuning.first_tokens.min(model.vocabulary).min(text.tokens() / 4) * usize::from(sink > 0);
    // A vocabulary starts with its commonest tokens, so these are all the early ones and ever fewer of the later.
    let token = |index: usize| index.max((model.vocabulary as f64 * (index as f64 / count as f64).powi(3)) as usize);
    let firsts: Vec<_> = (0..count).map(|index| vec![token(index) as u32]).collect();
    let mut sweep = Sweep {
        writer,
        source: Runner::new(writer.source).approximate(),
        build: Runner::new(build).approximate().within(writer.plan.dtype.activation_limit()),
        calibration,
        tuning,
        batches: [text.batches.clone(), Batch::pack(&firsts, BATCH_ROWS)].concat(),
        stream: Tape::lasting(calibration.tape_memory / 2, &journal.path("stream"), start.stream),
        inner: Tape::new(calibration.tape_memory / 2, &writer.runtime.scratch),
        repaired: start.repaired.into(),
    };
    if start.blocks == 0 {
        let mut hessian = text.gathered.findings.embedding.clone().expect("the backward sweep has ended");
        hessian.shrink(None, tuning.shrinkage);
        sweep.round(&[model.embedding], 0, &hessian, Correction::None, &[])?;
        for (index, batch) in sweep.batches.iter().enumerate() {
            sweep.stream.put((BUILD, index), sweep.build.embed(&batch.tokens)?, Precision::Exact)?;
            if index >= text.batches.len() {
                sweep.stream.put((SOURCE, index), sweep.source.embed(&batch.tokens)?, Precision::Exact)?;
            }
        }
    }
    for (number, block) in model.blocks.iter().enumerate().skip(start.blocks) {
        if number >= sink {
            sweep.batches.truncate(text.batches.len());
        }
        sweep.block(number, block)?;
        if journal.is_due() {
            let repaired = sweep.repaired.get_mut().expect("no rounding panics").clone();
            save(Position { blocks: number + 1, stream: sweep.stream.save()?, repaired })?;
        }
    }
    if model.head != model.embedding {
        let inputs =
            sweep.inputs(model.blocks.len(), model.final_norm, &calibration.sweeps.gathered.findings.head_norms)?;
        sweep.round(&[model.head], 0, &inputs.hessian, inputs.correction(), &[])?;
    }
    let mut repaired = sweep.repaired.into_inner().expect("no rounding panics");
    repaired.sort();
    if !repaired.is_empty() {
        writer.runtime.note(format!("ill-conditioned Hessians were damped further: {}", abridged(&repaired)));
    }
    Ok(())
}

struct Sweep<'a> {
    writer: &'a Writer<'a>,
    source: Runner<'a>,
    build: Runner<'a>,
    calibration: &'a Calibration,
    tuning: &'a Tuning,
    /// The calibration's batches and then, until the attention sink is built, batches of lone first tokens from all
    /// over the vocabulary. A text starts with few distinct tokens, and any that misses the sink ruins its window.
    batches: Vec<Batch>,
    /// The build's residual stream, and for the lone tokens the source's too.
    stream: Tape,
    /// What an output projection reads, until it is rounded.
    inner: Tape,
    repaired: Mutex<Vec<String>>,
}
