//! What a plan looks like on disk, and writing rows into it.

use ndarray::ArrayView2;
use rayon::prelude::*;
use serde_json::Value;

use crate::affine::{self, Dtype, Fit, FitStatistics, Format, Packed};
use crate::arch::{self, Model, Tensor, Weights};
use crate::checkpoint::{self, Layout, Shards, Spec};
use crate::{Error, Plan, Result, Runtime, Source, Statistics, mtp};

/// Weights per band: small enough to stay in cache between decoding and rounding.
const BAND_WEIGHTS: usize = 128 << 10;

pub(crate) fn tensor_bytes(tensor: &Tensor, format: Option<Format>) -> u64 {
    format.map_or(tensor.values() as u64 * if tensor.keep_f32 { 4 } else { 2 }, |format| format.bytes(tensor.values()))
}

pub(crate) fn stored_type(dtype: Dtype) -> checkpoint::Dtype {
    match dtype {
        Dtype::Bf16 => checkpoint::Dtype::BF16,
        Dtype::F16 => checkpoint::Dtype::F16,
    }
}

/// The stored tensors of the trunk or of the MTP head. A model with a head is stored in the raw form.
pub(crate) fn specs(model: &Model, plan: &Plan, head: bool) -> Vec<Spec> {
    let (mut specs, float) = (Vec::new(), stored_type(plan.dtype));
    for tensor in model.tensors().iter().filter(|tensor| tensor.mtp == head) {
        let shape = if model.mtp.is_some() { tensor.raw_shape() } else { tensor.shape.clone() };
        let Some(format) = plan.format(tensor) else {
            specs.push(Spec::new(&tensor.name, if tensor.keep_f32 { checkpoint::Dtype::F32 } else { float }, &shape));
            continue;
        };
        specs.extend(Spec::packed(tensor.module(), &shape, format.bits(), format.group(), float));
    }
    specs
}

pub(crate) fn layout(model: &Model, plan: &Plan) -> Layout {
    let trunk = Layout::new(specs(model, plan, false), Layout::SHARD_BYTES);
    trunk.with_shard(mtp::SHARD, specs(model, plan, true)).with_parameters(model.parameters())
}

/// Makes `config` declare the model's head and its formats, or none.
pub(crate) fn declare_head(config: &mut Value, source: &Source, plan: &Plan) -> Result<()> {
    let model = source.model();
    mtp::remove_from_config(config);
    if model.mtp.is_none() {
        return Ok(());
    }
    if !model.has_raw_form() {
        let cause =
            "with no delta-net convolution, loaders disagree on the norms of a build with an MTP head; use --no-mtp";
        return Err(Error::file(source.path(), cause));
    }
    let module = |t: &Tensor| {
        plan.format(t).map(|f| mtp::Module { path: t.module().to_owned(), bits: f.bits(), group: f.group() })
    };
    mtp::graft_config(
        config,
        &model.tensors().iter().filter(|tensor| tensor.mtp).filter_map(module).collect::<Vec<_>>(),
    );
    Ok(())
}

pub(crate) fn config(source: &Source, plan: &Plan, stop_tokens: &[u64]) -> Result<Value> {
    let mut config = arch::mlx_config(&source.config, source.model())?;
    let modules =
        source.model().trunk().filter_map(|t| plan.format(t).map(|format| (t.module(), format.bits(), format.group())));
    arch::set_quantization(&mut config, &modules.collect::<Vec<_>>())?;
    declare_head(&mut config, source, plan)?;
    if !stop_tokens.is_empty() {
        config["eos_token_id"] = stop_tokens.into();
    }
    for field in ["/dtype", "/torch_dtype", "/text_config/dtype", "/text_config/torch_dtype"] {
        config.pointer_mut(field).into_iter().for_each(|value| *value = plan.dtype.to_string().into());
    }
    Ok(config)
}

/// Rounds each group by itself: by a fit, or without one as MLX does.
pub(crate) fn round_alone(
    weights: ArrayView2<f32>,
    format: Format,
    dtype: Dtype,
    fit: Option<Fit>,
    importance: Option<&[f32]>,
) -> Result<(Packed, FitStatistics), affine::Error> {
    match fit {
        Some(fit) => fit.round(weights, format, dtype, importance),
        None => Ok((affine::stock(weights, format, dtype)?, FitStatistics::default())),
    }
}

pub(crate) fn rounding_error(source: &Source, tensor: &Tensor, error: &affine::Error) -> Error {
    Error::file(source.path(), format!("tensor {:?}: {error}", tensor.name))
}

/// Fills a build's shards from a source.
pub(crate) struct Writer<'a> {
    pub source: &'a Source,
    pub plan: &'a Plan,
    pub shards: &'a Shards,
    pub runtime: &'a Runtime<'a>,
}

impl Writer<'_> {
    pub fn is_complete(&self, tensor: &Tensor) -> bool {
        let is_packed = self.plan.format(tensor).is_some();
        let has_part = |part| self.shards.is_complete(&format!("{}.{part}", tensor.module()));
        self.shards.is_complete(&tensor.name) && (!is_packed || ["scales", "biases"].into_iter().all(has_part))
    }

    pub fn write_packed(&self, tensor: &Tensor, first_row: usize, packed: &Packed) -> Result<()> {
        self.shards.write_packed(tensor.module(), first_row, packed.words(), packed.scales(), packed.biases())?;
        self.runtime.progress.advance((packed.scales().len() * packed.format().group()) as u64);
        Ok(())
    }

    fn write_floats(&self, tensor: &Tensor, first_row: usize, mut values: Vec<f32>) -> Result<()> {
        if self.source.model().mtp.is_some() {
            tensor.to_raw_form(&mut values);
        }
        match (first_row * tensor.columns(), tensor.keep_f32) {
            (start, true) => self.shards.write(&tensor.name, start, &values)?,
            (start, false) => {
                let encoded = self.plan.dtype.encode(&values);
                self.shards.write(
                    &tensor.name,
                    start,
                    &encoded.map_err(|e| rounding_error(self.source, tensor, &e))?,
                )?;
            }
        }
        self.runtime.progress.advance(values.len() as u64);
        Ok(())
    }

    /// Streams whole tensors through a rounding that needs no Hessian, a band of rows at a time. `done` hears of each
    /// finished one.
    pub fn write_tensors(
        &self,
        tensors: &[&Tensor],
        fit: Option<Fit>,
        statistics: &Statistics,
        done: impl Fn(&Tensor, FitStatistics) -> Result<()> + Sync,
    ) -> Result<()> {
        // Threads work on different tensors as far as they can, since writes to one stretch of a file queue up.
        tensors.par_iter().try_for_each(|tensor| {
            let importance = statistics.columns(self.source, tensor, fit.unwrap_or_default())?;
            let (columns, band_rows) = (tensor.columns(), (BAND_WEIGHTS / tensor.columns()).max(16));
            let bands = tensor.outputs().div_ceil(band_rows);
            let fitted = (0..tensor.experts() * bands).into_par_iter().map(|index| {
                let (expert, all) = (index / bands, tensor.expert_rows(index / bands));
                let first = all.start + index % bands * band_rows;
                let values = self.source.rows(tensor.id, first..all.end.min(first + band_rows))?;
                let Some(format) = self.plan.format(tensor) else {
                    return self.write_floats(tensor, first, values).map(|()| FitStatistics::default());
                };
                let weights =
                    ArrayView2::from_shape((values.len() / columns, columns), &values).expect("whole rows were read");
                let (packed, fitted) =
                    round_alone(weights, format, self.plan.dtype, fit, importance[expert].as_deref())
                        .map_err(|error| rounding_error(self.source, tensor, &error))?;
                self.write_packed(tensor, first, &packed).map(|()| fitted)
            });
            done(tensor, fitted.collect::<Result<Vec<_>>>()?.into_iter().sum())
        })
    }
}
