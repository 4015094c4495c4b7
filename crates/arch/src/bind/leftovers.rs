//! Stored tensors that are no part of the model. What its runtime ignores is dropped, and anything else is refused.

use std::collections::HashSet;

use super::names::{bare, is_vision};
use super::place::Place;
use crate::rope::gguf::DIVISORS;
use crate::settings::Loader;
use crate::store::are_equal;
use crate::{Error, Model, Naming, Store};

/// The dropped tensors that a user may miss.
#[derive(Default)]
pub(super) struct Leftovers {
    pub vision: usize,
    pub unused: Vec<String>,
}

/// What becomes of one leftover.
enum Verdict {
    /// It repeats another tensor or follows from the config.
    Redundant,
    Unused,
    Refused(&'static str),
}

struct Judge<'a, S> {
    model: &'a Model,
    places: &'a [Option<Place>],
    used: HashSet<&'a str>,
    store: &'a S,
}

impl Leftovers {
    /// With `head_only`, the store's trunk is not wanted, and nor are its leftovers.
    pub fn of(model: &Model, places: &[Option<Place>], store: &impl Store, head_only: bool) -> Result<Self, Error> {
        let used = places.iter().flatten().flat_map(Place::stored).collect();
        let judge = Judge { model, places, used, store };
        let mut names: Vec<&str> = store.names().into_iter().filter(|name| !judge.used.contains(name)).collect();
        names.sort_unstable();
        let mut leftovers = Self::default();
        for name in names {
            if is_vision(name) {
                leftovers.vision += 1;
                continue;
            }
            let is_in_head = model.mtp.is_some() && (bare(name).starts_with("mtp.") || name.contains(".nextn."));
            let verdict = match store.naming() {
                _ if name.ends_with("rotary_emb.inv_freq") => Verdict::Redundant,
                _ if is_in_head => judge.in_head(name)?,
                _ if head_only => Verdict::Redundant,
                Naming::Gguf => judge.in_gguf(name),
                Naming::Safetensors => judge.in_safetensors(name),
            };
            match verdict {
                Verdict::Redundant => {}
                Verdict::Unused => leftovers.unused.push(name.to_owned()),
                Verdict::Refused(reason) => {
                    let cause = format!("is not part of a {} model with this config{reason}", model.model_type);
                    return Err(Error::tensor(name, cause));
                }
            }
        }
        Ok(leftovers)
    }
}

impl<S: Store> Judge<'_, S> {
    /// A build's head reads the trunk's embedding and output, so it cannot keep others of its own.
    fn in_head(&self, name: &str) -> Result<Verdict, Error> {
        let original = match name {
            _ if name.ends_with(".input_scale") => return Ok(Verdict::Redundant),
            _ if name.ends_with("embed_tokens.weight") => self.model.embedding,
            _ if name.ends_with("head.weight") => self.model.head,
            _ => return Ok(Verdict::Refused(", but of another kind of MTP head")),
        };
        match self.places[original].as_ref().and_then(Place::name) {
            Some(original) if are_equal(self.store, name, original)? => Ok(Verdict::Redundant),
            _ => Ok(Verdict::Refused(", whose MTP head shares the trunk's vocabulary matrices")),
        }
    }

    /// llama.cpp refuses a tensor that it does not know, so every other one has a meaning there.
    fn in_gguf(&self, name: &str) -> Verdict {
        match name {
            DIVISORS if ["llama", "granitemoe"].contains(&self.model.model_type) => Verdict::Redundant,
            // The range of activations, for hardware that quantizes those too.
            _ if name.ends_with(".input_scale") => Verdict::Redundant,
            // These turn states into scores and embeddings, never into logits.
            _ if name.starts_with("cls.") || name.starts_with("dense_2.") => Verdict::Unused,
            _ => Verdict::Refused(""),
        }
    }

    fn in_safetensors(&self, name: &str) -> Verdict {
        let reading = self.model.reading;
        let is_tied_head = bare(name) == "lm_head.weight";
        match reading.loader {
            Loader::MlxLm if is_tied_head => Verdict::Unused,
            Loader::MlxLm => Verdict::Refused(", and mlx-lm does not load a build that holds it"),
            // It would have untied the model if it differed.
            Loader::Transformers if is_tied_head => Verdict::Redundant,
            Loader::Transformers if reading.custom_code => {
                Verdict::Refused(", and the code that auto_map names may use it")
            }
            Loader::Transformers if reading.quantized && self.may_decode_a_weight(name) => {
                Verdict::Refused(", and its quantization_config may apply it")
            }
            Loader::Transformers => Verdict::Unused,
        }
    }

    /// Whether it lies beside a weight that is read, and is not one of the ranges for activations and caches.
    fn may_decode_a_weight(&self, name: &str) -> bool {
        let Some((module, part)) = name.rsplit_once('.') else { return false };
        let is_range = ["input_", "output_", "activation_", "k_", "v_", "q_"].iter().any(|kind| part.starts_with(kind));
        !is_range && self.used.contains(format!("{module}.weight").as_str())
    }
}
