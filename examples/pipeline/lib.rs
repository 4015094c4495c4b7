//! Turns a language model into the best MLX checkpoint that fits a given number of bytes, and measures how far that is
//! from its source. The `quantloom` command is a thin shell around this library.
//!
//! ```
//! use quantloom::{Head, Recipe, Runtime, Source, Target, convert};
//! let runtime = Runtime::default();
//! let source = Source::open("fixtures/qwen35moe/gguf/tiny-qwen35moe-Q8_0-00001-of-00003.gguf", &Head::Keep, &runtime)?;
//! let recipe = Recipe { imatrix: Some("fixtures/qwen35moe/imatrix.gguf".into()), ..Recipe::new(Target::Size(3_500_000)) };
//! let folder = tempfile::tempdir()?;
//! let built = convert(&source, &recipe, &folder.path().join("out"), false, &runtime)?;
//! assert!((3_465_000..=3_500_000).contains(&built.plan.bytes));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Stages
//!
//! There is a module for each stage, and each uses only those before it. Arithmetic and file formats are in the crates
//! that are re-exported here, such as [`affine`] and [`checkpoint`].
//!
//! | Module | Takes | Gives |
//! |---|---|---|
//! | [`source`] | files, a hub id, or your own storage | a [`Source`] |
//! | [`mod@score`] | a source, builds of it, and a [`Trial`] | their KL and more |
//! | [`mod@calibrate`] | a source and a [`Corpus`] | a [`Calibration`], or an imatrix |
//! | [`mod@plan`] | a source and a [`Recipe`] | a format for each tensor |
//! | [`mod@convert`] | the same | packed tensors, in a [`Sink`] |
//! | [`publish`] | the same | a folder with a manifest and a card |
//!
//! # In another tool
//!
//! | To | Use |
//! |---|---|
//! | supply weights from memory or your own storage | [`Source::from_store`] |
//! | receive the tensors with no folder in between | [`convert_into`] and a [`Sink`] |
//! | follow or cancel a job | a [`Progress`] in the [`Runtime`] |
//! | resume after a cancellation or a kill | the same call again, of a job that [saves](Runtime::save_every) |
//! | tell failures apart | [`Error::kind`] |
//! | choose the threads | rayon's current pool. The bytes are the same at any count |
//!
//! The repository's `examples/embed` is a small program that does this without any of the features below.
//!
//! # Features
//!
//! All are on by default. With `default-features = false`, none of them is compiled.
//!
//! | Feature | Adds | Without it |
//! |---|---|---|
//! | `cli` | the command, and all of the below | |
//! | `hub` | `Hub` and `verify_remote` | sources are local |
//! | `plots` | the `plots` module | model cards have no pictures |
//! | `templates` | chat templates | chats are refused, and those in the built-in text are read as prose |

mod error;
mod machine;
mod printable;
mod progress;
mod runtime;
mod stored;

pub mod calibrate;
pub mod convert;
pub mod plan;
pub mod publish;
pub mod score;
pub mod source;

pub use error::{Error, ErrorKind, Result};
pub use printable::printable;
pub use progress::{Event, Progress, Stage};
pub use runtime::Runtime;
pub use stored::Tool;
pub use {
    quantloom_affine as affine, quantloom_alloc as alloc, quantloom_arch as arch, quantloom_checkpoint as checkpoint,
    quantloom_forward as forward, quantloom_gguf as gguf, quantloom_imatrix as imatrix, quantloom_metrics as metrics,
    quantloom_mtp as mtp, quantloom_text as text,
};

#[cfg(doctest)]
#[doc = include_str!("../../docs/embedding.md")]
struct EmbeddingGuide;

// What nearly every program needs.
#[cfg(feature = "plots")]
pub use self::publish::plots;
#[cfg(feature = "hub")]
pub use self::source::Hub;
pub use self::{
    calibrate::{Calibration, Corpus, calibrate},
    convert::{Sink, convert_into},
    plan::{Recipe, Target, plan},
    publish::{convert, convert_calibrated},
    score::{Trial, score},
    source::{Head, Source, Text},
};
// The first release had every name here, and programs that use them keep working.
#[doc(hidden)]
pub use self::{
    arch::MemoryEstimate,
    calibrate::{Calibrated, CalibrationText, Statistics},
    convert::Converted,
    plan::{
        Cost, CostTable, FrontierPoint, Method, Metric, Overruled, Plan, PlanReport, Planned, PlannedTensor, Tuning,
        Unit, load_policy, policy_names,
    },
    publish::{Grafted, Inspection, Manifest, TypeCount, Verification, graft, inspect, update_card, verify},
    score::{
        CandidateReport, CaseReport, Measured, Pair, Receipt, ReceiptCase, ScoreOptions, ScoreReport, TrialCase,
        load_suite,
    },
    source::{Licence, Origin},
};
#[cfg(feature = "hub")]
#[doc(hidden)]
pub use self::{publish::verify_remote, source::Repository};
