//! Finds a model's tensors in a container, and reads them in MLX's order.

mod leftovers;
mod names;
mod place;
mod raw_form;

use std::ops::Range;

use self::leftovers::Leftovers;
use self::names::Names;
use self::place::Place;
use self::raw_form::RawForm;
use crate::settings::Loader;
use crate::store::are_equal;
use crate::tensor::{Form, Order};
use crate::weights::{check_finite, check_rows};
use crate::{Error, Model, Naming, Store, Tensor, TensorId, Weights};

/// A model whose tensors have been found in a store, with the right shapes, and none left over that its runtime uses.
pub struct Bound<S> {
    model: Model,
    store: S,
    places: Vec<Option<Place>>,
    raw: RawForm,
    leftovers: Leftovers,
}

impl<S: Store> Bound<S> {
    /// Finds every tensor of `model`. If the store has none of the MTP head's, the model loses its head. If it has
    /// an output matrix that differs from the embedding, the model is untied, as in transformers.
    ///
    /// # Errors
    /// [`Error::Tensor`] if a tensor is missing or has another shape, or if one that is not part of the model could
    /// change what the source's runtime computes.
    pub fn new(mut model: Model, store: S) -> Result<Self, Error> {
        let names = Names::new(&model, &store)?;
        if has_own_output(&model, &names, &store)? {
            let untied = model.untied()?;
            model = if model.mtp.is_some() { untied } else { untied.without_mtp() };
            model.remarks.push("lm_head.weight differs from the embedding, so the two are not tied".into());
        }
        let mut places = find_all(&model, &names, &store)?;
        let is_stored = |tensor: &Tensor| places[tensor.id].as_ref().and_then(Place::name).is_some();
        if !model.tensors.iter().any(|tensor| tensor.mtp && is_stored(tensor)) {
            model = model.without_mtp();
            places.truncate(model.tensors.len());
        }
        Self::of(model, store, places, false)
    }

    /// Finds only the MTP head's tensors, in a store that may lack the trunk.
    ///
    /// # Errors
    /// As [`new`](Self::new).
    pub fn mtp_only(mut model: Model, store: S) -> Result<Self, Error> {
        // The store need not be for the trunk's runtime.
        let loader = std::mem::take(&mut model.reading.loader);
        let places = find_all(&model, &Names::new(&model, &store)?, &store)?;
        model.reading.loader = loader;
        Self::of(model, store, places, true)
    }

    fn of(model: Model, store: S, places: Vec<Option<Place>>, head_only: bool) -> Result<Self, Error> {
        let mut wanted = model.tensors.iter().filter(|tensor| tensor.mtp || !head_only);
        if let Some(tensor) = wanted.find(|tensor| places[tensor.id].is_none()) {
            let name = match store.naming() {
                Naming::Gguf => &tensor.gguf_name,
                Naming::Safetensors => tensor.hf_joined.as_ref().map_or(&tensor.hf_name, |joined| &joined.name),
            };
            return Err(Error::tensor(name, "is missing"));
        }
        let leftovers = Leftovers::of(&model, &places, &store, head_only)?;
        let raw = RawForm::of(&model, &places, &store)?;
        Ok(Self { model, store, places, raw, leftovers })
    }

    /// The container.
    pub fn store(&self) -> &S {
        &self.store
    }

    /// How many stored tensors belong to a vision tower, and are ignored.
    pub fn dropped_vision_tensors(&self) -> usize {
        self.leftovers.vision
    }

    /// The other stored tensors that are ignored, as the source's runtime ignores them.
    pub fn unused_tensors(&self) -> &[String] {
        &self.leftovers.unused
    }

    /// Whether the store holds the trunk's norms minus one, as Hugging Face and MLX's raw form do.
    pub fn is_raw_form(&self) -> bool {
        self.raw.trunk
    }

    /// The name of the stored tensor that holds this one, or its first expert.
    pub fn stored_name(&self, tensor: TensorId) -> Option<&str> {
        self.places.get(tensor)?.as_ref()?.name()
    }

    fn transform(&self, tensor: &Tensor, name: &str, values: &mut [f32]) {
        let gguf = self.store.naming() == Naming::Gguf;
        if gguf && tensor.gguf_columns != Order::Same {
            let order: Vec<usize> = (0..tensor.columns()).map(|column| tensor.gguf_column(column)).collect();
            let mut stored = vec![0.0; order.len()];
            for row in values.chunks_exact_mut(order.len()) {
                stored.copy_from_slice(row);
                row.iter_mut().zip(&order).for_each(|(value, &from)| *value = stored[from]);
            }
        }
        match tensor.form {
            Form::LogDecay if gguf => values.iter_mut().for_each(|value| *value = (-f64::from(*value)).ln() as f32),
            Form::ShiftedNorm if self.raw.applies_to(tensor) => {
                values.iter_mut().for_each(|value| *value = self.store.plus_one(name, *value));
            }
            _ => {}
        }
    }
}

fn find_all(model: &Model, names: &Names, store: &impl Store) -> Result<Vec<Option<Place>>, Error> {
    model.tensors.iter().map(|tensor| Place::find(tensor, names, store)).collect()
}

/// Whether transformers would keep a stored output matrix apart, although the config ties it.
fn has_own_output(model: &Model, names: &Names, store: &impl Store) -> Result<bool, Error> {
    if !model.is_tied() || model.reading.loader != Loader::Transformers {
        return Ok(false);
    }
    match (names.find("embed_tokens.weight"), names.find("lm_head.weight")) {
        (Some(embedding), Some(output)) => Ok(!are_equal(store, embedding, output)?),
        _ => Ok(false),
    }
}

impl<S: Store> Weights for Bound<S> {
    fn model(&self) -> &Model {
        &self.model
    }

    fn read_rows(&self, id: TensorId, rows: Range<usize>, out: &mut [f32]) -> Result<(), Error> {
        let tensor = &self.model[id];
        let place = self.places[id].as_ref().ok_or_else(|| Error::tensor(&tensor.name, "is missing"))?;
        check_rows(tensor, &rows, out)?;
        if place.names.is_empty() {
            out.fill(0.0);
            return Ok(());
        }
        let columns = tensor.columns();
        let outputs = tensor.outputs();
        let order = if self.store.naming() == Naming::Gguf { tensor.gguf_rows } else { Order::Same };
        let mut row = rows.start;
        while row < rows.end {
            let (expert, within) = (row / outputs, row % outputs);
            let stored = order.gguf_index(within);
            let longest = (rows.end - row).min(outputs - within);
            let run = (1..longest).find(|step| order.gguf_index(within + step) != stored + step).unwrap_or(longest);
            let name = &place.names[expert % place.names.len()];
            let values = &mut out[(row - rows.start) * columns..][..run * columns];
            self.store.read(name, (place.first + expert * place.stride + stored) * columns, values)?;
            self.transform(tensor, name, values);
            if let Some(scale) = &place.scale {
                values.iter_mut().for_each(|value| *value *= scale.factors[expert]);
            }
            check_finite(name, values)?;
            row += run;
        }
        Ok(())
    }
}
