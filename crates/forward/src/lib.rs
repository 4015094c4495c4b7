//! Runs a [`quantloom_arch::Model`] in f32, one block at a time, forward and backward.
//!
//! Weights are read a band of rows at a time as they are needed, and experts only if a token is routed to them, so
//! memory follows the [`Batch`] and not the model. Between blocks, states wait on a [`Tape`]. An [`Observer`] sees
//! each projection's inputs and gradients. Results do not depend on the thread count.
//!
//! ```
//! use std::ops::Range;
//! use quantloom_arch::{Model, Weights};
//! use quantloom_forward::{Batch, Runner, Tape};
//!
//! struct Waves(Model);
//! impl Weights for Waves {
//!     fn model(&self) -> &Model { &self.0 }
//!     fn read_rows(&self, id: usize, rows: Range<usize>, out: &mut [f32]) -> Result<(), quantloom_arch::Error> {
//!         let first = id + rows.start * self.0[id].columns();
//!         (first..).zip(out).for_each(|(index, value)| *value = (index as f32).sin());
//!         Ok(())
//!     }
//! }
//! let weights = Waves(Model::from_config(&serde_json::json!({
//!     "model_type": "llama", "num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 64,
//!     "num_attention_heads": 4, "vocab_size": 50, "rms_norm_eps": 1e-5,
//! }))?);
//! let (runner, tape) = (Runner::new(&weights), Tape::in_memory());
//! let batches = Batch::pack(&[vec![3, 1, 4]], 512);
//! runner.run(&batches, &tape, 0, &|| {})?;
//! assert_eq!(runner.logits(tape.get((0, 0))?.view())?.dim(), (3, 50));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
mod attention;
mod backward;
mod batch;
mod delta;
mod head;
mod kernels;
mod linear;
mod memory;
mod mtp;
mod observer;
mod recurrence;
mod routing;
mod runner;
mod spill;
mod tape;

pub use batch::{Batch, Carry, Segment};
pub use head::HeadBand;
pub use memory::working_bytes;
pub use observer::{Observer, Site};
pub use routing::Route;
pub use runner::Runner;
pub use tape::{Precision, Tape, TapeIndex};

/// Rows of activations, one per token.
pub type Matrix = ndarray::Array2<f32>;

/// Why a model could not be run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The weights could not be read.
    #[error(transparent)]
    Weights(#[from] quantloom_arch::Error),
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
