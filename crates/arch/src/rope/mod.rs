//! Rotary position embeddings.

pub(crate) mod config;
mod frequencies;
pub(crate) mod gguf;

pub use frequencies::Rope;
