//! The kinds of core. Each file has its kind's settings, the tensors that it adds to a model, both of its passes and
//! its memory. `swiglu.rs` is the shortest.

pub(crate) mod attention;
pub(crate) mod delta;
mod heads;
mod recurrence;
pub(crate) mod swiglu;
