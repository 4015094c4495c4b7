//! The reference composition of the quantloom crates: open a model, calibrate, plan, convert and score.
//!
//! The `quantloom` command is a thin shell around these functions. All of them work on rayon's current thread pool,
//! and give the same bytes at any thread count.
//!
//! ```
//! use quantloom::{Head, Recipe, Runtime, Source, Target, convert};
//! let (runtime, scratch) = (Runtime::default(), tempfile::tempdir()?);
//! let source = Source::open("fixtures/qwen35moe/gguf/tiny-qwen35moe-Q8_0-00001-of-00003.gguf", &Head::Keep, &runtime)?;
//! let recipe = Recipe { imatrix: Some("fixtures/qwen35moe/imatrix.gguf".into()), ..Recipe::new(Target::Size(3_500_000)) };
//! let built = convert(&source, &recipe, &scratch.path().join("out"), false, &runtime)?;
//! assert!((3_465_000..=3_500_000).contains(&built.plan.bytes));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
mod calibrate;
mod chat;
mod companions;
mod compensate;
mod constraints;
mod container;
mod convert;
mod corpus;
mod costs;
mod drafts;
mod error;
mod gradients;
mod graft;
mod inspect;
mod output;
mod plan;
mod planning;
mod recipe;
mod reference;
mod runtime;
mod score;
mod source;
mod statistics;
mod text;
mod trial;

pub use calibrate::{Calibrated, Calibration, calibrate};
pub use constraints::{load_policy, policy_names};
pub use convert::{Converted, convert, convert_calibrated};
pub use corpus::Corpus;
pub use costs::{Cost, CostTable, Unit};
pub use error::{Error, Result};
pub use graft::{Grafted, graft};
pub use inspect::{Inspection, TypeCount, inspect};
pub use plan::Plan;
pub use planning::{FrontierPoint, Overruled, PlanReport, Planned, PlannedTensor, plan};
pub use recipe::{Method, Metric, Recipe, Target, Tuning};
pub use runtime::{Progress, Runtime};
pub use score::{CandidateReport, CaseReport, Pair, ScoreOptions, ScoreReport, score};
pub use source::{Head, Source};
pub use statistics::Statistics;
pub use text::Text;
pub use trial::{Trial, TrialCase, load_suite};
pub use {
    quantloom_affine as affine, quantloom_alloc as alloc, quantloom_arch as arch, quantloom_checkpoint as checkpoint,
    quantloom_forward as forward, quantloom_gguf as gguf, quantloom_imatrix as imatrix, quantloom_metrics as metrics,
    quantloom_mtp as mtp,
};
