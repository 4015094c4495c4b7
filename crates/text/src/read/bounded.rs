//! Parses one record into bounded memory: fields that no layout reads are skipped, and very long lists end early.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use crate::chat::{FIELDS, TELLING_FIELDS};

/// What any value counts for, beside its text.
const VALUE_BYTES: usize = 16;
/// The most that a record may take after all shortening, in budgets.
const MAX_BUDGETS: usize = 8;

/// Counts what a record has taken so far.
pub(super) struct Meter {
    budget: usize,
    of_field: usize,
    of_record: usize,
}

impl Meter {
    /// The lists in each field of the record end once the field has taken `budget` bytes.
    pub fn new(budget: usize) -> Self {
        Self { budget, of_field: 0, of_record: 0 }
    }

    pub fn record(&mut self) -> Bounded<'_> {
        Bounded { meter: self, is_record: true }
    }

    fn inner(&mut self) -> Bounded<'_> {
        Bounded { meter: self, is_record: false }
    }

    fn count<E: de::Error>(&mut self, bytes: usize) -> Result<(), E> {
        self.of_field += bytes;
        self.of_record += bytes;
        let limit = self.budget.saturating_mul(MAX_BUDGETS);
        if self.of_record > limit {
            return Err(E::custom(format!("its fields pass the limit of {} MiB for one record", limit >> 20)));
        }
        Ok(())
    }
}

pub(super) struct Bounded<'a> {
    meter: &'a mut Meter,
    is_record: bool,
}

impl<'de> DeserializeSeed<'de> for Bounded<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<Value, D::Error> {
        self.meter.count(VALUE_BYTES)?;
        from.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Bounded<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Value, E> {
        Ok(flag.into())
    }

    fn visit_i64<E>(self, number: i64) -> Result<Value, E> {
        Ok(number.into())
    }

    fn visit_u64<E>(self, number: u64) -> Result<Value, E> {
        Ok(number.into())
    }

    fn visit_f64<E>(self, number: f64) -> Result<Value, E> {
        Ok(number.into())
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Value, E> {
        self.meter.count(text.len())?;
        Ok(text.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut from: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = from.next_element_seed(self.meter.inner())? {
            items.push(item);
            if self.meter.of_field > self.meter.budget {
                IgnoredAny.visit_seq(from)?;
                break;
            }
        }
        Ok(items.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut from: A) -> Result<Value, A::Error> {
        let mut fields = Map::new();
        while let Some(key) = from.next_key::<String>()? {
            if self.is_record {
                if !TELLING_FIELDS.iter().chain(&FIELDS).any(|&known| known == key) {
                    from.next_value::<IgnoredAny>()?;
                    continue;
                }
                self.meter.of_field = 0;
            }
            self.meter.count(key.len())?;
            fields.insert(key, from.next_value_seed(self.meter.inner())?);
        }
        Ok(fields.into())
    }
}
