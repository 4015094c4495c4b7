//! What tells one model from another, whatever holds its weights.

use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_128;

use crate::arch::{Tensor, Weights};
use crate::{Result, Runtime};

/// The values in one piece. Users' calibrations hold digests, so this and all else here never changes.
const PIECE_VALUES: usize = 64 << 10;

/// XXH3-128 checksums, in hex, of a model's weights as they decode and of the settings that change its results.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ModelDigest {
    /// Of everything but the MTP head.
    pub trunk: String,
    /// Of that, if the model has one.
    pub mtp: Option<String>,
}

impl ModelDigest {
    pub(super) fn of(weights: &dyn Weights, runtime: &Runtime) -> Result<Self> {
        let model = weights.model();
        let mut tensors: Vec<&Tensor> = model.tensors().iter().collect();
        tensors.sort_by_key(|tensor| &tensor.name);
        let checksums = |mtp: bool| {
            let part = tensors.iter().filter(|tensor| tensor.mtp == mtp);
            part.map(|tensor| tensor_checksum(weights, tensor, runtime)).collect::<Result<Vec<u128>>>()
        };
        let mut trunk = checksums(false)?;
        trunk.push(checksum(&model.constants()));
        let head = checksums(true)?;
        let hex = |checksums: &[u128]| format!("{:032x}", checksum(checksums));
        Ok(Self { trunk: hex(&trunk), mtp: (!head.is_empty()).then(|| hex(&head)) })
    }
}

fn checksum<T: bytemuck::Pod>(values: &[T]) -> u128 {
    XxHash3_128::oneshot(bytemuck::cast_slice(values))
}

fn tensor_checksum(weights: &dyn Weights, tensor: &Tensor, runtime: &Runtime) -> Result<u128> {
    runtime.check_cancelled()?;
    let piece_rows = (PIECE_VALUES / tensor.columns()).max(1);
    let pieces = (0..tensor.rows()).into_par_iter().step_by(piece_rows).map(|first| {
        let values = weights.rows(tensor.id, first..tensor.rows().min(first + piece_rows))?;
        Ok(checksum(&values))
    });
    Ok(checksum(&pieces.collect::<Result<Vec<u128>>>()?))
}
