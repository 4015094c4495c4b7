use serde_json::Value;

use crate::graft::declarations;
use crate::{PREFIX, is_head_tensor};

/// A tensor found in a build.
#[derive(Clone, Copy, Debug)]
pub struct Stored<'a> {
    /// The full name.
    pub name: &'a str,
    /// The stored shape.
    pub shape: &'a [usize],
    /// The name of the file that holds it.
    pub file: &'a str,
}

/// Every reason why a runtime would miss this build's head, or compute the trunk wrongly because of it.
/// A build that neither holds nor declares a head has none. `index` is the parsed index file, or null.
pub fn check(config: &Value, index: &Value, tensors: &[Stored]) -> Vec<String> {
    let head: Vec<_> = tensors.iter().filter(|tensor| is_head_tensor(tensor.name)).collect();
    let declared = declarations(config);
    if head.is_empty() {
        return Vec::from_iter(
            (declared != [0, 0]).then(|| "config.json declares an MTP head, but no shard holds one".into()),
        );
    }
    let mut faults = Vec::new();
    if declared.contains(&0) {
        faults.push("config.json must state mtp_num_hidden_layers both at the top and in text_config".into());
    }
    let converted = |tensor: &&Stored| tensor.name.ends_with("conv1d.weight") && tensor.shape.last() == Some(&1);
    if let Some(Stored { name, .. }) = tensors.iter().find(converted) {
        faults.push(format!("{name} is in the converted form, so with a head mlx-lm 0.31.3 adds 1 to the norms twice"));
    }
    for Stored { name, file, .. } in head {
        if !name.starts_with(PREFIX) {
            faults.push(format!("{name} does not start with {PREFIX}"));
        }
        if !(file.starts_with("model") && file.ends_with(".safetensors")) {
            faults.push(format!("{name} is in {file}, which loaders do not read"));
        }
        if index["weight_map"][name] != *file {
            faults.push(format!("the index does not place {name} in {file}"));
        }
        if let Some(module) = name.strip_suffix(".scales").filter(|module| !config["quantization"][module].is_object())
        {
            faults.push(format!("config.json has no quantization entry for {module}"));
        }
    }
    faults
}
