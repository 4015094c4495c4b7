//! How a job tells its caller where it is, and how the caller stops it.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::error::{Error, Result};

/// A kind of work that takes a while. Where no units are named, they are steps that mean something only as a share of
/// the total. A job may have several stages of one kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Stage {
    /// Fetching one file from the hub. Its units are bytes.
    Downloading,
    /// Calibration's pass from the embedding to the head.
    ForwardSweep,
    /// Calibration's pass back.
    BackwardSweep,
    /// Estimating what each format would cost. Its units are tensors.
    Pricing,
    /// Turning weights into codes. Its units are weights.
    Rounding,
    /// Copying tensors that stay as they are. Its units are bytes.
    Copying,
    /// Hashing files. It has a total of one, and never advances.
    Hashing,
    /// Running one model's layers, to score it.
    Running,
    /// Comparing the models' logits.
    Comparing,
    /// Running an MTP head.
    Drafting,
}

/// Something that has happened in a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A stage begins, and the one before has ended. A resumed job counts only what is left, which may be nothing.
    Began {
        /// Its kind.
        stage: Stage,
        /// What to call it, with the file or model that it works on.
        name: &'a str,
        /// Its units of work.
        total: u64,
    },
    /// Some of its work is done.
    Advanced {
        /// Its kind.
        stage: Stage,
        /// The units that were just done.
        units: u64,
        /// The units so far. Events from different threads may pass each other.
        done: u64,
        /// Its units in all.
        total: u64,
    },
    /// A job has worked out the memory that it needs. It may use half of the rest of the limit as a cache.
    Budgeted {
        /// The bytes that it needs.
        needed: u64,
        /// [`Runtime::max_memory`](crate::Runtime::max_memory).
        limit: u64,
    },
    /// Something that the user should know, such as a tensor that was dropped.
    Note(&'a str),
}

/// Hears how a job is going, and can cancel it. Calls may come from any thread.
///
/// Implement [`event`](Self::event) to get everything as data, or only the simpler methods that it calls by default.
#[expect(unused_variables, reason = "the names document the default methods")]
pub trait Progress: Sync {
    /// Receives every event.
    fn event(&self, event: Event) {
        match event {
            Event::Began { name, total, .. } => self.stage(name, total),
            Event::Advanced { units, .. } => self.advance(units),
            Event::Budgeted { .. } => {}
            Event::Note(text) => self.note(text),
        }
    }

    /// [`Event::Began`].
    fn stage(&self, name: &str, total: u64) {}

    /// [`Event::Advanced`].
    fn advance(&self, units: u64) {}

    /// [`Event::Note`].
    fn note(&self, text: &str) {}

    /// Asked after each step. From the first true on, the job ends with [`Error::Cancelled`] and leaves no output.
    /// What it had [saved](crate::Runtime::save_every) stays, so the same call goes on from there, as after a kill.
    /// Work since the last save is lost, and so is all of a job that writes no file or folder.
    fn is_cancelled(&self) -> bool {
        false
    }
}

impl Progress for () {}

/// One stage while it runs.
pub(crate) struct Meter<'a> {
    progress: &'a dyn Progress,
    stage: Stage,
    done: AtomicU64,
    total: u64,
}

impl<'a> Meter<'a> {
    pub fn begin(progress: &'a dyn Progress, stage: Stage, name: &str, total: u64) -> Result<Self> {
        progress.event(Event::Began { stage, name, total });
        check_cancelled(progress)?;
        Ok(Self { progress, stage, done: AtomicU64::new(0), total })
    }

    pub fn advance(&self, units: u64) -> Result<()> {
        let done = self.done.fetch_add(units, Ordering::Relaxed) + units;
        self.progress.event(Event::Advanced { stage: self.stage, units, done, total: self.total });
        check_cancelled(self.progress)
    }
}

pub(crate) fn check_cancelled(progress: &dyn Progress) -> Result<()> {
    if progress.is_cancelled() { Err(Error::Cancelled) } else { Ok(()) }
}
