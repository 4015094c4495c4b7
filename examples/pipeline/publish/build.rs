//! From a source to a finished MLX folder.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::card;
use super::manifest::{Allocation, Manifest};
use crate::calibrate::Calibration;
use crate::checkpoint::audit::MANIFEST_FILE;
use crate::checkpoint::{FileDigest, Reader, Shards, Staging, Watch};
use crate::convert::{Built, Conversion, Converted, Destination};
use crate::plan::{PlanReport, Recipe};
use crate::source::{Licence, Origin, Source};
use crate::stored::{Tool, VERSION};
use crate::{Error, Result, Runtime, Stage};

/// Converts `source` into the MLX folder `output`, which appears whole or not at all, with a [`Manifest`] and a model
/// card. After a kill, a failure or a cancellation, the same call goes on from the progress that was last saved.
///
/// # Errors
/// As [`plan`](crate::plan()), and if `output` exists without `force`, is no build of ours or holds an input, the disk
/// or the memory limit is too small, an input changes, or a weight or an activation does not fit the 16-bit type.
pub fn convert(source: &Source, recipe: &Recipe, output: &Path, force: bool, runtime: &Runtime) -> Result<Converted> {
    build(source, recipe, None, output, force, runtime)
}

/// [`convert`](crate::convert()) with a calibration that was run before, so that many recipes can share it.
///
/// # Errors
/// As `convert`, and if the calibration was made with another model.
pub fn convert_calibrated(
    source: &Source,
    recipe: &Recipe,
    calibration: &Calibration,
    output: &Path,
    force: bool,
    runtime: &Runtime,
) -> Result<Converted> {
    build(source, recipe, Some(calibration), output, force, runtime)
}

/// What a build was made from, by its hashes.
struct Provenance {
    source: Origin,
    mtp_source: Option<Origin>,
    imatrix: Option<FileDigest>,
}

fn build(
    source: &Source,
    recipe: &Recipe,
    calibration: Option<&Calibration>,
    output: &Path,
    force: bool,
    runtime: &Runtime,
) -> Result<Converted> {
    // Whatever can be refused is, before an earlier run's progress is given up.
    let mut staging = claim(source, recipe, output, force)?;
    let runtime = &runtime.spilling_to(staging.journal().scratch());
    let imatrix = Arc::new(Watch::begin(recipe.imatrix.as_slice())?);
    if !source.has_companions() {
        return Err(Error::file(source.path(), "it has no tokenizer, and without one MLX would load a wrong one"));
    }
    let mut conversion = Conversion::prepare(source, recipe, calibration, runtime)?;
    let (licence, notices) = Licence::of(source)?;

    for watch in source.watches().iter().chain([&imatrix]) {
        staging.watch(watch.clone());
    }
    let fingerprint = format!("{:?} {}", Tool::running(), conversion.fingerprint()?);
    runtime.note_resumption(output, staging.resume(&fingerprint, runtime.save_every)?);
    staging.check_space(conversion.evidence.bytes)?;
    conversion.write_companions(Destination::Folder(&staging))?;
    notices.iter().try_for_each(|(name, contents)| staging.write(name, contents))?;

    let has_failed = AtomicBool::new(false);
    let is_wanted = || !has_failed.load(Ordering::Relaxed) && !runtime.progress.is_cancelled();
    let fill = || fill(&conversion, &staging, runtime).inspect_err(|_| has_failed.store(true, Ordering::Relaxed));
    let (provenance, filled) = rayon::join(|| Provenance::of(source, &imatrix, &is_wanted), fill);
    let Filled { built, shards, files } = filled?;
    runtime.check_cancelled()?;
    let provenance = provenance?;
    source.check_unchanged()?;
    imatrix.check()?;

    let converted = built.converted.clone();
    card::seal(manifest(source, &conversion, built, provenance, licence, files), &staging, output)?;
    staging.commit(shards)?;
    Ok(converted)
}

fn claim(source: &Source, recipe: &Recipe, output: &Path, force: bool) -> Result<Staging> {
    let named = [&recipe.imatrix, &recipe.calibration].into_iter().flatten().chain(&recipe.floors_from);
    let source_files = source.files();
    let inputs: Vec<&Path> =
        named.chain(&source_files).map(AsRef::as_ref).filter(|path: &&Path| path.exists()).collect();
    let staging = Staging::begin(output, force, &inputs)?;
    check_is_ours(output)?;
    card::check_replaceable(output)?;
    Ok(staging)
}

/// Only a manifest says which files are a build's own. Any other model may be the only copy of its weights.
fn check_is_ours(output: &Path) -> Result<()> {
    if !output.join("config.json").exists() || output.join(MANIFEST_FILE).exists() {
        return Ok(());
    }
    let is_original = Reader::open(output).is_ok_and(|reader| !reader.is_mlx());
    let cause = match is_original {
        true => "it holds a model that is not an MLX build, so it is never replaced".into(),
        false => format!("it has no {MANIFEST_FILE} that lists its files, so it is never replaced; delete it yourself"),
    };
    Err(Error::file(output, cause))
}

impl Provenance {
    /// Hashing ends early, with an error, once `is_wanted` says no.
    fn of(source: &Source, imatrix: &Watch, is_wanted: &(dyn Fn() -> bool + Sync)) -> Result<Self> {
        let imatrix = imatrix.digest(is_wanted)?.pop().map(|(_, digest)| digest);
        for watch in source.watches() {
            watch.digest(is_wanted)?;
        }
        Ok(Self { source: Origin::of(source)?, mtp_source: Origin::of_head(source)?, imatrix })
    }
}

/// A staged folder that lacks only its manifest and its card.
struct Filled {
    built: Built,
    shards: Shards,
    files: Vec<FileDigest>,
}

fn fill(conversion: &Conversion, staging: &Staging, runtime: &Runtime) -> Result<Filled> {
    let mut built = conversion.run(Destination::Folder(staging))?;
    let shards = built.shards.take().expect("a folder has shards");
    runtime.begin(Stage::Hashing, "hashing the build", 1)?;
    let files = std::thread::scope(|scope| {
        let flushing = scope.spawn(|| shards.flush());
        let files = staging.digests();
        flushing.join().expect("a flush does not panic").and(files)
    })?;
    Ok(Filled { built, shards, files })
}

fn manifest(
    source: &Source,
    conversion: &Conversion,
    built: Built,
    provenance: Provenance,
    licence: Licence,
    files: Vec<FileDigest>,
) -> Manifest {
    let recipe = &conversion.recipe;
    Manifest {
        version: VERSION,
        quality_qualified: false,
        tool: Tool::running(),
        source: provenance.source,
        licence,
        mtp_source: provenance.mtp_source,
        grafted_by: None,
        dropped_vision: source.dropped_vision_tensors() > 0,
        imatrix_superseded: provenance.imatrix.is_some() && conversion.evidence.imatrix.is_none(),
        imatrix: provenance.imatrix,
        calibration: built.calibration,
        method: recipe.method(),
        fit: recipe.fit,
        tuning: recipe.compensates().then_some(recipe.tuning),
        allocation: Some(Allocation::of(recipe)),
        frontier: built.planned.predicted_frontier(),
        plan: built.planned.plan,
        // The reasons name the user's policy by its path.
        report: PlanReport { overruled: Vec::new(), ..built.planned.report },
        fit_statistics: built.fit_statistics,
        held_back_kl: built.converted.measured_kl,
        results: Vec::new(),
        files,
    }
}
