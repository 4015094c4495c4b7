#![doc = include_str!("../README.md")]

mod flush;
mod handle;
mod pool;

pub use flush::flush;
pub use handle::Handle;
