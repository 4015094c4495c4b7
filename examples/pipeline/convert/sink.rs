use std::io;

use crate::checkpoint::Spec;

/// Receives a build from [`convert_into`](crate::convert_into), as the bytes that its files would hold.
///
/// A quantized module comes as three tensors: `MODULE.weight`, `.scales` and `.biases`. If a job fails, what the sink
/// has received is no build. An error of the sink's comes back as [`Error::Sink`](crate::Error::Sink).
pub trait Sink: Sync {
    /// Announces every tensor, before any is written.
    ///
    /// # Errors
    /// Whatever should end the job.
    fn begin(&self, tensors: &[Spec]) -> io::Result<()>;

    /// Gives a tensor's little-endian bytes from byte `offset` on. Pieces come from any thread and in any order, and
    /// every byte comes exactly once.
    ///
    /// # Errors
    /// Whatever should end the job.
    fn write(&self, tensor: &str, offset: usize, bytes: &[u8]) -> io::Result<()>;

    /// Gives a file that a loader needs beside the tensors: the tokenizer's files first, even before
    /// [`begin`](Self::begin), and `config.json` last of all. `name` is a relative path, and may have a folder in it.
    ///
    /// # Errors
    /// Whatever should end the job.
    fn file(&self, name: &str, contents: &[u8]) -> io::Result<()>;
}
