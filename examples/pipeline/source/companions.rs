//! The tokenizer and generation files that go with a model's weights.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use super::container::Files;
use super::model::Source;
use super::opened::gguf_metadata;
use crate::arch::Tokenization;
use crate::error::At;
use crate::{Error, Result, checkpoint};

pub(crate) const TOKENIZER: &str = Tokenization::DEFINITION_FILE;

pub(crate) struct Companions {
    /// Under [`TOKENIZER`], a definition that gives the source's ids with no other file.
    pub texts: BTreeMap<String, String>,
    pub tokenizer_config: Value,
    /// With every stop token.
    generation: Value,
    pub stop_tokens: Vec<u64>,
    /// The id of the tokenizer's own end token.
    pub eos: Option<u64>,
    /// The build's other files by path. They take the place of any in `texts`.
    files: BTreeMap<String, String>,
}

impl Companions {
    pub fn of(source: &Source) -> Result<Self> {
        let read = match &source.trunk.store().files {
            Files::Gguf(gguf) => Tokenization::from_gguf(&gguf_metadata(gguf, |_| true)).at(source.path())?,
            Files::Safetensors(_) => read_folder(source.path(), &source.config)?,
            Files::Supplied { texts, .. } => {
                let names: Vec<String> = texts.keys().cloned().collect();
                read_texts(source.path(), &source.config, &names, texts.clone())?
            }
        };
        Ok(Self {
            texts: BTreeMap::from([(TOKENIZER.to_owned(), read.definition)]),
            tokenizer_config: read.config,
            generation: read.generation,
            stop_tokens: read.stop_tokens,
            eos: read.eos,
            files: read.files,
        })
    }

    /// A build's files, by path.
    pub fn into_build_files(self) -> BTreeMap<String, String> {
        let mut files = self.texts;
        files.extend(self.files);
        files.insert(Tokenization::CONFIG_FILE.into(), format!("{:#}\n", self.tokenizer_config));
        files.insert(Tokenization::GENERATION_FILE.into(), format!("{:#}\n", self.generation));
        files
    }
}

fn read_folder(folder: &Path, config: &Value) -> Result<Tokenization> {
    let mut names = names_in(folder)?;
    let templates = folder.join(Tokenization::TEMPLATE_FOLDER);
    if templates.is_dir() {
        names.extend(names_in(&templates)?.iter().map(|name| format!("{}/{name}", Tokenization::TEMPLATE_FOLDER)));
    }
    let mut texts = BTreeMap::new();
    for name in names.iter().filter(|name| Tokenization::reads(name)) {
        texts.insert(name.clone(), checkpoint::files::read_text(&folder.join(name))?);
    }
    read_texts(folder, config, &names, texts)
}

fn read_texts(
    folder: &Path,
    config: &Value,
    names: &[String],
    texts: BTreeMap<String, String>,
) -> Result<Tokenization> {
    Tokenization::from_folder(config, names, texts).map_err(|error| Error::file(&folder.join(error.file), error.cause))
}

fn names_in(folder: &Path) -> Result<Vec<String>> {
    let entries = folder.read_dir().at(folder)?;
    entries.map(|entry| Ok(entry.at(folder)?.file_name().to_string_lossy().into_owned())).collect()
}
