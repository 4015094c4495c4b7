//! The tokens that transformers adds to a tokenizer as it loads, from its config and two older files.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use super::files::{ADDED_TOKENS, CONFIG, Files, SPECIAL_TOKENS};
use crate::tokenizer::added::{AddedToken, Numbering};
use crate::tokenizer::classes::Class;
use crate::tokenizer::tokenization::{InFile, TokenizerError};

pub(super) const NUMBERED: &str = "added_tokens_decoder";
const EXTRA: &str = "extra_special_tokens";
const EXTRA_FORMERLY: &str = "additional_special_tokens";
/// In the order in which new ones are numbered.
const ROLES: [&str; 7] = ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

#[derive(Default)]
pub(super) struct Declared {
    /// By their stated ids, which give only their order.
    numbered: BTreeMap<u64, AddedToken>,
    /// Tokens with a role, such as `eos_token`. A role that is null has none, not even the class's own.
    roles: Vec<(String, Option<AddedToken>)>,
    /// Special tokens without a role. `None` if no file has the key.
    extra: Option<Vec<AddedToken>>,
}

impl Declared {
    /// `defined` are tokenizer.json's added tokens.
    pub fn read(files: &Files, defined: &[(u64, AddedToken)], class: Class) -> Result<Self, TokenizerError> {
        let config = files.object(CONFIG)?;
        let mut declared = Self::default();
        declared.read_special_tokens(&config).in_file(CONFIG)?;
        // This one key hides all the other lists.
        if let Some(numbered) = config.get(NUMBERED) {
            declared.numbered = numbered_tokens(numbered).in_file(CONFIG)?;
        } else {
            declared.read_special_tokens(&files.object(SPECIAL_TOKENS)?).in_file(SPECIAL_TOKENS)?;
            declared.read_added_tokens(&files.object(ADDED_TOKENS)?).in_file(ADDED_TOKENS)?;
            declared.numbered.extend(defined.iter().cloned());
        }
        for &(role, text) in class.default_tokens() {
            if declared.roles.iter().all(|(known, _)| known != role) {
                declared.roles.push((role.to_owned(), Some(AddedToken::special(text))));
            }
        }
        declared.roles.sort_by_key(|(role, _)| ROLES.iter().position(|known| known == role).unwrap_or(ROLES.len()));
        Ok(declared)
    }

    fn read_special_tokens(&mut self, file: &Map<String, Value>) -> Result<(), String> {
        for (key, value) in file {
            // `add_bos_token` and its like end the same way, but are flags.
            let is_own_role = key.ends_with("_token") && (value.is_string() || value["content"].is_string());
            if is_own_role || ROLES.contains(&key.as_str()) {
                self.set_role(key, value)?;
            }
        }
        let extra = file.get(EXTRA);
        if let Some(Value::Object(roles)) = extra {
            roles.iter().try_for_each(|(role, value)| self.set_role(role, value))?;
        }
        // Only the first list counts under the older name, and only where the newer one is empty.
        if self.extra.is_none() && extra.and_then(Value::as_array).is_none_or(Vec::is_empty) {
            self.add_extra(file, EXTRA_FORMERLY)?;
        }
        self.add_extra(file, EXTRA)
    }

    fn set_role(&mut self, role: &str, value: &Value) -> Result<(), String> {
        let token = if value.is_null() { None } else { Some(special(role, value)?) };
        match self.roles.iter_mut().find(|(known, _)| known == role) {
            Some((_, earlier)) => *earlier = token,
            None => self.roles.push((role.to_owned(), token)),
        }
        Ok(())
    }

    fn add_extra(&mut self, file: &Map<String, Value>, key: &str) -> Result<(), String> {
        let list = match file.get(key) {
            None | Some(Value::Object(_)) => return Ok(()),
            Some(Value::Null) => &[][..],
            Some(Value::Array(list)) => list,
            Some(_) => return Err(format!("field {key:?} must be a list of tokens")),
        };
        let tokens = list.iter().map(|value| special(key, value)).collect::<Result<Vec<_>, _>>()?;
        self.extra.get_or_insert_default().extend(tokens);
        Ok(())
    }

    fn read_added_tokens(&mut self, ids: &Map<String, Value>) -> Result<(), String> {
        for (text, id) in ids {
            let id = id.as_u64().ok_or_else(|| format!("the id of {text:?} must be a whole number"))?;
            let special = self.special_tokens().any(|token| token.content == *text);
            self.numbered.insert(id, AddedToken { special, normalized: !special, ..AddedToken::special(text) });
        }
        Ok(())
    }

    /// Gives each role's token in `config` as a plain text, wherever it came from.
    pub fn name_roles(&self, config: &mut Value) {
        for (role, token) in self.roles.iter().filter(|(role, _)| role.ends_with("_token")) {
            config[role] = token.as_ref().map(|token| token.content.as_str()).into();
        }
    }

    fn role_tokens(&self) -> impl Iterator<Item = &AddedToken> {
        self.roles.iter().filter_map(|(_, token)| token.as_ref())
    }

    fn special_tokens(&self) -> impl Iterator<Item = &AddedToken> {
        self.role_tokens().chain(self.extra.iter().flatten())
    }

    pub fn add_to(&self, numbering: &mut Numbering, class: Class) {
        let with_role = |token: &AddedToken| {
            let has_role = self.role_tokens().any(|named| named.content == token.content);
            AddedToken { special: token.special || has_role, ..token.clone() }
        };
        for token in self.numbered.values() {
            let is_as_defined = numbering.id(&token.content).and_then(|id| numbering.tokens.get(&id)) == Some(token);
            if !is_as_defined {
                numbering.add(with_role(token));
            }
        }
        for token in self.special_tokens() {
            if !numbering.is_added(&token.content) {
                numbering.add(with_role(token));
            }
        }
        // This class adds them once more, without their flags.
        if class == Class::Qwen2 {
            self.special_tokens().for_each(|token| numbering.add(AddedToken::special(&token.content)));
        }
    }
}

/// A special token, bare or as an object with flags.
fn special(key: &str, value: &Value) -> Result<AddedToken, String> {
    match value {
        Value::String(text) => Ok(AddedToken::special(text)),
        _ => AddedToken::read(value, true).map_err(|error| format!("field {key:?} holds no token: its {error}")),
    }
}

fn numbered_tokens(field: &Value) -> Result<BTreeMap<u64, AddedToken>, String> {
    let read = |(id, token): (&String, &Value)| {
        let malformed = |cause| format!("entry {id:?} of {NUMBERED:?}: {cause}");
        let token = AddedToken::read(token, false).map_err(|error| malformed(error.to_string()))?;
        let id = id.trim().parse().map_err(|_| malformed("its key must be an id".into()))?;
        Ok((id, token))
    };
    field.as_object().ok_or_else(|| format!("field {NUMBERED:?} must be an object"))?.iter().map(read).collect()
}
