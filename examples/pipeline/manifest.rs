//! What a build says about itself: what it was made from, how, and which files it holds.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

use crate::affine::{Fit, FitStatistics};
use crate::checkpoint::audit::MANIFEST_FILE;
use crate::checkpoint::{self, FileDigest, Staging};
use crate::stored::parse_versioned;
use crate::{Error, FrontierPoint, Licence, Measured, Method, Origin, Plan, PlanReport, Recipe, Result, Tuning, card};

/// The program that made something.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tool {
    /// Its release of quantloom.
    pub version: String,
    /// The SHA-256 of its executable, if that can be read.
    pub binary_sha256: Option<String>,
}

impl Tool {
    pub(crate) fn running() -> Self {
        static BINARY: OnceLock<Option<String>> = OnceLock::new();
        let binary = BINARY.get_or_init(|| Some(FileDigest::of(&std::env::current_exe().ok()?).ok()?.sha256));
        Self { version: env!("CARGO_PKG_VERSION").into(), binary_sha256: binary.clone() }
    }
}

/// What a build was calibrated on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CalibrationText {
    /// The file, or `None` for the built-in text.
    pub file: Option<FileDigest>,
    /// The tokens used.
    pub tokens: usize,
    /// The SHA-256 of their windows, as a JSON list of lists.
    pub tokens_sha256: String,
}

/// The settings that a plan was made with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Allocation {
    /// How the solver searched: `exact` or `greedy`.
    pub solver: String,
    /// What it minimised: `best` or `raw`.
    pub metric: String,
    /// The rows per tensor that costs were estimated from.
    pub sample_rows: usize,
    /// The SHA-256 of the user's own cost table, as compact JSON, if one took the place of those estimates.
    pub costs_sha256: Option<String>,
}

impl Allocation {
    pub(crate) fn of(recipe: &Recipe) -> Self {
        let sha256 = |costs| checkpoint::sha256(serde_json::json!(costs).to_string().as_bytes());
        Self {
            solver: format!("{:?}", recipe.solver).to_lowercase(),
            metric: format!("{:?}", recipe.metric).to_lowercase(),
            sample_rows: recipe.sample_rows,
            costs_sha256: recipe.costs.as_ref().map(sha256),
        }
    }
}

/// The contents of a build's `quantloom.json`. It holds no local path and no time, so equal builds have equal ones.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Manifest {
    pub(crate) version: u32,
    /// Always false: no suite that a conversion can afford qualifies a model for a use.
    pub quality_qualified: bool,
    /// The program that converted.
    pub tool: Tool,
    /// The source.
    pub source: Origin,
    /// The source's licence.
    pub licence: Licence,
    /// Where the MTP head is from, if not from the source.
    pub mtp_source: Option<Origin>,
    /// The program that grafted it, if that was done later.
    pub grafted_by: Option<Tool>,
    /// Whether the source had a vision tower, which the build lacks.
    pub dropped_vision: bool,
    /// The imatrix given.
    pub imatrix: Option<FileDigest>,
    /// Whether calibration took its place.
    #[serde(default)]
    pub imatrix_superseded: bool,
    /// The text calibrated on.
    pub calibration: Option<CalibrationText>,
    /// The rounding.
    pub method: Method,
    /// How fits searched.
    pub fit: Fit,
    /// The settings of compensated rounding, if that was used, as they were given: a short calibration damps further.
    pub tuning: Option<Tuning>,
    /// How the formats were chosen. Builds of the first release do not say.
    pub allocation: Option<Allocation>,
    /// The formats.
    pub plan: Plan,
    /// Sizes and predictions.
    pub report: PlanReport,
    /// The predicted KL at other sizes.
    pub frontier: Vec<FrontierPoint>,
    /// What the fit changed in each module that it rounded.
    pub fit_statistics: BTreeMap<String, FitStatistics>,
    /// The KL on calibration text that was kept out of the statistics.
    pub held_back_kl: Option<f64>,
    /// What score receipts found for exactly these weights.
    pub results: Vec<Measured>,
    /// Every other file of the build.
    pub files: Vec<FileDigest>,
}

impl Manifest {
    /// Reads the manifest of the build in `folder`.
    ///
    /// # Errors
    /// If there is none, it is malformed or has another version, or it claims to be quality qualified.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(MANIFEST_FILE);
        let manifest = Self::parse(&path, &checkpoint::files::read_text(&path)?)?;
        checkpoint::audit::listed_files(folder).map(|_| manifest).map_err(Into::into)
    }

    pub(crate) fn parse(path: &Path, text: &str) -> Result<Self> {
        let manifest: Self = parse_versioned(path, text)?;
        match manifest.quality_qualified {
            true => Err(Error::file(path, "\"quality_qualified\" is true, which quantloom never writes")),
            false => Ok(manifest),
        }
    }

    pub(crate) fn text(&self) -> String {
        format!("{:#}\n", serde_json::json!(self))
    }

    /// Puts a file in the list with these contents, or without any takes it out.
    pub(crate) fn list(&mut self, name: &str, contents: Option<&str>) {
        self.files.retain(|file| file.name != name);
        let digest = |text: &str| FileDigest::of_stream(name, text.as_bytes()).expect("memory can be read");
        self.files.extend(contents.map(digest));
        self.files.sort_by(|a, b| a.name.cmp(&b.name));
    }

    /// Adds the model card, which keeps what the user wrote in that of `folder`, and then the manifest. `files` must
    /// list what is staged so far.
    pub(crate) fn seal(mut self, staging: &Staging, folder: &Path) -> Result<()> {
        for (name, contents) in card::files(&self, folder)? {
            self.list(name, contents.as_deref());
            contents.map_or_else(|| staging.remove(name), |contents| staging.write(name, contents.as_bytes()))?;
        }
        self.list(MANIFEST_FILE, None);
        Ok(staging.write(MANIFEST_FILE, self.text().as_bytes())?)
    }
}
