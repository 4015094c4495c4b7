#![doc = include_str!("../README.md")]

pub mod elementwise;
pub mod matrix;
mod product;
pub mod serial;

pub use product::{COLUMNS, Operand, Put};
pub use {fearless_simd, ndarray};

/// Rows of activations, one per token.
pub type Matrix = ndarray::Array2<f32>;

/// How exactly values are kept or multiplied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Precision {
    /// As given.
    Exact,
    /// In bfloat16, at half the size.
    Half,
}
