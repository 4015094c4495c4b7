//! Opens a GGUF, a safetensors folder or an MLX build as a source of weights.

use std::ops::Range;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::arch::{self, Bound, Model, TensorId, Weights};
use crate::checkpoint::{self, Reader};
use crate::container::{Container, Files, is_head_tensor};
use crate::error::At;
use crate::gguf::Gguf;
use crate::{Error, Result, Runtime, mtp};

/// Where a model's MTP head comes from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Head {
    /// The model's own, if it has one.
    #[default]
    Keep,
    /// Nowhere.
    Drop,
    /// Another GGUF or folder, which must hold one.
    From(PathBuf),
}

/// An open model whose tensors have all been found and checked.
pub struct Source {
    /// The file, or the folder that holds the config.
    path: PathBuf,
    /// As Hugging Face would write it.
    pub(crate) config: Value,
    pub(crate) trunk: Bound<Container>,
    pub(crate) separate_head: Option<(PathBuf, Bound<Container>)>,
}

/// Whether `path` is a safetensors folder or a file of one. A folder that holds no GGUF is taken for one too.
pub(crate) fn is_safetensors(path: &Path) -> bool {
    let named =
        |path: &Path, ending: &str| path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(ending));
    let holds =
        |ending| path.read_dir().is_ok_and(|entries| entries.flatten().any(|entry| named(&entry.path(), ending)));
    if path.is_dir() {
        holds("safetensors") || !holds("gguf")
    } else {
        named(path, "safetensors") || named(path, "json")
    }
}

/// The tensors and config at `path`, and the path that stands for them.
pub(crate) fn open_container(path: &Path) -> Result<(PathBuf, Container, Value)> {
    if is_safetensors(path) {
        let folder = if path.metadata().at(path)?.is_dir() {
            path.to_owned()
        } else {
            Path::new(".").join(path).with_file_name("")
        };
        let reader = Reader::open(&folder)?;
        let config: serde_json::Map<_, _> = checkpoint::files::read_json(&folder.join("config.json"))?;
        let config = Value::from(config);
        return Ok((folder, Container::safetensors(reader, &config)?, config));
    }
    let gguf = Gguf::open(path)?;
    // The vocabulary is large, and the config needs it only to count it where there is no embedding.
    let counted = gguf.tensor("token_embd.weight").is_none();
    let metadata = gguf_metadata(&gguf, |key| counted || !key.starts_with("tokenizer.") || key.ends_with("_id"));
    let container = Container::gguf(gguf);
    let config = arch::config_from_gguf(&metadata, &container).at(path)?;
    Ok((path.to_owned(), container, config))
}

/// The metadata whose keys `keep` accepts, as a JSON object.
pub(crate) fn gguf_metadata(gguf: &Gguf, keep: impl Fn(&str) -> bool) -> Value {
    let kept = gguf.metadata().iter().filter(|(key, _)| keep(key));
    kept.map(|(key, value)| (key.clone(), serde_json::json!(value))).collect()
}

/// The model of `config`, with a head or without, whatever the config declares.
fn describe(config: &Value, head: bool) -> Result<Model, arch::Error> {
    let mut config = config.clone();
    if !head {
        mtp::remove_from_config(&mut config);
    } else if mtp::declared_layers(&config) <= 1 {
        mtp::graft_config(&mut config, &[]);
    }
    Model::from_config(&config)
}

impl Source {
    /// Opens a GGUF (a file, any shard, or their folder) or a safetensors folder, quantized by MLX or not.
    ///
    /// # Errors
    /// If a file is missing, truncated or malformed, the architecture or a tensor is unknown, a tensor is missing or
    /// has another shape than the config implies, or [`Head::From`] names something without a fitting head.
    pub fn open(path: impl AsRef<Path>, head: &Head, runtime: &Runtime) -> Result<Self> {
        let (path, mut container, config) = open_container(path.as_ref())?;
        let (trunk, declared) = (describe(&config, false).at(&path)?, mtp::declared_layers(&config) > 0);
        let stored = container.tensors.keys().any(|name| is_head_tensor(name, trunk.layers));
        if *head != Head::Keep && (declared || matches!(container.files, Files::Safetensors(_))) {
            container.tensors.retain(|name, _| !is_head_tensor(name, trunk.layers));
        }
        if *head == Head::Keep && declared && !stored {
            runtime.note(format!(
                "{}: the config declares an MTP head, but there are no tensors for it, so the model has none",
                path.display()
            ));
        }
        let model = if *head == Head::Keep && stored { describe(&config, true).at(&path)? } else { trunk };
        let trunk = Bound::new(model, container).at(&path)?;
        let mut source = Self { path, config, trunk, separate_head: None };
        if let Head::From(other) = head {
            source.separate_head = Some(source.open_head(other)?);
        }
        Ok(source)
    }

    fn open_head(&self, path: &Path) -> Result<(PathBuf, Bound<Container>)> {
        let (path, container, config) = open_container(path)?;
        let (model, theirs) = (describe(&self.config, true).at(&self.path)?, describe(&config, false).at(&path)?);
        if model.mtp.is_none() {
            return Err(Error::file(&self.path, format!("a {} model cannot have an MTP head", model.model_type)));
        }
        if !container.tensors.keys().any(|name| is_head_tensor(name, theirs.layers)) {
            return Err(Error::file(&path, "it holds no MTP head"));
        }
        let head =
            Bound::mtp_only(model, container).map_err(|error| format!("its MTP head does not fit this model: {error}"));
        Ok((path.clone(), head.at(&path)?))
    }

    /// A build that is still being written.
    pub(crate) fn staged(path: &Path, reader: Reader, config: &Value, model: &Model) -> Result<Self> {
        let trunk = Bound::new(model.clone(), Container::safetensors(reader, config)?).at(path)?;
        Ok(Self { path: path.to_owned(), config: config.clone(), trunk, separate_head: None })
    }

    /// The file, or the folder of a safetensors model.
    pub fn path(&self) -> &Path {
        &self.path
    }

    fn containers(&self) -> impl Iterator<Item = &Container> {
        [&self.trunk].into_iter().chain(self.separate_head.iter().map(|(_, head)| head)).map(Bound::store)
    }

    /// Every file that weights are read from.
    pub fn weight_files(&self) -> Vec<&Path> {
        self.containers().flat_map(Container::paths).collect()
    }

    /// Those, and the config and tokenizer files that go with them.
    pub(crate) fn files(&self) -> Vec<PathBuf> {
        self.containers().flat_map(Container::all_paths).collect()
    }

    /// The stored size of the trunk's tensors.
    pub fn trunk_bytes(&self) -> u64 {
        self.trunk.store().trunk_bytes(self.model().layers)
    }

    /// What the process holds before any work: the program, this model's tables, and its tokenizer while it is read.
    pub(crate) fn resident_bytes(&self) -> u64 {
        (24 << 20) + 900 * self.model().vocabulary as u64 + 600 * self.trunk.store().tensors.len() as u64
    }
}

impl Weights for Source {
    fn model(&self) -> &Model {
        self.separate_head.as_ref().map_or(&self.trunk, |(_, head)| head).model()
    }

    fn read_rows(&self, tensor: TensorId, rows: Range<usize>, out: &mut [f32]) -> Result<(), arch::Error> {
        let (path, bound) = match &self.separate_head {
            Some((path, head)) if self.model()[tensor].mtp => (path, head),
            _ => (&self.path, &self.trunk),
        };
        bound.read_rows(tensor, rows, out).map_err(|error| match error {
            arch::Error::Store(_) => error,
            _ => arch::Error::Store(checkpoint::Error::new(path, error).into()),
        })
    }
}
