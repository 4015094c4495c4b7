//! Opens a GGUF, a safetensors folder or an MLX build as a source of weights.

use std::ops::Range;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::arch::{self, Bound, Model, TensorId, Weights};
use crate::checkpoint::{self, Reader};
use crate::container::{Container, is_head_tensor, is_named};
use crate::error::{At, abridged};
use crate::gguf::{self, Gguf};
use crate::{Error, Result, Runtime, mtp};

const CONFIG: &str = "config.json";

/// Where a model's MTP head comes from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Head {
    /// The model's own, if it has one.
    #[default]
    Keep,
    /// Nowhere.
    Drop,
    /// Another GGUF, safetensors file or folder, which must hold one.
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
        Ok(Self { container: Container::safetensors(reader, &config)?, path: folder, config })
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
    fn lone_file(path: &Path, fallback: &Value) -> Result<Self> {
        let folder = Path::new(".").join(path).with_file_name("");
        let config = if folder.join(CONFIG).exists() { read_config(&folder)? } else { fallback.clone() };
        Ok(Self { path: path.to_owned(), container: Container::safetensors(Reader::open(path)?, &config)?, config })
    }

    fn has_head(&self, layers: usize) -> bool {
        self.container.tensors.keys().any(|name| is_head_tensor(name, layers))
    }

    /// The model of the config, with a head or without, whatever the config declares.
    fn describe(&self, head: bool) -> Result<Model> {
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
pub(crate) fn gguf_metadata(gguf: &Gguf, keep: impl Fn(&str) -> bool) -> Value {
    let kept = gguf.metadata().iter().filter(|(key, _)| keep(key));
    kept.map(|(key, value)| (key.clone(), as_json(key, value))).collect()
}

/// JSON takes up to 72 times the bytes of a list of numbers. One that is too long to be about tokens or layers becomes
/// a description, which is refused by name if anything reads it.
fn as_json(key: &str, value: &gguf::Value) -> Value {
    let longest = if key.starts_with("tokenizer.") { 1 << 20 } else { 4096 };
    match value {
        gguf::Value::Packed(list) if list.items().len() > longest => format!("{} numbers", list.items().len()).into(),
        _ => serde_json::json!(value),
    }
}

impl Source {
    /// Opens a GGUF (a file, any shard, or their folder) or a safetensors folder, quantized by MLX or not. It is read
    /// as its own runtime reads it: llama.cpp, transformers or mlx-lm.
    ///
    /// # Errors
    /// If a file is missing, truncated or malformed, the architecture is unknown, a field or a tensor makes the runtime
    /// compute what mlx-lm cannot, a tensor is missing or has another shape than the config implies, or
    /// [`Head::From`] names something without a fitting head.
    pub fn open(path: impl AsRef<Path>, head: &Head, runtime: &Runtime) -> Result<Self> {
        let mut opened = Opened::at(path.as_ref(), runtime)?;
        opened.container.refuse_foreign_quantization(&opened.config)?;
        let mut model = opened.describe(false)?;
        let layers = model.layers;
        let declared = mtp::declared_layers(&opened.config) > 0;
        let mut notes = Vec::new();
        if *head != Head::Keep {
            // A block past the last one is a head only if the GGUF says so.
            let is_dropped = |name: &str| is_head_tensor(name, layers) && (declared || mtp::is_head_tensor(name));
            opened.container.tensors.retain(|name, _| !is_dropped(name));
        } else if opened.has_head(layers) {
            model = opened.describe(true)?;
        } else if declared {
            notes
                .push("the config declares an MTP head, but there are no tensors for it, so the model has none".into());
        }

        let Opened { path, container, config } = opened;
        let has_head = model.mtp.is_some();
        let trunk = Bound::new(model, container).map_err(|error| match &error {
            arch::Error::Tensor { name, .. } if has_head && is_head_tensor(name, layers) => {
                Error::file(&path, format!("{error}; --no-mtp leaves the head out"))
            }
            _ => Error::file(&path, error),
        })?;
        notes.extend_from_slice(&trunk.model().remarks);
        if let unused @ [_, ..] = trunk.unused_tensors() {
            notes.push(format!("dropped, since the model's own runtime does not use them: {}", abridged(unused)));
        }
        notes.iter().for_each(|note| runtime.note(format!("{}: {note}", path.display())));

        let mut source = Self { path, config, trunk, separate_head: None };
        if let Head::From(other) = head {
            source.separate_head = Some(source.open_head(other, runtime)?);
        }
        Ok(source)
    }

    fn open_head(&self, path: &Path, runtime: &Runtime) -> Result<(PathBuf, Bound<Container>)> {
        let opened = match Opened::at(path, runtime) {
            Err(_) if path.is_file() && is_named(path, "safetensors") => Opened::lone_file(path, &self.config)?,
            opened => opened?,
        };
        let model = self.trunk.model().with_mtp().at(&self.path)?;
        if model.mtp.is_none() {
            return Err(Error::file(&self.path, format!("a {} model cannot have an MTP head", model.model_type)));
        }
        let their_layers = opened.config["num_hidden_layers"].as_u64().map_or(model.layers, |layers| layers as usize);
        if !opened.has_head(their_layers) {
            return Err(Error::file(path, "it holds no MTP head"));
        }
        opened.container.refuse_foreign_quantization(&opened.config)?;
        match Bound::mtp_only(model, opened.container) {
            Ok(head) => Ok((opened.path, head)),
            Err(error) => Err(Error::file(path, format!("its MTP head does not fit this model: {error}"))),
        }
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
