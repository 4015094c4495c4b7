//! Adds an MTP head to a finished MLX build.

use std::path::Path;

use rayon::prelude::*;
use serde::Serialize;

use crate::affine::Dtype;
use crate::arch::{Tensor, Weights};
use crate::checkpoint::{self, Layout, Spec, Staging};
use crate::container::Files;
use crate::output::{self, Writer};
use crate::{Error, Head, Method, Plan, Result, Runtime, Source, Statistics, mtp};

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
/// The build is rewritten beside itself and exchanged in one step, so it is never left broken.
///
/// # Errors
/// If `folder` is no MLX build of an architecture with a head, `from` has no head that fits it, or the disk is short.
pub fn graft(folder: &Path, from: &Path, bits: usize, runtime: &Runtime) -> Result<Grafted> {
    let staging = Staging::in_place(folder)?;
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

    let written = || rewritten.iter().copied().chain(model.tensors().iter().filter(|tensor| tensor.mtp));
    runtime.progress.stage("rounding the head", written().map(|tensor| tensor.values() as u64).sum());
    Writer { source: &source, plan: &plan, shards: &shards, runtime }.write_tensors(
        written(),
        Method::Fit,
        &Statistics::default(),
    )?;
    runtime.progress.stage("copying the trunk", kept.iter().map(Spec::bytes).sum());
    kept.par_iter()
        .try_for_each(|spec| shards.copy(&spec.name, reader).map(|()| runtime.progress.advance(spec.bytes())))?;
    staging.write("config.json", format!("{config:#}\n").as_bytes())?;
    staging.commit(shards)?;
    Ok(Grafted { bytes: layout.file_bytes(), mtp_bytes, rewritten: rewritten.len() })
}
