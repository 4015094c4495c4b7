//! What the caller hears, and how it says "stop".

use std::ops::ControlFlow;
use std::time::Duration;

use crate::error::{Error, ErrorKind, Result};

/// How long a wait goes on without asking the listener.
pub(crate) const TICK: Duration = Duration::from_millis(100);

/// Hears each [`Event`]. If it returns `Break`, the call ends with [`ErrorKind::Cancelled`], and what has arrived stays.
pub type Listener<'a> = &'a dyn Fn(Event) -> ControlFlow<()>;

/// Something that happened during a call.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A download begins or goes on.
    Downloading {
        /// Its path in the repository.
        file: &'a str,
        /// What is still to come.
        bytes: u64,
    },
    /// So many more bytes have arrived.
    Received(u64),
    /// A request failed, and will be made again.
    Retrying {
        /// Why it failed.
        cause: &'a Error,
        /// The pause before the next try.
        wait: Duration,
    },
    /// Another process is downloading this file, and this one waits for it.
    Queued(&'a str),
    /// The hub failed for this reason, and the cache holds the whole model.
    UsingCache(&'a Error),
    /// Nothing new: a chance to stop while waiting or hashing.
    Busy,
}

impl Event<'_> {
    pub(crate) fn tell(self, listener: Listener) -> Result<()> {
        match listener(self) {
            ControlFlow::Continue(()) => Ok(()),
            ControlFlow::Break(()) => Err(Error::new(ErrorKind::Cancelled, "the download was cancelled")),
        }
    }
}

/// Sleeps, unless the listener says to stop.
pub(crate) fn pause(mut left: Duration, listener: Listener) -> Result<()> {
    while !left.is_zero() {
        Event::Busy.tell(listener)?;
        let step = left.min(TICK);
        std::thread::sleep(step);
        left -= step;
    }
    Ok(())
}
