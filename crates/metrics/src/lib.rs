//! How far a candidate model's predictions are from a reference's: KL, top-1 agreement, perplexity, paired tests,
//! gates and selection. Logits stream in as bands of the vocabulary, from any runtime, and sums are kept in f64.
//!
//! ```
//! use ndarray::array;
//! use quantloom_metrics::{Comparison, Summary};
//! let (reference, candidate) = (array![[0.0, 1.0, 2.0], [3.0, 0.0, 0.0]], array![[0.0, 2.0, 1.0], [3.0, 0.0, 0.0]]);
//! let mut comparison = Comparison::new(&[Some(2), None]);
//! comparison.add(reference.view(), candidate.view())?;
//! let summary = Summary::of(&[&comparison.finish()?])?;
//! assert_eq!((summary.positions, summary.top1), (2, 0.5));
//! assert!((summary.kl_max - 0.4205).abs() < 1e-4);
//! # Ok::<(), quantloom_metrics::Error>(())
//! ```
mod compare;
mod gates;
mod scores;
mod statistics;
mod suite;
mod summary;

pub use compare::{Comparison, Position};
pub use gates::{Failure, Gates};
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
