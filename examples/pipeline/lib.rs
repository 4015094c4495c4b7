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
mod card;
mod chat;
mod companions;
mod compensate;
mod constraints;
mod container;
mod convert;
mod corpus;
mod costs;
#[cfg(feature = "hub")]
mod download;
mod drafts;
mod error;
mod footprint;
mod gradients;
mod graft;
#[cfg(feature = "hub")]
mod hub;
mod identity;
mod inspect;
mod licence;
mod machine;
mod manifest;
mod origin;
mod output;
mod plan;
mod planning;
pub mod plots;
mod probe;
mod receipt;
mod recipe;
mod reference;
mod report;
mod runtime;
mod score;
mod source;
mod statistics;
mod stored;
mod sweeps;
mod text;
mod trial;
mod tuning;
mod verify;

pub use calibrate::{Calibrated, Calibration, calibrate};
pub use card::update_card;
pub use constraints::{load_policy, policy_names};
pub use convert::{Converted, convert, convert_calibrated};
pub use corpus::Corpus;
pub use costs::{Cost, CostTable, Unit};
pub use error::{Error, Result};
pub use footprint::MemoryEstimate;
pub use graft::{Grafted, graft};
#[cfg(feature = "hub")]
pub use hub::{Hub, Repository};
pub use inspect::{Inspection, TypeCount, inspect};
pub use licence::Licence;
pub use manifest::{Allocation, CalibrationText, Manifest, Tool};
pub use origin::Origin;
pub use plan::Plan;
pub use planning::{Planned, plan};
pub use receipt::{Measured, Receipt, ReceiptCase};
pub use recipe::{Method, Metric, Recipe, Target};
pub use report::{FrontierPoint, Overruled, PlanReport, PlannedTensor};
pub use runtime::{Progress, Runtime};
pub use score::{CandidateReport, CaseReport, Pair, ScoreOptions, ScoreReport, score};
pub use source::{Head, Source};
pub use statistics::Statistics;
pub use text::Text;
pub use trial::{Trial, TrialCase, load_suite};
pub use tuning::Tuning;
#[cfg(feature = "hub")]
pub use verify::verify_remote;
pub use verify::{Verification, verify};
pub use {
    quantloom_affine as affine, quantloom_alloc as alloc, quantloom_arch as arch, quantloom_checkpoint as checkpoint,
    quantloom_forward as forward, quantloom_gguf as gguf, quantloom_imatrix as imatrix, quantloom_metrics as metrics,
    quantloom_mtp as mtp,
};
