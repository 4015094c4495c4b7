//! A chat, before and after its template.

use std::collections::BTreeSet;
use std::fmt;

use serde::Deserialize;
use serde_json::Value;

/// A conversation in OpenAI's layout.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Chat {
    /// Objects with a `role`, and with any `content` and `tool_calls`.
    pub messages: Vec<Value>,
    /// The definitions of the tools that are on offer.
    pub tools: Option<Vec<Value>>,
}

/// A chat as the model reads it.
#[derive(Clone, Debug, PartialEq)]
pub struct Rendered {
    /// What the template wrote.
    pub text: String,
    /// What it left out.
    pub omissions: BTreeSet<Omission>,
}

/// Something in a chat that the model's template has no place for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Omission {
    /// The definitions of tools.
    Tools,
    /// The assistant's calls of tools.
    ToolCalls,
    /// Parts of a message that are not text.
    Media,
}

impl fmt::Display for Omission {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let what = match self {
            Self::Tools => "`tools`",
            Self::ToolCalls => "`tool_calls`",
            Self::Media => "images and other parts that are not text",
        };
        write!(f, "the model's chat template drops {what}")
    }
}
