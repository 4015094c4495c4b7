//! Tokenizers, chat templates and stop tokens.
//!
//! `folder` reads them as transformers does and `gguf` as llama.cpp does. Both make a [`Tokenization`].

mod added;
mod classes;
mod definition;
mod folder;
mod gguf;
mod raw;
mod steps;
mod stops;
mod templates;
mod tokenization;

pub use gguf::{TokenizerFiles, generation_config_from_gguf, tokenizer_from_gguf};
pub use stops::stop_tokens;
pub use tokenization::{Tokenization, TokenizerError, special_token};
