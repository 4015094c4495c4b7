//! MLX's affine quantization formats: their sizes, three ways to round into them, and packing.
//!
//! Each group of 32, 64 or 128 weights along a row is stored as codes of 2 to 8 bits and a 16-bit scale and bias.
//! A weight decodes as `code * scale + bias`.
//!
//! | Rounding | Needs | Chooses |
//! |---|---|---|
//! | [`stock`] | nothing | what `mx.quantize` does, byte for byte |
//! | [`fit`] | column importance, or nothing | each group's scale and bias by weighted least squares |
//! | [`Compensator`] | the input Hessian | codes that cancel each other's errors |
//!
//! ```
//! use ndarray::Array2;
//! use quantloom_affine::{Dtype, Format, fit, stock};
//! let weights = Array2::from_shape_fn((4, 64), |(row, column)| ((row * 64 + column) as f32).sin());
//! let format = Format::new(3, 32)?;
//! let error = |decoded: Array2<f32>| (decoded - &weights).pow2().sum();
//! let fitted = fit(weights.view(), format, Dtype::Bf16, None)?;
//! assert!(error(fitted.decode()) < error(stock(weights.view(), format, Dtype::Bf16)?.decode()));
//! assert_eq!(format.bytes(4 * 64), 128);
//! assert!(Format::new(7, 64).is_err());
//! # Ok::<(), quantloom_affine::Error>(())
//! ```
mod compensate;
mod feedback;
mod format;
mod grid;
mod lanes;
mod packed;
mod rounding;
mod search;

pub use compensate::{Compensator, Effort, OutputMetric};
pub use format::{Dtype, Format};
pub use packed::Packed;
pub use rounding::{Fit, FitStatistics, fit, stock};

/// Why weights could not be rounded or decoded.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// MLX has no such format.
    #[error("MLX has no format of {bits} bits in groups of {group}: bits are 2, 3, 4, 5, 6 or 8, groups 32, 64 or 128")]
    Format {
        /// The bits asked for.
        bits: usize,
        /// The group size asked for.
        group: usize,
    },
    /// The sizes of the arguments do not agree.
    #[error("{0}")]
    Shape(String),
    /// A weight, an importance or a Hessian entry is NaN or infinite.
    #[error("a value is NaN or infinite")]
    NotFinite,
    /// A value does not fit the 16-bit type.
    #[error("a value is too large for {0}")]
    Overflow(Dtype),
}
