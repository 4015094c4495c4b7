//! Builds as folders that can be shared: [`convert`] makes one with a [`Manifest`] and a model card, and the rest
//! changes, checks or describes one.

mod build;
mod card;
mod graft;
mod inspect;
mod manifest;
#[cfg(feature = "plots")]
pub mod plots;
mod verify;

pub use build::{convert, convert_calibrated};
pub use card::update_card;
pub use graft::{Grafted, graft};
pub use inspect::{Inspection, TypeCount, inspect};
pub use manifest::{Allocation, Manifest};
#[cfg(feature = "hub")]
pub use verify::verify_remote;
pub use verify::{Verification, verify};
