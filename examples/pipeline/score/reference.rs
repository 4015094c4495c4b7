//! A source's final hidden states on a trial, saved so that later runs need only its head.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::trial::{Trial, tokens_sha256};
use crate::arch::{self, Weights};
use crate::checkpoint::{self, Dtype, Layout, Reader, Spec, sha256};
use crate::forward::{Batch, Matrix, Precision, Tape};
use crate::source::Source;
use crate::stored::VERSION;
use crate::{Error, Result, Runtime};

const KEY: &str = "quantloom.reference";
const STATES: &str = "states";

/// What a reference was computed from.
#[derive(Serialize, Deserialize)]
pub(crate) struct Identity {
    version: u32,
    config_sha256: String,
    weights_sha256: Vec<String>,
    tokens_sha256: String,
}

impl Identity {
    pub fn of(source: &Source, trial: &Trial, runtime: &Runtime) -> Result<Self> {
        let mut config = arch::mlx_config(&source.config, source.model())?;
        config.sort_all_objects();
        Ok(Self {
            version: VERSION,
            config_sha256: sha256(config.to_string().as_bytes()),
            weights_sha256: weight_hashes(source, runtime)?,
            tokens_sha256: tokens_sha256(&trial.sequences()),
        })
    }
}

/// The SHA-256 of each weight file, or for a store without files, its digest.
fn weight_hashes(source: &Source, runtime: &Runtime) -> Result<Vec<String>> {
    let weight_files = source.weight_files();
    if source.is_supplied() {
        return Ok(vec![source.digest(runtime)?.trunk]);
    }
    let mut hashes = Vec::new();
    for watch in source.watches() {
        let digests = watch.digest(&|| !runtime.progress.is_cancelled());
        runtime.check_cancelled()?;
        hashes
            .extend(digests?.into_iter().filter(|(path, _)| weight_files.contains(path)).map(|(_, file)| file.sha256));
    }
    Ok(hashes)
}

/// Refuses early a path that cannot be written, or that holds something else.
pub(crate) fn check_target(path: &Path) -> Result<()> {
    let is_reference = || Reader::open(path).is_ok_and(|reader| reader.metadata(KEY).is_some());
    Ok(checkpoint::files::check_replaceable(path, "a saved reference", is_reference)?)
}

/// Saves the states in the tape's slot 0.
pub(crate) fn save(path: &Path, identity: &Identity, hidden: usize, batches: &[Batch], tape: &Tape) -> Result<()> {
    let spec = Spec::new(STATES, Dtype::F32, &[batches.last().map_or(0, |batch| batch.span().end), hidden]);
    Ok(checkpoint::files::write_atomically(path, |out| {
        out.write_all(&Layout::lone_header(vec![spec], (KEY, &serde_json::json!(identity).to_string())))?;
        (0..batches.len()).try_for_each(|index| {
            let states = tape.get((0, index)).map_err(std::io::Error::other)?;
            out.write_all(bytemuck::cast_slice(states.as_slice().expect("a tape's matrices are contiguous")))
        })
    })?)
}

/// Loads saved states into the tape's slot 0.
pub(crate) fn load(path: &Path, identity: &Identity, hidden: usize, batches: &[Batch], tape: &Tape) -> Result<()> {
    let reader = Reader::open(path)?;
    let text = reader.metadata(KEY).ok_or_else(|| Error::file(path, "this is not a saved reference"))?;
    let saved: Identity = checkpoint::files::parse_json(path, text)?;
    if saved.version != VERSION {
        return Err(Error::file(path, "it comes from a later release"));
    } else if saved.tokens_sha256 != identity.tokens_sha256 {
        return Err(Error::file(path, "it was saved for other tokens"));
    } else if saved.config_sha256 != identity.config_sha256 || saved.weights_sha256 != identity.weights_sha256 {
        return Err(Error::file(path, "it was saved for another source"));
    }
    for (index, batch) in batches.iter().enumerate() {
        let mut states = Matrix::zeros((batch.tokens.len(), hidden));
        reader.read_f32(STATES, batch.first * hidden, states.as_slice_mut().expect("a new matrix is contiguous"))?;
        tape.put((0, index), states, Precision::Exact)?;
    }
    Ok(())
}
