//! States a model, a cost table and a recipe's constraints as an allocation problem.

use std::collections::HashMap;
use std::path::Path;

use crate::affine::Format;
use crate::alloc::{Choice, FLOAT_BITS, Item, Policy, Problem};
use crate::arch::{Model, Role, Tensor};
use crate::error::At;
use crate::gguf::Header;
use crate::output::tensor_bytes;
use crate::{CostTable, Error, Recipe, Result, Target, Unit, checkpoint};

const NAMED: [(&str, &str); 4] = [
    ("experts23", include_str!("policies/experts23.toml")),
    ("mixed2", include_str!("policies/mixed2.toml")),
    ("mixed23", include_str!("policies/mixed23.toml")),
    ("q8", include_str!("policies/q8.toml")),
];
const ALWAYS: &str = include_str!("policies/always.toml");
const UNMEASURED: &str = include_str!("policies/unmeasured.toml");

/// The names of the policies that are built in.
pub fn policy_names() -> Vec<&'static str> {
    NAMED.iter().map(|(name, _)| *name).collect()
}

/// A built-in policy by name, or a policy file.
///
/// # Errors
/// If it is neither, is malformed, or names a role or format that does not exist.
pub fn load_policy(name_or_path: &Path) -> Result<Policy> {
    let named =
        NAMED.iter().find(|(name, _)| name_or_path.as_os_str().eq_ignore_ascii_case(name) && !name_or_path.is_file());
    let policy = match named {
        Some((name, text)) => Policy::parse(name, text)?,
        None if name_or_path.exists() => {
            Policy::parse(&name_or_path.to_string_lossy(), &checkpoint::files::read_text(name_or_path)?)?
        }
        None => {
            return Err(Error::file(
                name_or_path,
                format!("no such policy file; the built-in ones are {}", policy_names().join(", ")),
            ));
        }
    };
    let known: Vec<_> = Role::ALL.iter().filter(|&&role| role != Role::Small).map(|role| role.name()).collect();
    if let Some(role) = policy.roles().find(|role| !known.contains(&role.trim().to_lowercase().as_str())) {
        return Err(Error::file(
            name_or_path,
            format!("there is no role {role:?}; the roles are {}", known.join(", ")),
        ));
    }
    for (bits, group) in policy.pins() {
        Format::new(bits.filter(|&bits| bits != FLOAT_BITS).unwrap_or(8), group.unwrap_or(64)).at(name_or_path)?;
    }
    Ok(policy)
}

/// The trunk's matrices, in the order of the problem's items.
pub(crate) fn matrices(model: &Model) -> impl Iterator<Item = &Tensor> {
    model.trunk().filter(|tensor| tensor.is_matrix())
}

pub(crate) fn format_of(choice: &Choice) -> Option<Format> {
    Format::new(choice.bits, choice.group).ok()
}

/// The problem without any constraint.
pub(crate) fn unconstrained(model: &Model, costs: &CostTable) -> Result<Problem> {
    let item = |tensor: &Tensor| {
        let missing =
            || Error::Refused(format!("the cost table does not fit this model: it lacks {:?}", tensor.module()));
        let offered = costs.tensors.get(tensor.module()).ok_or_else(missing)?.iter();
        let offered = offered.filter(|cost| tensor.columns().is_multiple_of(cost.format.group()));
        let choice = |(format, error): (Option<Format>, f64)| {
            let (bits, group) = format.map_or((FLOAT_BITS, 0), |format| (format.bits(), format.group()));
            let bytes = tensor_bytes(tensor, format);
            Choice { bits, group, bytes, error, traffic: (bytes as f64 * model.read_share(tensor)).ceil() as u64 }
        };
        let choices = offered.map(|cost| (Some(cost.format), cost.cost)).chain([(None, 0.0)]).map(choice).collect();
        Ok(Item { name: tensor.module().to_owned(), role: tensor.role.name().to_owned(), layer: tensor.layer, choices })
    };
    Ok(Problem::new(matrices(model).map(item).collect::<Result<_>>()?)?)
}

/// The problem under the user's policy and floors, and the defaults that those leave room for.
pub(crate) fn constrained(model: &Model, costs: &CostTable, recipe: &Recipe) -> Result<Problem> {
    let mut problem = unconstrained(model, costs)?;
    if let Some(policy) = &recipe.policy {
        policy.constrain(&mut problem)?;
    }
    for path in &recipe.floors_from {
        add_floors(&mut problem, model, path)?;
    }
    if let Target::Uniform(format) = recipe.target {
        for (item, tensor) in matrices(model).enumerate() {
            let pinned = problem.pinned(item);
            if !pinned.bits {
                problem.floor(item, if tensor.role == Role::Router { 8 } else { format.bits() }, "the bits asked for");
            }
            if !pinned.group {
                problem.pin_group(item, format.group(), "the group asked for");
            }
        }
        return Ok(problem);
    }
    let defaults: &[_] = match costs.unit {
        Unit::Nats => &[("default", ALWAYS)],
        Unit::RoleWeighted => &[("default", ALWAYS), ("default for unmeasured sensitivity", UNMEASURED)],
        Unit::Raw => &[],
    };
    for (name, text) in defaults {
        Policy::parse(name, text)?.constrain_unpinned(&mut problem)?;
    }
    Ok(problem)
}

fn add_floors(problem: &mut Problem, model: &Model, path: &Path) -> Result<()> {
    let header = Header::open(path)?;
    let stored: HashMap<_, _> = header.tensors.iter().map(|tensor| (tensor.name.as_str(), tensor)).collect();
    for (item, tensor) in matrices(model).enumerate() {
        let tied = (tensor.role == Role::Head).then_some("token_embd.weight");
        let names = [Some(tensor.gguf_name.as_str()), tensor.gguf_joined_name(), tied];
        let theirs = names
            .into_iter()
            .flatten()
            .find_map(|name| stored.get(name))
            .filter(|theirs| theirs.columns() == tensor.columns());
        let theirs = theirs.ok_or_else(|| {
            Error::file(path, format!("it has no {:?} of this model's width; it is another model", tensor.gguf_name))
        })?;
        let reason = format!("{} in {}", theirs.kind.name(), path.file_name().unwrap_or_default().display());
        problem.floor(item, theirs.kind.nominal_bits().unwrap_or(8).max(2).into(), &reason);
    }
    Ok(())
}
