#![doc = include_str!("../README.md")]

mod backward;
mod block;
mod gates;
mod head;
mod inference;
mod linear;
mod memory;
mod observer;
mod route;
mod runner;
mod spill;
mod tape;
mod traversal;

pub use head::HeadBand;
pub use linear::product;
pub use memory::working_bytes;
pub use ndarray;
pub use observer::{Observer, Site};
pub use quantloom_arch::{Batch, Carry, Segment};
pub use quantloom_kernels::{Matrix, Precision};
pub use route::Route;
pub use runner::Runner;
pub use tape::{Tape, TapeIndex};
pub use traversal::{Stop, Traversal, Visitor};

/// Why a model could not be run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The weights could not be read.
    #[error(transparent)]
    Weights(quantloom_arch::Error),
    /// A token id is outside the vocabulary.
    #[error("token {token} is outside the vocabulary of {vocabulary}")]
    Token {
        /// The id.
        token: u32,
        /// The vocabulary's size.
        vocabulary: usize,
    },
    /// The model overflowed or produced NaN.
    #[error("the activations are not finite after the block of {0}")]
    NotFinite(String),
    /// An activation passed the limit that [`Runner::within`] set.
    #[error(
        "activations reach {peak:.0} at tensor {tensor:?}, and float16 ends at {limit}, so MLX would give NaN; \
         this model needs bf16"
    )]
    Overflow {
        /// The tensor that reads or writes it.
        tensor: String,
        /// Its size.
        peak: f32,
        /// The limit.
        limit: f32,
    },
    /// The model or the batch needs something that this crate does not do.
    #[error("{0}")]
    Unsupported(String),
    /// A [`Tape`] could not use its file.
    #[error("cannot spill activations to {}: {source}", path.display())]
    Spill {
        /// The file, or its folder if it has no name.
        path: std::path::PathBuf,
        /// The failure.
        source: std::io::Error,
    },
}

impl From<quantloom_arch::Error> for Error {
    fn from(error: quantloom_arch::Error) -> Self {
        match error {
            quantloom_arch::Error::Unrunnable(cause) => Self::Unsupported(cause),
            other => Self::Weights(other),
        }
    }
}
