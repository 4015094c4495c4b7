//! The table in config.json that tells MLX loaders each module's format.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::Error;
use crate::fields::Fields;

/// States which modules are quantized, as `(path, bits, group)`, under both keys that loaders read.
/// The most common format becomes the default, and every other module gets an entry of its own. A path is a
/// [`Tensor::module`](crate::Tensor::module). Start from [`mlx_config`](crate::mlx_config), since mlx-lm has other defaults than
/// transformers.
///
/// # Errors
/// [`Error::Field`] if `config` is no object, a path ends in `.weight`, or MLX lacks the bits or the group.
pub fn set_quantization(config: &mut Value, modules: &[(&str, usize, usize)]) -> Result<(), Error> {
    Fields::new(config).require(config.is_object(), "quantization", "can be set only in an object")?;
    for &(path, bits, group) in modules {
        let plausible =
            !path.ends_with(".weight") && [2, 3, 4, 5, 6, 8].contains(&bits) && [32, 64, 128].contains(&group);
        Fields::new(config).require(plausible, path, "needs a module's path, then bits and a group that MLX has")?;
    }
    let mut counts = BTreeMap::new();
    for &(_, bits, group) in modules {
        *counts.entry((bits, group)).or_insert(0) += 1;
    }
    let Some((default, _)) = counts.into_iter().max_by_key(|&(_, count)| count) else { return Ok(()) };
    let mut table = json!({"group_size": default.1, "bits": default.0, "mode": "affine"});
    for &(path, bits, group) in modules.iter().filter(|module| (module.1, module.2) != default) {
        table[path] = json!({"group_size": group, "bits": bits});
    }
    config["quantization"] = table.clone();
    config["quantization_config"] = table;
    Ok(())
}

/// The bits and group that a config gives to a module that has scales.
///
/// # Errors
/// [`Error::Field`] if the config states no quantization, or a mode other than affine.
pub fn module_quantization(config: &Value, path: &str) -> Result<(usize, usize), Error> {
    let table = Fields::new(config).get("quantization").ok_or_else(|| Error::field("quantization", "is missing"))?;
    let entry = Fields::new(table.get(path).filter(|entry| entry.is_object()).unwrap_or(table));
    entry.require(entry.get("mode").is_none_or(|mode| mode == "affine"), "mode", "must be \"affine\"")?;
    Ok((entry.size_or("bits", 4)?, entry.size_or("group_size", 64)?))
}
