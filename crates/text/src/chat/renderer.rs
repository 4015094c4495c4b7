//! Finds the form of a chat that a model's template shows whole.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::messages::{Chat, Omission, Rendered};
use crate::template::{Template, dumps};
use crate::{Error, Result};

pub(crate) struct Renderer {
    default: Option<Template>,
    tool_use: Option<Template>,
    /// `bos_token` and the like, which templates read as variables.
    special_tokens: Map<String, Value>,
}

impl Renderer {
    pub fn new(config: &Value) -> Self {
        let templates = &config["chat_template"];
        let named = |name: &str| templates.as_array()?.iter().find(|entry| entry["name"] == name)?["template"].as_str();
        Self {
            default: templates.as_str().or(named("default")).map(Template::new),
            tool_use: named("tool_use").map(Template::new),
            special_tokens: special_tokens(config),
        }
    }

    pub fn render(&self, chat: &Chat, open: bool) -> Result<Rendered> {
        let for_tools = self.tool_use.as_ref().filter(|_| chat.tools.is_some());
        let template = for_tools.or(self.default.as_ref()).ok_or(Error::NoTemplate)?;
        let prompter = Prompter { template, special_tokens: &self.special_tokens, open };
        let chat = chat.normalized();
        let (form, text) = prompter.best_form(&chat)?;
        let findings = [
            (Omission::Tools, prompter.cannot_tell(&form, &form.without_tools(), &text)),
            (Omission::ToolCalls, prompter.cannot_tell(&form, &form.without_tool_calls(), &text)),
            (Omission::Media, chat.has_media() && !form.has_media()),
        ];
        let omissions: BTreeSet<_> = findings.into_iter().filter_map(|(what, found)| found.then_some(what)).collect();
        Ok(Rendered { text, omissions })
    }
}

/// Configs give a special token bare or inside an object, and may keep their own ones apart.
fn special_tokens(config: &Value) -> Map<String, Value> {
    let standard = config.as_object().into_iter().flatten().filter(|(name, _)| name.ends_with("_token"));
    let own = ["extra_special_tokens", "model_specific_special_tokens"].map(|key| config[key].as_object());
    let tokens = standard.chain(own.into_iter().flatten().flatten());
    tokens
        .filter_map(|(name, token)| Some((name.clone(), token.as_str().or(token["content"].as_str())?.into())))
        .collect()
}

/// The chat as it stands, and then its other forms.
fn forms(chat: &Chat) -> impl Iterator<Item = Chat> {
    let as_object = |arguments: &Value| match arguments.as_str()?.trim() {
        "" => Some(json!({})),
        text => serde_json::from_str(text).ok().filter(Value::is_object),
    };
    let as_text = |arguments: &Value| Some(dumps(arguments).filter(|_| arguments.is_object())?.into());
    let others = std::iter::once_with(move || {
        let mut others = Vec::new();
        for base in [chat.clone(), chat.with_plain_content()] {
            for form in [base.clone(), base.with_arguments(as_object), base.with_arguments(as_text)] {
                if form != *chat && !others.contains(&form) {
                    others.push(form);
                }
            }
        }
        others
    });
    std::iter::once(chat.clone()).chain(others.flatten())
}

/// A template, with everything that it reads but the chat.
struct Prompter<'a> {
    template: &'a Template,
    special_tokens: &'a Map<String, Value>,
    open: bool,
}

impl Prompter<'_> {
    fn text(&self, chat: &Chat) -> Result<String> {
        let mut variables = self.special_tokens.clone();
        variables.insert("messages".into(), chat.messages.clone().into());
        variables.insert("tools".into(), chat.tools.clone().into());
        variables.insert("documents".into(), Value::Null);
        variables.insert("add_generation_prompt".into(), self.open.into());
        self.template.render(&variables)
    }

    /// Whether `other` differs from `chat` and still gives its `text`.
    fn cannot_tell(&self, chat: &Chat, other: &Chat, text: &str) -> bool {
        chat != other && self.text(other).is_ok_and(|other| other == text)
    }

    /// The first form of which the template loses least, and its text.
    fn best_form(&self, chat: &Chat) -> Result<(Chat, String)> {
        let emptied = |arguments: &Value| Some(if arguments.is_string() { "{}".into() } else { json!({}) });
        let mut shown = Vec::new();
        let mut failure = Error::NoTemplate;
        for form in forms(chat) {
            match self.text(&form) {
                Ok(text) => {
                    let loses_content = !form.parts_appear_in(&text);
                    let loses_arguments = self.cannot_tell(&form, &form.with_arguments(emptied), &text);
                    if !loses_content && !loses_arguments {
                        return Ok((form, text));
                    }
                    shown.push(((loses_content, loses_arguments), form, text));
                }
                Err(error) => failure = error,
            }
        }
        let (_, form, text) = shown.into_iter().min_by_key(|(losses, ..)| *losses).ok_or(failure)?;
        Ok((form, text))
    }
}
