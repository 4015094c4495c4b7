//! The cost table: what each format of each tensor would do to the model.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::affine::Format;
use crate::arch::Model;
use crate::stored::{VERSION, each_named, read_versioned, write_json};

/// What a table's costs measure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    /// Nats of KL per token, from measured sensitivity.
    Nats,
    /// Error relative to the tensor's own output, times a weight for its role.
    RoleWeighted,
    /// Mean squared output error.
    Raw,
}

/// The cost of one format.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cost {
    /// The format.
    pub format: Format,
    /// Its cost. Float costs nothing.
    pub cost: f64,
}

/// The cost of every format of every trunk matrix, by MLX module path.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CostTable {
    version: u32,
    /// What the costs measure.
    pub unit: Unit,
    /// The formats on offer, and their costs.
    #[serde(deserialize_with = "each_named")]
    pub tensors: BTreeMap<String, Vec<Cost>>,
}

impl CostTable {
    pub(super) fn new(unit: Unit, tensors: BTreeMap<String, Vec<Cost>>) -> Self {
        Self { version: VERSION, unit, tensors }
    }

    /// A table in which every format is free: enough to learn what the constraints allow.
    pub(super) fn blank(model: &Model, unit: Unit) -> Self {
        let mut tensors = BTreeMap::new();
        for tensor in model.matrices() {
            let free = Format::all_for(tensor.columns()).map(|format| Cost { format, cost: 0.0 });
            tensors.insert(tensor.module().to_owned(), free.collect());
        }
        Self::new(unit, tensors)
    }

    /// Reads a cost table.
    ///
    /// # Errors
    /// If it is malformed or has another version.
    pub fn read(path: &Path) -> Result<Self> {
        read_versioned(path)
    }

    /// Writes a cost table.
    ///
    /// # Errors
    /// If the file system fails.
    pub fn write(&self, path: &Path) -> Result<()> {
        write_json(path, self)
    }
}
