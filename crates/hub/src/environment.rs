//! Environment variables, read as Python's libraries read them.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::time::Duration;

use crate::error::{Error, Result};

/// People set huge timeouts to mean "never", and those overflow clocks and sockets.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);

pub(crate) struct Environment(pub BTreeMap<OsString, OsString>);

impl Environment {
    /// The value as it is, even if it is empty.
    pub fn raw(&self, name: &str) -> Result<Option<&str>> {
        let Some(value) = self.0.get(OsStr::new(name)) else { return Ok(None) };
        value.to_str().map(Some).ok_or_else(|| Error::bad_input(format!("{name} is not valid UTF-8")))
    }

    /// The value of the first of `names` that is not blank.
    pub fn first(&self, names: &[&str]) -> Result<Option<&str>> {
        for name in names {
            let value = self.raw(name)?.unwrap_or_default().trim();
            if !value.is_empty() {
                return Ok(Some(value));
            }
        }
        Ok(None)
    }

    pub fn flag(&self, names: &[&str]) -> Result<bool> {
        let value = self.first(names)?.unwrap_or_default();
        Ok(["1", "on", "yes", "true"].iter().any(|yes| value.eq_ignore_ascii_case(yes)))
    }

    /// A time in seconds. Zero counts as unset.
    pub fn timeout(&self, name: &str) -> Result<Option<Duration>> {
        let Some(text) = self.first(&[name])? else { return Ok(None) };
        let seconds = text.replace('_', "").parse::<f64>().ok().filter(|&seconds| seconds >= 0.0);
        let seconds =
            seconds.ok_or_else(|| Error::bad_input(format!("{name} is {text:?}, not a number of seconds")))?;
        let timeout = Duration::from_secs_f64(seconds.min(LONGEST_TIMEOUT.as_secs_f64()));
        Ok((!timeout.is_zero()).then_some(timeout))
    }

    /// The path in the first of `names` that is set, or else `default`, with `~`, `$NAME` and `${NAME}` expanded.
    pub fn path(&self, names: &[&str], default: &str) -> Result<String> {
        let path = self.first(names)?.unwrap_or(default);
        let path = self.expand_home(path).map_err(|error| error.about(names[0]))?;
        Ok(shellexpand::env_with_context_no_errors(&path, |name| self.raw(name).ok().flatten()).into_owned())
    }

    fn expand_home(&self, path: &str) -> Result<String> {
        let Some(rest) = path.strip_prefix('~') else { return Ok(path.to_owned()) };
        let (user, rest) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let is_ours = user.is_empty() || self.first(&["USER", "LOGNAME"])? == Some(user);
        let home = match self.first(&["HOME"])? {
            Some(home) => Some(home.to_owned()),
            None => std::env::home_dir().and_then(|home| home.into_os_string().into_string().ok()),
        };
        match home {
            Some(home) if is_ours => Ok(home + rest),
            _ => Err(Error::bad_input(format!("the folder ~{user} is not known; give a full path for {path:?}"))),
        }
    }
}
