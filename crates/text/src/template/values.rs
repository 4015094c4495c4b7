//! JSON as a template's values, which print as Python's do.

use std::fmt;
use std::sync::Arc;

use minijinja::value::{Enumerator, Object, ObjectRepr, ValueKind};
use minijinja::{Error, ErrorKind, Value};
use serde_json::{Map, Value as Json};

pub(super) fn invalid(cause: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.into())
}

pub(super) fn of(json: &Json) -> Value {
    match json {
        Json::Null => Value::from(()),
        Json::Bool(flag) => Value::from(*flag),
        Json::Number(number) => match (number.as_i128(), number.as_f64()) {
            (Some(integer), _) => Value::from(integer),
            (None, float) => of_float(float.unwrap_or(f64::NAN)),
        },
        Json::String(text) => Value::from(text.as_str()),
        Json::Array(items) => Value::from(items.iter().map(of).collect::<Vec<_>>()),
        Json::Object(fields) => Value::from_object(Dictionary(of_map(fields))),
    }
}

pub(super) fn of_map(fields: &Map<String, Json>) -> Value {
    Value::from_pairs(fields.iter().map(|(key, value)| (key.as_str(), of(value))))
}

fn of_float(float: f64) -> Value {
    let has_exponent = float.is_finite() && float != 0.0 && !(1e-4..1e16).contains(&float.abs());
    if has_exponent { Value::from_object(Scientific(float)) } else { Value::from(float) }
}

/// The number in a float of either kind.
pub(super) fn as_float(value: &Value) -> Option<f64> {
    if value.kind() == ValueKind::Number && !value.is_integer() {
        return f64::try_from(value.clone()).ok();
    }
    value.downcast_object_ref::<Scientific>().map(|float| float.0)
}

/// Python's `str`.
pub(super) fn to_text(value: &Value) -> String {
    as_float(value).map_or_else(|| value.to_string(), |float| of_float(float).to_string())
}

/// In Jinja, `schema.items` is the dictionary's method and only `schema['items']` is its entry. Published templates
/// get this wrong, and their models were trained on the result.
#[derive(Debug)]
struct Dictionary(Value);

impl Object for Dictionary {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.0.as_object()?.get_value(key)
    }

    fn get_value_by_str(self: &Arc<Self>, key: &str) -> Option<Value> {
        match key {
            "items" | "keys" | "values" | "get" | "copy" => {
                Some(Value::from_function(|| Err::<(), _>(invalid("a method must be called where it is named"))))
            }
            _ => self.0.as_object()?.get_value_by_str(key),
        }
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        self.0.as_object().map_or(Enumerator::Empty, |entries| entries.enumerate())
    }
}

/// A float that Python writes with an exponent, as `1e-05`. minijinja lets only objects choose how they print in
/// lists and after `~`.
#[derive(Debug)]
struct Scientific(f64);

impl Object for Scientific {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = format!("{:e}", self.0);
        let (digits, exponent) = text.split_once('e').ok_or(fmt::Error)?;
        let exponent: i32 = exponent.parse().map_err(|_| fmt::Error)?;
        write!(f, "{digits}e{exponent:+03}")
    }
}
