//! Chats, and how they get through a template whole.

mod forms;
mod layouts;
mod messages;
mod renderer;

pub(crate) use layouts::{FIELDS, Record, TELLING_FIELDS, is_message_key};
pub use messages::{Chat, Omission, Rendered};
pub(crate) use renderer::Renderer;
