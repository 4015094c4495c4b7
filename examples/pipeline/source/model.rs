//! A model whose tensors have been found, in files or in the caller's own store.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use serde_json::Value;

use super::container::{Container, Files, is_head_tensor, is_named};
use super::digest::ModelDigest;
use super::opened::Opened;
use crate::affine::{self, Dtype};
use crate::arch::{self, Bound, Model, Naming, Store, Tensor, TensorId, Weights};
use crate::checkpoint::{self, Reader, Watch};
use crate::error::{At, abridged};
use crate::machine::free_memory;
use crate::{Error, Result, Runtime, mtp};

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
    /// The files of the trunk, and then those of a separate head.
    watches: Vec<Arc<Watch>>,
    digest: OnceLock<ModelDigest>,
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
        Self::bind(Opened::at(path.as_ref(), runtime)?, head, runtime)
    }

    /// A model whose weights come from memory or from your own storage. `name` stands for it in messages and cards.
    ///
    /// `config` is its `config.json`, and `store` has its tensors under the names that transformers or MLX gives them.
    /// [`InMemory`](crate::arch::InMemory) is such a store. Its values must not change: they are read several times,
    /// and their [`digest`](Self::digest) is what ties a calibration or saved progress to this model.
    ///
    /// `files` has the text of the tokenizer's files by name, as they would lie beside the config. Give each one that
    /// [`Tokenization::reads`](crate::arch::Tokenization::reads), since a build loses the template in a
    /// `chat_template.jinja`, or the stop tokens in a `generation_config.json`, that is left out. Without any, the model
    /// can be converted only [into a sink](crate::convert_into), and calibrated only on
    /// [tokens](crate::Corpus::of_windows).
    ///
    /// ```
    /// use quantloom::arch::{InMemory, Model, Weights, serde_json::json};
    /// use quantloom::{Head, Runtime, Source};
    /// let config = json!({
    ///     "model_type": "llama", "num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64,
    ///     "num_attention_heads": 2, "vocab_size": 100, "rms_norm_eps": 1e-5,
    /// });
    /// let store = InMemory::new(Model::from_config(&config)?, |tensor| vec![0.5; tensor.values()])?;
    /// let source = Source::from_store("mine", config, store, Default::default(), &Head::Keep, &Runtime::default())?;
    /// assert_eq!(source.whole(source.model().final_norm)?, [0.5; 64]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As [`open`](Self::open).
    pub fn from_store(
        name: &str,
        config: Value,
        store: impl Store + Send + 'static,
        files: BTreeMap<String, String>,
        head: &Head,
        runtime: &Runtime,
    ) -> Result<Self> {
        config.is_object().ok_or_else(|| Error::file(name.as_ref(), "its config is no JSON object"))?;
        let container = Container::supplied(Box::new(store), files);
        Self::bind(Opened { path: name.into(), container, config }, head, runtime)
    }

    fn bind(mut opened: Opened, head: &Head, runtime: &Runtime) -> Result<Self> {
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
            _ => Error::from(error).at(&path),
        })?;
        notes.extend_from_slice(&trunk.model().remarks);
        if let unused @ [_, ..] = trunk.unused_tensors() {
            notes.push(format!("dropped, since the model's own runtime does not use them: {}", abridged(unused)));
        }
        notes.iter().for_each(|note| runtime.note(format!("{}: {note}", path.display())));

        let watches = vec![Watch::begin(&trunk.store().all_paths())?.into()];
        let mut source = Self { path, config, trunk, separate_head: None, watches, digest: OnceLock::new() };
        if let Head::From(other) = head {
            let (path, head) = source.open_head(other, runtime)?;
            source.watches.push(Watch::begin(&head.store().all_paths())?.into());
            source.separate_head = Some((path, head));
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
        let trunk = Bound::new(model.clone(), Container::of_safetensors(reader, config)?).at(path)?;
        let (path, config) = (path.to_owned(), config.clone());
        Ok(Self { path, config, trunk, separate_head: None, watches: Vec::new(), digest: OnceLock::new() })
    }

    /// The file, the folder of a safetensors model, or the name that was given with a store.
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

    /// What identifies the model, whatever holds it. The first call reads every weight.
    ///
    /// # Errors
    /// If one cannot be read, or the job is cancelled.
    pub fn digest(&self, runtime: &Runtime) -> Result<ModelDigest> {
        if let Some(known) = self.digest.get() {
            return Ok(known.clone());
        }
        let digest = ModelDigest::of(self, runtime)?;
        Ok(self.digest.get_or_init(|| digest).clone())
    }

    pub(crate) fn watches(&self) -> &[Arc<Watch>] {
        &self.watches
    }

    /// Takes a checksum of the models' files, so that a change of their times can be told from one of their content.
    /// Files that fit in memory are about to be read anyway. Larger ones would cost a second pass over the disk.
    pub(crate) fn remember_contents(models: &[&Self]) -> Result<()> {
        let mut watches = models.iter().flat_map(|model| model.watches());
        let bytes: u64 = watches.clone().map(|watch| watch.bytes()).sum();
        if free_memory().is_none_or(|free| bytes <= free) {
            watches.try_for_each(|watch| watch.checksum())?;
        }
        Ok(())
    }

    /// Checks that the files still have the content that they had when they were opened.
    pub(crate) fn check_unchanged(&self) -> Result<()> {
        Ok(self.watches.iter().try_for_each(|watch| watch.check())?)
    }

    /// What saved work depends on, beside the content of the [watched](Self::watches) files.
    pub(crate) fn fingerprint(&self, runtime: &Runtime) -> Result<String> {
        let digest = self.is_supplied().then(|| self.digest(runtime)).transpose()?;
        Ok(format!("{digest:?} {}", self.model().mtp.is_some()))
    }

    /// Whether the trunk comes from the caller's store, and not from files.
    pub(crate) fn is_supplied(&self) -> bool {
        matches!(self.trunk.store().files, Files::Supplied { .. })
    }

    /// Whether there are files to make a tokenizer from, or should be.
    pub(crate) fn has_companions(&self) -> bool {
        !matches!(&self.trunk.store().files, Files::Supplied { texts, .. } if texts.is_empty())
    }

    pub(crate) fn dropped_vision_tensors(&self) -> usize {
        self.trunk.dropped_vision_tensors()
    }

    /// The name that a GGUF source holds a tensor under.
    pub(crate) fn stored_gguf_name(&self, tensor: &Tensor) -> Option<&str> {
        self.trunk.stored_name(tensor.id).filter(|_| self.trunk.store().naming() == Naming::Gguf)
    }

    /// The largest activation that this model can hold as it will run, if it is an MLX build in float16.
    pub(crate) fn activation_limit(&self) -> Option<f32> {
        let container = self.trunk.store();
        let norm = container.safetensors()?.entries().get(self.trunk.stored_name(self.model().final_norm)?)?;
        Dtype::F16.activation_limit().filter(|_| container.is_mlx() && norm.dtype == checkpoint::Dtype::F16)
    }

    /// Names the model and the tensor in a failure to round it.
    pub(crate) fn tensor_error(&self, tensor: &Tensor, error: &affine::Error) -> Error {
        Error::file(&self.path, format!("tensor {:?}: {error}", tensor.name))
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
