//! States a model, a cost table and a recipe's constraints as an allocation problem. Its items are the model's
//! [matrices](Model::matrices), in their order.

use std::collections::HashMap;
use std::path::Path;

use super::costs::{CostTable, Unit};
use super::layout::tensor_bytes;
use super::recipe::{Recipe, Target};
use crate::affine::Format;
use crate::alloc::{Choice, FLOAT_BITS, Item, Policy, Problem};
use crate::arch::{Model, Role, Tensor};
use crate::gguf::Header;
use crate::{Error, Result};

const ALWAYS: &str = include_str!("policies/always.toml");
const UNMEASURED: &str = include_str!("policies/unmeasured.toml");

pub(super) fn format_of(choice: &Choice) -> Option<Format> {
    Format::new(choice.bits, choice.group).ok()
}

/// The problem without any constraint.
pub(super) fn unconstrained(model: &Model, costs: &CostTable) -> Result<Problem> {
    let items = model.matrices().map(|tensor| item(model, tensor, costs));
    Ok(Problem::new(items.collect::<Result<_>>()?)?)
}

fn item(model: &Model, tensor: &Tensor, costs: &CostTable) -> Result<Item> {
    let Some(offered) = costs.tensors.get(tensor.module()) else {
        return Err(Error::Refused(format!("the cost table does not fit this model: it lacks {:?}", tensor.module())));
    };
    let choice = |format: Option<Format>, error| {
        let (bits, group) = format.map_or((FLOAT_BITS, 0), |format| (format.bits(), format.group()));
        let bytes = tensor_bytes(tensor, format);
        let traffic = (bytes as f64 * model.read_share(tensor)).ceil() as u64;
        Choice { bits, group, bytes, error, traffic }
    };
    let fitting = offered.iter().filter(|cost| tensor.columns().is_multiple_of(cost.format.group()));
    let mut choices: Vec<Choice> = fitting.map(|cost| choice(Some(cost.format), cost.cost)).collect();
    choices.push(choice(None, 0.0));
    Ok(Item { name: tensor.module().to_owned(), role: tensor.role.name().to_owned(), layer: tensor.layer, choices })
}

/// The problem under the user's policy and floors, and the defaults that those leave room for.
pub(super) fn constrained(model: &Model, costs: &CostTable, recipe: &Recipe) -> Result<Problem> {
    let mut problem = unconstrained(model, costs)?;
    if let Some(policy) = &recipe.policy {
        policy.constrain(&mut problem)?;
    }
    for path in &recipe.floors_from {
        add_floors(&mut problem, model, path)?;
    }
    match recipe.target {
        Target::Uniform(format) => ask_for(&mut problem, model, format),
        _ => add_defaults(&mut problem, costs.unit)?,
    }
    Ok(problem)
}

/// The smallest plan then has `format` wherever nothing else has been said.
fn ask_for(problem: &mut Problem, model: &Model, format: Format) {
    for (item, tensor) in model.matrices().enumerate() {
        let pinned = problem.pinned(item);
        if !pinned.bits {
            let bits = if tensor.role == Role::Router { 8 } else { format.bits() };
            problem.floor(item, bits, "the bits asked for");
        }
        if !pinned.group {
            problem.pin_group(item, format.group(), "the group asked for");
        }
    }
}

fn add_defaults(problem: &mut Problem, unit: Unit) -> Result<()> {
    if unit != Unit::Raw {
        Policy::parse("default", ALWAYS)?.constrain_unpinned(problem)?;
    }
    if unit == Unit::RoleWeighted {
        Policy::parse("default for unmeasured sensitivity", UNMEASURED)?.constrain_unpinned(problem)?;
    }
    Ok(())
}

fn add_floors(problem: &mut Problem, model: &Model, path: &Path) -> Result<()> {
    let header = Header::open(path)?;
    let stored: HashMap<_, _> = header.tensors.iter().map(|tensor| (tensor.name.as_str(), tensor)).collect();
    for (item, tensor) in model.matrices().enumerate() {
        let theirs = tensor.gguf_names().find_map(|name| stored.get(name));
        let Some(theirs) = theirs.filter(|theirs| theirs.columns() == tensor.columns()) else {
            let cause = format!("it has no {:?} of this model's width; it is another model", tensor.gguf_name);
            return Err(Error::file(path, cause));
        };
        let bits = theirs.kind.nominal_bits().unwrap_or(8).max(2);
        let reason = format!("{} in {}", theirs.kind.name(), path.file_name().unwrap_or_default().display());
        problem.floor(item, bits.into(), &reason);
    }
    Ok(())
}
