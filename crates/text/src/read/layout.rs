//! Tells from its start what a file holds.

use std::fmt;

use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};

use crate::chat::{TELLING_FIELDS, is_message_key};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Layout {
    Plain,
    /// One JSON record after another, as in JSON Lines.
    Sequence,
    /// The records are the items of a JSON array.
    Array,
    Suite,
}

impl Layout {
    /// `named_json` says that the file's name promises JSON, so that it is never taken for plain text.
    pub fn of(start: &str, named_json: bool) -> Self {
        let start = start.trim_start();
        let first_object = start.trim_start_matches(|c: char| c == '[' || c.is_whitespace());
        let brackets = start[..start.len() - first_object.len()].matches('[').count();
        let keys = keys_of(first_object);
        let has = |wanted: &str| keys.iter().any(|key| key == wanted);
        let is_record = TELLING_FIELDS.into_iter().any(has);
        let is_message = !is_record && keys.iter().any(|key| is_message_key(key)) && (has("content") || has("value"));
        match brackets {
            0 if has("cases") && !is_record && (named_json || has("version")) => Self::Suite,
            _ if !(named_json || is_record || (is_message && brackets > 0)) => Self::Plain,
            0 => Self::Sequence,
            // A list of messages is one chat.
            1 if is_message => Self::Sequence,
            _ => Self::Array,
        }
    }
}

/// The keys of the object that `json` starts with, as far as it goes and is well formed.
fn keys_of(json: &str) -> Vec<String> {
    struct Keys<'a>(&'a mut Vec<String>);
    impl<'de> Visitor<'de> for Keys<'_> {
        type Value = ();

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut from: A) -> Result<(), A::Error> {
            while let Some(key) = from.next_key()? {
                self.0.push(key);
                from.next_value::<IgnoredAny>()?;
            }
            Ok(())
        }
    }
    let mut keys = Vec::new();
    // An error only ends the list.
    _ = serde_json::Deserializer::from_str(json).deserialize_map(Keys(&mut keys));
    keys
}
