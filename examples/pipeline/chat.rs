//! Renders chat templates as transformers does.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, Error, ErrorKind};
use serde::Serialize;
use serde_json::Value;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

/// A template comes from a model file, so it may not run forever.
const MAX_INSTRUCTIONS: u64 = 20_000_000;

/// `variables` is an object with `messages` and whatever else the template may read.
pub(crate) fn render(template: &str, variables: &Value) -> Result<String, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(MAX_INSTRUCTIONS));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", to_json);
    environment
        .add_function("raise_exception", |text: String| Err::<(), _>(Error::new(ErrorKind::InvalidOperation, text)));
    environment.add_function("strftime_now", fixed_date);
    // transformers' marks around the assistant's text print nothing.
    let template = template.replace("endgeneration -%}", "endif -%}").replace("endgeneration %}", "endif %}");
    let template = template.replace(" generation -%}", " if true -%}").replace(" generation %}", " if true %}");
    environment.render_str(&template, Serde(variables))
}

/// Today's date in a prompt would make the same inputs give other figures tomorrow.
fn fixed_date(format: &str) -> String {
    let fields = [
        ("%Y", "2025"),
        ("%m", "01"),
        ("%d", "15"),
        ("%-d", "15"),
        ("%B", "January"),
        ("%b", "Jan"),
        ("%A", "Wednesday"),
    ];
    let clock = [("%H", "12"), ("%M", "00"), ("%S", "00")];
    fields.into_iter().chain(clock).fold(format.to_owned(), |text, (field, value)| text.replace(field, value))
}

/// Python's `json.dumps`. minijinja's own filter escapes HTML and leaves out the spaces.
fn to_json(value: &minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let mut out = Vec::new();
    let written = match options.get::<Option<usize>>("indent")? {
        Some(width) => value.serialize(&mut Serializer::with_formatter(
            &mut out,
            PrettyFormatter::with_indent(&vec![b' '; width.min(64)]),
        )),
        None => value.serialize(&mut Serializer::with_formatter(&mut out, Spaced)),
    };
    written.map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))?;
    Ok(String::from_utf8_lossy(&out).into_owned())
}

struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: ?Sized + std::io::Write>(&mut self, out: &mut W, first: bool) -> std::io::Result<()> {
        out.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: ?Sized + std::io::Write>(&mut self, out: &mut W, first: bool) -> std::io::Result<()> {
        self.begin_array_value(out, first)
    }

    fn begin_object_value<W: ?Sized + std::io::Write>(&mut self, out: &mut W) -> std::io::Result<()> {
        out.write_all(b": ")
    }
}
