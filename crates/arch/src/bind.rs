//! Finds a model's tensors in a container, and reads them in MLX's order.

use std::collections::HashSet;
use std::ops::Range;

use crate::tensor::{Form, Joined, Order};
use crate::weights::{check_finite, check_rows};
use crate::{Error, Model, StoreError, Tensor, TensorId, Weights};

/// Whose names and transforms a container uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Naming {
    /// llama.cpp's.
    Gguf,
    /// Hugging Face's or MLX's, which are told apart tensor by tensor.
    Safetensors,
}

/// A container of named tensors that decode to f32.
pub trait Store: Sync {
    /// Whose names it uses.
    fn naming(&self) -> Naming;

    /// Every tensor's name.
    fn names(&self) -> Vec<&str>;

    /// The row-major shape of a tensor as it decodes.
    fn shape(&self, name: &str) -> Option<&[usize]>;

    /// Fills `out` with the values from index `start` on. Both are whole rows of the stored shape.
    ///
    /// # Errors
    /// Whatever keeps the container from being read.
    fn read(&self, name: &str, start: usize, out: &mut [f32]) -> Result<(), StoreError>;

    /// A norm's multiplier, from a stored value that is one less. A store that stands for what a runtime computes
    /// can round the sum as the runtime does.
    fn plus_one(&self, _name: &str, stored: f32) -> f32 {
        stored + 1.0
    }
}

/// A model whose tensors have been found in a store, with the right shapes and none left over.
pub struct Bound<S> {
    model: Model,
    store: S,
    places: Vec<Option<Place>>,
    norms_shifted: bool,
    dropped_vision: usize,
}

/// One stored tensor, or one per expert, in which an expert's rows begin at `first + expert * stride`.
struct Place {
    names: Vec<String>,
    first: usize,
    stride: usize,
}

const VISION_PREFIXES: [&str; 6] = ["model.visual.", "visual.", "vision_tower.", "multi_modal_projector.", "v.", "mm."];

/// Tensors that repeat another or follow from the config.
fn is_redundant(name: &str) -> bool {
    let repeats =
        ["rotary_emb.inv_freq", "nextn.embed_tokens.weight", "nextn.shared_head_head.weight", "lm_head.weight"];
    ["rope_freqs.weight", "output.weight"].contains(&name) || repeats.iter().any(|suffix| name.ends_with(suffix))
}

impl<S: Store> Bound<S> {
    /// Finds every tensor of `model`. If the store has none of the MTP head's, the model loses its head.
    ///
    /// # Errors
    /// [`Error::Tensor`] if a tensor is missing, has another shape, or is not part of the model.
    pub fn new(model: Model, store: S) -> Result<Self, Error> {
        let head_stored = model.tensors.iter().any(|tensor| tensor.mtp && locate(tensor, &store).is_some());
        Self::of(if head_stored { model } else { model.without_mtp() }, store, |_| true)
    }

    /// Finds only the MTP head's tensors, in a store that may lack the trunk.
    ///
    /// # Errors
    /// As [`new`](Self::new).
    pub fn mtp_only(model: Model, store: S) -> Result<Self, Error> {
        Self::of(model, store, |tensor| tensor.mtp)
    }

    fn of(model: Model, store: S, wanted: fn(&Tensor) -> bool) -> Result<Self, Error> {
        let gguf = store.naming() == Naming::Gguf;
        let mut places = Vec::new();
        for tensor in &model.tensors {
            let place = locate(tensor, &store);
            match &place {
                Some(place) => place.check(tensor, &store)?,
                None if !wanted(tensor) => {}
                None => {
                    return Err(Error::tensor(if gguf { &tensor.gguf_name } else { &tensor.hf_name }, "is missing"));
                }
            }
            places.push(place);
        }
        let used: HashSet<&str> = places.iter().flatten().flat_map(|place| &place.names).map(String::as_str).collect();
        let unused = store.names().into_iter().filter(|name| !used.contains(name) && !is_redundant(name));
        let (vision, unknown): (Vec<_>, Vec<_>) =
            unused.partition(|name| VISION_PREFIXES.iter().any(|p| name.starts_with(p)));
        if let Some(name) = unknown.iter().min() {
            return Err(Error::tensor(name, format!("is not part of a {} model with this config", model.model_type)));
        }
        let located = || {
            model.tensors.iter().zip(&places).filter_map(|(tensor, place)| Some((tensor, &place.as_ref()?.names[0])))
        };
        let raw_convolution = |name| store.shape(name).is_some_and(|shape| shape.last() != Some(&1));
        let norms_shifted = !gguf
            && located().any(|(tensor, name)| match tensor.form {
                Form::Convolution => raw_convolution(name),
                Form::ShiftedNorm => *name != tensor.name,
                _ => false,
            });
        Ok(Self { dropped_vision: vision.len(), model, store, places, norms_shifted })
    }

    /// The container.
    pub fn store(&self) -> &S {
        &self.store
    }

    /// How many stored tensors belong to a vision tower, and are ignored.
    pub fn dropped_vision_tensors(&self) -> usize {
        self.dropped_vision
    }

    /// Whether the store holds norms minus one, as Hugging Face and MLX's raw form do.
    pub fn is_raw_form(&self) -> bool {
        self.norms_shifted
    }

    /// The name of the stored tensor that holds this one, or its first expert.
    pub fn stored_name(&self, tensor: TensorId) -> Option<&str> {
        Some(&self.places.get(tensor)?.as_ref()?.names[0])
    }

    fn transform(&self, tensor: &Tensor, name: &str, values: &mut [f32]) -> Result<(), Error> {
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
            Form::ShiftedNorm if self.norms_shifted => {
                values.iter_mut().for_each(|v| *v = self.store.plus_one(name, *v))
            }
            _ => {}
        }
        check_finite(name, values)
    }
}

impl<S: Store> Weights for Bound<S> {
    fn model(&self) -> &Model {
        &self.model
    }

    fn read_rows(&self, id: TensorId, rows: Range<usize>, out: &mut [f32]) -> Result<(), Error> {
        let tensor = &self.model[id];
        let place = self.places[id].as_ref().ok_or_else(|| Error::tensor(&tensor.name, "is missing"))?;
        let (columns, outputs) = (tensor.columns(), tensor.outputs());
        check_rows(tensor, &rows, out)?;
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
            self.transform(tensor, name, values)?;
            row += run;
        }
        Ok(())
    }
}

fn locate(tensor: &Tensor, store: &impl Store) -> Option<Place> {
    // A text-only export leaves the `language_model.` level out.
    let stored = |name: &str| {
        [name.to_owned(), name.replace(".language_model.", ".")].into_iter().find(|n| store.shape(n).is_some())
    };
    let alone = |name: &str| Some(Place { names: vec![stored(name)?], first: 0, stride: tensor.outputs() });
    let part = |joined: &Option<Joined>| {
        joined.as_ref().and_then(|j| Some(Place { names: vec![stored(&j.name)?], first: j.first, stride: j.rows }))
    };
    let per_expert = || {
        let (before, after) = tensor.hf_per_expert.as_ref()?;
        let before = stored(&format!("{before}0{after}"))?.strip_suffix(&format!("0{after}"))?.to_owned();
        Some(Place {
            names: (0..tensor.experts()).map(|e| format!("{before}{e}{after}")).collect(),
            first: 0,
            stride: 0,
        })
    };
    match store.naming() {
        Naming::Gguf => alone(&tensor.gguf_name).or_else(|| part(&tensor.gguf_joined)),
        Naming::Safetensors => alone(&tensor.name)
            .or_else(|| alone(&tensor.hf_name))
            .or_else(|| part(&tensor.hf_joined))
            .or_else(per_expert),
    }
}

impl Place {
    fn check(&self, tensor: &Tensor, store: &impl Store) -> Result<(), Error> {
        // Formats disagree on dimensions of 1, which move no value.
        let squeezed = |shape: &[usize]| shape.iter().copied().filter(|&size| size != 1).collect::<Vec<_>>();
        let expected = squeezed(&match self.stride {
            0 => [1, tensor.outputs(), tensor.columns()],
            stride => [tensor.experts(), stride, tensor.columns()],
        });
        for name in &self.names {
            let found = store.shape(name).ok_or_else(|| Error::tensor(name, "is missing"))?;
            if squeezed(found) != expected {
                return Err(Error::tensor(name, format!("has shape {found:?}, but the config implies {expected:?}")));
            }
        }
        Ok(())
    }
}
