//! The third sweep: runs the calibration tokens through the build while it is being written, so that each block is
//! rounded for the inputs that it will really get, and can undo some of what the blocks before it did.

mod block;
mod inputs;
mod matrix;
mod stream;
mod sweep;

pub(super) use sweep::{Compensation, Position};
