//! What a build says about itself: what it was made from, how, and which files it holds.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::affine::{Fit, FitStatistics};
use crate::calibrate::CalibrationText;
use crate::checkpoint::audit::MANIFEST_FILE;
use crate::checkpoint::{self, FileDigest};
use crate::plan::{FrontierPoint, Method, Plan, PlanReport, Recipe, Tuning};
use crate::score::Measured;
use crate::source::{Licence, Origin};
use crate::stored::{Tool, parse_versioned};
use crate::{Error, Result};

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

    pub(crate) fn lists(&self, name: &str) -> bool {
        self.files.iter().any(|file| file.name == name)
    }

    /// Puts a file in the list with these contents, or without any takes it out.
    pub(crate) fn list(&mut self, name: &str, contents: Option<&str>) {
        self.files.retain(|file| file.name != name);
        let digest = |text: &str| FileDigest::of_stream(name, text.as_bytes()).expect("memory can be read");
        self.files.extend(contents.map(digest));
        self.files.sort_by(|a, b| a.name.cmp(&b.name));
    }
}
