#![doc = include_str!("../README.md")]

mod chat;
mod error;
mod quality;
mod read;
mod repeats;
mod selection;
#[cfg_attr(not(feature = "templates"), path = "template/absent.rs")]
mod template;
mod tokenizer;
mod windows;

pub use chat::{Chat, Omission, Rendered};
pub use error::{Error, Result};
pub use quality::Weakness;
pub use read::{Consumed, Coverage, Excerpt, Reader};
pub use selection::{Request, Selection};
pub use tokenizer::Tokenizer;
pub use windows::{WINDOW, cut, lone_tokens};
