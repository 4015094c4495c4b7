//! An imatrix, from a file or from calibration, in the model's own column order.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use crate::affine::Fit;
use crate::arch::{Model, Role, Tensor, Weights};
use crate::error::{At, abridged};
use crate::gguf::{self, Gguf, Kind, Metadata, Value};
use crate::imatrix::{self, Array, Arrays, Importance, Sensitivity};
use crate::source::Source;
use crate::{Error, Result, Runtime, checkpoint};

const VERSION_KEY: &str = "quantloom.statistics.version";
const VERSION: u32 = 1;
/// An expert that saw fewer tokens in calibration is reported.
const FEW_TOKENS: f32 = 32.0;
const MAX_LEGACY_BYTES: u64 = 2 << 30;

type AnyError = Box<dyn std::error::Error>;

/// Importance, and sensitivity where it was measured. A GGUF is read one entry at a time, as it is needed.
#[derive(Default)]
pub struct Statistics {
    path: PathBuf,
    file: Option<Gguf>,
    arrays: Arrays,
}

impl Statistics {
    /// Opens an imatrix in either of llama.cpp's layouts.
    ///
    /// # Errors
    /// If the file is neither, is truncated, or comes from a later release.
    pub fn open(path: &Path) -> Result<Self> {
        if !gguf::is_gguf(path) {
            if path.metadata().at(path)?.len() > MAX_LEGACY_BYTES {
                return Err(Error::file(path, "it is no GGUF, and passes the limit of 2 GiB for a legacy imatrix"));
            }
            let bytes = std::fs::read(path).at(path)?;
            return Ok(Self::of_arrays(path, imatrix::parse_legacy(&bytes).at(path)?));
        }
        let file = Gguf::open(path)?;
        if !file.tensors().iter().any(|tensor| imatrix::entry_name(&tensor.name).is_some()) {
            return Err(Error::file(path, "this GGUF is not an imatrix"));
        }
        match file.metadata().get(VERSION_KEY).and_then(Value::as_u64) {
            Some(version) if version != u64::from(VERSION) => {
                Err(Error::file(path, format!("it has version {version}, and this release reads version {VERSION}")))
            }
            _ => Ok(Self { path: path.to_owned(), file: Some(file), arrays: Arrays::new() }),
        }
    }

    pub(super) fn of_arrays(path: &Path, arrays: Arrays) -> Self {
        Self { path: path.to_owned(), file: None, arrays }
    }

    /// All that calibration has gathered.
    pub(super) fn arrays(&self) -> &Arrays {
        &self.arrays
    }

    /// The names of the weights that have an entry.
    pub fn entries(&self) -> impl Iterator<Item = &str> {
        self.array_names().filter_map(imatrix::entry_name)
    }

    fn array_names(&self) -> impl Iterator<Item = &str> {
        let stored = self.file.iter().flat_map(Gguf::tensors).map(|tensor| &tensor.name);
        stored.chain(self.arrays.keys()).map(String::as_str)
    }

    /// Whether a backward sweep's findings are included.
    pub fn has_sensitivity(&self) -> bool {
        self.array_names().any(Sensitivity::owns_array)
    }

    fn array(&self, name: &str) -> Result<Option<Array>, AnyError> {
        let Some((file, tensor)) = self.file.as_ref().and_then(|file| Some((file, file.tensor(name)?))) else {
            return Ok(self.arrays.get(name).cloned());
        };
        let mut array = Array::zeros((tensor.values() / tensor.columns(), tensor.columns()));
        file.read_rows(name, 0..array.nrows(), array.as_slice_mut().expect("a new array is contiguous"))?;
        Ok(Some(array))
    }

    /// The entry stored under a GGUF name, as it is stored.
    pub(crate) fn entry(&self, name: &str) -> Result<Option<Importance>> {
        Importance::read(name, |array| self.array(array)).at(&self.path)
    }

    /// A tensor's importance, under its own name or that of a tensor that it was joined into.
    ///
    /// # Errors
    /// If the entry is not finite or has another size.
    pub fn importance(&self, tensor: &Tensor) -> Result<Option<Importance>> {
        for name in entry_names(tensor) {
            if let Some(entry) = self.entry(name)? {
                let entry = entry.shaped(name, tensor.experts(), tensor.columns());
                let entry = entry.map_err(|error| format!("{error}; it was made for another model")).at(&self.path)?;
                return Ok(Some(entry.reordered(|column| tensor.gguf_column(column))));
            }
        }
        Ok(None)
    }

    /// A tensor's sensitivity.
    ///
    /// # Errors
    /// If what is stored is not finite or has another size.
    pub fn sensitivity(&self, tensor: &Tensor) -> Result<Option<Sensitivity>> {
        let shape = [tensor.experts(), tensor.outputs(), tensor.columns()];
        let stored = Sensitivity::read(&tensor.gguf_name, shape, |array| self.array(array)).at(&self.path)?;
        Ok(stored.map(|sensitivity| sensitivity.reordered(|column| tensor.gguf_column(column))))
    }

    /// The first feed-forward block with massive activations, which make a window's first token its attention sink.
    pub(crate) fn sink_block(&self, model: &Model) -> Result<Option<usize>> {
        for (number, block) in model.blocks.iter().enumerate() {
            for branch in block.branches.iter().filter(|branch| !branch.core.mixes_tokens()) {
                if self.importance(&model[branch.output])?.is_some_and(|importance| importance.has_massive_inputs()) {
                    return Ok(Some(number));
                }
            }
        }
        Ok(None)
    }

    /// How much each column of each expert counts in a fit, where anything is known.
    pub(crate) fn columns(&self, source: &Source, tensor: &Tensor, fit: Fit) -> Result<Vec<Option<Vec<f32>>>> {
        // The classic refit knows only the moments of the inputs.
        let sensitivity = self.sensitivity(tensor)?.filter(|_| fit == Fit::Best);
        let importance = self.importance(tensor)?;
        let uncovered = sensitivity.is_none() && importance.is_none() && self.entries().next().is_some();
        if let Some(norm) = source.model().input_norm(tensor.id).filter(|_| uncovered) {
            let squares = source.whole(norm)?.iter().map(|weight| weight * weight).collect();
            return Ok(vec![Some(squares); tensor.experts()]);
        }
        let of = |expert| {
            sensitivity.as_ref().and_then(|s| s.columns(expert)).or_else(|| importance.as_ref()?.mean_squares(expert))
        };
        Ok((0..tensor.experts()).map(of).collect())
    }

    pub(crate) fn insert_importance(&mut self, tensor: &Tensor, importance: Importance) {
        let from = tensor.columns_from_gguf();
        self.arrays.extend(importance.reordered(|column| from[column]).into_arrays(&tensor.gguf_name));
    }

    pub(crate) fn insert_sensitivity(&mut self, tensor: &Tensor, sensitivity: Sensitivity) {
        let from = tensor.columns_from_gguf();
        self.arrays.extend(sensitivity.reordered(|column| from[column]).into_arrays(&tensor.gguf_name));
    }

    /// Repeats a tensor's entry under the name that a GGUF stores it under, where llama-quantize looks for it.
    pub(crate) fn alias(&mut self, tensor: &Tensor, stored_name: &str) -> Result<()> {
        let entry = self.entry(&tensor.gguf_name)?;
        self.arrays.extend(entry.into_iter().flat_map(|entry| entry.into_arrays(stored_name)));
        Ok(())
    }

    /// [`review`](Self::review) for what calibration gathered, with its findings as notes.
    pub(super) fn review_gathered(&self, model: &Model, runtime: &Runtime) -> Result<()> {
        self.review(model, FEW_TOKENS)?.iter().for_each(|gap| runtime.note(gap));
        Ok(())
    }

    /// Checks every entry against the model. Says what is not covered, and which experts saw fewer than `few` tokens.
    pub(crate) fn review(&self, model: &Model, few: f32) -> Result<Vec<String>> {
        self.check_names(model)?;
        let mut uncovered = Vec::new();
        let mut cold = Vec::new();
        for tensor in model.tensors().iter().filter(|tensor| tensor.is_matrix() && tensor.role != Role::Embedding) {
            self.sensitivity(tensor)?;
            match self.importance(tensor)? {
                None => uncovered.push(tensor.gguf_name.clone()),
                Some(importance) if tensor.role == Role::ExpertDown => {
                    cold.extend(cold_experts(tensor, &importance, few))
                }
                Some(_) => {}
            }
        }
        let mut gaps = Vec::new();
        if !uncovered.is_empty() {
            let fallback = "their columns are weighed by the norm before them, or else evenly";
            gaps.push(format!(
                "{} tensors have no imatrix entry, so {fallback}: {}",
                uncovered.len(),
                abridged(&uncovered)
            ));
        }
        if !cold.is_empty() {
            let what = match few <= 1.0 {
                true => "were never routed to, so their columns are weighed evenly".into(),
                false => format!("saw fewer than {few} tokens"),
            };
            gaps.push(format!("these experts {what}: {}", abridged(&cold)));
        }
        Ok(gaps)
    }

    fn check_names(&self, model: &Model) -> Result<()> {
        let known: HashSet<&str> = model.tensors().iter().flat_map(entry_names).collect();
        // Another file of the same model may have an MTP block, or a head that this one ties.
        let mtp_block = format!("blk.{}.", model.layers);
        let is_optional =
            |name: &str| (name.starts_with(&mtp_block) && model.has_raw_form()) || name == "output.weight";
        match self.entries().find(|name| !known.contains(name) && !is_optional(name)) {
            Some(name) => Err(Error::file(
                &self.path,
                format!("entry {name:?} is no tensor of this model; it was made for another model"),
            )),
            None => Ok(()),
        }
    }

    /// Writes an imatrix GGUF that says it came from `chunks` windows of `chunk_size` tokens of `dataset`.
    pub(crate) fn write(&self, path: &Path, dataset: &str, chunks: usize, chunk_size: usize) -> Result<()> {
        let metadata = [
            ("general.type", Value::from("imatrix")),
            ("imatrix.datasets", Value::Array(vec![dataset.into()])),
            ("imatrix.chunk_count", Value::U32(chunks as u32)),
            ("imatrix.chunk_size", Value::U32(chunk_size as u32)),
            (VERSION_KEY, Value::U32(VERSION)),
        ];
        let metadata = Metadata::from(metadata.map(|(key, value)| (key.to_owned(), value)));
        let shape = |array: &Array| array.shape()[usize::from(array.nrows() == 1)..].to_vec();
        let table: Vec<_> = self.arrays.iter().map(|(name, array)| (name.clone(), shape(array), Kind::F32)).collect();
        Ok(checkpoint::files::write_atomically(path, |out| {
            let mut writer = gguf::Writer::new(out, &metadata, &table)?;
            self.arrays.values().try_for_each(|array| writer.write_f32(&array.iter().copied().collect::<Vec<_>>()))?;
            writer.finish().map(drop)
        })?)
    }
}

fn cold_experts(tensor: &Tensor, importance: &Importance, few: f32) -> Option<String> {
    let cold = importance.counts().iter().enumerate().filter(|&(_, &count)| count < few);
    let experts: Vec<String> = cold.map(|(expert, _)| expert.to_string()).collect();
    (!experts.is_empty()).then(|| format!("layer {} ({})", tensor.layer.unwrap_or(0), abridged(&experts)))
}

fn entry_names(tensor: &Tensor) -> impl Iterator<Item = &str> {
    let tied_head = (tensor.role == Role::Head).then_some("output.weight");
    [Some(tensor.gguf_name.as_str()), tensor.gguf_joined_name(), tied_head].into_iter().flatten()
}

/// How statistics that calibration is gathering stand in a journal.
pub(crate) mod gathered {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use super::{Arrays, Statistics};

    pub fn serialize<S: Serializer>(statistics: &Statistics, to: S) -> Result<S::Ok, S::Error> {
        statistics.arrays.serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Statistics, D::Error> {
        Ok(Statistics { arrays: Arrays::deserialize(from)?, ..Statistics::default() })
    }
}
