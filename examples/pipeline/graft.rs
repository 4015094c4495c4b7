//! Adds an MTP head to a finished MLX build.

use std::path::Path;
use std::sync::Mutex;

use rayon::prelude::*;
use serde::Serialize;

use crate::affine::{Dtype, Fit};
use crate::arch::{Tensor, Weights};
use crate::checkpoint::audit::MANIFEST_FILE;
use crate::checkpoint::{self, FileDigest, Layout, Spec, Staging};
use crate::container::Files;
use crate::output::{self, Writer};
use crate::{Error, Head, Manifest, Origin, Plan, Result, Runtime, Source, Statistics, Tool, card, mtp, report};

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
    let model = source.model();
    let in_mlx_names = model.trunk().all(|tensor| source.trunk.stored_name(tensor.id) == Some(&tensor.name));
    let (Files::Safetensors(reader), true) = (&source.trunk.store().files, in_mlx_names) else {
        return Err(Error::file(folder, "this is not an MLX build; convert it first"));
    };
    let dtype = if reader.entries()[&model[model.final_norm].name].dtype == checkpoint::Dtype::F16 {
        Dtype::F16
    } else {
        Dtype::Bf16
    };
    let plan = Plan::new(dtype, Default::default()).with_head(model, bits)?;
    let mut config = source.config.clone();
    output::declare_head(&mut config, &source, &plan)?;

    let rewritten: Vec<&Tensor> =
        model.trunk().filter(|t| t.differs_in_raw_form() && !source.trunk.is_raw_form()).collect();
    let kept = reader
        .entries()
        .iter()
        .filter(|(name, _)| !mtp::is_head_tensor(name) && rewritten.iter().all(|t| t.name != **name));
    let kept: Vec<Spec> = kept.map(|(name, entry)| Spec::new(name, entry.dtype, &entry.shape)).collect();
    let raw = rewritten.iter().map(|tensor| Spec::new(&tensor.name, output::stored_type(dtype), &tensor.raw_shape()));
    let head = output::specs(model, &plan, true);
    let mtp_bytes = head.iter().map(Spec::bytes).sum();
    let layout = Layout::new(kept.iter().cloned().chain(raw).collect(), Layout::SHARD_BYTES);
    let layout = layout.with_shard(mtp::SHARD, head).with_parameters(model.parameters());
    let shards = staging.shards(&layout)?;

    let written: Vec<_> = rewritten.iter().copied().chain(model.tensors().iter().filter(|tensor| tensor.mtp)).collect();
    runtime.progress.stage("rounding the head", written.iter().map(|tensor| tensor.values() as u64).sum());
    let (writer, fitted) = (Writer { source: &source, plan: &plan, shards: &shards, runtime }, Mutex::new(Vec::new()));
    writer.write_tensors(&written, Some(Fit::Best), &Statistics::default(), |tensor, statistics| {
        fitted.lock().expect("nothing panics under this lock").push((tensor.module().to_owned(), statistics));
        Ok(())
    })?;
    runtime.progress.stage("copying the trunk", kept.iter().map(Spec::bytes).sum());
    kept.par_iter()
        .try_for_each(|spec| shards.copy(&spec.name, reader).map(|()| runtime.progress.advance(spec.bytes())))?;
    staging.write("config.json", format!("{config:#}\n").as_bytes())?;
    if let Some(mut manifest) = manifest {
        manifest.plan.tensors.extend(plan.tensors.clone());
        let now = report::describe(model, &manifest.plan, manifest.report.memory.context);
        let earlier = std::mem::replace(&mut manifest.report.bytes, layout.file_bytes());
        manifest
            .frontier
            .iter_mut()
            .for_each(|point| point.bytes = point.bytes.saturating_add(layout.file_bytes()).saturating_sub(earlier));
        (manifest.report.mtp_bytes, manifest.report.memory, manifest.report.tensors) =
            (now.mtp_bytes, now.memory, now.tensors);
        let fitted = fitted.into_inner().expect("nothing panics under this lock");
        manifest.fit_statistics.extend(fitted.into_iter().filter(|(_, statistics)| statistics.groups > 0));
        (manifest.mtp_source, manifest.grafted_by) = (Origin::of_head(&source)?, Some(Tool::running()));
        if !std::mem::take(&mut manifest.results).is_empty() {
            runtime.note("the card's results were for the files before the graft, so they are gone; score it again");
        }
        manifest.files = staging.digests()?;
        manifest.seal(&staging, folder)?;
    }
    staging.commit(shards)?;
    Ok(Grafted { bytes: layout.file_bytes(), mtp_bytes, rewritten: rewritten.len() })
}

/// New hashes must not vouch for a file that was damaged before. The card is the user's to edit.
fn intact_manifest(folder: &Path) -> Result<Manifest> {
    let manifest = Manifest::read(folder)?;
    let listed: Vec<_> = manifest.files.iter().filter(|file| file.name != card::README).collect();
    let found = FileDigest::of_all(&listed.iter().map(|file| folder.join(&file.name)).collect::<Vec<_>>())?;
    match listed.into_iter().zip(&found).find(|(listed, found)| listed != found) {
        Some((file, _)) => Err(Error::file(
            &folder.join(&file.name),
            "it no longer matches the manifest, so nothing is grafted onto it",
        )),
        None => Ok(manifest),
    }
}
