//! Adds an MTP head to a finished MLX build.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Mutex;

use rayon::prelude::*;
use serde::Serialize;

use super::card;
use super::manifest::Manifest;
use crate::affine::{Dtype, Fit, FitStatistics, Rounding};
use crate::arch::{Tensor, Weights};
use crate::calibrate::Statistics;
use crate::checkpoint::audit::MANIFEST_FILE;
use crate::checkpoint::{self, FileDigest, Layout, Reader, Shards, Spec, Staging};
use crate::convert::{Writer, declare_head};
use crate::plan::{Plan, describe, specs, stored_type};
use crate::source::{Head, Origin, Source};
use crate::stored::Tool;
use crate::{Error, Result, Runtime, Stage, mtp};

/// What [`graft`] did.
#[derive(Clone, Debug, Serialize)]
pub struct Grafted {
    /// The size of all weight files.
    pub bytes: u64,
    /// The tensor bytes of the head.
    pub mtp_bytes: u64,
    /// How many of the trunk's norms and convolutions were rewritten into the raw form.
    pub rewritten: usize,
}

/// Gives the MLX build in `folder` the head of the model at `from`, at `bits` bits, in place of any that it has.
///
/// The build is rewritten beside itself and exchanged in one step, so it is never left broken. Its manifest and card
/// follow, without the results that were measured on the earlier files.
///
/// # Errors
/// If `folder` is no MLX build of an architecture with a head, `from` has no head that fits it, a file no longer
/// matches the manifest, or the disk is short.
pub fn graft(folder: &Path, from: &Path, bits: usize, runtime: &Runtime) -> Result<Grafted> {
    let staging = Staging::in_place(folder)?;
    let manifest = folder.join(MANIFEST_FILE).exists().then(|| intact_manifest(folder)).transpose()?;
    let source = Source::open(folder, &Head::From(from.to_owned()), runtime)?;
    let graft = Graft::new(&source, bits)?;
    let mut config = source.config.clone();
    declare_head(&mut config, &source, &graft.plan)?;

    let layout = graft.layout();
    let shards = staging.shards(&layout)?;
    let fitted = graft.round(&shards, runtime)?;
    graft.copy_trunk(&shards, runtime)?;
    staging.write("config.json", format!("{config:#}\n").as_bytes())?;
    if let Some(mut manifest) = manifest {
        graft.update(&mut manifest, layout.file_bytes(), fitted)?;
        if !std::mem::take(&mut manifest.results).is_empty() {
            runtime.note("the card's results were for the files before the graft, so they are gone; score it again");
        }
        manifest.files = staging.digests()?;
        card::seal(manifest, &staging, folder)?;
    }
    source.check_unchanged()?;
    staging.commit(shards)?;
    let mtp_bytes = graft.head().iter().map(Spec::bytes).sum();
    Ok(Grafted { bytes: layout.file_bytes(), mtp_bytes, rewritten: graft.rewritten.len() })
}

struct Graft<'a> {
    /// The build, with the new head.
    source: &'a Source,
    reader: &'a Reader,
    /// The head's formats.
    plan: Plan,
    /// The trunk's tensors that change into the raw form.
    rewritten: Vec<&'a Tensor>,
    /// Its other stored tensors.
    kept: Vec<Spec>,
}

impl<'a> Graft<'a> {
    fn new(source: &'a Source, bits: usize) -> Result<Self> {
        let model = source.model();
        let in_mlx_names = model.trunk().all(|tensor| source.trunk.stored_name(tensor.id) == Some(&tensor.name));
        let Some(reader) = source.trunk.store().safetensors().filter(|_| in_mlx_names) else {
            return Err(Error::file(source.path(), "this is not an MLX build; convert it first"));
        };
        let is_f16 = reader.entries()[&model[model.final_norm].name].dtype == checkpoint::Dtype::F16;
        let dtype = if is_f16 { Dtype::F16 } else { Dtype::Bf16 };
        let plan = Plan::new(dtype, BTreeMap::new()).with_head(model, bits)?;

        let needs_raw_form = |tensor: &&Tensor| tensor.differs_in_raw_form() && !source.trunk.is_raw_form();
        let rewritten: Vec<&Tensor> = model.trunk().filter(needs_raw_form).collect();
        let mut kept = Vec::new();
        for (name, entry) in reader.entries() {
            if !mtp::is_head_tensor(name) && rewritten.iter().all(|tensor| tensor.name != *name) {
                kept.push(Spec::new(name, entry.dtype, &entry.shape));
            }
        }
        Ok(Self { source, reader, plan, rewritten, kept })
    }

    fn head(&self) -> Vec<Spec> {
        specs(self.source.model(), &self.plan, true)
    }

    fn layout(&self) -> Layout {
        let float = stored_type(self.plan.dtype);
        let mut trunk = self.kept.clone();
        trunk.extend(self.rewritten.iter().map(|tensor| Spec::new(&tensor.name, float, &tensor.raw_shape())));
        let layout = Layout::new(trunk, Layout::SHARD_BYTES).with_shard(mtp::SHARD, self.head());
        layout.with_parameters(self.source.model().parameters())
    }

    /// Writes the head and the rewritten tensors, and returns what the fit did to each module.
    fn round(&self, shards: &Shards, runtime: &Runtime) -> Result<BTreeMap<String, FitStatistics>> {
        let mut tensors = self.rewritten.clone();
        tensors.extend(self.source.model().tensors().iter().filter(|tensor| tensor.mtp));
        let meter =
            runtime.begin(Stage::Rounding, "rounding the head", tensors.iter().map(|tensor| tensor.values()).sum())?;
        let writer = Writer { source: self.source, plan: &self.plan, shards: Some(shards), sink: None, meter };
        let fitted = Mutex::new(BTreeMap::new());
        writer.write_tensors(&tensors, Rounding::Fit(Fit::Best), &Statistics::default(), |tensor, statistics| {
            if statistics.groups > 0 {
                fitted.lock().expect("nothing panics under this lock").insert(tensor.module().to_owned(), statistics);
            }
            Ok(())
        })?;
        Ok(fitted.into_inner().expect("nothing panics under this lock"))
    }

    fn copy_trunk(&self, shards: &Shards, runtime: &Runtime) -> Result<()> {
        let bytes: u64 = self.kept.iter().map(Spec::bytes).sum();
        let meter = runtime.begin(Stage::Copying, "copying the trunk", bytes as usize)?;
        self.kept.par_iter().try_for_each(|spec| {
            shards.copy(&spec.name, self.reader)?;
            meter.advance(spec.bytes())
        })
    }

    /// Makes a manifest describe the build with its head, which takes `bytes` in all.
    fn update(&self, manifest: &mut Manifest, bytes: u64, fitted: BTreeMap<String, FitStatistics>) -> Result<()> {
        manifest.plan.tensors.extend(self.plan.tensors.clone());
        for point in &mut manifest.frontier {
            point.bytes = point.bytes.saturating_add(bytes).saturating_sub(manifest.report.bytes);
        }
        let now = describe(self.source.model(), &manifest.plan, manifest.report.memory.context);
        manifest.report.bytes = bytes;
        manifest.report.mtp_bytes = now.mtp_bytes;
        manifest.report.memory = now.memory;
        manifest.report.tensors = now.tensors;
        manifest.fit_statistics.extend(fitted);
        manifest.mtp_source = Origin::of_head(self.source)?;
        manifest.grafted_by = Some(Tool::running());
        Ok(())
    }
}

/// New hashes must not vouch for a file that was damaged before. The card is the user's to edit.
fn intact_manifest(folder: &Path) -> Result<Manifest> {
    let manifest = Manifest::read(folder)?;
    let listed: Vec<_> = manifest.files.iter().filter(|file| file.name != card::README).collect();
    let paths: Vec<_> = listed.iter().map(|file| folder.join(&file.name)).collect();
    for ((listed, found), path) in listed.iter().zip(FileDigest::of_all(&paths)?).zip(&paths) {
        if listed.sha256 != found.sha256 {
            return Err(Error::file(path, "it no longer matches the manifest, so nothing is grafted onto it"));
        }
    }
    Ok(manifest)
}
