//! The YAML at the top of a model card.

use serde::de::DeserializeOwned;
use serde_saphyr::DuplicateKeyPolicy;

const MAX_BYTES: usize = 1 << 20;

/// A card's front matter, which is empty if there is none, and the rest. The fences are those that the hub accepts.
pub(crate) fn split(card: &str) -> (&str, &str) {
    let is_fence = |line: &str| line.trim_end() == "---";
    let Some((_, rest)) = card.trim_start().split_once('\n').filter(|(first, _)| is_fence(first)) else {
        return ("", card);
    };
    let mut length = 0;
    for line in rest.split_inclusive('\n') {
        if is_fence(line) {
            return (&rest[..length], &rest[length + line.len()..]);
        }
        length += line.len();
    }
    ("", card)
}

/// Reads fields within the parser's limits on nesting and aliases. The error is the cause, without a file's name.
pub(crate) fn parse<T: DeserializeOwned + Default>(yaml: &str, repeats: DuplicateKeyPolicy) -> Result<T, String> {
    if yaml.len() > MAX_BYTES {
        return Err("its front matter passes the limit of 1 MiB".into());
    }
    let options = serde_saphyr::options! { duplicate_keys: repeats, with_snippet: false };
    // In place of the opening fence, so that the error's line number is the card's.
    match serde_saphyr::from_str_with_options::<Option<T>>(&format!("\n{yaml}"), options) {
        Ok(fields) => Ok(fields.unwrap_or_default()),
        Err(error) => {
            let cause = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
            Err(format!("its front matter cannot be read: {cause}"))
        }
    }
}
