//! What language models are made of: each architecture's tensors, their roles, their names and transforms in GGUF,
//! Hugging Face and MLX, and config and tokenizer files rebuilt from GGUF metadata.
//!
//! A [`Model`] describes a network. [`Bound`] finds its tensors in any [`Store`] and is a [`Weights`], which gives
//! rows in MLX's names, shapes and order whatever the source. This crate opens no files.
//!
//! ```
//! use quantloom_arch::{Model, Role};
//! let config = serde_json::json!({
//!     "model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128,
//!     "num_attention_heads": 4, "vocab_size": 100, "rms_norm_eps": 1e-5, "rope_theta": 1e4,
//!     "tie_word_embeddings": true,
//! });
//! let model = Model::from_config(&config)?;
//! let down = model.tensors().iter().find(|tensor| tensor.role == Role::MlpDown).unwrap();
//! assert_eq!((down.name.as_str(), &down.shape[..]), ("model.layers.0.mlp.down_proj.weight", &[64, 128][..]));
//! # Ok::<(), quantloom_arch::Error>(())
//! ```
mod architectures;
mod bind;
mod builder;
mod config;
mod fields;
mod graph;
mod model;
mod rope;
mod tensor;
mod tokenizer;

pub use bind::{Bound, Naming, Store, Weights};
pub use config::{
    config_from_gguf, generation_config_from_gguf, mlx_config, module_quantization, set_quantization, stop_tokens,
};
pub use graph::{Attention, Block, Branch, Core, Delta, Gate, MtpHead, Router, Scoring};
pub use model::Model;
pub use rope::Rope;
pub use tensor::{Role, Tensor, TensorId};
pub use tokenizer::{TokenizerFiles, tokenizer_from_gguf};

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
    /// A tensor is missing, unknown, of the wrong shape, or not finite.
    #[error("tensor {name:?} {cause}")]
    Tensor {
        /// The name in the source.
        name: String,
        /// What is wrong with it.
        cause: String,
    },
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
