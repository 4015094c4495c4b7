//! How far builds are from their source: [`score`] runs them on a [`Trial`], and a [`Receipt`] records that.

mod compare;
mod drafts;
mod job;
mod receipt;
mod reference;
mod report;
mod trial;

pub(crate) use compare::{BATCH_ROWS, kl_of_build};
pub use job::{ScoreOptions, score};
pub use receipt::{Measured, Receipt, ReceiptCase};
pub use report::{CandidateReport, CaseReport, Pair, ScoreReport};
pub use trial::{Trial, TrialCase, load_suite};
pub(crate) use trial::{is_built_in_suite, open_text, parse_suite, tokens_sha256};
