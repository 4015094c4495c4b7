//! The layouts in which people keep chats, each turned into OpenAI's.

use serde_json::{Map, Value, json};

use super::messages::Chat;

/// The fields that show a JSON object to be a record.
pub(crate) const TELLING_FIELDS: [&str; 6] =
    ["messages", "conversations", "conversation", "prompt", "instruction", "text"];
/// The other fields that are read.
pub(crate) const FIELDS: [&str; 8] =
    ["tools", "system", "completion", "input", "context", "history", "output", "response"];

const UNKNOWN_LAYOUT: &str = "it needs \"messages\", \"conversations\", \"prompt\" with \"completion\", \
    \"instruction\" with \"output\", or \"text\"";

/// Whether an object with this key is one message, and no whole record.
pub(crate) fn is_message_key(key: &str) -> bool {
    matches!(key, "role" | "from")
}

/// One line of JSON Lines, or one item of a JSON array.
pub(crate) enum Record {
    Text(String),
    Chat(Chat),
}

impl Record {
    /// Data sets often hold a chat in two layouts, such as `messages` and a `text` that was rendered for some other
    /// model. The one with the most structure is read.
    pub fn new(value: Value) -> Result<Self, String> {
        let mut fields = match value {
            Value::String(text) => return Ok(Self::Text(text)),
            Value::Array(_) => Fields(Map::from_iter([("messages".to_owned(), value)])),
            Value::Object(fields) => Fields(fields),
            _ => return Err(UNKNOWN_LAYOUT.into()),
        };
        fields.0.retain(|_, value| !value.is_null());
        let Some(mut messages) = fields.messages()? else {
            return fields.text("text")?.map(Self::Text).ok_or_else(|| UNKNOWN_LAYOUT.into());
        };
        if messages.is_empty() {
            return Err("it has no messages".into());
        }
        if let Some(system) = fields.text("system")?.filter(|system| !system.is_empty())
            && messages[0]["role"] != "system"
        {
            messages.insert(0, message("system", system));
        }
        Ok(Self::Chat(Chat { messages, tools: fields.tools()? }))
    }
}

fn message(role: &str, content: impl Into<Value>) -> Value {
    json!({"role": role, "content": content.into()})
}

struct Fields(Map<String, Value>);

impl Fields {
    fn first_of<'a>(&self, names: &[&'a str]) -> Option<&'a str> {
        names.iter().copied().find(|&name| self.0.contains_key(name))
    }

    fn text(&mut self, name: &str) -> Result<Option<String>, String> {
        match self.0.swap_remove(name) {
            None => Ok(None),
            Some(Value::String(text)) => Ok(Some(text)),
            Some(_) => Err(format!("{name:?} must be a text")),
        }
    }

    /// Tables that cannot nest keep a list as JSON text.
    fn list(&mut self, name: &str) -> Result<Vec<Value>, String> {
        match self.0.swap_remove(name) {
            None => Ok(Vec::new()),
            Some(Value::Array(items)) => Ok(items),
            Some(Value::String(text)) if text.trim().is_empty() => Ok(Vec::new()),
            Some(Value::String(text)) if let Ok(items) = serde_json::from_str(&text) => Ok(items),
            Some(_) => Err(format!("{name:?} must be a list")),
        }
    }

    fn messages(&mut self) -> Result<Option<Vec<Value>>, String> {
        if let Some(name) = self.first_of(&["messages", "conversations", "conversation"]) {
            return self.listed_messages(name).map(Some);
        }
        let question = self.first_of(&["instruction", "prompt"]);
        let answer = self.first_of(&["completion", "output", "response"]);
        let (Some(question), Some(answer)) = (question, answer) else { return Ok(None) };
        let mut messages = self.history()?;
        self.append_input(question)?;
        messages.extend(self.turn(question, "user")?);
        messages.extend(self.turn(answer, "assistant")?);
        Ok(Some(messages))
    }

    fn listed_messages(&mut self, name: &str) -> Result<Vec<Value>, String> {
        let mut messages = Vec::new();
        for (number, item) in (1..).zip(self.list(name)?) {
            messages.push(openai_message(item).map_err(|cause| format!("message {number} of {name:?}: {cause}"))?);
        }
        Ok(messages)
    }

    /// A field that is either what `role` says or a list of messages.
    fn turn(&mut self, name: &str, role: &str) -> Result<Vec<Value>, String> {
        if self.0[name].is_array() {
            return self.listed_messages(name);
        }
        Ok(vec![message(role, self.text(name)?)])
    }

    /// Alpaca keeps what an instruction is about in a field of its own.
    fn append_input(&mut self, question: &str) -> Result<(), String> {
        if let Some(name) = self.first_of(&["input", "context"])
            && let Some(input) = self.text(name)?.filter(|input| !input.is_empty())
            && let Value::String(instruction) = &mut self.0[question]
        {
            *instruction = if instruction.is_empty() { input } else { format!("{instruction}\n\n{input}") };
        }
        Ok(())
    }

    fn history(&mut self) -> Result<Vec<Value>, String> {
        let pairs: Vec<(String, String)> = serde_json::from_value(self.list("history")?.into())
            .map_err(|_| "\"history\" must be a list of pairs of texts")?;
        Ok(pairs.into_iter().flat_map(|(asked, said)| [message("user", asked), message("assistant", said)]).collect())
    }

    fn tools(&mut self) -> Result<Option<Vec<Value>>, String> {
        let tools = self.list("tools")?;
        if !tools.iter().all(Value::is_object) {
            return Err("\"tools\" must be a list of objects".into());
        }
        Ok(Some(tools).filter(|tools| !tools.is_empty()))
    }
}

/// A message of OpenAI's as it is, and one of ShareGPT's translated.
fn openai_message(item: Value) -> Result<Value, String> {
    if item["role"].is_string() {
        let has_body =
            ["content", "tool_calls", "reasoning_content", "thinking"].iter().any(|key| item.get(key).is_some());
        return if has_body { Ok(item) } else { Err("it needs a \"content\"".into()) };
    }
    let speaker = item["from"].as_str().ok_or("it needs a \"role\" or a \"from\"")?;
    let said = item["value"].as_str().ok_or("its \"value\" must be a text")?;
    let role = match speaker.trim().to_lowercase().as_str() {
        "system" => "system",
        "human" | "user" => "user",
        "gpt" | "assistant" | "chatgpt" | "bing" | "bard" | "bot" | "model" => "assistant",
        "observation" | "tool" | "function" | "function_response" | "function-response" => "tool",
        "function_call" | "function-call" | "tool_call" => return tool_calls(said),
        _ => return Err(format!("its \"from\" is {speaker:?}, not \"human\", \"gpt\", \"system\" or the like")),
    };
    Ok(message(role, said))
}

fn tool_calls(json: &str) -> Result<Value, String> {
    let functions = match serde_json::from_str(json) {
        Ok(Value::Array(functions)) => functions,
        Ok(function @ Value::Object(_)) => vec![function],
        _ => return Err("its \"value\" must be a function call in JSON".into()),
    };
    let calls = functions.into_iter().map(|function| json!({"type": "function", "function": function}));
    Ok(json!({"role": "assistant", "content": "", "tool_calls": Value::from_iter(calls)}))
}
