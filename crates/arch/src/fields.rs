use serde_json::Value;

use crate::Error;

/// No width, count or vocabulary may pass this, which keeps every product of three within 64 bits.
const MAX_SIZE: u64 = 1 << 20;

/// Typed access to a config or to GGUF metadata, with errors that name the field. A null counts as absent.
#[derive(Clone, Copy)]
pub(crate) struct Fields<'a> {
    object: &'a Value,
    prefix: &'a str,
}

impl<'a> Fields<'a> {
    pub fn new(object: &'a Value) -> Self {
        Self { object, prefix: "" }
    }

    pub fn prefixed(object: &'a Value, prefix: &'a str) -> Self {
        Self { object, prefix }
    }

    pub fn get(self, key: &str) -> Option<&'a Value> {
        self.object.get(format!("{}{key}", self.prefix)).filter(|value| !value.is_null())
    }

    pub fn error(self, key: &str, cause: impl Into<String>) -> Error {
        Error::field(&format!("{}{key}", self.prefix), cause)
    }

    /// The field is sound, but asks for what we or MLX lack.
    pub fn unsupported(self, key: &str, cause: impl Into<String>) -> Error {
        Error::Unsupported { field: format!("{}{key}", self.prefix), cause: cause.into() }
    }

    /// Refuses the field as unsupported unless `holds`.
    pub fn support_only_if(self, holds: bool, key: &str, cause: &str) -> Result<(), Error> {
        holds.ok_or_else(|| self.unsupported(key, cause))
    }

    /// Refuses the field as wrong unless `holds`.
    pub fn require(self, holds: bool, key: &str, cause: &str) -> Result<(), Error> {
        if holds { Ok(()) } else { Err(self.error(key, cause)) }
    }

    fn typed<T>(
        self,
        key: &str,
        default: Option<T>,
        kind: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<T, Error> {
        match self.get(key) {
            None => default.ok_or_else(|| self.error(key, "is missing")),
            Some(value) => {
                read(value).ok_or_else(|| self.error(key, format!("must be {kind}, not {:.60}", value.to_string())))
            }
        }
    }

    fn whole(self, key: &str, least: u64, default: Option<usize>) -> Result<usize, Error> {
        let read = |value: &Value| value.as_u64().filter(|n| (least..=MAX_SIZE).contains(n)).map(|n| n as usize);
        self.typed(key, default, &format!("a whole number from {least} to {MAX_SIZE}"), read)
    }

    pub fn size(self, key: &str) -> Result<usize, Error> {
        self.whole(key, 1, None)
    }

    pub fn size_or(self, key: &str, default: usize) -> Result<usize, Error> {
        self.whole(key, 1, Some(default))
    }

    /// A size that GGUF may give once or for each layer. Layers that lack the part have a zero.
    pub fn layer_size(self, key: &str) -> Result<Option<usize>, Error> {
        let Some(value) = self.get(key) else { return Ok(None) };
        let Some(layers) = value.as_array() else { return self.size(key).map(Some) };
        let mut stated = layers.iter().filter(|&size| size != 0);
        let first = stated.next();
        self.require(stated.all(|size| Some(size) == first), key, "differs between layers, which MLX cannot express")?;
        match first.and_then(Value::as_u64).filter(|size| *size <= MAX_SIZE) {
            Some(size) => Ok(Some(size as usize)),
            None => Err(self.error(key, format!("must list a whole number from 1 to {MAX_SIZE}"))),
        }
    }

    /// Zero if absent.
    pub fn count(self, key: &str) -> Result<usize, Error> {
        self.whole(key, 0, Some(0))
    }

    pub fn real_or(self, key: &str, default: impl Into<Option<f64>>) -> Result<f64, Error> {
        self.typed(key, default.into(), "a positive number", |value| value.as_f64().filter(|&real| real > 0.0))
    }

    pub fn real(self, key: &str) -> Result<f64, Error> {
        self.real_or(key, None)
    }

    /// A positive number that both runtimes take for absent when it is zero.
    pub fn nonzero_or(self, key: &str, default: f64) -> Result<f64, Error> {
        if self.get(key).is_some_and(|value| value == 0.0) { Ok(default) } else { self.real_or(key, default) }
    }

    /// A number of either sign.
    pub fn number_or(self, key: &str, default: f64) -> Result<f64, Error> {
        self.typed(key, Some(default), "a number", Value::as_f64)
    }

    pub fn flag_or(self, key: &str, default: bool) -> Result<bool, Error> {
        self.typed(key, Some(default), "true or false", Value::as_bool)
    }

    pub fn text(self, key: &str) -> Result<&'a str, Error> {
        self.typed(key, None, "a string", Value::as_str)
    }

    /// Empty if absent.
    pub fn list_or_empty(self, key: &str) -> Result<&'a [Value], Error> {
        if self.get(key).is_some() { self.list(key) } else { Ok(&[]) }
    }

    pub fn list(self, key: &str) -> Result<&'a [Value], Error> {
        self.typed(key, None, "a list", |value| value.as_array().map(Vec::as_slice))
    }
}
