//! Everything that the two sweeps learn, in memory or from a file.

use std::collections::BTreeMap;
use std::path::Path;

use ndarray::{Array2, ArrayView2, Axis, aview1};

use super::corpus::Corpus;
use super::findings::{BlockNorms, PanelKeys, Tapes};
use super::identity::CalibrationText;
use super::memory::Depth;
use super::saved::{self, Header, Part, Saved, is_saved_calibration};
use super::statistics::Statistics;
use super::sweeps::{self, Purpose};
use crate::arch::Weights;
use crate::checkpoint::{self, Dtype};
use crate::forward::{Batch, Matrix};
use crate::imatrix::{Arrays, Hessian};
use crate::score::BATCH_ROWS;
use crate::source::{ModelDigest, Source};
use crate::stored::VERSION;
use crate::{Error, Result, Runtime};

const STATISTICS: &str = "statistics.";
const HEAD_NORMS: &str = "token_norms.head";
const EMBEDDING: &str = "embedding_hessian";

fn states_name(block: usize) -> String {
    format!("states.{block}")
}

fn norms_name(block: usize) -> String {
    format!("token_norms.{block}")
}

fn panel_name(module: &str, panel: usize) -> String {
    format!("output_moments.{module}.{panel}")
}

/// What the forward and backward sweeps found out about one model. Any number of builds can be made from it, and each
/// has the bytes that it would have had from the text.
///
/// ```
/// use quantloom::{Calibration, Corpus, Head, Runtime, Source};
/// let runtime = Runtime::default();
/// let source = Source::open("fixtures/qwen3/hf", &Head::Keep, &runtime)?;
/// let corpus = Corpus::spread(&source, None, Some(512), 0.25, &runtime)?;
/// let folder = tempfile::tempdir()?;
/// let path = folder.path().join("calibration.safetensors");
/// Calibration::run(&source, &corpus, &runtime)?.save(&path)?;
///
/// let calibration = Calibration::open(&path)?;
/// assert_eq!(calibration.states(0)?.dim(), (512, 64));
/// assert_eq!(calibration.token_norms()[3].outputs.len(), 512);
/// assert_eq!(calibration.output_moments("model.layers.0.self_attn.q_proj")?[0].dim(), (128, 128));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Calibration {
    /// Absent only where the calibration never leaves the job that made it.
    model: Option<ModelDigest>,
    text: CalibrationText,
    windows: Vec<Vec<u32>>,
    held_back: Vec<Vec<u32>>,
    pub(crate) batches: Vec<Batch>,
    statistics: Statistics,
    token_norms: Vec<BlockNorms>,
    head_norms: Vec<f32>,
    embedding: Hessian,
    bulk: Bulk,
}

/// Where the states and the output moments are, which can be far larger than memory.
enum Bulk {
    Tapes(Box<Tapes>, BTreeMap<String, PanelKeys>),
    File(Saved),
}

impl Calibration {
    /// Runs both sweeps over `corpus`. It saves no progress: [`calibrate_fully`](super::calibrate_fully) does.
    ///
    /// # Errors
    /// If the job, compensated rounding included, does not fit the memory limit or the scratch folder's disk, or the
    /// model cannot be run.
    pub fn run(source: &Source, corpus: &Corpus, runtime: &Runtime) -> Result<Self> {
        Source::remember_contents(&[source])?;
        Self::sweep(source, corpus, Purpose::new(Depth::Rounding), runtime)?.tied_to(source, runtime)
    }

    pub(crate) fn sweep(source: &Source, corpus: &Corpus, purpose: Purpose, runtime: &Runtime) -> Result<Self> {
        let (findings, tapes) = sweeps::run(source, corpus, purpose, runtime)?;
        Ok(Self {
            model: None,
            text: corpus.identity(),
            windows: corpus.windows.clone(),
            held_back: corpus.held_back.clone(),
            batches: Batch::pack(&corpus.windows, BATCH_ROWS),
            statistics: findings.statistics,
            token_norms: findings.token_norms,
            head_norms: findings.head_norms,
            embedding: findings.embedding.expect("the backward sweep has ended"),
            bulk: Bulk::Tapes(tapes.into(), findings.panels),
        })
    }

    pub(super) fn tied_to(self, source: &Source, runtime: &Runtime) -> Result<Self> {
        let model = Some(source.digest(runtime)?);
        source.check_unchanged()?;
        Ok(Self { model, ..self })
    }

    /// Opens what [`save`](Self::save) wrote. The states and the output moments stay in the file until they are needed.
    ///
    /// # Errors
    /// If the file is no calibration, is damaged, or comes from a later release.
    pub fn open(path: &Path) -> Result<Self> {
        let (saved, header) = Saved::open(path)?;
        let tokens: usize = header.windows.iter().map(Vec::len).sum();
        let norms = |name: &str, rows| {
            (saved.shape(name)? == [rows, tokens]).ok_or_else(|| saved.error(name, "does not fit the tokens"))?;
            saved.whole(name)
        };
        let mut token_norms = Vec::new();
        while saved.shape(&norms_name(token_norms.len())).is_ok() {
            let both = norms(&norms_name(token_norms.len()), 2)?;
            token_norms.push(BlockNorms { inputs: both.row(0).to_vec(), outputs: both.row(1).to_vec() });
        }
        let mut arrays = Arrays::new();
        for name in saved.names() {
            if let Some(array) = name.strip_prefix(STATISTICS) {
                arrays.insert(array.to_owned(), saved.whole(name)?);
            }
        }
        let embedding = Hessian::from_parts(saved.whole(EMBEDDING)?, header.embedding_weights);
        Ok(Self {
            model: Some(header.model),
            text: header.text,
            batches: Batch::pack(&header.windows, BATCH_ROWS),
            windows: header.windows,
            held_back: header.held_back,
            statistics: Statistics::of_arrays(path, arrays),
            token_norms,
            head_norms: norms(HEAD_NORMS, 1)?.row(0).to_vec(),
            embedding: embedding.ok_or_else(|| saved.error(EMBEDDING, "is not square"))?,
            bulk: Bulk::File(saved),
        })
    }

    /// Writes everything to one file, which appears whole or not at all. `docs/formats.md` has its layout.
    ///
    /// # Errors
    /// If `path` holds something other than a calibration, or the file system fails.
    pub fn save(&self, path: &Path) -> Result<()> {
        check_target(path)?;
        let (tokens, hidden) = (self.text.tokens, self.embedding.columns());
        let mut parts = vec![Part::whole(EMBEDDING.into(), [hidden, hidden], || Ok(self.embedding.matrix()))];
        parts.push(Part::whole(HEAD_NORMS.into(), [1, tokens], || Ok(as_row(&self.head_norms).to_owned())));
        for (block, norms) in self.token_norms.iter().enumerate() {
            let rows = [&norms.inputs, &norms.outputs].into_iter().map(|norms| Ok(as_row(norms).to_owned()));
            parts.push(Part::new(norms_name(block), Dtype::F32, [2, tokens], rows));
        }
        for (name, array) in self.statistics.arrays() {
            parts.push(Part::whole(format!("{STATISTICS}{name}"), array.dim().into(), || Ok(array.clone())));
        }
        for module in self.modules_with_moments() {
            for (panel, width) in self.output_moments(module)?.iter().map(Matrix::nrows).enumerate() {
                parts.push(Part::whole(panel_name(module, panel), [width, width], move || self.panel(module, panel)));
            }
        }
        for block in 0..=self.token_norms.len() {
            self.check_states(block)?;
            let runs = (0..self.batches.len()).map(move |index| self.batch_states(block, index));
            parts.push(Part::new(states_name(block), Dtype::BF16, [tokens, hidden], runs));
        }
        let header = Header {
            version: VERSION,
            model: self.model_digest().clone(),
            text: self.text.clone(),
            windows: self.windows.clone(),
            held_back: self.held_back.clone(),
            embedding_weights: self.embedding.weights(),
        };
        saved::write(path, &header, parts)
    }

    /// The model that was calibrated.
    pub fn model_digest(&self) -> &ModelDigest {
        self.model.as_ref().expect("it has left the job that made it")
    }

    /// The text that it was calibrated on.
    pub fn text(&self) -> &CalibrationText {
        &self.text
    }

    /// The windows of tokens that it ran. Wherever there is a value or a row for each token, they come in this order.
    pub fn windows(&self) -> &[Vec<u32>] {
        &self.windows
    }

    /// The windows that were kept out, to measure builds on.
    pub fn held_back(&self) -> &[Vec<u32>] {
        &self.held_back
    }

    /// Importance and sensitivity.
    pub fn statistics(&self) -> &Statistics {
        &self.statistics
    }

    /// Each token's squared gradient norm at each of the trunk's [blocks](crate::arch::Model::blocks).
    pub fn token_norms(&self) -> &[BlockNorms] {
        &self.token_norms
    }

    /// The same at the logits.
    pub fn head_norms(&self) -> &[f32] {
        &self.head_norms
    }

    /// The Hessian of the embedding's columns: over its lookups and, if it is tied, its use as the head.
    pub fn embedding_hessian(&self) -> &Hessian {
        &self.embedding
    }

    /// The source's input to a block, one row per token, rounded to bfloat16. After the last block, its output.
    ///
    /// # Errors
    /// If there is no such block, or the states cannot be read or are damaged.
    pub fn states(&self, block: usize) -> Result<Array2<f32>> {
        let blocks = self.token_norms.len();
        (block <= blocks).ok_or_else(|| Error::Refused(format!("the model has {blocks} blocks, not {block}")))?;
        self.check_states(block)?;
        let mut states = Matrix::zeros((0, self.embedding.columns()));
        for index in 0..self.batches.len() {
            let rows = self.batch_states(block, index)?;
            states.append(Axis(0), rows.view()).map_err(|_| Error::Refused("the states have another width".into()))?;
        }
        Ok(states)
    }

    /// The second moments of the gradients at a module's outputs, as square panels along the diagonal. Attention and
    /// delta-net inputs and all output projections have them, and any other module has none.
    ///
    /// # Errors
    /// If they cannot be read or are damaged.
    pub fn output_moments(&self, module: &str) -> Result<Vec<Array2<f32>>> {
        let has_panel = |&panel: &usize| match &self.bulk {
            Bulk::Tapes(_, keys) => keys.get(module).is_some_and(|keys| panel < keys.count),
            Bulk::File(saved) => saved.shape(&panel_name(module, panel)).is_ok(),
        };
        (0..).take_while(has_panel).map(|panel| self.panel(module, panel)).collect()
    }

    fn modules_with_moments(&self) -> Vec<&str> {
        match &self.bulk {
            Bulk::Tapes(_, keys) => keys.keys().map(String::as_str).collect(),
            Bulk::File(saved) => {
                saved.names().filter_map(|name| name.strip_circumfix("output_moments.", ".0")).collect()
            }
        }
    }

    fn panel(&self, module: &str, panel: usize) -> Result<Matrix> {
        match &self.bulk {
            Bulk::Tapes(tapes, keys) => Ok(tapes.panels.get((keys[module].tensor, panel))?),
            Bulk::File(saved) => saved.whole(&panel_name(module, panel)),
        }
    }

    fn check_states(&self, block: usize) -> Result<()> {
        let Bulk::File(saved) = &self.bulk else { return Ok(()) };
        let name = states_name(block);
        let fits = saved.shape(&name)? == [self.head_norms.len(), self.embedding.columns()];
        fits.ok_or_else(|| saved.error(&name, "does not fit the tokens"))?;
        saved.check(&name)
    }

    /// Finds any damage before hours of rounding, and not after.
    pub(crate) fn check_bulk(&self, runtime: &Runtime) -> Result<()> {
        let Bulk::File(_) = self.bulk else { return Ok(()) };
        for module in self.modules_with_moments() {
            self.output_moments(module)?;
        }
        (0..=self.token_norms.len())
            .try_for_each(|block| runtime.check_cancelled().and_then(|()| self.check_states(block)))
    }

    /// One batch's rows of [`states`](Self::states) that have been checked.
    pub(crate) fn batch_states(&self, block: usize, index: usize) -> Result<Matrix> {
        match &self.bulk {
            Bulk::Tapes(tapes, _) => Ok(tapes.states.get((block, index))?),
            Bulk::File(saved) => saved.rows(&states_name(block), self.batches[index].span()),
        }
    }

    /// One number that stands for the content of its file, if it has one.
    pub(crate) fn file_checksum(&self) -> Option<u64> {
        if let Bulk::File(saved) = &self.bulk { Some(saved.checksum()) } else { None }
    }

    /// Refuses any model but the one that was calibrated. It may lack the MTP head, or have gained one.
    pub(crate) fn check_model(&self, source: &Source, runtime: &Runtime) -> Result<()> {
        let (ours, theirs) = (self.model_digest(), source.digest(runtime)?);
        let has_other_head = ours.mtp.is_some() && theirs.mtp.is_some() && ours.mtp != theirs.mtp;
        let model = source.model();
        let fits = self.token_norms.len() == model.blocks.len() && self.embedding.columns() == model.hidden;
        if ours.trunk != theirs.trunk || !fits {
            return Err(Error::file(source.path(), "the calibration was made with another model"));
        } else if has_other_head {
            return Err(Error::file(source.path(), "the calibration was made with another MTP head"));
        }
        self.statistics.review_gathered(model, runtime)
    }
}

fn as_row(values: &[f32]) -> ArrayView2<'_, f32> {
    aview1(values).insert_axis(Axis(0))
}

pub(super) fn check_target(path: &Path) -> Result<()> {
    Ok(checkpoint::files::check_replaceable(path, "a calibration", || is_saved_calibration(path))?)
}
