//! Tokenizers, chat templates and stop tokens.

mod gguf;
mod stops;

pub use gguf::{TokenizerFiles, tokenizer_from_gguf};
pub use stops::{generation_config_from_gguf, stop_tokens};
