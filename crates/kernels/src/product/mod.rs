//! Matrix products. The right-hand side is prepared once, as an [`Operand`], and then meets any number of tokens.

#[cfg(any(test, target_os = "macos"))]
mod blas;
#[cfg(not(target_os = "macos"))]
mod layout;
#[cfg(all(target_arch = "x86_64", not(target_os = "macos")))]
mod pairs;
#[cfg(not(target_os = "macos"))]
mod panels;
#[cfg(not(target_os = "macos"))]
mod step;
#[cfg(all(test, not(target_os = "macos")))]
mod tests;
#[cfg(not(target_os = "macos"))]
mod tiles;

#[cfg(target_os = "macos")]
pub use blas::Operand;
#[cfg(not(target_os = "macos"))]
pub use panels::Operand;

/// A part of an operand starts at a multiple of this many columns, and is computed in whole multiples of it.
pub const COLUMNS: usize = 64;

/// What becomes of a product.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Put {
    /// It replaces the output, times this factor.
    Scaled(f32),
    /// It is added to the output.
    Added,
}
