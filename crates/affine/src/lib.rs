#![doc = include_str!("../README.md")]

mod compensate;
mod effort;
mod feedback;
mod format;
mod grid;
mod lanes;
mod packed;
mod probe;
mod rounding;
mod search;

pub use compensate::{Compensator, OutputMetric};
pub use effort::Effort;
pub use format::{Dtype, Format};
pub use ndarray;
pub use packed::Packed;
pub use probe::Probe;
pub use rounding::{Fit, FitStatistics, Rounding, fit, stock};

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
