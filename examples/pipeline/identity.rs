//! What tells one model from another, and whether its files stay as they are.

use std::sync::Arc;

use rayon::prelude::*;
use twox_hash::XxHash3_128;

use crate::affine::Dtype;
use crate::arch::{Tensor, Weights};
use crate::checkpoint::{self, Watch};
use crate::container::Files;
use crate::machine::free_memory;
use crate::{Result, Source};

impl Source {
    /// A checksum of the trunk's weights and settings, whatever holds them.
    pub(crate) fn digest(&self) -> Result<u128> {
        const BAND_VALUES: usize = 64 << 10;
        let model = self.model();
        let tensor_digest = |tensor: &Tensor| {
            let band = (BAND_VALUES / tensor.columns()).max(1);
            let bands = (0..tensor.rows()).into_par_iter().step_by(band).map(|first| {
                let values = self.rows(tensor.id, first..tensor.rows().min(first + band))?;
                Ok(XxHash3_128::oneshot(bytemuck::cast_slice(&values)))
            });
            Ok(XxHash3_128::oneshot(bytemuck::cast_slice(&bands.collect::<Result<Vec<u128>>>()?)))
        };
        let mut digests: Vec<u128> = model.trunk().map(tensor_digest).collect::<Result<_>>()?;
        let scales = [model.epsilon, model.embedding_scale, model.residual_scale, model.logit_scale];
        digests.push(XxHash3_128::oneshot(format!("{scales:?} {:?}", model.blocks).as_bytes()));
        Ok(XxHash3_128::oneshot(bytemuck::cast_slice(&digests)))
    }

    /// The largest activation that this model can hold as it will run, if it is an MLX build in float16.
    pub(crate) fn activation_limit(&self) -> Option<f32> {
        let Files::Safetensors(reader) = &self.trunk.store().files else { return None };
        let model = self.model();
        let is_mlx =
            reader.metadata("format") == Some("mlx") || reader.entries().keys().any(|name| name.ends_with(".biases"));
        let norm = reader.entries().get(&model[model.final_norm].name)?;
        Dtype::F16.activation_limit().filter(|_| is_mlx && norm.dtype == checkpoint::Dtype::F16)
    }
}

/// Starts to watch the files of `models`. Files that fit in memory are about to be read anyway, so a checksum of them
/// costs little. Of larger ones it would cost a second pass over the disk.
pub(crate) fn watch(models: &[&Source]) -> Result<Arc<Watch>> {
    let files: Vec<_> = models.iter().flat_map(|model| model.files()).collect();
    let watch = Watch::begin(&files)?;
    if free_memory().is_none_or(|free| watch.bytes() <= free) {
        watch.checksum()?;
    }
    Ok(Arc::new(watch))
}
