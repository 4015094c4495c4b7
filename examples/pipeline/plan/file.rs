//! The plan file: a format for every matrix.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::affine::{Dtype, Format};
use crate::arch::{Model, Tensor};
use crate::stored::{VERSION, each_named, read_versioned, write_json};
use crate::{Error, Result, mtp};

/// Each matrix's format by MLX module path. `None` leaves it in float.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Plan {
    version: u32,
    /// The type of scales and floats.
    pub dtype: Dtype,
    /// The formats.
    #[serde(deserialize_with = "each_named")]
    pub tensors: BTreeMap<String, Option<Format>>,
}

impl Plan {
    /// A plan with these formats.
    pub fn new(dtype: Dtype, tensors: BTreeMap<String, Option<Format>>) -> Self {
        Self { version: VERSION, dtype, tensors }
    }

    /// Reads a plan file.
    ///
    /// # Errors
    /// If it is malformed, has another version, or names a format that MLX lacks.
    pub fn read(path: &Path) -> Result<Self> {
        read_versioned(path)
    }

    /// Writes a plan file.
    ///
    /// # Errors
    /// If the file system fails.
    pub fn write(&self, path: &Path) -> Result<()> {
        write_json(path, self)
    }

    /// A tensor's format, or `None` for float.
    pub fn format(&self, tensor: &Tensor) -> Option<Format> {
        self.tensors.get(tensor.module()).copied().flatten()
    }

    /// Gives the MTP head's matrices `bits` bits where the plan is silent, and drops entries for a head that the model
    /// lacks.
    pub(crate) fn with_head(mut self, model: &Model, bits: usize) -> Result<Self> {
        self.tensors.retain(|module, _| model.mtp.is_some() || !mtp::is_head_tensor(module));
        for tensor in model.tensors().iter().filter(|tensor| tensor.mtp && tensor.is_matrix()) {
            let bits = mtp::module_bits(tensor.module(), bits);
            let format = Format::new(bits, 64).map_err(|error| Error::Refused(format!("MTP head: {error}")))?;
            self.tensors.entry(tensor.module().to_owned()).or_insert(format.narrowed_for(tensor.columns()));
        }
        Ok(self)
    }

    /// Checks that the plan covers exactly this model's matrices, in formats that fit them.
    pub(crate) fn check(&self, model: &Model) -> Result<()> {
        let refused = |module: &str, cause: &str| {
            Err(Error::Refused(format!("the plan does not fit this model: tensor {module:?} {cause}")))
        };
        let matrices: BTreeMap<_, _> =
            model.tensors().iter().filter(|t| t.is_matrix()).map(|t| (t.module(), t.columns())).collect();
        if let Some(module) = self.tensors.keys().find(|module| !matrices.contains_key(module.as_str())) {
            return refused(module, "is not one of its matrices");
        }
        for (module, columns) in matrices {
            match self.tensors.get(module) {
                None => return refused(module, "is not in the plan"),
                Some(Some(format)) if !columns.is_multiple_of(format.group()) => {
                    return refused(
                        module,
                        &format!("is {columns} wide, which groups of {} do not divide", format.group()),
                    );
                }
                Some(_) => {}
            }
        }
        Ok(())
    }
}
