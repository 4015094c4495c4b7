//! GGUF files, safetensors folders, MLX builds and the caller's own storage as one kind of store.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::affine::{self, Format, Packed};
use crate::arch::{self, Naming, Store, StoreError};
use crate::checkpoint::{self, BlockScales, Dtype, Reader};
use crate::gguf::Gguf;
use crate::{Error, Result, mtp};

pub(crate) enum Files {
    Gguf(Gguf),
    Safetensors(Reader),
    /// The caller's store, and the texts of the files that would lie beside it.
    Supplied {
        store: Box<dyn Store + Send>,
        texts: BTreeMap<String, String>,
    },
}

/// How a safetensors tensor turns into floats.
pub(crate) enum Coding {
    Float,
    Fp8(BlockScales),
    Affine(Format),
}

pub(crate) struct Container {
    pub files: Files,
    /// Each tensor's decoded shape. Scales and biases are no tensors of their own here.
    pub tensors: BTreeMap<String, (Vec<usize>, Coding)>,
}

impl Container {
    pub fn gguf(gguf: Gguf) -> Self {
        let tensors = gguf.tensors().iter().map(|t| (t.name.clone(), (t.shape.clone(), Coding::Float))).collect();
        Self { files: Files::Gguf(gguf), tensors }
    }

    pub fn supplied(store: Box<dyn Store + Send>, texts: BTreeMap<String, String>) -> Self {
        let entry = |name: &str| Some((name.to_owned(), (store.shape(name)?.to_vec(), Coding::Float)));
        let tensors = store.names().into_iter().filter_map(entry).collect();
        Self { files: Files::Supplied { store, texts }, tensors }
    }

    /// What is quantized follows from the tensors, never from a config that may describe an earlier life.
    pub fn of_safetensors(reader: Reader, config: &Value) -> Result<Self> {
        let quantization = quantization_config(config);
        let block = [
            &quantization["weight_block_size"],
            &quantization["config_groups"]["group_0"]["weights"]["block_structure"],
        ];
        let block = block.into_iter().find_map(|block| serde_json::from_value(block.clone()).ok());
        let mut tensors = BTreeMap::new();
        let mut helpers = HashSet::new();
        for (name, entry) in reader.entries() {
            let module = name.strip_suffix(".weight").unwrap_or(name);
            let mut shape = entry.shape.clone();
            let coding = match (BlockScales::find(&reader, name, block)?, entry.dtype) {
                (Some(scales), _) => {
                    helpers.extend([scales.name().to_owned(), format!("{module}.input_scale")]);
                    Coding::Fp8(scales)
                }
                (None, Dtype::U32) => {
                    let format = affine_format(&reader, config, module, &mut shape)
                        .map_err(|cause| reader.error(name, cause))?;
                    helpers.extend([format!("{module}.scales"), format!("{module}.biases")]);
                    Coding::Affine(format)
                }
                _ => Coding::Float,
            };
            tensors.insert(name.clone(), (shape, coding));
        }
        tensors.retain(|name, _| !helpers.contains(name));
        Ok(Self { files: Files::Safetensors(reader), tensors })
    }

    pub fn safetensors(&self) -> Option<&Reader> {
        if let Files::Safetensors(reader) = &self.files { Some(reader) } else { None }
    }

    /// Whether mlx-lm is the runtime that these tensors were saved for.
    pub fn is_mlx(&self) -> bool {
        let Files::Safetensors(reader) = &self.files else { return false };
        let mut trunk = self.tensors.iter().filter(|(name, _)| !mtp::is_head_tensor(name));
        reader.is_mlx() || trunk.any(|(_, (_, coding))| matches!(coding, Coding::Affine(_)))
    }

    /// Refuses weights that mean something only to the tool that quantized them.
    pub fn refuse_foreign_quantization(&self, config: &Value) -> Result<()> {
        let Files::Safetensors(reader) = &self.files else { return Ok(()) };
        let quantization = quantization_config(config);
        let packing = reader.refuse_foreign_packing(quantization["quant_method"].as_str());
        packing.map_err(|refusal| Error::unsupported(&refusal.path, refusal.cause))?;
        if quantization["transform_config"]["config_groups"].as_object().is_some_and(|groups| !groups.is_empty()) {
            let cause = "field \"transform_config\" asks for rotated activations, which MLX lacks";
            return Err(Error::unsupported(&reader.path_of("").with_file_name("config.json"), cause));
        }
        Ok(())
    }

    pub fn paths(&self) -> Vec<&Path> {
        match &self.files {
            Files::Gguf(gguf) => gguf.paths().collect(),
            Files::Safetensors(reader) => reader.paths().collect(),
            Files::Supplied { .. } => Vec::new(),
        }
    }

    /// The weight files, and the config and tokenizer files that go with them.
    pub fn all_paths(&self) -> Vec<PathBuf> {
        let weights = self.paths().into_iter().map(Path::to_owned);
        let Files::Safetensors(reader) = &self.files else { return weights.collect() };
        let beside = |name| reader.path_of("").with_file_name(name);
        let side_files = checkpoint::files::SIDE_FILES.map(beside);
        let templates = templates_in(&beside("additional_chat_templates"));
        weights.chain(side_files.into_iter().chain(templates).filter(|path| path.is_file())).collect()
    }

    /// The stored size of everything outside the MTP head.
    pub fn trunk_bytes(&self, layers: usize) -> u64 {
        let in_trunk = |name: &str| !is_head_tensor(name, layers);
        match &self.files {
            Files::Gguf(gguf) => gguf.tensors().iter().filter(|t| in_trunk(&t.name)).map(|t| t.bytes()).sum(),
            Files::Safetensors(reader) => reader.entries().iter().filter(|e| in_trunk(e.0)).map(|e| e.1.bytes).sum(),
            Files::Supplied { .. } => {
                let shapes = self.tensors.iter().filter(|(name, _)| in_trunk(name)).map(|(_, (shape, _))| shape);
                shapes.map(|shape| (size_of::<f32>() * shape.iter().product::<usize>()) as u64).sum()
            }
        }
    }
}

fn quantization_config(config: &Value) -> &Value {
    config.get("quantization_config").unwrap_or(&config["text_config"]["quantization_config"])
}

/// The chat templates in a folder that need not exist, in the order of their names.
fn templates_in(folder: &Path) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut paths: Vec<PathBuf> = entries.map(|entry| entry.path()).filter(|path| is_named(path, "jinja")).collect();
    paths.sort();
    paths
}

/// Whether a file has this extension, and is not the `._*` file that macOS keeps beside one that does.
pub(crate) fn is_named(path: &Path, extension: &str) -> bool {
    let is_shadow = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"._"));
    !is_shadow && path.extension().is_some_and(|found| found.eq_ignore_ascii_case(extension))
}

/// Whether a stored name belongs to the MTP head of a model whose trunk has `layers` layers.
pub(crate) fn is_head_tensor(name: &str, layers: usize) -> bool {
    let block = name.strip_prefix("blk.").and_then(|rest| rest.split('.').next()?.parse::<usize>().ok());
    block.map_or_else(|| mtp::is_head_tensor(name), |block| block >= layers)
}

/// The format of a packed module. `shape` becomes the decoded one.
fn affine_format(reader: &Reader, config: &Value, module: &str, shape: &mut [usize]) -> Result<Format, StoreError> {
    let (bits, group) =
        arch::module_quantization(config, module).map_err(|error| format!("is packed, but config.json's {error}"))?;
    let format = Format::new(bits, group)?;
    let mut groups = shape.to_vec();
    let (Some(words), Some(columns)) = (groups.last_mut(), shape.last_mut()) else { return Err("has no rows".into()) };
    *columns = *words * 32 / bits;
    let whole = format.words(*columns) == *words && columns.is_multiple_of(group);
    *words = *columns / group;
    let fits = |part| reader.entries().get(&format!("{module}.{part}")).is_some_and(|entry| entry.shape == groups);
    if whole && fits("scales") && fits("biases") {
        return Ok(format);
    }
    Err(format!("lacks scales and biases that fit {format}, which config.json gives it").into())
}

impl Store for Container {
    fn naming(&self) -> Naming {
        match &self.files {
            Files::Gguf(_) => Naming::Gguf,
            Files::Safetensors(_) => Naming::Safetensors,
            Files::Supplied { store, .. } => store.naming(),
        }
    }

    fn names(&self) -> Vec<&str> {
        self.tensors.keys().map(String::as_str).collect()
    }

    fn shape(&self, name: &str) -> Option<&[usize]> {
        self.tensors.get(name).map(|(shape, _)| shape.as_slice())
    }

    fn read(&self, name: &str, start: usize, out: &mut [f32]) -> Result<(), StoreError> {
        let (shape, coding) = &self.tensors[name];
        let columns = shape.last().copied().unwrap_or(1);
        match (&self.files, coding) {
            (Files::Gguf(gguf), _) => gguf.read_rows(name, start / columns..(start + out.len()) / columns, out)?,
            (Files::Supplied { store, .. }, _) => store.read(name, start, out)?,
            (Files::Safetensors(reader), Coding::Float) => reader.read_f32(name, start, out)?,
            (Files::Safetensors(reader), Coding::Fp8(scales)) => {
                reader.read_f32(name, start, out)?;
                scales.apply(reader, start, out)?;
            }
            (Files::Safetensors(reader), &Coding::Affine(format)) => {
                let rows = start / columns..(start + out.len()) / columns;
                let (words, scales, biases) = reader.read_packed(name.trim_end_matches(".weight"), rows)?;
                Packed::new(format, columns, words, scales, biases)?.decode_into(out);
            }
        }
        Ok(())
    }

    /// An MLX build is scored as it will run, and its loader adds the 1 in the stored type.
    fn plus_one(&self, name: &str, stored: f32) -> f32 {
        let reader = match &self.files {
            Files::Safetensors(reader) => reader,
            Files::Supplied { store, .. } => return store.plus_one(name, stored),
            Files::Gguf(_) => return stored + 1.0,
        };
        match reader.entries()[name].dtype {
            Dtype::BF16 if name.starts_with("language_model.") => affine::Dtype::Bf16.round(stored + 1.0),
            Dtype::F16 if name.starts_with("language_model.") => affine::Dtype::F16.round(stored + 1.0),
            _ => stored + 1.0,
        }
    }
}
