//! Policies by name or from a file.

use std::path::Path;

use crate::affine::Format;
use crate::alloc::{FLOAT_BITS, Policy};
use crate::arch::Role;
use crate::error::At;
use crate::{Error, Result, checkpoint};

const NAMED: [(&str, &str); 4] = [
    ("experts23", include_str!("policies/experts23.toml")),
    ("mixed2", include_str!("policies/mixed2.toml")),
    ("mixed23", include_str!("policies/mixed23.toml")),
    ("q8", include_str!("policies/q8.toml")),
];

/// The names of the policies that are built in.
pub fn policy_names() -> Vec<&'static str> {
    NAMED.iter().map(|(name, _)| *name).collect()
}

/// A built-in policy by name, or a policy file.
///
/// # Errors
/// If it is neither, is malformed, or names a role or format that does not exist.
pub fn load_policy(name_or_path: &Path) -> Result<Policy> {
    let is_named = |name: &str| name_or_path.as_os_str().eq_ignore_ascii_case(name) && !name_or_path.is_file();
    if let Some((name, text)) = NAMED.iter().find(|(name, _)| is_named(name)) {
        return Ok(Policy::parse(name, text)?);
    }
    if !name_or_path.exists() {
        let cause = format!("no such policy file; the built-in ones are {}", policy_names().join(", "));
        return Err(Error::file(name_or_path, cause));
    }
    let text = checkpoint::files::read_text(name_or_path)?;
    let policy = Policy::parse(&name_or_path.to_string_lossy(), &text)?;
    check_words(&policy).at(name_or_path)?;
    Ok(policy)
}

/// The solver takes any role and format, so a misspelt one would apply to nothing.
fn check_words(policy: &Policy) -> Result<(), String> {
    let known: Vec<_> = Role::ALL.iter().filter(|&&role| role != Role::Small).map(|role| role.name()).collect();
    if let Some(role) = policy.roles().find(|role| !known.contains(&role.trim().to_lowercase().as_str())) {
        return Err(format!("there is no role {role:?}; the roles are {}", known.join(", ")));
    }
    for (bits, group) in policy.pins() {
        let bits = bits.filter(|&bits| bits != FLOAT_BITS).unwrap_or(8);
        Format::new(bits, group.unwrap_or(64)).map_err(|error| error.to_string())?;
    }
    Ok(())
}
