//! When to try again, on `huggingface_hub`'s schedule.

use std::time::Duration;

use crate::error::{Error, Result};
use crate::event::{Event, Listener, pause};

pub(crate) const RETRIES: u32 = 5;
const MOST_DOUBLINGS: u32 = 3;
/// The hub's rate limits reset within five minutes. A much longer wait would look like a hang.
const LONGEST_WAIT: Duration = Duration::from_secs(15 * 60);

/// How one try failed.
pub(crate) enum Failure {
    /// Another try may succeed, perhaps only after a wait that the server asked for.
    Passing {
        cause: Error,
        asked_wait: Option<Duration>,
    },
    Final(Error),
}

impl Failure {
    pub fn passing(cause: impl std::fmt::Display) -> Self {
        Self::Passing { cause: Error::network(cause), asked_wait: None }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

/// Counts the failures in a row of one request or download.
#[derive(Clone, Copy)]
pub(crate) struct Backoff<'a> {
    listener: Listener<'a>,
    first_wait: Duration,
    retries: u32,
    failures: u32,
}

impl<'a> Backoff<'a> {
    pub fn new(retries: u32, first_wait: Duration, listener: Listener<'a>) -> Self {
        Self { listener, first_wait, retries, failures: 0 }
    }

    pub fn reset(&mut self) {
        self.failures = 0;
    }

    /// Returns when it is time for the next try, or with the error if there is to be none.
    pub fn wait_after(&mut self, failure: Failure) -> Result<()> {
        let (cause, asked_wait) = match failure {
            Failure::Final(error) => return Err(error),
            Failure::Passing { cause, .. } if self.retries == 0 => return Err(cause),
            Failure::Passing { cause, asked_wait } => (cause, asked_wait),
        };
        if self.failures == self.retries {
            return Err(cause.and(format_args!("that was the last of {} tries, so run again later", self.retries + 1)));
        }
        let wait = match asked_wait {
            Some(wait) if wait > LONGEST_WAIT => {
                return Err(cause.and(format_args!("it asks for a wait of {} seconds", wait.as_secs())));
            }
            // The server rounds its seconds down.
            Some(wait) => wait + Duration::from_secs(1),
            None => self.first_wait.saturating_mul(1 << self.failures.min(MOST_DOUBLINGS)),
        };
        self.failures += 1;
        Event::Retrying { cause: &cause, wait }.tell(self.listener)?;
        pause(wait, self.listener)
    }

    pub fn run<T>(mut self, attempt: impl Fn() -> Result<T, Failure>) -> Result<T> {
        loop {
            Event::Busy.tell(self.listener)?;
            match attempt() {
                Ok(value) => return Ok(value),
                Err(failure) => self.wait_after(failure)?,
            }
        }
    }
}
