//! tokenizer.json, with its two large parts left as text.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};

use serde_json::{Map, Value, json};

use super::added::AddedToken;
use super::raw;
use super::steps::Pipeline;

pub(super) struct Definition<'a> {
    /// Everything outside `model` and `added_tokens`.
    outer: Map<String, Value>,
    /// `model`, without the two below.
    model: Map<String, Value>,
    vocabulary: Cow<'a, str>,
    merges: Option<Cow<'a, str>>,
    pub added: BTreeMap<u64, AddedToken>,
}

/// What a folder's files define, before its config has a say.
pub(super) struct Stored<'a> {
    /// Without added tokens.
    pub definition: Definition<'a>,
    /// The id of each token of the model.
    pub ids: HashMap<String, u64>,
    /// With the ids that the file states, in its order.
    pub added: Vec<(u64, AddedToken)>,
}

impl<'a> Stored<'a> {
    pub fn parse(text: &'a str) -> Result<Self, String> {
        let mut outer = raw::members(text).ok_or_else(|| syntax_error(text))?;
        let mut model = outer.remove("model").and_then(raw::members).ok_or("it has no \"model\" object")?;
        let vocabulary = model.remove("vocab").ok_or("its \"model\" has no \"vocab\"")?.into();
        let merges = model.remove("merges").map(Cow::from);
        let mut outer = parsed(outer)?;
        let added = added_tokens(&outer.remove("added_tokens").unwrap_or_default())?;
        let definition = Definition { outer, model: parsed(model)?, vocabulary, merges, added: BTreeMap::new() };
        Ok(Self { ids: definition.ids()?, definition, added })
    }
}

impl<'a> Definition<'a> {
    /// From a vocabulary and merges as JSON. It still needs a [`Pipeline`].
    pub fn new(vocabulary: Cow<'a, str>, merges: String) -> Self {
        let outer = Map::from_iter([("version".into(), json!("1.0")), ("post_processor".into(), Value::Null)]);
        Self { outer, model: Map::new(), vocabulary, merges: Some(merges.into()), added: BTreeMap::new() }
    }

    fn ids(&self) -> Result<HashMap<String, u64>, String> {
        let malformed = |error| format!("the vocabulary is malformed: {error}");
        if self.vocabulary.starts_with('[') {
            let scored: Vec<(String, f64)> = serde_json::from_str(&self.vocabulary).map_err(malformed)?;
            return Ok(scored.into_iter().map(|(token, _)| token).zip(0..).collect());
        }
        serde_json::from_str(&self.vocabulary).map_err(malformed)
    }

    pub fn has_merges(&self) -> bool {
        self.merges.is_some()
    }

    pub fn set_pipeline(&mut self, pipeline: Pipeline) {
        self.outer.insert("normalizer".into(), pipeline.normalizer);
        self.outer.insert("pre_tokenizer".into(), pipeline.pre_tokenizer);
        self.outer.insert("decoder".into(), pipeline.decoder);
        self.model = pipeline.model.to_json();
    }

    pub fn set_post_processor(&mut self, post_processor: Value) {
        self.outer.insert("post_processor".into(), post_processor);
    }

    /// Keeps the special tokens' ids, but has their text split like any other.
    pub fn split_special_tokens(&mut self) -> Result<(), String> {
        if self.vocabulary.starts_with('[') {
            return Err("field \"split_special_tokens\" is not supported with a Unigram vocabulary".into());
        }
        let mut vocabulary = BTreeMap::from_iter(self.ids()?);
        vocabulary.extend(self.added.iter().map(|(&id, token)| (token.content.clone(), id)));
        self.vocabulary = json!(vocabulary).to_string().into();
        self.added.retain(|_, token| !token.special);
        Ok(())
    }

    /// Equal definitions give equal texts, whatever order their files had.
    pub fn to_text(&self) -> String {
        let numbered = |(&id, token): (&u64, &AddedToken)| {
            let mut entry = token.to_json();
            entry["id"] = id.into();
            entry
        };
        let mut outer = self.outer.clone();
        outer.insert("added_tokens".into(), self.added.iter().map(numbered).collect());
        // transformers sets these two on every call.
        outer.insert("truncation".into(), Value::Null);
        outer.insert("padding".into(), Value::Null);

        let mut text = String::new();
        open_object(&mut text, &outer);
        text += "\"model\":";
        open_object(&mut text, &self.model);
        text.reserve(self.vocabulary.len() + self.merges.as_deref().map_or(0, str::len) + 32);
        text.extend(["\"vocab\":", &self.vocabulary]);
        if let Some(merges) = &self.merges {
            text.extend([",\"merges\":", merges]);
        }
        text + "}}"
    }
}

/// Writes the start of an object and these members, for more to follow.
fn open_object(text: &mut String, members: &Map<String, Value>) {
    text.push('{');
    for (key, value) in BTreeMap::from_iter(members) {
        *text += &format!("{}:{value},", json!(key));
    }
}

fn parsed(members: BTreeMap<String, &str>) -> Result<Map<String, Value>, String> {
    let parse = |(key, text): (String, &str)| match serde_json::from_str(text) {
        Ok(value) => Ok((key, value)),
        Err(error) => Err(format!("{key:?} is malformed: {error}")),
    };
    members.into_iter().map(parse).collect()
}

fn added_tokens(list: &Value) -> Result<Vec<(u64, AddedToken)>, String> {
    let read = |(index, entry): (usize, &Value)| {
        let malformed = |cause| format!("entry {index} of \"added_tokens\": {cause}");
        let token = AddedToken::read(entry, false).map_err(|error| malformed(error.to_string()))?;
        let id = entry["id"].as_u64().ok_or_else(|| malformed("it has no \"id\"".into()))?;
        Ok((id, token))
    };
    match list {
        Value::Null => Ok(Vec::new()),
        Value::Array(entries) => entries.iter().enumerate().map(read).collect(),
        _ => Err("\"added_tokens\" must be a list".into()),
    }
}

/// Only a full parse tells the line and the column.
fn syntax_error(text: &str) -> String {
    let error = serde_json::from_str::<Map<String, Value>>(text).err();
    error.map_or("it is not a JSON object".into(), |error| error.to_string())
}
