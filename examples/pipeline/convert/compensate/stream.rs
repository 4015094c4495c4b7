//! The residual streams of the source and of the build, side by side.

use crate::Result;
use crate::arch::Block;
use crate::calibrate::Calibration;
use crate::forward::{Batch, Carry, Matrix, Precision, Runner, Tape};
use crate::imatrix::token_weights;
use crate::plan::Tuning;

/// The slots of the tape.
const BUILD: usize = 0;
const SOURCE: usize = 1;

pub(super) struct Streams<'a> {
    pub source: Runner<'a>,
    pub build: Runner<'a>,
    pub calibration: &'a Calibration,
    pub tuning: &'a Tuning,
    /// The calibration's batches and then, until the attention sink is built, batches of lone first tokens.
    pub batches: &'a [Batch],
    /// The build's states. For the lone tokens, which calibration did not run, the source's too.
    pub tape: Tape,
}

impl Streams<'_> {
    fn is_lone(&self, index: usize) -> bool {
        index >= self.calibration.batches.len()
    }

    pub fn drop_lone_tokens(&mut self) {
        self.batches = &self.batches[..self.calibration.batches.len()];
    }

    /// The source's input to a block.
    pub fn source_states(&self, number: usize, index: usize) -> Result<Matrix> {
        if self.is_lone(index) {
            Ok(self.tape.get((SOURCE, index))?)
        } else {
            self.calibration.batch_states(number, index)
        }
    }

    /// The build's input to the block that is being rounded.
    pub fn build_states(&self, index: usize) -> Result<Matrix> {
        Ok(self.tape.get((BUILD, index))?)
    }

    /// Each batch's token weights, from the squared gradient norms of the calibration's tokens.
    pub fn token_weights(&self, norms: &[f32]) -> Vec<Vec<f32>> {
        let weights = token_weights(norms, self.tuning.token_power);
        let of_batch = |(index, batch): (usize, &Batch)| match self.is_lone(index) {
            true => vec![self.tuning.first_token_weight; batch.tokens.len()],
            false => weights[batch.span()].to_vec(),
        };
        self.batches.iter().enumerate().map(of_batch).collect()
    }

    pub fn embed(&self, index: usize, batch: &Batch) -> Result<()> {
        self.tape.put((BUILD, index), self.build.embed(&batch.tokens)?, Precision::Exact)?;
        if self.is_lone(index) {
            self.tape.put((SOURCE, index), self.source.embed(&batch.tokens)?, Precision::Exact)?;
        }
        Ok(())
    }

    /// Takes a batch past a block, given the sum of the build's branches.
    pub fn advance(&self, block: &Block, index: usize, batch: &Batch, sum: Matrix) -> Result<()> {
        let states = self.build.add_to_stream(block, self.tape.take((BUILD, index))?, sum)?;
        self.tape.put((BUILD, index), states, Precision::Exact)?;
        if self.is_lone(index) {
            let states = self.source.block(block, batch, self.tape.take((SOURCE, index))?, &mut Carry::default())?;
            self.tape.put((SOURCE, index), states, Precision::Exact)?;
        }
        Ok(())
    }
}
