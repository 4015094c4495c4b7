//! config.json: from GGUF metadata, and in the form that MLX loaders read.

mod gguf;
mod mlx;
mod quantization;

pub use gguf::{config_from_gguf, ignored_gguf_keys};
pub use mlx::mlx_config;
pub use quantization::{module_quantization, set_quantization};
