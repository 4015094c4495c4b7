#![doc = include_str!("../README.md")]

mod acceptance;
mod check;
mod depth;
mod graft;

pub use acceptance::{Acceptance, AcceptanceCounter};
pub use check::{Stored, check};
pub use depth::{Advice, Cycle, Depth, advise};
pub use graft::{
    DEFAULT_BITS, Module, PREFIX, SHARD, declared_layers, graft_config, is_head_tensor, module_bits, remove_from_config,
};

/// Why draft depths could not be compared.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);
