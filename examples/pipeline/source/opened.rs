//! Finds the tensors and the config at a path.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::container::{Container, is_head_tensor, is_named};
use crate::arch::{self, Model};
use crate::checkpoint::{self, Reader};
use crate::error::{At, abridged};
use crate::gguf::{self, Gguf};
use crate::{Result, Runtime, mtp};

const CONFIG: &str = "config.json";

/// Whether `path` is a safetensors folder or a file of one. A folder that holds no GGUF is taken for one too.
pub(crate) fn is_safetensors(path: &Path) -> bool {
    if !path.is_dir() {
        return is_named(path, "safetensors") || is_named(path, "json");
    }
    let holds = |ending| path.read_dir().into_iter().flatten().flatten().any(|entry| is_named(&entry.path(), ending));
    holds("safetensors") || !holds("gguf")
}

/// Tensors and their config, before any model is looked for in them.
pub(crate) struct Opened {
    /// The GGUF, or the folder that holds the config.
    pub path: PathBuf,
    pub container: Container,
    pub config: Value,
}

impl Opened {
    pub fn at(path: &Path, runtime: &Runtime) -> Result<Self> {
        if is_safetensors(path) { Self::safetensors(path, runtime) } else { Self::gguf(path, runtime) }
    }

    fn safetensors(path: &Path, runtime: &Runtime) -> Result<Self> {
        let is_folder = path.metadata().at(path)?.is_dir();
        let folder = if is_folder { path.to_owned() } else { Path::new(".").join(path).with_file_name("") };
        // A folder without a model is refused for that, and not for lacking a config.
        let config = read_config(&folder);
        let named = path.file_name().and_then(|name| name.to_str()).filter(|_| !is_folder);
        let named = named.filter(|name| !name.ends_with(".json") || name.ends_with(".index.json"));
        let chosen = named.or_else(|| config.as_ref().ok()?["transformers_weights"].as_str());
        let note = |text| runtime.note(format!("{}: {text}", folder.display()));
        let reader = Reader::open_model(&folder, chosen, mtp::is_head_tensor, note)?;
        let config = config?;
        Ok(Self { container: Container::of_safetensors(reader, &config)?, path: folder, config })
    }

    fn gguf(path: &Path, runtime: &Runtime) -> Result<Self> {
        let gguf = Gguf::open(path)?;
        // The vocabulary is large, and the config needs it only to count it where there is no embedding.
        let counted = gguf.tensor("token_embd.weight").is_none();
        let metadata = gguf_metadata(&gguf, |key| counted || !key.starts_with("tokenizer.") || key.ends_with("_id"));
        let container = Container::gguf(gguf);
        let config = arch::config_from_gguf(&metadata, &container).at(path)?;
        let ignored = arch::ignored_gguf_keys(&metadata);
        if !ignored.is_empty() {
            runtime.note(format!("{}: ignored, as in llama.cpp: {}", path.display(), abridged(&ignored)));
        }
        Ok(Self { path: path.to_owned(), container, config })
    }

    /// One safetensors file without the rest of its model. `fallback` serves where no config lies beside it.
    pub fn lone_file(path: &Path, fallback: &Value) -> Result<Self> {
        let folder = Path::new(".").join(path).with_file_name("");
        let config = if folder.join(CONFIG).exists() { read_config(&folder)? } else { fallback.clone() };
        Ok(Self { path: path.to_owned(), container: Container::of_safetensors(Reader::open(path)?, &config)?, config })
    }

    pub fn has_head(&self, layers: usize) -> bool {
        self.container.tensors.keys().any(|name| is_head_tensor(name, layers))
    }

    /// The model of the config, with a head or without, whatever the config declares.
    pub fn describe(&self, head: bool) -> Result<Model> {
        let mut config = self.config.clone();
        if !head {
            mtp::remove_from_config(&mut config);
        } else if mtp::declared_layers(&config) <= 1 {
            mtp::graft_config(&mut config, &[]);
        }
        let read = if self.container.is_mlx() { Model::from_mlx_config } else { Model::from_config };
        read(&config).at(&self.path)
    }
}

fn read_config(folder: &Path) -> Result<Value> {
    Ok(checkpoint::files::read_json::<serde_json::Map<_, _>>(&folder.join(CONFIG))?.into())
}

/// The metadata whose keys `keep` accepts, as a JSON object.
pub(super) fn gguf_metadata(gguf: &Gguf, keep: impl Fn(&str) -> bool) -> Value {
    let kept = gguf.metadata().iter().filter(|(key, _)| keep(key));
    let as_json = |value: &gguf::Value| match value {
        // As JSON it would take seventy times the memory, and no model has a use for one so long.
        gguf::Value::Packed(array) => format!("{} numbers, more than any model has", array.items().len()).into(),
        _ => serde_json::json!(value),
    };
    kept.map(|(key, value)| (key.clone(), as_json(value))).collect()
}
