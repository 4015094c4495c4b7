//! Says what a file or folder is.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;
use serde_json::{Value, json};

use super::verify::head_problems;
use crate::arch::Weights;
use crate::calibrate::Statistics;
use crate::error::At;
use crate::gguf::{self, Gguf};
use crate::source::{Coding, Companions, Container, Files, Head, Opened, Source, is_safetensors};
use crate::{Result, Runtime};

/// What [`inspect`] found.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Inspection {
    /// `gguf`, `imatrix`, `safetensors` or `mlx`.
    pub kind: &'static str,
    /// The number of weight files.
    pub files: usize,
    /// Their size.
    pub bytes: u64,
    /// Facts that depend on the kind, such as `architecture` or `entries`.
    #[serde(flatten)]
    pub facts: serde_json::Map<String, Value>,
    /// The tensors of each stored type.
    pub types: BTreeMap<String, TypeCount>,
    /// Why it cannot be converted, or why its MTP head would not work.
    pub problems: Vec<String>,
}

/// How much is stored in one type.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct TypeCount {
    /// Tensors.
    pub tensors: usize,
    /// Values.
    pub parameters: u64,
}

/// Describes a GGUF, an imatrix, a safetensors folder or an MLX build, without reading weights. A readable container with
/// a model that cannot be converted is no error: see [`Inspection::problems`].
///
/// # Errors
/// If the files are none of those, or are missing, truncated or malformed.
pub fn inspect(path: &Path) -> Result<Inspection> {
    let container = match is_safetensors(path) {
        true => Opened::at(path, &Runtime::default())?.container,
        false if path.is_file() && !gguf::is_gguf(path) => return imatrix(path),
        false => Container::gguf(Gguf::open(path)?),
    };
    let mut found = Inspection { files: container.paths().len(), ..Inspection::default() };
    found.bytes = container.paths().iter().filter_map(|path| Some(path.metadata().ok()?.len())).sum();
    for (name, (shape, coding)) in &container.tensors {
        let stored = match (&container.files, coding) {
            (_, Coding::Affine(format)) => format.to_string(),
            (Files::Gguf(gguf), _) => gguf.tensor(name).map_or("", |tensor| tensor.kind.name()).to_owned(),
            (Files::Safetensors(reader), _) => reader.entries()[name].dtype.to_string(),
            (Files::Supplied { .. }, _) => unreachable!("a path leads to files"),
        };
        let count = found.types.entry(stored).or_default();
        count.tensors += 1;
        count.parameters += shape.iter().product::<usize>() as u64;
    }
    found.kind = match &container.files {
        Files::Gguf(gguf) if gguf.metadata().get("general.type") == Some(&"imatrix".into()) => return imatrix(path),
        Files::Gguf(_) => "gguf",
        Files::Safetensors(reader) if reader.is_mlx() => {
            found.problems = head_problems(reader)?;
            "mlx"
        }
        _ => "safetensors",
    };
    match Source::open(path, &Head::Keep, &Runtime::default()) {
        Ok(source) => {
            found.facts = model_facts(&source);
            if let Err(error) = Companions::of(&source) {
                found.problems.push(format!("it cannot be converted: {error}"));
            }
        }
        Err(error) => found.problems.push(format!("it cannot be converted by itself: {error}")),
    }
    Ok(found)
}

fn model_facts(source: &Source) -> serde_json::Map<String, Value> {
    let model = source.model();
    let experts = model.trunk().map(|tensor| tensor.experts()).max().filter(|&count| count > 1);
    into_facts(json!({
        "architecture": model.model_type,
        "layers": model.layers,
        "hidden": model.hidden,
        "vocabulary": model.vocabulary,
        "experts": experts,
        "tied": model.is_tied(),
        "parameters": model.parameters(),
        "bpw": model.bits_per_weight(source.trunk_bytes()),
        "mtp_head": model.mtp.is_some(),
    }))
}

fn into_facts(object: Value) -> serde_json::Map<String, Value> {
    object.as_object().cloned().unwrap_or_default()
}

fn imatrix(path: &Path) -> Result<Inspection> {
    let statistics = Statistics::open(path)?;
    let mut tokens = 0.0f32;
    let mut cold = BTreeMap::new();
    for name in statistics.entries() {
        let counts = statistics.entry(name)?.map(|entry| entry.counts().to_vec()).unwrap_or_default();
        tokens = counts.iter().copied().fold(tokens, f32::max);
        let unused: Vec<usize> = (0..counts.len()).filter(|&expert| counts[expert] == 0.0).collect();
        cold.extend((!unused.is_empty()).then_some((name, unused)));
    }
    let modern = gguf::is_gguf(path);
    let facts = into_facts(json!({
        "layout": if modern { "gguf" } else { "legacy" },
        "entries": statistics.entries().count(),
        "tokens": modern.then_some(tokens as u64),
        "sensitivity": statistics.has_sensitivity(),
        "cold_experts": modern.then_some(cold),
    }));
    let bytes = path.metadata().at(path)?.len();
    Ok(Inspection { kind: "imatrix", files: 1, bytes, facts, ..Inspection::default() })
}
