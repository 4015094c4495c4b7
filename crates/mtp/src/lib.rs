//! The multi-token prediction (MTP) head of an MLX checkpoint: finding it, planning and checking its graft, and
//! choosing how many tokens to draft.
//!
//! ```
//! use quantloom_mtp::{Cycle, Module, PREFIX, advise, declared_layers, graft_config};
//! let mut config = serde_json::json!({"text_config": {}});
//! graft_config(&mut config, &[Module { path: format!("{PREFIX}fc"), bits: 4, group: 64 }]);
//! assert_eq!(declared_layers(&config), 1);
//!
//! let advice = advise(&[0.674], &[Cycle::exact(47.7), Cycle::exact(31.8)])?;
//! assert_eq!((advice.depth, advice.depths[1].tokens_per_second.round()), (1, 53.0));
//! # Ok::<(), quantloom_mtp::Error>(())
//! ```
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
