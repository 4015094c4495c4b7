//! Says what a file or folder is.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;
use serde_json::{Value, json};

use crate::arch::Weights;
use crate::companions::Companions;
use crate::container::{Coding, Container, Files, is_head_tensor};
use crate::gguf::{self, Gguf};
use crate::source::{is_safetensors, open_container};
use crate::verify::head_problems;
use crate::{Head, Result, Runtime, Source, Statistics};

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
        true => open_container(path)?.1,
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
        };
        let count = found.types.entry(stored).or_default();
        *count = TypeCount {
            tensors: count.tensors + 1,
            parameters: count.parameters + shape.iter().product::<usize>() as u64,
        };
    }
    found.kind = match &container.files {
        Files::Gguf(gguf) if gguf.metadata().get("general.type") == Some(&"imatrix".into()) => return imatrix(path),
        Files::Gguf(_) => "gguf",
        Files::Safetensors(reader) if reader.metadata("format") == Some("mlx") => {
            found.problems = head_problems(reader)?;
            "mlx"
        }
        Files::Safetensors(_) => "safetensors",
    };
    match Source::open(path, &Head::Keep, &Runtime::default()) {
        Ok(source) => {
            let model = source.model();
            let facts = json!({
                "architecture": model.model_type, "layers": model.layers, "hidden": model.hidden,
                "vocabulary": model.vocabulary, "experts": model.trunk().map(|tensor| tensor.experts()).max().filter(|&n| n > 1),
                "tied": model.head == model.embedding, "parameters": model.parameters(),
                "bpw": model.bits_per_weight(source.trunk_bytes()),
                "mtp_head": container.tensors.keys().any(|name| is_head_tensor(name, model.layers)),
            });
            found.facts = facts.as_object().cloned().unwrap_or_default();
            found
                .problems
                .extend(Companions::of(&source).err().map(|error| format!("it cannot be converted: {error}")));
        }
        Err(error) => found.problems.push(format!("it cannot be converted by itself: {error}")),
    }
    Ok(found)
}

fn imatrix(path: &Path) -> Result<Inspection> {
    let statistics = Statistics::open(path)?;
    let (mut tokens, mut cold) = (0.0f32, BTreeMap::new());
    for name in statistics.entries() {
        let counts = statistics.entry(name)?.map(|entry| entry.counts().to_vec()).unwrap_or_default();
        tokens = counts.iter().copied().fold(tokens, f32::max);
        let unused: Vec<usize> = (0..counts.len()).filter(|&expert| counts[expert] == 0.0).collect();
        cold.extend((!unused.is_empty()).then_some((name, unused)));
    }
    let modern = gguf::is_gguf(path);
    let facts = json!({
        "layout": if modern { "gguf" } else { "legacy" }, "entries": statistics.entries().count(),
        "tokens": modern.then_some(tokens as u64), "sensitivity": statistics.has_sensitivity(), "cold_experts": modern.then_some(cold),
    });
    let (bytes, facts) = (path.metadata().map_or(0, |file| file.len()), facts.as_object().cloned().unwrap_or_default());
    Ok(Inspection { kind: "imatrix", files: 1, bytes, facts, ..Inspection::default() })
}
