//! Does to a folder's tokenizer what transformers does as it loads one.

use std::collections::BTreeMap;

use serde_json::Value;

use super::declared::{Declared, NUMBERED};
use super::files::{CONFIG, DEFINITION, Files};
use super::pair;
use super::settings::{self, CLASS, Choice};
use crate::tokenizer::added::{AddedToken, Numbering};
use crate::tokenizer::classes::{self, Class};
use crate::tokenizer::definition::Stored;
use crate::tokenizer::steps::{Pipeline, surround};
use crate::tokenizer::tokenization::{InFile, TokenizerError, special_token};

pub(super) struct Loaded {
    pub definition: String,
    /// The build's tokenizer.json, unless the source's will do.
    pub rewritten: Option<String>,
    pub added: BTreeMap<u64, AddedToken>,
    pub eos: Option<u64>,
}

/// Loads the tokenizer, and turns `config` into the build's.
pub(super) fn load(
    files: &Files,
    names: &[String],
    model: &Value,
    config: &mut Value,
) -> Result<Loaded, TokenizerError> {
    let text = files.text(DEFINITION);
    let Stored { mut definition, ids, added } = match text {
        Some(text) => Stored::parse(text).in_file(DEFINITION)?,
        None => pair::read(files, names)?,
    };
    let choice = Choice::new(model, config, text);
    let class = choice.class()?;
    if text.is_none() && !class.is_byte_level() {
        return Err(pair::missing_definition(&format!("{CONFIG} names no {CLASS:?} that reads vocab.json")));
    }
    if class != Class::Generic && !definition.has_merges() {
        return Err(TokenizerError::new(DEFINITION, format!("it has no merges, which {} needs", class.name())));
    }
    let declared = Declared::read(files, &added, class)?;
    declared.name_roles(config);

    let mut in_file = Numbering::new(&ids);
    added.into_iter().for_each(|(_, token)| in_file.add(token));
    let is_rebuilt = text.is_none() || !classes::is_taken_as_written(config);
    let pipeline = class.pipeline(config).filter(|_| is_rebuilt);
    let keeps_class = settle_class(config, choice, class, pipeline.as_ref());
    let mut numbering = match pipeline {
        Some(pipeline) => {
            definition.set_pipeline(pipeline);
            Numbering::new(&ids)
        }
        None => in_file.clone(),
    };
    declared.add_to(&mut numbering, class);
    definition.added = numbering.tokens.clone();
    if let Some(post_processor) = post_processor(class, config, text.is_some(), &numbering) {
        definition.set_post_processor(post_processor);
    }

    let source_will_do = text.is_some() && keeps_class && in_file.covers(&numbering);
    let rewritten = (!source_will_do).then(|| definition.to_text());
    if !source_will_do {
        config[NUMBERED] = numbering.tokens.iter().map(|(id, token)| (id.to_string(), token.to_json())).collect();
    }
    if config["split_special_tokens"] == true {
        definition.split_special_tokens().in_file(CONFIG)?;
    }
    let eos = special_token(config, "eos_token").and_then(|text| numbering.id(text));
    Ok(Loaded { definition: definition.to_text(), rewritten, added: numbering.tokens, eos })
}

/// Names the build's class in `config`, and says whether it is the source's. If not, the build is read from its
/// tokenizer.json, which must then hold `pipeline`.
fn settle_class(config: &mut Value, choice: Choice, class: Class, pipeline: Option<&Pipeline>) -> bool {
    let in_build = choice.in_build(class);
    config[CLASS] = in_build.name.as_deref().into();
    settings::drop_references(config);
    let is_kept = in_build.class().is_ok_and(|theirs| theirs == class);
    if !is_kept {
        classes::take_as_written(config, in_build.model_type, pipeline);
    }
    is_kept
}

/// What takes the place of tokenizer.json's post-processor. Where that file exists, the config's flags do not count.
fn post_processor(class: Class, config: &Value, is_defined: bool, numbering: &Numbering) -> Option<Value> {
    let token = |role| special_token(config, role).and_then(|text| Some((text, numbering.id(text)?)));
    let asked = |role| token(role).filter(|_| config[format!("add_{role}")] == true);
    match class {
        _ if !is_defined => Some(surround(asked("bos_token"), asked("eos_token"))),
        Class::GptNeoX => Some(surround(None, None)),
        Class::CodeLlama => Some(surround(token("bos_token"), None)),
        _ => None,
    }
}
