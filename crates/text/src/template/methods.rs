//! The methods of Python's texts, lists and dictionaries that `minijinja_contrib` lacks or has only in part.

use minijinja::value::{Kwargs, Tuple, ValueKind, from_args};
use minijinja::{Error, State, Value};
use minijinja_contrib::pycompat;

use super::values::invalid;

const MAX_WIDTH: usize = 1 << 20;

pub(super) fn call(state: &mut State, value: &Value, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    match (value.kind(), method) {
        (ValueKind::String, _) if let Some(result) = text_method(&value.to_string(), method, arguments)? => Ok(result),
        // Nothing can be changed in transformers' sandbox, so a copy is as good as the value.
        (ValueKind::Seq | ValueKind::Iterable | ValueKind::Map, "copy") => Ok(value.clone()),
        (ValueKind::Seq | ValueKind::Iterable, "index") => {
            let (wanted,): (&Value,) = from_args(arguments)?;
            let index = value.try_iter()?.position(|item| item == *wanted);
            index.map(Value::from).ok_or_else(|| invalid(format!("{wanted:?} is not in the list")))
        }
        // minijinja's slices and sums of lists are lazy.
        (ValueKind::Iterable, _) => call(state, &Value::from(Vec::from_iter(value.try_iter()?)), method, arguments),
        _ => pycompat::unknown_method_callback(state, value, method, arguments),
    }
}

/// Arguments by place or by name, with none for those left out.
pub(super) fn named_arguments<const N: usize>(arguments: &[Value], names: [&str; N]) -> Result<[Value; N], Error> {
    let (placed, named): (&[Value], Kwargs) = from_args(arguments)?;
    if placed.len() > N {
        return Err(invalid(format!("at most {N} arguments are taken")));
    }
    let values = std::array::from_fn(|index| match placed.get(index) {
        Some(value) => value.clone(),
        None => named.get(names[index]).ok().filter(|_| named.has(names[index])).unwrap_or(Value::from(())),
    });
    named.assert_all_used()?;
    Ok(values)
}

fn text_method(text: &str, method: &str, arguments: &[Value]) -> Result<Option<Value>, Error> {
    let argument = || from_args::<(&str,)>(arguments).map(|(only,)| only);
    Ok(Some(match method {
        "strip" | "lstrip" | "rstrip" => strip(text, method, arguments)?.into(),
        "split" | "rsplit" => split(text, method == "rsplit", arguments)?.into_iter().map(Value::from).collect(),
        "partition" | "rpartition" => partition(text, method == "rpartition", argument()?),
        "find" | "rfind" | "index" | "rindex" => find(text, method, arguments)?.into(),
        "ljust" | "rjust" | "center" | "zfill" => pad(text, method, arguments)?.into(),
        "removeprefix" => text.strip_prefix(argument()?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(argument()?).unwrap_or(text).into(),
        "title" => title(text).into(),
        "casefold" => text.to_uppercase().to_lowercase().into(),
        "isdecimal" => (!text.is_empty() && text.chars().all(|c| c.is_ascii_digit())).into(),
        _ => return Ok(None),
    }))
}

fn is_space(c: char) -> bool {
    c.is_whitespace() || ('\x1c'..='\x1f').contains(&c)
}

fn strip<'a>(text: &'a str, method: &str, arguments: &[Value]) -> Result<&'a str, Error> {
    let [chars] = named_arguments(arguments, ["chars"])?;
    let is_stripped = |c| chars.as_str().map_or(is_space(c), |chars| chars.contains(c));
    Ok(match method {
        "lstrip" => text.trim_start_matches(is_stripped),
        "rstrip" => text.trim_end_matches(is_stripped),
        _ => text.trim_matches(is_stripped),
    })
}

fn split<'a>(text: &'a str, from_end: bool, arguments: &[Value]) -> Result<Vec<&'a str>, Error> {
    let [separator, cuts] = named_arguments(arguments, ["sep", "maxsplit"])?;
    let most = cuts.as_usize().map_or(usize::MAX, |cuts| cuts.saturating_add(1));
    let mut pieces: Vec<_> = match separator.as_str() {
        Some("") => return Err(invalid("the separator is empty")),
        Some(separator) if from_end => text.rsplitn(most, separator).collect(),
        Some(separator) => text.splitn(most, separator).collect(),
        None => words(text, from_end, most),
    };
    if from_end {
        pieces.reverse();
    }
    Ok(pieces)
}

/// At most `most` pieces between runs of spaces, in the order in which they are met.
fn words(mut rest: &str, from_end: bool, most: usize) -> Vec<&str> {
    let mut words = Vec::new();
    loop {
        rest = if from_end { rest.trim_end_matches(is_space) } else { rest.trim_start_matches(is_space) };
        let cut = if from_end { rest.rsplit_once(is_space).map(|(a, b)| (b, a)) } else { rest.split_once(is_space) };
        let Some((word, after)) = cut.filter(|_| words.len() + 1 < most) else { break };
        words.push(word);
        rest = after;
    }
    words.extend(Some(rest).filter(|rest| !rest.is_empty()));
    words
}

fn partition(text: &str, from_end: bool, separator: &str) -> Value {
    let cut = if from_end { text.rsplit_once(separator) } else { text.split_once(separator) };
    let pieces = match cut {
        Some((before, after)) => [before, separator, after],
        None if from_end => ["", "", text],
        None => [text, "", ""],
    };
    Tuple::from(pieces.map(Value::from)).into()
}

/// Python counts in characters, and from the end if a bound is negative.
fn find(text: &str, method: &str, arguments: &[Value]) -> Result<i64, Error> {
    let (wanted, start, end): (&str, Option<i64>, Option<i64>) = from_args(arguments)?;
    let offset = |bound: i64| {
        let index = if bound < 0 { (text.chars().count() as i64 + bound).max(0) } else { bound };
        text.char_indices().nth(index as usize).map_or(text.len(), |(offset, _)| offset)
    };
    let start = start.map_or(0, offset);
    let range = text.get(start..end.map_or(text.len(), offset));
    match range.and_then(|range| if method.starts_with('r') { range.rfind(wanted) } else { range.find(wanted) }) {
        Some(found) => Ok(text[..start + found].chars().count() as i64),
        None if method.ends_with("find") => Ok(-1),
        None => Err(invalid(format!("{wanted:?} is not in the text"))),
    }
}

fn pad(text: &str, method: &str, arguments: &[Value]) -> Result<String, Error> {
    let (width, fill): (usize, Option<char>) = from_args(arguments)?;
    if width > MAX_WIDTH {
        return Err(invalid(format!("a width of {width} is too large")));
    }
    let missing = width.saturating_sub(text.chars().count());
    let before = match method {
        "zfill" => {
            let (sign, digits) = text.split_at(usize::from(text.starts_with(['+', '-'])));
            return Ok([sign, &"0".repeat(missing), digits].concat());
        }
        "ljust" => 0,
        "rjust" => missing,
        // An odd character goes to the left if the width is odd too.
        _ => (missing + width % 2) / 2,
    };
    let fill = fill.unwrap_or(' ').to_string();
    Ok([&fill.repeat(before), text, &fill.repeat(missing - before)].concat())
}

/// Unlike the filter, the method starts a word after anything that is no letter.
fn title(text: &str) -> String {
    let mut out = String::new();
    let mut in_word = false;
    for c in text.chars() {
        if in_word {
            out.extend(c.to_lowercase());
        } else {
            out.extend(c.to_uppercase());
        }
        in_word = c.is_lowercase() || c.is_uppercase();
    }
    out
}
