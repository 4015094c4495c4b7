//! Which files of a folder hold its model.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Deserialize;

use crate::files::{is_plain_name, is_weight_file, names_in, read_json};
use crate::{At, Dtype, Error, INDEX_FILE, Reader};

/// The file that transformers takes before any index.
const SINGLE_FILE: &str = "model.safetensors";
const ADAPTER_CONFIG: &str = "adapter_config.json";

type FileNames = BTreeSet<String>;

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Index {
    fn files(&self) -> FileNames {
        self.weight_map.values().cloned().collect()
    }
}

/// A folder and the names in it, without hidden ones such as the `._*` files that macOS leaves.
struct Listing<'a> {
    folder: &'a Path,
    names: FileNames,
}

impl<'a> Listing<'a> {
    fn of(folder: &'a Path) -> Result<Self, Error> {
        let names = names_in(folder)?.into_iter().filter_map(|name| name.into_string().ok());
        Ok(Self { folder, names: names.filter(|name| !name.starts_with('.')).collect() })
    }

    fn index(&self, name: &str) -> Result<Option<Index>, Error> {
        if !self.names.contains(name) {
            return Ok(None);
        }
        let path = self.folder.join(name);
        let index: Index = read_json(&path)?;
        match index.weight_map.values().find(|file| !is_plain_name(file)) {
            Some(file) => Err(Error::new(&path, format!("{file:?} is not a file in this folder"))),
            None => Ok(Some(index)),
        }
    }

    fn matching(&self, test: impl Fn(&str) -> bool) -> FileNames {
        self.names.iter().filter(|name| test(name)).cloned().collect()
    }

    /// Each whole series of `model*-00001-of-0000N.safetensors`.
    fn whole_series(&self) -> Vec<FileNames> {
        let mut series: BTreeMap<_, FileNames> = BTreeMap::new();
        for name in self.matching(is_weight_file) {
            if let Some((stem, count)) = series_of(&name) {
                series.entry((stem.to_owned(), count)).or_default().insert(name);
            }
        }
        series.into_iter().filter(|((_, count), files)| files.len() == *count).map(|(_, files)| files).collect()
    }

    fn open(&self, files: &FileNames) -> Result<Reader, Error> {
        if files.is_empty() {
            return Err(Error::new(self.folder, self.why_no_model()));
        }
        let mut reader = Reader::default();
        files.iter().try_for_each(|name| reader.add(&self.folder.join(name)))?;
        Ok(reader)
    }

    fn why_no_model(&self) -> String {
        let with_ending = |endings: &[&str]| {
            self.names.iter().find(|name| endings.iter().any(|end| name.ends_with(end)) && *name != "training_args.bin")
        };
        if self.names.iter().any(|name| name.starts_with("adapter_")) {
            "the folder holds only a LoRA adapter; merge it into its base model first (PEFT's merge_and_unload)".into()
        } else if let Some(name) = with_ending(&[".bin", ".pt", ".pth"]) {
            format!("{name} is a PyTorch pickle, which is not read; save the model as safetensors (save_pretrained)")
        } else if let Some(name) = with_ending(&[".safetensors"]) {
            format!("the folder holds no model*.safetensors; to read {name}, name that file")
        } else {
            "the folder holds no model*.safetensors".into()
        }
    }

    /// The files that go with one that the user or the config names.
    fn around(&self, chosen: &str) -> Result<FileNames, Error> {
        if chosen.ends_with(".index.json") {
            let index = self.index(chosen)?.ok_or_else(|| Error::new(&self.folder.join(chosen), "it is missing"))?;
            return Ok(index.files());
        }
        let indexed = self.index(INDEX_FILE).ok().flatten().map(|index| index.files());
        let whole = self.whole_series().into_iter().chain(indexed).find(|files| files.contains(chosen));
        Ok(whole.unwrap_or_else(|| [chosen.to_owned()].into()))
    }

    /// The files that transformers takes, or where it would fail on a stale index, those that mlx-lm takes.
    fn by_default(&self, note: &mut impl FnMut(String)) -> Result<FileNames, Error> {
        let indexed = self.index(INDEX_FILE).map(|index| index.map(|index| index.files()));
        let has_single_file = self.names.contains(SINGLE_FILE);
        let is_whole = |files: &FileNames| !files.is_empty() && files.is_subset(&self.names);
        let usable = indexed.as_ref().ok().and_then(Option::as_ref).filter(|files| is_whole(files));
        if let Some(files) = usable.filter(|files| !has_single_file || files.contains(SINGLE_FILE)) {
            return Ok(files.clone());
        }
        let mut series = self.whole_series();
        let found = match series.len() {
            _ if has_single_file => [SINGLE_FILE.to_owned()].into(),
            1 => series.remove(0),
            // Opening these names the shard that is missing.
            _ => return Ok(indexed?.unwrap_or_else(|| self.matching(is_weight_file))),
        };
        if self.names.contains(INDEX_FILE) && usable.is_none() {
            note(format!("{INDEX_FILE} does not describe this folder, so the model is {}", in_short(&found)));
        }
        Ok(found)
    }
}

/// The stem and the shard count in a name such as `model-00001-of-00003.safetensors`.
fn series_of(name: &str) -> Option<(&str, usize)> {
    let (before, count) = name.strip_suffix(".safetensors")?.rsplit_once("-of-")?;
    Some((before.trim_end_matches(|c: char| c.is_ascii_digit()), count.parse().ok()?))
}

fn in_short(files: &FileNames) -> String {
    let first = files.first().cloned().unwrap_or_default();
    if files.len() > 1 { format!("{first} and {} more", files.len() - 1) } else { first }
}

impl Reader {
    /// Opens one file, or a folder: the files that its index names, or without one every `model*.safetensors`.
    ///
    /// # Errors
    /// If a shard is missing, truncated or malformed, a header passes 100 MiB, a tensor is stored twice, or the index
    /// names a tensor that no shard holds.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        if !path.metadata().at(path)?.is_dir() {
            let mut reader = Self::default();
            reader.add(path)?;
            return Ok(reader);
        }
        let listing = Listing::of(path)?;
        let Some(index) = listing.index(INDEX_FILE)? else { return listing.open(&listing.matching(is_weight_file)) };
        let reader = listing.open(&index.files())?;
        match index.weight_map.iter().find(|(name, _)| !reader.entries.contains_key(*name)) {
            Some((name, file)) => Err(Error::new(&path.join(INDEX_FILE), format!("tensor {name:?} is not in {file}"))),
            None => Ok(reader),
        }
    }

    /// Opens a folder's model as its loaders find it, which a stale index does not hinder: `model.safetensors` comes
    /// before shards, and the file `chosen`, with the shards that go with it, before both.
    ///
    /// In an MLX build, another file joins them if mlx-lm would load it. Elsewhere it does if all its tensors pass
    /// `is_extra` and none of theirs does. `note` hears what is left unread.
    ///
    /// # Errors
    /// As [`open`](Self::open), with the cause if the folder holds only an adapter or PyTorch pickles.
    pub fn open_model(
        folder: &Path,
        chosen: Option<&str>,
        is_extra: impl Fn(&str) -> bool,
        mut note: impl FnMut(String),
    ) -> Result<Self, Error> {
        let listing = Listing::of(folder)?;
        let files = match chosen {
            Some(name) if !is_plain_name(name) => {
                return Err(Error::new(folder, format!("{name:?} is not a file in this folder")));
            }
            Some(name) => listing.around(name)?,
            None => listing.by_default(&mut note)?,
        };
        let mut reader = listing.open(&files)?;
        let mut unread = FileNames::new();
        for name in listing.matching(|name| name.ends_with(".safetensors")).difference(&files) {
            let path = folder.join(name);
            let tensors = Self::open(&path).map(|other| other.entries).unwrap_or_default();
            let belongs = if reader.is_mlx() {
                chosen.is_none() && is_weight_file(name)
            } else {
                tensors.keys().all(|tensor| is_extra(tensor)) && !reader.entries.keys().any(|tensor| is_extra(tensor))
            };
            if belongs && !tensors.is_empty() {
                reader.add(&path)?;
            } else if chosen.is_none() && !name.starts_with("adapter_") {
                unread.insert(name.clone());
            }
        }
        if !unread.is_empty() {
            note(format!("the model is {}; not read: {}", in_short(&files), in_short(&unread)));
        }
        if listing.names.contains(ADAPTER_CONFIG) || listing.names.contains("adapter_model.safetensors") {
            note(format!(
                "the model is the full weights in {}, without the LoRA adapter beside them (adapter_model); \
                 if they do not hold it yet, merge it first",
                in_short(&files)
            ));
        }
        Ok(reader)
    }

    /// Whether MLX wrote the files.
    pub fn is_mlx(&self) -> bool {
        self.metadata("format") == Some("mlx")
    }

    /// Refuses weights that another tool has packed into integers. `method` is the config's `quant_method`, which
    /// only helps to name the tool: a config may describe a quantization that has been undone.
    ///
    /// # Errors
    /// With the tool and one of its tensors.
    pub fn refuse_foreign_packing(&self, method: Option<&str>) -> Result<(), Error> {
        for (name, entry) in &self.entries {
            let is_integer = matches!(entry.dtype, Dtype::U8 | Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::F4);
            let has = |ending: &str| self.entries.contains_key(&format!("{}{ending}", name.trim_end_matches("weight")));
            let guess = match name.rsplit('.').next() {
                Some("qweight") => "AWQ or GPTQ",
                Some("weight_packed") => "compressed-tensors",
                Some("weight") if is_integer && (has("weight.absmax") || has("SCB")) => "bitsandbytes",
                Some("weight" | "W_q" | "trellis") if is_integer => "another tool",
                _ => continue,
            };
            let tool = match method {
                Some("awq") => "AWQ (awq)",
                Some("gptq") => "GPTQ (gptq)",
                other => other.unwrap_or(guess),
            };
            let cause = format!(
                "is quantized by {tool} ({}), which is not read; convert the float model that it was made from",
                entry.dtype
            );
            return Err(self.error(name, cause));
        }
        Ok(())
    }
}
