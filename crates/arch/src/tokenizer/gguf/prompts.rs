//! A GGUF's chat templates, made to give in transformers the prompts that they give in llama.cpp.

use serde_json::{Value, json};

use crate::Error;
use crate::fields::Fields;
use crate::tokenizer::templates::{DEFAULT, Templates};

const KEY: &str = "tokenizer.chat_template";
/// What llama.cpp takes the template `chatml` to mean.
const CHATML: &str = "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}\
                      {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

/// `tokenizer.chat_template`, and each `tokenizer.chat_template.NAME`.
pub(super) fn read(metadata: &Value) -> Result<Templates, Error> {
    let fields = Fields::new(metadata);
    let mut templates = Templates::default();
    for key in metadata.as_object().into_iter().flat_map(|object| object.keys()) {
        if let Some(name) = key.strip_prefix(KEY).and_then(|rest| rest.strip_prefix('.')) {
            templates.0.insert(name.to_owned(), fields.text(key)?.to_owned());
        }
    }
    templates.0.retain(|name, template| name != DEFAULT && !template.is_empty());

    let stated = if fields.get(KEY).is_some() { Some(fields.text(KEY)?) } else { None };
    let default = match (stated, templates.0.get("tool_use")) {
        (None | Some("" | "chatml"), Some(tool_use)) => tool_use.clone(),
        (None, None) => return Ok(templates),
        (Some("" | "chatml"), None) => CHATML.to_owned(),
        (Some(template), _) => template.to_owned(),
    };
    templates.0.insert(DEFAULT.to_owned(), default);
    Ok(templates)
}

/// Has a template start with `bos`. llama.cpp puts that before any prompt that lacks it, and transformers does not.
pub(super) fn start_with(template: &mut String, bos: &str) {
    if template.contains("bos_token") || template.starts_with(bos) {
        return;
    }
    // Jinja drops a line end that follows a tag or ends the template, so these leave the template's own as they were.
    let body = template.strip_suffix('\n').unwrap_or(template);
    *template = if body.contains(bos) {
        format!(
            "{{% set whole_prompt %}}\n{body}{{{{ '' }}}}{{% endset %}}\
             {{{{ '' if whole_prompt.startswith(bos_token) else bos_token }}}}{{{{ whole_prompt }}}}"
        )
    } else {
        format!("{{{{ bos_token }}}}{{# llama.cpp adds this token #}}\n{template}")
    };
}

/// Gives a template a variable that the tokenizer config cannot hold.
pub(super) fn define(template: &mut String, variable: &str, text: &str) {
    if template.contains(variable) {
        *template = format!("{{% set {variable} = {} %}}\n{template}", json!(text));
    }
}
