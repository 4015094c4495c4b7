//! Follows a job's progress, and cancels it.

use std::collections::HashMap;
use std::sync::Mutex;

use quantloom::{Event, Progress, Stage};

/// Counts the work done in each stage, as a progress bar would.
#[derive(Default)]
pub struct Listener {
    units_done: Mutex<HashMap<Stage, u64>>,
    cancel_in: Option<Stage>,
}

impl Listener {
    /// Stands in for a user who presses Cancel after the first step of `stage`.
    pub fn cancelling_in(stage: Stage) -> Self {
        Self { cancel_in: Some(stage), ..Self::default() }
    }

    pub fn units_done(&self, stage: Stage) -> u64 {
        self.units_done.lock().unwrap().get(&stage).copied().unwrap_or(0)
    }
}

impl Progress for Listener {
    fn event(&self, event: Event<'_>) {
        if let Event::Advanced { stage, units, .. } = event {
            *self.units_done.lock().unwrap().entry(stage).or_default() += units;
        }
    }

    fn is_cancelled(&self) -> bool {
        self.cancel_in.is_some_and(|stage| self.units_done(stage) > 0)
    }
}
