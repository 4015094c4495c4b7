//! What a job may use, and whom it tells.

use std::path::{Path, PathBuf};
use std::time::Duration;

use bytesize::ByteSize;

use crate::checkpoint::Resumption;
use crate::machine::free_memory;
use crate::{Error, Result};

/// What any machine that runs MLX can spare.
const MEMORY_IF_UNKNOWN: u64 = 4 << 30;

/// Hears how a job is going. Calls may come from any thread.
#[expect(unused_variables, reason = "the names document the default methods")]
pub trait Progress: Sync {
    /// A stage of `total` units begins, and the one before has ended.
    fn stage(&self, name: &str, total: u64) {}
    /// Some units are done.
    fn advance(&self, units: u64) {}
    /// Something that the user should know, such as a tensor that was dropped.
    fn note(&self, text: &str) {}
}

impl Progress for () {}

/// A job's limits and listener.
pub struct Runtime<'a> {
    /// The most resident memory. By default, three quarters of what is free.
    pub max_memory: u64,
    /// Where activations that do not fit go. `convert` and `calibrate` use the output's file system instead.
    pub scratch: PathBuf,
    /// How often `convert` and `calibrate` save their progress, so that the same call goes on from there after a kill.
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

impl Runtime<'_> {
    pub(crate) fn note(&self, text: impl AsRef<str>) {
        self.progress.note(text.as_ref());
    }

    /// The memory that is left for caching beside a job that needs `bytes`. Half of the true remainder is kept back
    /// for what the allocator does not return.
    pub(crate) fn spare_memory(&self, job: &str, bytes: u64) -> Result<u64> {
        self.max_memory.checked_sub(bytes).map(|spare| spare / 2).ok_or_else(|| {
            let (needed, limit) = (bytes.div_ceil(1 << 20), ByteSize(self.max_memory));
            Error::Refused(format!("{job} needs {needed} MiB of memory, but the limit (--max-memory) is {limit}"))
        })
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
