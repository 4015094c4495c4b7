//! Where a head goes, in what formats, and what config.json must then say.

use serde_json::{Value, json};

/// What the name of every head tensor starts with.
pub const PREFIX: &str = "language_model.mtp.";
/// The head's own shard. Loaders read only files that match `model*.safetensors`.
pub const SHARD: &str = "model-mtp.safetensors";
/// Drafts are verified by the trunk, so a head's rounding costs speed and never correctness.
pub const DEFAULT_BITS: usize = 4;

const LAYERS_KEY: &str = "mtp_num_hidden_layers";
const QUANTIZATION_KEYS: [&str; 2] = ["quantization", "quantization_config"];

/// A quantized module of the head.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Module {
    /// The full module path.
    pub path: String,
    /// Bits per code.
    pub bits: usize,
    /// Weights per scale.
    pub group: usize,
}

/// Whether a safetensors name belongs to a head, by the test that loaders use.
pub fn is_head_tensor(name: &str) -> bool {
    name.contains("mtp.")
}

/// The bits of a module in a head of `bits`. The two gates are tiny and decide routing, so they keep 8.
pub fn module_bits(path: &str, bits: usize) -> usize {
    if path.ends_with(".mlp.gate") || path.ends_with(".mlp.shared_expert_gate") { bits.max(8) } else { bits }
}

pub(crate) fn declarations(config: &Value) -> [u64; 2] {
    [config, &config["text_config"]].map(|level| level[LAYERS_KEY].as_u64().unwrap_or(0))
}

/// How many head layers a config declares, at either level.
pub fn declared_layers(config: &Value) -> u64 {
    declarations(config).into_iter().max().unwrap_or(0)
}

/// Makes a config declare no head, and drops the head's quantization entries.
pub fn remove_from_config(config: &mut Value) {
    let Some(top) = config.as_object_mut() else { return };
    top.shift_remove(LAYERS_KEY);
    for (key, table) in top.iter_mut().filter_map(|(key, value)| Some((key.as_str(), value.as_object_mut()?))) {
        if key == "text_config" || QUANTIZATION_KEYS.contains(&key) {
            table.retain(|key, _| key != LAYERS_KEY && !is_head_tensor(key));
        }
    }
}

/// Makes a config declare one head with these quantized modules, in place of any earlier head.
pub fn graft_config(config: &mut Value, modules: &[Module]) {
    remove_from_config(config);
    let Some(top) = config.as_object_mut() else { return };
    top.insert(LAYERS_KEY.into(), 1.into());
    if let Some(text) = top.get_mut("text_config").and_then(Value::as_object_mut) {
        text.insert(LAYERS_KEY.into(), 1.into());
    }
    let Some(first) = modules.first() else { return };
    let mut table = match top.get(QUANTIZATION_KEYS[0]) {
        Some(table) if table.is_object() => table.clone(),
        _ => json!({"group_size": first.group, "bits": first.bits, "mode": "affine"}),
    };
    for module in modules {
        table[&module.path] = json!({"group_size": module.group, "bits": module.bits});
    }
    top.extend(QUANTIZATION_KEYS.map(|key| (key.to_owned(), table.clone())));
}
