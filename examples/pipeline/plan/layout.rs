//! What a plan looks like on disk.

use super::file::Plan;
use crate::affine::{Dtype, Format};
use crate::arch::{Model, Tensor};
use crate::checkpoint::{self, Layout, Spec};
use crate::mtp;

pub(super) fn tensor_bytes(tensor: &Tensor, format: Option<Format>) -> u64 {
    match format {
        Some(format) => format.bytes(tensor.values()),
        None if tensor.keep_f32 => 4 * tensor.values() as u64,
        None => 2 * tensor.values() as u64,
    }
}

pub(crate) fn stored_type(dtype: Dtype) -> checkpoint::Dtype {
    match dtype {
        Dtype::Bf16 => checkpoint::Dtype::BF16,
        Dtype::F16 => checkpoint::Dtype::F16,
    }
}

/// The stored tensors of the trunk or of the MTP head. A model with a head is stored in the raw form.
pub(crate) fn specs(model: &Model, plan: &Plan, head: bool) -> Vec<Spec> {
    let float = stored_type(plan.dtype);
    let mut specs = Vec::new();
    for tensor in model.tensors().iter().filter(|tensor| tensor.mtp == head) {
        let shape = if model.mtp.is_some() { tensor.raw_shape() } else { tensor.shape.clone() };
        match plan.format(tensor) {
            Some(format) => specs.extend(Spec::packed(tensor.module(), &shape, format.bits(), format.group(), float)),
            None if tensor.keep_f32 => specs.push(Spec::new(&tensor.name, checkpoint::Dtype::F32, &shape)),
            None => specs.push(Spec::new(&tensor.name, float, &shape)),
        }
    }
    specs
}

pub(crate) fn layout(model: &Model, plan: &Plan) -> Layout {
    let trunk = Layout::new(specs(model, plan, false), Layout::SHARD_BYTES);
    trunk.with_shard(mtp::SHARD, specs(model, plan, true)).with_parameters(model.parameters())
}
