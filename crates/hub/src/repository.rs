use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result};

/// A model repository, as `ORG/NAME[@REVISION][:QUANT]` or `ORG/NAME[@REVISION][:FILE.gguf]`.
///
/// ```
/// use quantloom_hub::Repository;
/// let repository: Repository = "org/name:Q8_0".parse()?;
/// assert_eq!((repository.to_string().as_str(), repository.gguf()), ("org/name@main", Some("Q8_0")));
/// assert!("org/name@../elsewhere".parse::<Repository>().is_err());
/// # Ok::<(), quantloom_hub::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Repository {
    id: String,
    revision: String,
    gguf: Option<String>,
}

impl Repository {
    /// `ORG/NAME`.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// A branch, a tag or a commit.
    pub fn revision(&self) -> &str {
        &self.revision
    }

    /// The quant or the file that was asked for.
    pub fn gguf(&self) -> Option<&str> {
        self.gguf.as_deref()
    }
}

/// Whether a name from the hub or the user stays inside the folder that it is joined to.
pub(crate) fn stays_inside(name: &str) -> bool {
    name.split('/').all(|part| !matches!(part, "" | "." | ".."))
}

/// The cache joins an owner and a name with `--`, so neither may hold that.
fn is_name(name: &str) -> bool {
    let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let is_allowed = |c: char| is_word(c) || c == '-' || c == '.';
    name.starts_with(is_word) && name.chars().all(is_allowed) && !name.contains("--") && !name.contains("..")
}

impl FromStr for Repository {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let (rest, gguf) = match text.split_once(':') {
            Some((rest, gguf)) => (rest, Some(gguf)),
            None => (text, None),
        };
        let (id, revision) = rest.split_once('@').unwrap_or((rest, "main"));
        let is_id = id.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name));
        if !(is_id && stays_inside(revision) && gguf.is_none_or(stays_inside)) {
            return Err(Error::bad_input(format!("{text:?} is no hub id of the form ORG/NAME[@REVISION][:QUANT]")));
        }
        Ok(Self { id: id.into(), revision: revision.into(), gguf: gguf.map(Into::into) })
    }
}

impl fmt::Display for Repository {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}@{}", self.id, self.revision)
    }
}
