//! The one way through a model's blocks. Scoring, both sweeps of calibration, compensated rounding and MTP drafts are
//! each a [`Visitor`] of it.

use quantloom_arch::{Batch, Block};

/// A place on the way through a model.
#[derive(Clone, Copy, Debug)]
pub enum Stop<'a> {
    /// Where tokens become states.
    Entry,
    /// A block, and its number.
    Block(usize, &'a Block),
    /// The final norm, and the head behind it.
    Exit,
}

/// What is done at each [`Stop`] of a [`Traversal`].
#[expect(unused_variables, reason = "the names document the default methods")]
pub trait Visitor {
    /// What is held while the batches cross one stop.
    type Visit;
    /// Why the traversal ends early.
    type Error;

    /// Comes before a stop's first batch.
    ///
    /// # Errors
    /// Whatever should end the traversal.
    fn arrive(&mut self, stop: Stop) -> Result<Self::Visit, Self::Error>;

    /// Takes the batch of this `index` across a stop.
    ///
    /// # Errors
    /// Whatever should end the traversal.
    fn cross(&mut self, stop: Stop, visit: &mut Self::Visit, index: usize, batch: &Batch) -> Result<(), Self::Error>;

    /// Comes after a stop's last batch. This is the time to save progress.
    ///
    /// # Errors
    /// Whatever should end the traversal.
    fn leave(&mut self, stop: Stop, visit: Self::Visit) -> Result<(), Self::Error> {
        Ok(())
    }
}

/// The stops of one pass, in order. Every batch crosses a stop before any comes to the next, so a block's weights are
/// needed only for a while.
#[derive(Clone, Debug)]
pub struct Traversal<'a> {
    stops: Vec<Stop<'a>>,
}

impl<'a> Traversal<'a> {
    /// From the entry through `blocks` to the exit.
    pub fn forward(blocks: &'a [Block]) -> Self {
        let mut stops = vec![Stop::Entry];
        stops.extend(blocks.iter().enumerate().map(|(number, block)| Stop::Block(number, block)));
        stops.push(Stop::Exit);
        Self { stops }
    }

    /// From the exit back to the entry.
    pub fn backward(blocks: &'a [Block]) -> Self {
        let mut traversal = Self::forward(blocks);
        traversal.stops.reverse();
        traversal
    }

    /// What is left after `done` stops, as when a job resumes.
    #[must_use]
    pub fn after(mut self, done: usize) -> Self {
        self.stops.drain(..done.min(self.stops.len()));
        self
    }

    /// The stops.
    pub fn stops(&self) -> &[Stop<'a>] {
        &self.stops
    }

    /// Takes `batches` across every stop.
    ///
    /// # Errors
    /// The visitor's first.
    pub fn run<V: Visitor>(&self, batches: &[Batch], visitor: &mut V) -> Result<(), V::Error> {
        for &stop in &self.stops {
            let mut visit = visitor.arrive(stop)?;
            for (index, batch) in batches.iter().enumerate() {
                visitor.cross(stop, &mut visit, index, batch)?;
            }
            visitor.leave(stop, visit)?;
        }
        Ok(())
    }
}
