//! Why a job failed, as a message for people and as a kind for programs.

use std::any::Any;
use std::io;
use std::path::{Path, PathBuf};

use bytesize::ByteSize;

use crate::{alloc, arch, checkpoint, forward, gguf, metrics, text};

/// The result of a pipeline step.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a step failed. Each message names the file, the tensor or field, and the cause. To decide what to do about
/// one, ask for its [`kind`](Self::kind).
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file or folder is missing, malformed, or does not fit the job, or the file system failed.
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
    /// A model is sound, but has something that this release or MLX lacks.
    #[error("{}: {cause}", path.display())]
    Unsupported {
        /// The model, or its file that says so.
        path: PathBuf,
        /// What it has.
        cause: String,
    },
    /// A job needs more memory than [`Runtime::max_memory`](crate::Runtime::max_memory).
    #[error("{job} needs {} MiB of memory, but the limit (--max-memory) is {}", needed.div_ceil(1 << 20), ByteSize(*limit))]
    OutOfMemory {
        /// What was to be done.
        job: String,
        /// The bytes that it needs.
        needed: u64,
        /// The limit.
        limit: u64,
    },
    /// The hub could not serve a model.
    #[cfg(feature = "hub")]
    #[error(transparent)]
    Hub(quantloom_hub::Error),
    /// A [`Sink`](crate::Sink) returned this.
    #[error("the sink failed: {0}")]
    Sink(#[source] io::Error),
    /// [`Progress::is_cancelled`](crate::Progress::is_cancelled) said so.
    #[error("the job was cancelled")]
    Cancelled,
}

/// What kind of failure an [`Error`] is, and so what could help.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// An input is missing, malformed or changed, or the settings cannot be met. The same call will fail again.
    BadInput,
    /// The model is sound, but has something that this release or MLX lacks.
    UnsupportedModel,
    /// The job needs a higher memory limit, and [`Error::OutOfMemory`] says how high. Or a file system, a store or a
    /// sink is out of memory.
    OutOfMemory,
    /// A disk is full, or would be. With more room, the same call goes on.
    OutOfDisk,
    /// The hub could not be reached, or kept failing. The same call may work later.
    Network,
    /// The caller cancelled the job.
    Cancelled,
    /// Anything else that a file system, a store or a sink reports, such as a lack of permission.
    Io,
}

impl ErrorKind {
    fn of_io(kind: io::ErrorKind) -> Self {
        use io::ErrorKind::*;
        match kind {
            StorageFull | QuotaExceeded | FileTooLarge => Self::OutOfDisk,
            OutOfMemory => Self::OutOfMemory,
            NotFound | NotADirectory | IsADirectory | InvalidData | InvalidInput | UnexpectedEof => Self::BadInput,
            _ => Self::Io,
        }
    }

    fn of_file(io_kind: Option<io::ErrorKind>) -> Self {
        io_kind.map_or(Self::BadInput, Self::of_io)
    }

    fn of_weights(error: &arch::Error) -> Self {
        match error {
            arch::Error::Architecture { .. } | arch::Error::Unsupported { .. } | arch::Error::Unrunnable(_) => {
                Self::UnsupportedModel
            }
            arch::Error::Store(cause) if let Some(ours) = cause.downcast_ref::<checkpoint::Error>() => {
                Self::of_file(ours.io_kind)
            }
            arch::Error::Store(cause) if let Some(ours) = cause.downcast_ref::<gguf::Error>() => {
                Self::of_file(ours.io_kind)
            }
            arch::Error::Store(cause) => {
                cause.downcast_ref().map_or(Self::Io, |error: &io::Error| Self::of_io(error.kind()))
            }
            _ => Self::BadInput,
        }
    }

    #[cfg(feature = "hub")]
    fn of_hub(error: &quantloom_hub::Error) -> Self {
        match error.kind() {
            quantloom_hub::ErrorKind::Network => Self::Network,
            quantloom_hub::ErrorKind::Cancelled => Self::Cancelled,
            quantloom_hub::ErrorKind::Io(kind) => Self::of_io(kind),
            _ => Self::BadInput,
        }
    }
}

impl Error {
    /// What kind of failure this is.
    ///
    /// A [`Sink`](crate::Sink) or a [`Store`](arch::Store) chooses the kind by returning an [`io::Error`]:
    /// `StorageFull` gives [`ErrorKind::OutOfDisk`], and `OutOfMemory` gives [`ErrorKind::OutOfMemory`]. From a store,
    /// `NotFound` and `InvalidData` give [`ErrorKind::BadInput`]. Their network failures are [`ErrorKind::Io`], as are
    /// errors of your own types.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::File(error) => ErrorKind::of_file(error.io_kind),
            Self::Weights(error) | Self::Forward(forward::Error::Weights(error)) => ErrorKind::of_weights(error),
            Self::Forward(forward::Error::Spill { source, .. }) | Self::Sink(source) => {
                match ErrorKind::of_io(source.kind()) {
                    ErrorKind::BadInput => ErrorKind::Io,
                    kind => kind,
                }
            }
            Self::Forward(forward::Error::Unsupported(_)) | Self::Unsupported { .. } => ErrorKind::UnsupportedModel,
            Self::Forward(_) | Self::Allocation(_) | Self::Metrics(_) | Self::Refused(_) => ErrorKind::BadInput,
            Self::OutOfMemory { .. } => ErrorKind::OutOfMemory,
            #[cfg(feature = "hub")]
            Self::Hub(error) => ErrorKind::of_hub(error),
            Self::Cancelled => ErrorKind::Cancelled,
        }
    }

    pub(crate) fn file(path: &Path, cause: impl ToString) -> Self {
        checkpoint::Error::new(path, cause).into()
    }

    pub(crate) fn unsupported(path: &Path, cause: impl ToString) -> Self {
        Self::Unsupported { path: path.to_owned(), cause: cause.to_string() }
    }

    /// The same failure, with the file named where it is the file's fault.
    pub(crate) fn at(self, path: &Path) -> Self {
        let message = self.to_string();
        let cause = message.strip_prefix(&format!("{}: ", path.display())).unwrap_or(&message);
        match self.kind() {
            ErrorKind::BadInput => Self::file(path, cause),
            ErrorKind::UnsupportedModel => Self::unsupported(path, cause),
            _ => self,
        }
    }
}

impl From<gguf::Error> for Error {
    fn from(error: gguf::Error) -> Self {
        let mut ours = checkpoint::Error::new(&error.path, error.cause);
        ours.io_kind = error.io_kind;
        ours.into()
    }
}

/// Names the file in an error that does not, and keeps its kind.
pub(crate) trait At<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T, E: ToString + Any> At<T> for Result<T, E> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|cause| {
            let message = cause.to_string();
            typed(Box::new(cause), path).unwrap_or_else(|| Error::Refused(message).at(path))
        })
    }
}

/// The error about `path`, if `cause` is of a type that has a kind.
fn typed(cause: Box<dyn Any>, path: &Path) -> Option<Error> {
    if let Some(error) = cause.downcast_ref::<io::Error>() {
        return Some(checkpoint::Error::io(path, error).into());
    }
    if let Some(text::Error::Io(error)) = cause.downcast_ref() {
        return Some(checkpoint::Error::io(path, error).into());
    }
    let ours = cause.downcast::<Error>().map(|error| *error);
    let ours = ours.or_else(|cause| cause.downcast::<arch::Error>().map(|error| Error::from(*error)));
    let ours = ours.or_else(|cause| cause.downcast::<forward::Error>().map(|error| Error::from(*error)));
    ours.ok().map(|error| error.at(path))
}

/// The first few of `names`, and how many more there are.
pub(crate) fn abridged(names: &[String]) -> String {
    const SHOWN: usize = 24;
    match names.split_at_checked(SHOWN) {
        Some((shown, rest @ [_, ..])) => format!("{} and {} more", shown.join(", "), rest.len()),
        _ => names.join(", "),
    }
}
