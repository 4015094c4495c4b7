//! What a job may use, and whom it tells.

use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::checkpoint::{self, Resumption};
use crate::error::{Error, Result};
use crate::machine::free_memory;
use crate::progress::{Event, Meter, Progress, Stage, check_cancelled};

/// What any machine that runs MLX can spare.
const MEMORY_IF_UNKNOWN: u64 = 4 << 30;

/// A job's limits and listener.
pub struct Runtime<'a> {
    /// The most resident memory. By default, three quarters of what is free.
    pub max_memory: u64,
    /// Where activations that do not fit go, by default the system's temporary folder. A job that writes a folder or a
    /// file uses that file system instead.
    pub scratch: PathBuf,
    /// How often such a job saves its progress beside its output: by default every two minutes, and with zero whenever
    /// it can. After a kill or a cancellation, the same call from the same executable goes on from the last save, and
    /// gives the same bytes.
    ///
    /// Those jobs are [`convert`](crate::convert()), [`convert_calibrated`](crate::convert_calibrated),
    /// [`calibrate`](crate::calibrate()) and [`calibrate_fully`](crate::calibrate::calibrate_fully).
    pub save_every: Duration,
    /// The listener.
    pub progress: &'a dyn Progress,
}

impl Default for Runtime<'_> {
    fn default() -> Self {
        Self {
            max_memory: free_memory().map_or(MEMORY_IF_UNKNOWN, |free| free / 4 * 3),
            scratch: std::env::temp_dir(),
            save_every: Duration::from_secs(120),
            progress: &(),
        }
    }
}

impl<'a> Runtime<'a> {
    pub(crate) fn note(&self, text: impl AsRef<str>) {
        self.progress.event(Event::Note(text.as_ref()));
    }

    pub(crate) fn begin(&self, stage: Stage, name: &str, total: usize) -> Result<Meter<'a>> {
        Meter::begin(self.progress, stage, name, total as u64)
    }

    pub(crate) fn check_cancelled(&self) -> Result<()> {
        check_cancelled(self.progress)
    }

    /// The memory that is left for caching beside a job that needs `needed`. Half of the true remainder is kept back
    /// for what the allocator does not return.
    pub(crate) fn spare_memory(&self, job: &str, needed: u64) -> Result<u64> {
        self.progress.event(Event::Budgeted { needed, limit: self.max_memory });
        match self.max_memory.checked_sub(needed) {
            Some(rest) => Ok(rest / 2),
            None => Err(Error::OutOfMemory { job: job.to_owned(), needed, limit: self.max_memory }),
        }
    }

    /// Refuses a job that would put more than there is room for into the scratch folder.
    pub(crate) fn check_scratch(&self, bytes: u64) -> Result<()> {
        if bytes > 0 {
            checkpoint::files::check_space(&self.scratch, bytes, &self.scratch)?;
        }
        Ok(())
    }

    pub(crate) fn spilling_to(&self, scratch: &Path) -> Self {
        Runtime { scratch: scratch.to_owned(), ..*self }
    }

    pub(crate) fn note_resumption(&self, output: &Path, resumption: Resumption) {
        let what = match resumption {
            Resumption::Fresh => return,
            Resumption::Resumed => "going on where an earlier run stopped",
            Resumption::Discarded => {
                "starting again, since an input, a setting, the program or the saved work differs from the run that stopped"
            }
        };
        self.note(format!("{}: {what}", output.display()));
    }
}
