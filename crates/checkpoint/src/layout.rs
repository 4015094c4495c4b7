use std::collections::{BTreeMap, HashMap};

use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::{Value, json};

use crate::Dtype;

/// The name of a folder's index.
pub const INDEX_FILE: &str = "model.safetensors.index.json";

/// A tensor to be written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Spec {
    /// The full name.
    pub name: String,
    /// The element type.
    pub dtype: Dtype,
    /// The row-major shape.
    pub shape: Vec<usize>,
}

impl Spec {
    /// A tensor of this name, type and shape.
    pub fn new(name: impl Into<String>, dtype: Dtype, shape: &[usize]) -> Self {
        Self { name: name.into(), dtype, shape: shape.to_vec() }
    }

    /// The stored size.
    pub fn bytes(&self) -> u64 {
        (self.shape.iter().product::<usize>() * self.dtype.bitsize()).div_ceil(8) as u64
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Shard {
    pub file: String,
    /// With its length prefix and padding.
    pub header: Vec<u8>,
    pub tensors: Vec<Spec>,
}

impl Shard {
    /// Wider types go first, so that every tensor is aligned.
    pub fn new(file: String, mut tensors: Vec<Spec>, (key, value): (&str, &str)) -> Self {
        tensors.sort_by_key(|spec| std::cmp::Reverse(spec.dtype.bitsize()));
        let mut end = 0;
        let infos = tensors.iter().map(|spec| {
            let start = end;
            end += spec.bytes() as usize;
            (spec.name.clone(), TensorInfo { dtype: spec.dtype, shape: spec.shape.clone(), data_offsets: (start, end) })
        });
        let metadata = Metadata::new(Some(HashMap::from([(key.into(), value.into())])), infos.collect());
        let mut json =
            serde_json::to_vec(&metadata.expect("the offsets are contiguous")).expect("a header is plain data");
        json.resize(json.len().next_multiple_of(8), b' ');
        Self { file, header: [&(json.len() as u64).to_le_bytes(), &json[..]].concat(), tensors }
    }

    pub fn file_bytes(&self) -> u64 {
        self.header.len() as u64 + self.tensors.iter().map(Spec::bytes).sum::<u64>()
    }
}

/// Which tensor goes where in which file, known to the byte before anything is written.
#[derive(Clone, Debug)]
pub struct Layout {
    pub(crate) shards: Vec<Shard>,
    parameters: Option<u64>,
}

const FORMAT: (&str, &str) = ("format", "mlx");

impl Layout {
    /// Where mlx-lm cuts its shards.
    pub const SHARD_BYTES: u64 = 5 << 30;

    /// Fills shards of up to `shard_bytes` with `tensors` in order. No tensor is split.
    pub fn new(tensors: Vec<Spec>, shard_bytes: u64) -> Self {
        let mut groups = vec![Vec::new()];
        let mut filled = 0;
        for spec in tensors {
            if filled > 0 && filled + spec.bytes() > shard_bytes {
                groups.push(Vec::new());
                filled = 0;
            }
            filled += spec.bytes();
            groups.last_mut().expect("there is always one").push(spec);
        }
        let count = groups.len();
        let name = |number: usize| match count {
            1 => "model.safetensors".to_owned(),
            _ => format!("model-{number:05}-of-{count:05}.safetensors"),
        };
        Self {
            shards: (1..).zip(groups).map(|(number, group)| Shard::new(name(number), group, FORMAT)).collect(),
            parameters: None,
        }
    }

    /// Adds a shard of its own name, unless `tensors` is empty.
    #[must_use]
    pub fn with_shard(mut self, file: &str, tensors: Vec<Spec>) -> Self {
        self.shards.extend((!tensors.is_empty()).then(|| Shard::new(file.to_owned(), tensors, FORMAT)));
        self
    }

    /// Sets the parameter count that the index states.
    #[must_use]
    pub fn with_parameters(self, parameters: u64) -> Self {
        Self { parameters: Some(parameters), ..self }
    }

    /// The start of a lone file with one `__metadata__` entry. The tensors follow it, wider types first.
    pub fn lone_header(tensors: Vec<Spec>, metadata: (&str, &str)) -> Vec<u8> {
        Shard::new(String::new(), tensors, metadata).header
    }

    /// Every tensor, shard by shard.
    pub fn tensors(&self) -> impl Iterator<Item = &Spec> {
        self.shards.iter().flat_map(|shard| &shard.tensors)
    }

    /// The size of all shards, headers included.
    pub fn file_bytes(&self) -> u64 {
        self.shards.iter().map(Shard::file_bytes).sum()
    }

    pub(crate) fn index(&self) -> Value {
        let mut metadata = json!({"total_size": self.tensors().map(Spec::bytes).sum::<u64>()});
        if let Some(parameters) = self.parameters {
            metadata["total_parameters"] = parameters.into();
        }
        let mut weight_map = BTreeMap::new();
        for shard in &self.shards {
            weight_map.extend(shard.tensors.iter().map(|spec| (&spec.name, &shard.file)));
        }
        json!({"metadata": metadata, "weight_map": weight_map})
    }
}
