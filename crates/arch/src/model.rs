use std::ops::Index;

use serde_json::Value;

use crate::settings::Reading;
use crate::{Block, Branch, Gate, MtpHead, Role, Tensor, TensorId};

/// A network's tensors and how they connect.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Model {
    /// The `model_type` that MLX knows it by.
    pub model_type: &'static str,
    /// Where stock mlx-lm lacks the architecture: the name and text of the Python file that a build must carry.
    pub model_file: Option<(&'static str, &'static str)>,
    /// The width of the residual stream.
    pub hidden: usize,
    /// The rows of the embedding and the head.
    pub vocabulary: usize,
    /// The trunk's layers.
    pub layers: usize,
    /// The epsilon of every RMS norm.
    pub epsilon: f32,
    /// The factor on embeddings.
    pub embedding_scale: f32,
    /// The factor on each block's output.
    pub residual_scale: f32,
    /// The factor on logits.
    pub logit_scale: f32,
    /// The token embedding.
    pub embedding: TensorId,
    /// The trunk, two blocks to a layer.
    pub blocks: Vec<Block>,
    /// The norm before the head.
    pub final_norm: TensorId,
    /// The projection to logits. It is the embedding when the two are tied.
    pub head: TensorId,
    /// The multi-token prediction head.
    pub mtp: Option<MtpHead>,
    /// Where the config's own runtime reads it otherwise than its author may expect.
    pub remarks: Vec<String>,
    pub(crate) tensors: Vec<Tensor>,
    /// The settled fields that the model was described from.
    pub(crate) fields: Value,
    pub(crate) reading: Reading,
}

impl Model {
    /// The trunk's tensors in the order that a forward pass meets them, then the MTP head's.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// The trunk's tensors.
    pub fn trunk(&self) -> impl Iterator<Item = &Tensor> {
        self.tensors.iter().filter(|tensor| !tensor.mtp)
    }

    /// Whether the embedding is the head too.
    pub fn is_tied(&self) -> bool {
        self.head == self.embedding
    }

    /// The trunk's tensors that can be quantized.
    pub fn matrices(&self) -> impl Iterator<Item = &Tensor> {
        self.trunk().filter(|tensor| tensor.is_matrix())
    }

    /// The trunk's parameter count.
    pub fn parameters(&self) -> u64 {
        self.trunk().map(|tensor| tensor.values() as u64).sum()
    }

    /// The bits per weight of a trunk whose tensors take `bytes`.
    pub fn bits_per_weight(&self, bytes: u64) -> f64 {
        8.0 * bytes as f64 / self.parameters() as f64
    }

    /// The bytes that the trunk's tensors take at these bits per weight.
    pub fn bytes_at(&self, bits_per_weight: f64) -> u64 {
        (bits_per_weight / 8.0 * self.parameters() as f64) as u64
    }

    /// The trunk's blocks, then the MTP head's.
    pub fn all_blocks(&self) -> impl Iterator<Item = &Block> {
        self.blocks.iter().chain(self.mtp.iter().flat_map(|head| &head.blocks))
    }

    /// The same model without its MTP head. The trunk's tensors keep their ids.
    #[must_use]
    pub fn without_mtp(mut self) -> Self {
        self.mtp = None;
        self.tensors.retain(|tensor| !tensor.mtp);
        self
    }

    /// The share of a tensor that decoding one token reads: the chosen experts, one row of an embedding, or all.
    pub fn read_share(&self, tensor: &Tensor) -> f64 {
        if tensor.role == Role::Embedding {
            return 1.0 / self.vocabulary as f64;
        }
        if tensor.experts() > 1 { 1.0 / self.sparsity() } else { 1.0 }
    }

    /// What a runtime keeps for one sequence of `context` tokens: 16-bit keys and values, and f32 recurrent states.
    pub fn cache_bytes(&self, context: usize) -> u64 {
        let branches = self.all_blocks().flat_map(|block| &block.branches);
        branches.map(|branch| branch.core.cache_bytes(context)).fold(0, usize::saturating_add) as u64
    }

    /// The trunk's settings that change its results, and that its weights and their shapes do not show.
    pub fn constants(&self) -> Vec<f32> {
        let mut constants = vec![self.epsilon, self.embedding_scale, self.residual_scale, self.logit_scale];
        for branch in self.blocks.iter().flat_map(|block| &block.branches) {
            constants.extend(branch.core.constants());
            if let Gate::Routed(router) = &branch.gate {
                constants.extend([router.top_k as f32, f32::from(router.scoring as u8)]);
            }
        }
        constants
    }

    /// The norm whose output this projection reads, if it reads one.
    pub fn input_norm(&self, tensor: TensorId) -> Option<TensorId> {
        let reads = |branch: &Branch| branch.inputs.contains(&tensor) || branch.gate.tensor() == Some(tensor);
        let block = self.all_blocks().find(|block| block.branches.iter().any(reads));
        match block {
            Some(block) => Some(block.norm),
            None => (tensor == self.head).then_some(self.final_norm),
        }
    }

    /// Experts over experts per token, or 1 for a dense model.
    pub fn sparsity(&self) -> f64 {
        let routed = self.blocks.iter().flat_map(|block| &block.branches).find_map(|branch| match &branch.gate {
            Gate::Routed(router) => Some(self[branch.output].experts() as f64 / router.top_k as f64),
            _ => None,
        });
        routed.unwrap_or(1.0)
    }

    /// Whether loaders can tell this model's raw form from its converted form, which they do by a convolution's shape.
    ///
    /// In the raw form, norms are stored minus one and convolutions as Hugging Face shapes them. A build with an MTP
    /// head needs it, since releases of mlx-lm disagree on any other.
    pub fn has_raw_form(&self) -> bool {
        self.trunk().any(|tensor| tensor.raw_shape() != tensor.shape)
    }
}

impl Index<TensorId> for Model {
    type Output = Tensor;

    fn index(&self, id: TensorId) -> &Tensor {
        &self.tensors[id]
    }
}
