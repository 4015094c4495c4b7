use std::fmt::Display;
use std::io;
use std::path::Path;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, as far as a caller would act on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The hub could not be reached, or its answer was damaged. A later run may succeed.
    Network,
    /// The model does not exist, or the caller may not read it. The hub hides which.
    Access,
    /// An id or a setting is malformed, or the repository holds no model that fits the id.
    BadInput,
    /// The cache could not be read or written.
    Io(io::ErrorKind),
    /// The listener said to stop.
    Cancelled,
}

/// Why a model could not be listed or fetched. The message names the repository, file or setting, and the cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    pub(crate) fn network(message: impl Display) -> Self {
        Self::new(ErrorKind::Network, message)
    }

    pub(crate) fn bad_input(message: impl Display) -> Self {
        Self::new(ErrorKind::BadInput, message)
    }

    /// Names what failed, in front of the message.
    pub(crate) fn about(self, subject: impl Display) -> Self {
        Self::new(self.kind, format_args!("{subject}: {self}"))
    }

    pub(crate) fn and(self, more: impl Display) -> Self {
        Self::new(self.kind, format_args!("{self}; {more}"))
    }
}

impl From<quantloom_checkpoint::Error> for Error {
    fn from(error: quantloom_checkpoint::Error) -> Self {
        Self::new(error.io_kind.map_or(ErrorKind::BadInput, ErrorKind::Io), error)
    }
}

/// Names the file in an error from the system.
pub(crate) trait At<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|error| quantloom_checkpoint::Error::io(path, &error).into())
    }
}
