//! Merges our fields into a card's front matter. A field of the user's wins over ours of the same key.
//!
//! The user's lines are kept as they are, comments included, so this works on lines and checks with a parser.

use std::collections::BTreeMap;

use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};
use serde_saphyr::DuplicateKeyPolicy;

use crate::printable;
use crate::publish::manifest::Manifest;
use crate::source::front_matter;

const BEGIN: &str = "# quantloom writes these fields. Add your own after its closing mark.";
const END: &str = "# end of quantloom";
const KEYS: [&str; 8] = [
    "library_name",
    "pipeline_tag",
    "tags",
    "license",
    "license_name",
    "license_link",
    "base_model",
    "base_model_relation",
];

type Fields = Map<String, Value>;

/// The fields that we state.
pub(super) fn of(Manifest { source, licence, .. }: &Manifest) -> Fields {
    let values: [Value; KEYS.len()] = [
        json!("mlx"),
        json!("text-generation"),
        json!(["mlx", "quantloom"]),
        if licence.further_ids.is_empty() { json!(licence.id) } else { licence.ids().cloned().collect() },
        json!(licence.name),
        json!(licence.link),
        json!(source.repository),
        json!(source.repository.as_ref().map(|_| "quantized")),
    ];
    KEYS.map(String::from).into_iter().zip(values).filter(|(_, value)| !value.is_null()).collect()
}

/// The user's lines, before and after the place of ours.
#[derive(Default)]
pub(super) struct UserFields {
    before: String,
    after: String,
}

impl UserFields {
    /// `ours` is what we last wrote, if that is known.
    pub fn of(yaml: &str, ours: Option<&Fields>) -> Result<Self, String> {
        let entries = entries(yaml);
        let has_marks = entries.iter().any(|entry| entry.place == Place::Between);
        let mut user = Self::default();
        for entry in &entries {
            // Tools that rewrite the YAML drop our marks. Our fields must still follow the build.
            let may_be_ours = entry.place == Place::Between || !has_marks;
            let is_ours = may_be_ours && entry.is_ours(ours);
            let side = if entry.place == Place::Before { &mut user.before } else { &mut user.after };
            side.extend(entry.lines.iter().copied().filter(|line| !is_ours || is_comment(line)));
        }
        keys(&user.alone())?;
        Ok(user)
    }

    fn alone(&self) -> String {
        format!("{}{}", self.before, self.after)
    }

    pub fn around(&self, mut ours: Fields) -> String {
        let taken = keys(&self.alone()).unwrap_or_default();
        if taken.contains_key("license") && licence_in(&self.alone()).as_ref() != ours.get("license") {
            ours.retain(|key, _| !key.starts_with("license_"));
        }
        ours.retain(|key, _| !taken.contains_key(key));
        // JSON is YAML, so no value can break out of its field.
        let lines: String = ours.iter().map(|(key, value)| printable(&format!("{key}: {value}")) + "\n").collect();
        let merged = format!("{}{BEGIN}\n{lines}{END}\n{}", self.before, self.after);
        // Fields that are indented or in braces take no lines beside them.
        if keys(&merged).is_ok() { merged } else { self.alone() }
    }
}

fn keys(yaml: &str) -> Result<BTreeMap<String, IgnoredAny>, String> {
    front_matter::parse(yaml, DuplicateKeyPolicy::Error)
}

fn licence_in(yaml: &str) -> Option<Value> {
    front_matter::parse::<Fields>(yaml, DuplicateKeyPolicy::Error).ok()?.remove("license")
}

fn is_comment(line: &str) -> bool {
    line.trim_start().starts_with('#')
}

/// Where an entry stands, as seen from our marks. Without a whole pair of them, everything is `After`.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    Before,
    Between,
    After,
}

/// A top-level key's line, and the lines up to the next key.
struct Entry<'a> {
    lines: Vec<&'a str>,
    place: Place,
}

impl Entry<'_> {
    /// Whether it says what we last wrote. If that is not known, the marks and the key must tell.
    fn is_ours(&self, ours: Option<&Fields>) -> bool {
        let first = self.lines[0];
        let Some(key) = KEYS.into_iter().find(|&key| first.split(':').next() == Some(key)) else { return false };
        let Ok(field) = front_matter::parse::<Fields>(&self.lines.concat(), DuplicateKeyPolicy::Error) else {
            return false;
        };
        let has_remark = first.contains(" #") && !field.values().any(|value| value.to_string().contains(" #"));
        let is_unchanged = ours.map_or(self.place == Place::Between, |ours| ours.get(key) == field.get(key));
        is_unchanged && !has_remark && field.len() == 1
    }
}

fn entries(yaml: &str) -> Vec<Entry<'_>> {
    let lines: Vec<_> = yaml.split_inclusive('\n').collect();
    let find = |mark| lines.iter().position(|line| line.trim_end() == mark);
    let marks = find(BEGIN).zip(find(END)).filter(|(begin, end)| begin < end);
    let mut entries: Vec<Entry> = Vec::new();
    for (index, &line) in lines.iter().enumerate().filter(|(_, line)| ![BEGIN, END].contains(&line.trim_end())) {
        let place = match marks {
            Some((begin, _)) if index < begin => Place::Before,
            Some((_, end)) if index < end => Place::Between,
            _ => Place::After,
        };
        let goes_on = line.starts_with([' ', '\t', '\n', '#', '-', ']', '}']);
        match entries.last_mut() {
            Some(entry) if goes_on => entry.lines.push(line),
            _ => entries.push(Entry { lines: vec![line], place }),
        }
    }
    entries
}
