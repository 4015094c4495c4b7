#![doc = include_str!("../README.md")]

mod architecture;
mod architectures;
mod batch;
mod bind;
mod builder;
mod config;
mod core;
mod cores;
mod custom_code;
mod describe;
mod fields;
mod footprint;
mod graph;
mod model;
mod rope;
mod settings;
mod store;
mod tensor;
mod tokenizer;
mod weights;

pub use self::core::{Carry, Core, Load, Pass};
pub use batch::{Batch, Segment};
pub use bind::Bound;
pub use config::{config_from_gguf, ignored_gguf_keys, mlx_config, module_quantization, set_quantization};
pub use cores::attention::Attention;
pub use cores::delta::Delta;
pub use cores::swiglu::Swiglu;
pub use footprint::MemoryEstimate;
pub use graph::{Block, Branch, Gate, MtpHead, Router, Scoring};
pub use model::Model;
pub use rope::Rope;
pub use serde_json;
pub use store::{Naming, Store};
pub use tensor::{Role, Tensor, TensorId};
pub use tokenizer::*;
pub use weights::{InMemory, Weights};

/// An error of any kind from a [`Store`].
pub type StoreError = Box<dyn std::error::Error + Send + Sync>;

/// Why a model could not be described or read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The architecture is not one that this crate knows.
    #[error("architecture {found:?} is not supported; these are: {supported}")]
    Architecture {
        /// The name in the config or metadata.
        found: String,
        /// The known names.
        supported: String,
    },
    /// A config field or metadata key is missing or wrong.
    #[error("field {field:?} {cause}")]
    Field {
        /// The field or key.
        field: String,
        /// What is wrong with it.
        cause: String,
    },
    /// A field is sound, but asks for something that this crate or MLX lacks.
    #[error("field {field:?} {cause}")]
    Unsupported {
        /// The field or key.
        field: String,
        /// What it asks for.
        cause: String,
    },
    /// A tensor is missing, unknown, of the wrong shape, or not finite.
    #[error("tensor {name:?} {cause}")]
    Tensor {
        /// The name in the source.
        name: String,
        /// What is wrong with it.
        cause: String,
    },
    /// A core cannot run this model or this batch.
    #[error("{0}")]
    Unrunnable(String),
    /// The store failed.
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl Error {
    fn field(field: &str, cause: impl Into<String>) -> Self {
        Self::Field { field: field.to_owned(), cause: cause.into() }
    }

    fn tensor(name: &str, cause: impl Into<String>) -> Self {
        Self::Tensor { name: name.to_owned(), cause: cause.into() }
    }
}
