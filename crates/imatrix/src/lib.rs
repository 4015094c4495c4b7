//! What a model's activations and gradients say about its weights, and the error that they predict.
//!
//! | Statistics | Come from | Predict |
//! |---|---|---|
//! | [`Importance`] | a forward pass, or llama.cpp's imatrix | the squared error of a projection's outputs |
//! | [`Sensitivity`] | a backward pass from sampled labels | nats of KL at the model's output |
//! | [`Hessian`] | either | how errors in different columns cancel |
//!
//! The first two are exchanged as named [`Array`]s, which are the tensors of an imatrix GGUF.
//!
//! ```
//! use ndarray::array;
//! use quantloom_imatrix::{Importance, weighted_squares};
//! let mut importance = Importance::new(1, 2);
//! importance.add(0, array![[1.0, 0.0], [3.0, 2.0]].view());
//! let columns = importance.mean_squares(0).unwrap();
//! assert_eq!(columns, [5.0, 2.0]);
//! assert_eq!(weighted_squares(array![[0.5, 1.0]].view(), &columns), [3.25]);
//! ```
mod exchange;
mod hessian;
mod importance;
mod legacy;
mod predict;
mod sensitivity;

pub use exchange::{Array, Arrays, entry_name};
pub use hessian::{Hessian, PanelHessian, clip_rows};
pub use importance::Importance;
pub use legacy::parse_legacy;
pub use predict::{sample_rows, typical_energy, weighted_squares};
pub use sensitivity::{Sensitivity, TokenWeights, row_squares};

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
