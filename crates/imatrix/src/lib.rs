#![doc = include_str!("../README.md")]

mod drift;
mod exchange;
mod hessian;
mod importance;
mod legacy;
mod predict;
mod pricing;
mod sensitivity;
mod tokens;

pub use drift::{Ridge, StreamError, clip_rows};
pub use exchange::{Array, Arrays, entry_name};
pub use hessian::{Hessian, PanelHessian};
pub use importance::Importance;
pub use legacy::parse_legacy;
pub use ndarray;
pub use predict::{sample_rows, typical_energy, weighted_squares};
pub use pricing::{Measure, Pricing};
pub use sensitivity::{Sensitivity, row_squares};
pub use tokens::{TokenNorms, routed_weights, token_weights, unscaled_token_weights};

/// Why statistics could not be read or combined.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An entry is malformed or does not fit.
    #[error("entry {name:?} {cause}")]
    Entry {
        /// The tensor that the entry describes.
        name: String,
        /// What is wrong with it.
        cause: String,
    },
    /// The bytes are not a legacy imatrix.
    #[error("this is neither a GGUF nor a legacy imatrix: {0}")]
    Legacy(&'static str),
}

impl Error {
    fn entry(name: &str, cause: impl Into<String>) -> Self {
        Self::Entry { name: name.to_owned(), cause: cause.into() }
    }
}
