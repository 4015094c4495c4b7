#![doc = include_str!("../README.md")]

mod compare;
mod gates;
mod scores;
mod statistics;
mod suite;
mod summary;

pub use compare::{Comparison, Position, compare};
pub use gates::{Failure, Gates};
pub use ndarray;
pub use scores::{CalibrationKl, CaseScore, Scores, Selection, select};
pub use statistics::Estimate;
pub use suite::{CalibrationCase, Case, Prompt, Split, Suite, Target};
pub use summary::{Perplexity, Summary};

/// Why there is no figure.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A logit is NaN or infinite.
    #[error("the {0} gives logits that are not finite")]
    NotFinite(&'static str),
    /// The inputs do not fit each other, or there are none.
    #[error("{0}")]
    Shape(String),
    /// A suite is malformed.
    #[error("{0}")]
    Suite(String),
}
