//! A build's `config.json`.

use serde_json::Value;

use crate::arch::{self, Weights};
use crate::plan::Plan;
use crate::source::Source;
use crate::{Error, Result, mtp};

pub(super) fn config(source: &Source, plan: &Plan, stop_tokens: &[u64]) -> Result<Value> {
    let model = source.model();
    let mut config = arch::mlx_config(&source.config, model)?;
    let mut modules = Vec::new();
    for tensor in model.trunk() {
        modules.extend(plan.format(tensor).map(|format| (tensor.module(), format.bits(), format.group())));
    }
    arch::set_quantization(&mut config, &modules)?;
    declare_head(&mut config, source, plan)?;
    if !stop_tokens.is_empty() {
        config["eos_token_id"] = stop_tokens.into();
    }
    for field in ["/dtype", "/torch_dtype", "/text_config/dtype", "/text_config/torch_dtype"] {
        if let Some(stated) = config.pointer_mut(field) {
            *stated = plan.dtype.to_string().into();
        }
    }
    Ok(config)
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
        return Err(Error::unsupported(source.path(), cause));
    }
    let mut modules = Vec::new();
    for tensor in model.tensors().iter().filter(|tensor| tensor.mtp) {
        if let Some(format) = plan.format(tensor) {
            modules.push(mtp::Module { path: tensor.module().to_owned(), bits: format.bits(), group: format.group() });
        }
    }
    mtp::graft_config(config, &modules);
    Ok(())
}
