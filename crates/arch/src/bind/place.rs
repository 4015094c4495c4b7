//! Where one of a model's tensors lies in a store.

use super::names::Names;
use crate::store::read_whole;
use crate::tensor::{Form, Joined};
use crate::{Error, Naming, Role, Store, Tensor};

/// One stored tensor, or one per expert, in which an expert's rows begin at `first + expert * stride`.
#[derive(Default)]
pub(super) struct Place {
    /// Empty for a bias that the store leaves out.
    pub names: Vec<String>,
    pub first: usize,
    pub stride: usize,
    pub scale: Option<Scale>,
}

/// What llama.cpp multiplies a projection's result by: one factor, or one per expert.
pub(super) struct Scale {
    pub name: String,
    pub factors: Vec<f32>,
}

impl Place {
    /// Finds `tensor`, and checks its shape.
    pub fn find(tensor: &Tensor, names: &Names, store: &impl Store) -> Result<Option<Self>, Error> {
        let found = match store.naming() {
            Naming::Gguf => Self::in_gguf(tensor, names),
            Naming::Safetensors => Self::in_safetensors(tensor, names),
        };
        let Some(mut place) = found else { return Ok(None) };
        place.check(tensor, store)?;
        if store.naming() == Naming::Gguf {
            place.scale = place.find_scale(tensor, store)?;
        }
        Ok(Some(place))
    }

    fn alone(tensor: &Tensor, name: &str, names: &Names) -> Option<Self> {
        Some(Self { names: vec![names.find(name)?.into()], stride: tensor.outputs(), ..Self::default() })
    }

    fn part(joined: Option<&Joined>, names: &Names) -> Option<Self> {
        let Joined { name, first, rows } = joined?;
        Some(Self { names: vec![names.find(name)?.into()], first: *first, stride: *rows, scale: None })
    }

    fn per_expert(tensor: &Tensor, names: &Names) -> Option<Self> {
        let (before, after) = tensor.hf_per_expert.as_ref()?;
        names.find(&format!("{before}0{after}"))?;
        let stored = |expert| {
            let name = format!("{before}{expert}{after}");
            names.find(&name).map_or(name, Into::into)
        };
        Some(Self { names: (0..tensor.experts()).map(stored).collect(), ..Self::default() })
    }

    fn in_safetensors(tensor: &Tensor, names: &Names) -> Option<Self> {
        Self::alone(tensor, &tensor.hf_name, names)
            .or_else(|| Self::part(tensor.hf_joined.as_ref(), names))
            .or_else(|| Self::per_expert(tensor, names))
            .or_else(|| Self::alone(tensor, &tensor.name, names))
            // A tied pair may be saved under either name.
            .or_else(|| Self::alone(tensor, "lm_head.weight", names).filter(|_| tensor.role == Role::Head))
    }

    fn in_gguf(tensor: &Tensor, names: &Names) -> Option<Self> {
        Self::alone(tensor, &tensor.gguf_name, names)
            .or_else(|| Self::part(tensor.gguf_joined.as_ref(), names))
            .or_else(|| Self::in_ollamas_head(tensor, names))
            .or_else(|| (tensor.form == Form::Bias).then(Self::default))
    }

    /// Ollama keeps an MTP head under Hugging Face's `mtp.`, with llama.cpp's names for some of its parts.
    fn in_ollamas_head(tensor: &Tensor, names: &Names) -> Option<Self> {
        let part = tensor.gguf_name.splitn(3, '.').nth(2).filter(|_| tensor.mtp)?;
        Self::alone(tensor, &format!("mtp.layers.0.{part}"), names).or_else(|| Self::in_safetensors(tensor, names))
    }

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

    fn find_scale(&self, tensor: &Tensor, store: &impl Store) -> Result<Option<Scale>, Error> {
        let module = self.names.first().and_then(|name| name.strip_suffix(".weight"));
        let is_projection = tensor.is_matrix() && tensor.role != Role::Router;
        let Some(module) = module.filter(|&module| is_projection && module != "token_embd") else { return Ok(None) };
        let name = format!("{module}.scale");
        match store.shape(&name) {
            None => Ok(None),
            Some(shape) if shape == [tensor.experts()] => Ok(Some(Scale { factors: read_whole(store, &name)?, name })),
            Some(shape) => Err(Error::tensor(&name, format!("has shape {shape:?}, not [{}]", tensor.experts()))),
        }
    }

    pub fn name(&self) -> Option<&str> {
        self.names.first().map(String::as_str)
    }

    /// Every stored tensor that is read for it.
    pub fn stored(&self) -> impl Iterator<Item = &str> {
        self.names.iter().chain(self.scale.iter().map(|scale| &scale.name)).map(String::as_str)
    }
}
