//! Whether a store holds Qwen3.5's norms as multipliers or minus one. Files mix a trunk of one form with a head of
//! the other.

use super::place::Place;
use crate::store::read_whole;
use crate::tensor::Form;
use crate::{Error, Model, Naming, Store, Tensor};

/// The mean of the two norms before a head's join is -0.7 to 0.05 when they are stored minus one, and so 0.3 to 1.05
/// when they are not. Between these bounds, the names decide.
const SURELY_RAW: f32 = 0.1;
const SURELY_CONVERTED: f32 = 0.25;

/// Which parts are stored minus one.
#[derive(Clone, Copy, Default)]
pub(super) struct RawForm {
    pub trunk: bool,
    pub head: bool,
}

impl RawForm {
    pub fn of(model: &Model, places: &[Option<Place>], store: &impl Store) -> Result<Self, Error> {
        let name = |tensor: &Tensor| places[tensor.id].as_ref()?.name();
        let join_norms = model.mtp.iter().flat_map(|head| [head.embedding_norm, head.hidden_norm]);
        let join_norms: Vec<&str> = join_norms.filter_map(|id| name(&model[id])).collect();
        let has_hf_names = join_norms.iter().any(|name| name.starts_with("mtp."));
        if store.naming() == Naming::Gguf {
            return Ok(Self { trunk: false, head: has_hf_names });
        }
        let telling = |tensor: &&Tensor| tensor.raw_shape() != tensor.shape;
        let trunk = match model.trunk().filter(telling).find_map(name) {
            Some(convolution) => store.shape(convolution).is_some_and(|shape| shape.last() != Some(&1)),
            None => {
                let norm = &model[model.final_norm];
                norm.form == Form::ShiftedNorm && name(norm).is_some_and(|stored| stored != norm.name)
            }
        };
        // Every loader adds one to all the norms of a raw trunk's file.
        if trunk || join_norms.is_empty() {
            return Ok(Self { trunk, head: trunk });
        }
        let mut values = Vec::new();
        for norm in join_norms {
            values.extend(read_whole(store, norm)?);
        }
        let mean = values.iter().sum::<f32>() / values.len() as f32;
        Ok(Self { trunk, head: mean < if has_hf_names { SURELY_CONVERTED } else { SURELY_RAW } })
    }

    pub fn applies_to(self, tensor: &Tensor) -> bool {
        if tensor.mtp { self.head } else { self.trunk }
    }
}
