//! A model's chat templates, in the files and in the config field that loaders read.

use std::collections::{BTreeMap, HashSet};

use serde_json::{Value, json};

use super::tokenization::Tokenization;

pub(super) const DEFAULT: &str = "default";
pub(super) const DEFAULT_FILE: &str = "chat_template.jinja";
pub(super) const FIELD: &str = "chat_template";
/// A name must fit a file system's limit with room to spare.
const MAX_NAME_BYTES: usize = 200;

/// Templates by name.
#[derive(Default)]
pub(super) struct Templates(pub BTreeMap<String, String>);

/// The name of the template that a file at `path` holds, if it holds one.
pub(super) fn name_of(path: &str) -> Option<&str> {
    if path == DEFAULT_FILE {
        return Some(DEFAULT);
    }
    let file = path.strip_prefix(Tokenization::TEMPLATE_FOLDER)?.strip_prefix('/')?;
    // macOS leaves `._NAME` beside each file on a network share.
    file.strip_suffix(".jinja").filter(|name| !name.starts_with('.') && !name.contains('/'))
}

impl Templates {
    /// From a config's field, which holds one template, a list of named ones, or an object of them.
    pub fn from_field(config: &Value) -> Result<Self, String> {
        let entry = |name: Option<&str>, template: &Value| Some((name?.to_owned(), template.as_str()?.to_owned()));
        let entries = match &config[FIELD] {
            Value::Null => Some(BTreeMap::new()),
            Value::Array(list) => list.iter().map(|item| entry(item["name"].as_str(), &item["template"])).collect(),
            Value::Object(named) => named.iter().map(|(name, template)| entry(Some(name), template)).collect(),
            template => entry(Some(DEFAULT), template).map(|only| BTreeMap::from([only])),
        };
        let malformed = || format!("field {FIELD:?} must be a string, or a list of objects with a name and a template");
        entries.map(Self).ok_or_else(malformed)
    }

    /// Puts them in `config`, for older loaders, and returns the files that current ones prefer.
    pub fn store(self, config: &mut Value) -> BTreeMap<String, String> {
        let named = |(name, template)| json!({"name": name, "template": template});
        match self.0.get(DEFAULT) {
            _ if self.0.is_empty() => {}
            Some(only) if self.0.len() == 1 => config[FIELD] = only.as_str().into(),
            _ => config[FIELD] = self.0.iter().map(named).collect(),
        }
        // One file hides the whole field, so it is all of them or none.
        if !self.names_fit_files() {
            return BTreeMap::new();
        }
        let path = |name: String| match name.as_str() {
            DEFAULT => DEFAULT_FILE.to_owned(),
            _ => format!("{}/{name}.jinja", Tokenization::TEMPLATE_FOLDER),
        };
        self.0.into_iter().map(|(name, template)| (path(name), template)).collect()
    }

    /// Whether each name makes a file of its own inside the folder, also where case does not count.
    fn names_fit_files(&self) -> bool {
        let mut seen = HashSet::new();
        self.0.keys().all(|name| {
            let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
            plain && (1..=MAX_NAME_BYTES).contains(&name.len()) && seen.insert(name.to_ascii_lowercase())
        })
    }
}
