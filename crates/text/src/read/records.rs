//! Walks JSON records, and renders those that a sample wants.

use std::collections::BTreeSet;
use std::fmt;
use std::io::{self, BufReader, Read};

use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, SeqAccess, Visitor};
use serde_json::Value;

use super::bounded::Meter;
use super::sample::Sample;
use crate::chat::{Omission, Record};
use crate::{Error, Result, Tokenizer};

pub(super) struct Records<'a> {
    tokenizer: &'a Tokenizer,
    sample: &'a mut Sample,
    budget: usize,
    pub omissions: BTreeSet<Omission>,
    /// The number of the array's item that is being read.
    item: usize,
}

impl<'a> Records<'a> {
    pub fn new(tokenizer: &'a Tokenizer, sample: &'a mut Sample, budget: usize) -> Self {
        Self { tokenizer, sample, budget, omissions: BTreeSet::new(), item: 0 }
    }

    /// Reads one JSON value after another. Each is a record, or if `in_arrays` an array of them.
    pub fn read(&mut self, json: impl Read, in_arrays: bool) -> Result<()> {
        let mut parser = serde_json::Deserializer::from_reader(BufReader::new(json));
        while !self.sample.is_complete() {
            // This fails where the next value starts, and leaves it unread.
            let line = match parser.end() {
                Ok(()) => break,
                Err(error) if error.is_io() => return Err(unread(error)),
                Err(error) => error.line(),
            };
            let result = if in_arrays { parser.deserialize_seq(&mut *self) } else { self.deserialize(&mut parser) };
            match result {
                Err(error) if error.is_io() => return Err(unread(error)),
                Err(_) if self.sample.is_complete() => break,
                Err(error) if in_arrays => return Err(Error::Input(format!("record {}: {error}", self.item))),
                Err(error) => return Err(Error::Input(format!("line {line}: {error}"))),
                Ok(()) => {}
            }
        }
        Ok(())
    }

    fn text_of(&mut self, record: Value) -> Result<String> {
        match Record::new(record).map_err(Error::Input)? {
            Record::Text(text) => Ok(text + "\n\n"),
            Record::Chat(chat) => {
                let rendered = self.tokenizer.render(&chat, false)?;
                self.omissions.extend(rendered.omissions);
                Ok(rendered.text)
            }
        }
    }
}

/// The error that the parser's source gave it.
fn unread(error: serde_json::Error) -> Error {
    io::Error::from(error).downcast().unwrap_or_else(Error::Io)
}

/// One record.
impl<'de> DeserializeSeed<'de> for &mut Records<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<(), D::Error> {
        if self.sample.wants_next() {
            let record = Meter::new(self.budget).record().deserialize(from)?;
            let text = self.text_of(record).map_err(de::Error::custom)?;
            self.sample.offer(text);
        } else {
            from.deserialize_ignored_any(IgnoredAny)?;
            self.sample.skip();
        }
        Ok(())
    }
}

/// An array of records.
impl<'de> Visitor<'de> for &mut Records<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an array of records")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut from: A) -> Result<(), A::Error> {
        // The parser takes an early end for an error, which `read` passes over.
        while !self.sample.is_complete() {
            self.item += 1;
            if from.next_element_seed(&mut *self)?.is_none() {
                break;
            }
        }
        Ok(())
    }
}
