//! Jinja as transformers sets it up. minijinja does the work, and the modules here close the gaps to Python.

mod builtins;
mod date;
mod json;
mod methods;
mod values;

use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, ErrorKind};
use serde_json::{Map, Value};

use crate::{Error, Result};

/// A template comes from a model file, so it may not run forever.
const MAX_INSTRUCTIONS: u64 = 20_000_000;
const NAME: &str = "the template";

/// A compiled template, or why it does not compile.
pub(crate) struct Template(Result<Environment<'static>, String>);

impl Template {
    pub fn new(source: &str) -> Self {
        Self(compile(source).map_err(|error| error.to_string()))
    }

    pub fn render(&self, variables: &Map<String, Value>) -> Result<String> {
        let environment = self.0.as_ref().map_err(|cause| Error::Template(cause.clone()))?;
        let rendered = environment.get_template(NAME).and_then(|template| template.render(values::of_map(variables)));
        rendered.map_err(|error| match error.kind() {
            ErrorKind::OutOfFuel => Error::Template(format!("it passes the limit of {MAX_INSTRUCTIONS} instructions")),
            _ => Error::Template(error.to_string()),
        })
    }
}

/// What `tojson` makes of a value.
pub(crate) fn dumps(value: &Value) -> Option<String> {
    json::dumps(&values::of(value)).ok()
}

fn compile(source: &str) -> Result<Environment<'static>, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_debug(false);
    environment.set_fuel(Some(MAX_INSTRUCTIONS));
    environment.set_unknown_method_callback(methods::call);
    builtins::add_to(&mut environment);
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    environment.add_template_owned(NAME, without_generation_tags(&source))?;
    Ok(environment)
}

/// transformers' marks around the assistant's text print nothing and open a scope, as `with` does.
fn without_generation_tags(source: &str) -> String {
    let is_padding = |c: char| c.is_whitespace() || c == '-' || c == '+';
    let rewrite = |piece: &str| match piece.split_once("%}").map(|(tag, _)| tag.trim_matches(is_padding)) {
        Some("generation" | "endgeneration") => piece.replacen("generation", "with", 1),
        _ => piece.to_owned(),
    };
    source.split_inclusive("{%").map(rewrite).collect()
}
