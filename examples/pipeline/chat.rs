//! Chats are rendered by `quantloom-text`.

#[allow(unused_imports, reason = "this module and that re-export go together")]
use crate::companions::special_token;
