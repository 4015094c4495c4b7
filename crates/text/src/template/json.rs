//! Python's `json.dumps`, which transformers puts in the place of Jinja's `tojson`.

use minijinja::value::{Rest, ValueKind, ValueOrKwargs};
use minijinja::{Error, Value};

use super::methods::named_arguments;
use super::values::{as_float, invalid, to_text};

const MAX_DEPTH: usize = 256;
const MAX_BYTES: usize = 1 << 28;
const MAX_INDENT: i64 = 1024;

pub(super) fn filter(value: &Value, arguments: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let [ensure_ascii, indent, separators, sort_keys] =
        named_arguments(&arguments.into_values(), ["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let mut writer = Writer { ensure_ascii: ensure_ascii.is_true(), sort_keys: sort_keys.is_true(), ..Writer::new() };
    if !indent.is_none() {
        writer.between_items = ",".into();
        writer.indent = Some(margin(indent)?);
    }
    if !separators.is_none() {
        let separators: Vec<_> = separators.try_iter()?.map(|separator| separator.to_string()).collect();
        [writer.between_items, writer.after_key] =
            separators.try_into().map_err(|_| invalid("`separators` must be a pair"))?;
    }
    writer.value(value, 0)?;
    Ok(writer.out)
}

/// An indentation, which is given as a text or as a number of spaces.
pub(super) fn margin(indent: Value) -> Result<String, Error> {
    match indent.as_str() {
        Some(text) => Ok(text.to_owned()),
        None => Ok(" ".repeat(i64::try_from(indent)?.clamp(0, MAX_INDENT) as usize)),
    }
}

pub(super) fn dumps(value: &Value) -> Result<String, Error> {
    filter(value, Rest(Vec::new()))
}

struct Writer {
    out: String,
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    between_items: String,
    after_key: String,
}

impl Writer {
    fn new() -> Self {
        Self {
            out: String::new(),
            ensure_ascii: false,
            sort_keys: false,
            indent: None,
            between_items: ", ".into(),
            after_key: ": ".into(),
        }
    }

    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH || self.out.len() > MAX_BYTES {
            return Err(invalid("the value is too deep or too large for `tojson`"));
        }
        match value.kind() {
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => self.container(value, depth)?,
            _ => self.out += &scalar(value)?,
        }
        Ok(())
    }

    fn container(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<_> = value.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        self.out.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                self.out += &self.between_items;
            }
            self.new_line(depth + 1);
            if is_map {
                self.key(item)?;
                self.value(&value.get_item(item)?, depth + 1)?;
            } else {
                self.value(item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.new_line(depth);
        }
        self.out.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn key(&mut self, key: &Value) -> Result<(), Error> {
        match key.as_str() {
            Some(text) => self.string(text),
            None => self.string(&scalar(key)?),
        }
        self.out += &self.after_key;
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.out.push('\n');
            self.out += &indent.repeat(depth);
        }
    }

    fn string(&mut self, text: &str) {
        for c in serde_json::Value::from(text).to_string().chars() {
            if self.ensure_ascii && c > '~' {
                self.out.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            } else {
                self.out.push(c);
            }
        }
    }
}

fn scalar(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::None => Ok("null".into()),
        ValueKind::Bool => Ok(value.is_true().to_string()),
        _ if value.is_integer() || as_float(value).is_some() => Ok(to_text(value).replace("inf", "Infinity")),
        kind => Err(invalid(format!("`tojson` cannot write a value that is {kind}"))),
    }
}
