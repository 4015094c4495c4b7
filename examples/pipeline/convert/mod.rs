//! Turns a source's weights into a build's tensors, by a plan. [`convert_into`] hands them to a [`Sink`], and
//! [`publish`](crate::publish) makes a folder of them.

mod compensate;
mod config;
mod job;
mod rounding;
mod sink;
mod writer;

pub(crate) use config::declare_head;
pub(crate) use job::{Built, Conversion, Destination};
pub use job::{Converted, convert_into};
pub use sink::Sink;
pub(crate) use writer::Writer;
