//! What the forward pass and rounding read a model through.

use std::collections::HashMap;
use std::ops::Range;

use crate::{Error, Model, Naming, Store, StoreError, Tensor, TensorId};

/// A source of a model's weights, in MLX's shapes and order, with norms as true multipliers.
pub trait Weights: Sync {
    /// The model that the weights belong to.
    fn model(&self) -> &Model;

    /// Fills `out` with `rows` of a tensor, counted over all experts.
    ///
    /// # Errors
    /// If the rows cannot be read or hold a value that is not finite.
    fn read_rows(&self, tensor: TensorId, rows: Range<usize>, out: &mut [f32]) -> Result<(), Error>;

    /// [`read_rows`](Self::read_rows) into a new vector.
    ///
    /// # Errors
    /// As `read_rows`.
    fn rows(&self, tensor: TensorId, rows: Range<usize>) -> Result<Vec<f32>, Error> {
        let mut out = vec![0.0; rows.len() * self.model()[tensor].columns()];
        self.read_rows(tensor, rows, &mut out)?;
        Ok(out)
    }

    /// A whole tensor. Meant for the small ones.
    ///
    /// # Errors
    /// As `read_rows`.
    fn whole(&self, tensor: TensorId) -> Result<Vec<f32>, Error> {
        self.rows(tensor, 0..self.model()[tensor].rows())
    }
}

/// Weights that are all in memory. As a [`Store`], it has them under MLX's names. For files, see [`Bound`](crate::Bound).
#[derive(Clone, Debug)]
pub struct InMemory {
    model: Model,
    values: Vec<Vec<f32>>,
    by_name: HashMap<String, TensorId>,
}

impl InMemory {
    /// Asks `values` for each tensor in turn, row-major and as [`Weights`] gives it.
    ///
    /// # Errors
    /// [`Error::Tensor`] if one has another length, or a value that is not finite.
    pub fn new(model: Model, values: impl FnMut(&Tensor) -> Vec<f32>) -> Result<Self, Error> {
        let values: Vec<_> = model.tensors().iter().map(values).collect();
        for (tensor, values) in model.tensors().iter().zip(&values) {
            if values.len() != tensor.values() {
                let cause = format!("has shape {:?}, but is given {} values", tensor.shape, values.len());
                return Err(Error::tensor(&tensor.name, cause));
            }
            check_finite(&tensor.name, values)?;
        }
        let by_name = model.tensors().iter().map(|tensor| (tensor.name.clone(), tensor.id)).collect();
        Ok(Self { model, values, by_name })
    }
}

impl Weights for InMemory {
    fn model(&self) -> &Model {
        &self.model
    }

    fn read_rows(&self, id: TensorId, rows: Range<usize>, out: &mut [f32]) -> Result<(), Error> {
        check_rows(&self.model[id], &rows, out)?;
        out.copy_from_slice(&self.values[id][rows.start * self.model[id].columns()..][..out.len()]);
        Ok(())
    }
}

impl Store for InMemory {
    fn naming(&self) -> Naming {
        Naming::Safetensors
    }

    fn names(&self) -> Vec<&str> {
        self.model.tensors().iter().map(|tensor| tensor.name.as_str()).collect()
    }

    fn shape(&self, name: &str) -> Option<&[usize]> {
        Some(&self.model[*self.by_name.get(name)?].shape)
    }

    fn read(&self, name: &str, start: usize, out: &mut [f32]) -> Result<(), StoreError> {
        let values = self.by_name.get(name).and_then(|&id| self.values[id].get(start..)?.get(..out.len()));
        out.copy_from_slice(values.ok_or_else(|| Error::tensor(name, "has no such values"))?);
        Ok(())
    }
}

pub(crate) fn check_rows(tensor: &Tensor, rows: &Range<usize>, out: &[f32]) -> Result<(), Error> {
    match rows.start <= rows.end && rows.end <= tensor.rows() && out.len() == rows.len() * tensor.columns() {
        true => Ok(()),
        false => Err(Error::tensor(&tensor.name, format!("has no rows {rows:?} of {} values", out.len()))),
    }
}

pub(crate) fn check_finite(name: &str, values: &[f32]) -> Result<(), Error> {
    let finite = values.iter().fold(true, |all, value| all & value.is_finite());
    if finite { Ok(()) } else { Err(Error::tensor(name, "holds a value that is not finite (NaN or infinity)")) }
}
