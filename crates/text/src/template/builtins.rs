//! The tests, filters and functions that minijinja lacks or defines otherwise than Jinja does.

use minijinja::value::{Rest, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value};

use super::methods::{self, named_arguments};
use super::values::{as_float, invalid, to_text};
use super::{date, json};

pub(super) fn add_to(environment: &mut Environment) {
    minijinja_contrib::add_to_environment(environment);
    environment.set_formatter(|out, _, value| Ok(out.write_str(&to_text(value))?));

    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", is_sequence);
    environment.add_test("float", |value: &Value| as_float(value).is_some());
    environment.add_test("number", |value: &Value| minijinja::tests::is_number(value) || as_float(value).is_some());
    environment.add_test("callable", |value: &Value| value.kind() == ValueKind::Plain && as_float(value).is_none());

    environment.add_filter("tojson", json::filter);
    environment.add_filter("string", to_text);
    environment.add_filter("default", default);
    environment.add_filter("d", default);
    environment.add_filter("indent", indent);
    environment.add_filter("trim", as_method("strip"));
    environment.add_filter("center", as_method("center"));
    environment.add_filter("int", or_zero("int"));
    environment.add_filter("float", or_zero("float"));

    environment.add_function("raise_exception", |message: &Value| Err::<(), _>(invalid(to_text(message))));
    environment.add_function("strftime_now", date::strftime);
}

/// Jinja asks only for a length and an index, which texts and dictionaries have too.
fn is_sequence(value: &Value) -> bool {
    value.is_undefined() || value.len().is_some()
}

fn default(value: &Value, arguments: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let arguments = arguments.into_values();
    let [fallback, if_false] = named_arguments(&arguments, ["default_value", "boolean"])?;
    if !value.is_undefined() && (value.is_true() || !if_false.is_true()) {
        return Ok(value.clone());
    }
    Ok(if arguments.is_empty() { Value::from("") } else { fallback })
}

/// minijinja's loses a final line end.
fn indent(value: &Value, arguments: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let [width, first, blank] = named_arguments(&arguments.into_values(), ["width", "first", "blank"])?;
    let margin = if width.is_none() { " ".repeat(4) } else { json::margin(width)? };
    let indented = |(index, line): (usize, &str)| {
        let is_indented = if index == 0 { first.is_true() } else { blank.is_true() || !line.is_empty() };
        if is_indented { format!("{margin}{line}") } else { line.to_owned() }
    };
    Ok(Vec::from_iter(to_text(value).split('\n').enumerate().map(indented)).join("\n"))
}

/// A filter that is a method of the value's text.
fn as_method(name: &'static str) -> impl Fn(&mut State, &Value, Rest<ValueOrKwargs>) -> Result<Value, Error> {
    move |state, value, arguments| methods::call(state, &Value::from(to_text(value)), name, &arguments.into_values())
}

/// minijinja's conversion to a number, which in Jinja gives zero for what is none.
fn or_zero(name: &'static str) -> impl Fn(&Value, Rest<ValueOrKwargs>) -> Result<Value, Error> {
    move |value, arguments| {
        let mut arguments = arguments.into_values();
        arguments.insert(0, as_float(value).map_or_else(|| value.clone(), Value::from));
        let stock = Environment::new();
        let mut state = stock.empty_state();
        state.apply_filter(name, &arguments).or_else(|_| state.apply_filter(name, &[Value::from(0)]))
    }
}
