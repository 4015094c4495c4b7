//! Whole passes: the trunk's, and the MTP head's.

use ndarray::s;
use quantloom_arch::MtpHead;

use crate::{Batch, Carry, Error, Matrix, Precision, Runner, Stop, Tape, Traversal, Visitor};

impl Runner<'_> {
    /// Takes one batch across one stop of the trunk. Past the entry, its states come off the tape from under `key`.
    ///
    /// # Errors
    /// If a token is outside the vocabulary, weights cannot be read, activations stop being finite, or the tape fails.
    pub fn cross(
        &self,
        stop: Stop,
        batch: &Batch,
        tape: &Tape,
        key: (usize, usize),
        carry: &mut Carry,
    ) -> Result<Matrix, Error> {
        match stop {
            Stop::Entry => self.embed(&batch.tokens),
            Stop::Block(_, block) => self.block(block, batch, tape.take(key)?, carry),
            Stop::Exit => self.norm(self.model().final_norm, tape.take(key)?),
        }
    }

    /// Runs the trunk, and leaves batch `b`'s final normed states on the tape under `(slot, b)`. `step` is called each
    /// time that a batch has crossed a block.
    ///
    /// # Errors
    /// As [`cross`](Self::cross).
    pub fn run(&self, batches: &[Batch], tape: &Tape, slot: usize, step: &dyn Fn()) -> Result<(), Error> {
        self.try_run(batches, tape, slot, &|| {
            step();
            Ok(())
        })
    }

    /// [`run`](Self::run) with a `step` that can end it.
    ///
    /// # Errors
    /// As `run`, and what `step` returns.
    pub fn try_run<E: From<Error>>(
        &self,
        batches: &[Batch],
        tape: &Tape,
        slot: usize,
        step: &dyn Fn() -> Result<(), E>,
    ) -> Result<(), E> {
        Traversal::forward(&self.model().blocks).run(batches, &mut Trunk { runner: *self, tape, slot, step })
    }

    /// Runs the MTP head on one batch, from the trunk's final normed `states`, and returns the head's own final normed
    /// states at each depth. `following` is as [`Batch::following`] gives it.
    ///
    /// Each depth starts from the one before. As in a runtime, a draft attends to the first-depth entries up to its
    /// row and to its own chain. `carries` is as a [`Carry`], for all of the head's blocks.
    ///
    /// # Errors
    /// If the model has no head, and as [`run`](Self::run).
    pub fn drafts(
        &self,
        batch: &Batch,
        states: &Matrix,
        following: &[Vec<u32>],
        carries: &mut Vec<Carry>,
    ) -> Result<Vec<Matrix>, Error> {
        let head = self.model().mtp.as_ref().ok_or_else(|| Error::Unsupported("the model has no MTP head".into()))?;
        carries.resize_with(head.blocks.len(), Carry::default);
        let mut drafts = Vec::<Matrix>::new();
        for (depth, tokens) in following.iter().enumerate() {
            carries.iter_mut().for_each(|carry| carry.draft_depth = depth);
            let states = drafts.last().unwrap_or(states).clone();
            let mut draft = Draft { runner: *self, head, tokens, carries, states };
            Traversal::forward(&head.blocks).run(std::slice::from_ref(batch), &mut draft)?;
            drafts.push(draft.states);
        }
        Ok(drafts)
    }
}

struct Trunk<'a, E> {
    runner: Runner<'a>,
    tape: &'a Tape,
    slot: usize,
    step: &'a dyn Fn() -> Result<(), E>,
}

impl<E: From<Error>> Visitor for Trunk<'_, E> {
    type Visit = Carry;
    type Error = E;

    fn arrive(&mut self, _: Stop) -> Result<Carry, E> {
        Ok(Carry::default())
    }

    fn cross(&mut self, stop: Stop, carry: &mut Carry, index: usize, batch: &Batch) -> Result<(), E> {
        let key = (self.slot, index);
        let states = self.runner.cross(stop, batch, self.tape, key, carry)?;
        self.tape.put(key, states, Precision::Exact)?;
        if let Stop::Block(..) = stop { (self.step)() } else { Ok(()) }
    }
}

/// One batch at one depth.
struct Draft<'a> {
    runner: Runner<'a>,
    head: &'a MtpHead,
    tokens: &'a [u32],
    carries: &'a mut [Carry],
    states: Matrix,
}

impl Draft<'_> {
    fn join(&self, states: Matrix) -> Result<Matrix, Error> {
        let Self { runner, head, .. } = self;
        let hidden = runner.model().hidden;
        let embedded = runner.norm(head.embedding_norm, runner.embed(self.tokens)?)?;
        let mut joined = Matrix::zeros((self.tokens.len(), 2 * hidden));
        joined.slice_mut(s![.., ..hidden]).assign(&embedded);
        joined.slice_mut(s![.., hidden..]).assign(&runner.norm(head.hidden_norm, states)?);
        runner.project(head.join, joined.view())
    }
}

impl Visitor for Draft<'_> {
    type Visit = ();
    type Error = Error;

    fn arrive(&mut self, _: Stop) -> Result<(), Error> {
        Ok(())
    }

    fn cross(&mut self, stop: Stop, (): &mut (), _: usize, batch: &Batch) -> Result<(), Error> {
        let mut states = std::mem::take(&mut self.states);
        self.states = match stop {
            Stop::Entry => self.join(states)?,
            Stop::Block(number, block) => {
                // Deeper drafts attend to every row of the batch, so it is not split.
                self.runner.advance(block, batch, states.view_mut(), &mut self.carries[number])?;
                states
            }
            Stop::Exit => self.runner.norm(self.head.final_norm, states)?,
        };
        Ok(())
    }
}
