//! One pass over a text of any size and layout, in memory that depends only on the tokens wanted.

mod bounded;
mod decode;
mod layout;
mod reader;
mod records;
mod sample;
mod shorten;

pub use decode::Consumed;
pub use reader::{Excerpt, Reader};
pub use sample::Coverage;
