//! The forms in which one chat can be written. Data sets and templates disagree on them.

use serde_json::Value;

use super::messages::Chat;

/// The text of one part of a `content` list, unless it is an image or the like.
fn text_of(part: &Value) -> Option<&str> {
    part.as_str().or(part["text"].as_str())
}

impl Chat {
    /// The chat as transformers hands it to a template.
    pub(super) fn normalized(&self) -> Self {
        let mut chat = self.clone();
        for message in chat.messages.iter_mut().filter_map(Value::as_object_mut) {
            message.retain(|_, value| !value.is_null());
            // Templates compare roles exactly, and would pass a typed "User" through as some other speaker.
            if let Some(Value::String(role)) = message.get_mut("role") {
                *role = role.trim().to_lowercase();
            }
            let reasoning = ["reasoning_content", "thinking", "reasoning"].iter().find_map(|&key| message.get(key));
            if let Some(reasoning) = reasoning.cloned() {
                let thinking = message.get("thinking").unwrap_or(&reasoning).clone();
                message.shift_insert(0, "thinking".into(), thinking);
                message.insert("reasoning_content".into(), reasoning);
            }
        }
        chat
    }

    fn parts(&self) -> impl Iterator<Item = &Value> {
        self.messages.iter().filter_map(|message| message["content"].as_array()).flatten()
    }

    pub(super) fn has_media(&self) -> bool {
        self.parts().any(|part| text_of(part).is_none())
    }

    /// Whether `text` holds what the lists of parts say, and is no printout of the lists themselves.
    pub(super) fn parts_appear_in(&self, text: &str) -> bool {
        let printout = ["'text': '", "'text': \"", "\"type\": \"text\""].iter().any(|mark| text.contains(mark));
        let mut rest = text;
        self.parts().filter_map(text_of).all(|part| match rest.split_once(part.trim()) {
            Some((_, after)) => {
                rest = after;
                !printout
            }
            None => false,
        })
    }

    /// With a text for every `content` that is missing or a list of parts.
    pub(super) fn with_plain_content(&self) -> Self {
        let mut chat = self.clone();
        for message in chat.messages.iter_mut().filter_map(Value::as_object_mut) {
            let content = message.entry("content").or_insert("".into());
            if let Value::Array(parts) = content {
                *content = parts.iter().filter_map(text_of).collect::<String>().into();
            }
        }
        chat
    }

    /// With other arguments in each tool call for which `change` gives some.
    pub(super) fn with_arguments(&self, change: impl Fn(&Value) -> Option<Value>) -> Self {
        let mut chat = self.clone();
        let calls = chat.messages.iter_mut().filter_map(|message| message.get_mut("tool_calls")?.as_array_mut());
        for call in calls.flatten() {
            let place = if call["function"].is_object() { "/function/arguments" } else { "/arguments" };
            if let Some(arguments) = call.pointer_mut(place)
                && let Some(changed) = change(arguments)
            {
                *arguments = changed;
            }
        }
        chat
    }

    pub(super) fn without_tools(&self) -> Self {
        Self { messages: self.messages.clone(), tools: self.tools.as_ref().map(|_| Vec::new()) }
    }

    pub(super) fn without_tool_calls(&self) -> Self {
        let mut chat = self.clone();
        for message in chat.messages.iter_mut().filter_map(Value::as_object_mut) {
            if message.get("tool_calls").and_then(Value::as_array).is_some_and(|calls| !calls.is_empty()) {
                message.shift_remove("tool_calls");
            }
        }
        chat
    }
}
