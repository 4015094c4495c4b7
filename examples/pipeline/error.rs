use std::any::Any;
use std::path::Path;

use crate::{alloc, arch, checkpoint, forward, gguf, metrics};

/// The result of a pipeline step.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a step failed. Each message names the file, the tensor or field, and the cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file or folder is missing, malformed, or does not fit the job.
    #[error(transparent)]
    File(#[from] checkpoint::Error),
    /// Weights could not be read.
    #[error(transparent)]
    Weights(#[from] arch::Error),
    /// A model could not be run.
    #[error(transparent)]
    Forward(#[from] forward::Error),
    /// A policy or a budget cannot be met.
    #[error(transparent)]
    Allocation(#[from] alloc::Error),
    /// There was nothing to score.
    #[error(transparent)]
    Metrics(#[from] metrics::Error),
    /// The job cannot be done as asked.
    #[error("{0}")]
    Refused(String),
}

impl Error {
    pub(crate) fn file(path: &Path, cause: impl ToString) -> Self {
        checkpoint::Error::new(path, cause).into()
    }
}

impl From<gguf::Error> for Error {
    fn from(error: gguf::Error) -> Self {
        let mut ours = checkpoint::Error::new(&error.path, error.cause);
        ours.io_kind = error.io_kind;
        ours.into()
    }
}

/// Names the file in an error that does not.
pub(crate) trait At<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T, E: ToString + Any> At<T> for Result<T, E> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|cause| {
            if let Some(error) = (&cause as &dyn Any).downcast_ref() {
                return checkpoint::Error::io(path, error).into();
            }
            let cause = cause.to_string();
            Error::file(path, cause.strip_prefix(&format!("{}: ", path.display())).unwrap_or(&cause))
        })
    }
}

/// The first few of `names`, and how many more there are.
pub(crate) fn abridged(names: &[String]) -> String {
    const SHOWN: usize = 24;
    let more = names.len().checked_sub(SHOWN + 1).map(|more| format!(" and {} more", more + 1)).unwrap_or_default();
    format!("{}{more}", names[..names.len().min(SHOWN)].join(", "))
}
