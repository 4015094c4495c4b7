//! The structure that a forward pass follows. Every architecture is a chain of [`Block`]s.

use std::sync::Arc;

use crate::{Core, TensorId};

/// Half a layer: `x += residual_scale * post_norm(Σ branches(norm(x)))`.
#[derive(Clone, Debug)]
pub struct Block {
    /// The norm before the branches.
    pub norm: TensorId,
    /// The branches, whose outputs are summed.
    pub branches: Vec<Branch>,
    /// The norm after them.
    pub post_norm: Option<TensorId>,
}

/// `gate * output(core(inputs(x)))`. Attention, a delta net, an MLP and a stack of experts all have this shape.
#[derive(Clone, Debug)]
pub struct Branch {
    /// The projections that read the block's normed input, in the order that the core takes them.
    pub inputs: Vec<TensorId>,
    /// What joins them.
    pub core: Arc<dyn Core>,
    /// The projection back to the residual stream.
    pub output: TensorId,
    /// Which tokens take the branch, and with what weight.
    pub gate: Gate,
}

impl Branch {
    /// A branch that every token takes.
    pub(crate) fn new(inputs: &[TensorId], core: impl Core, output: TensorId) -> Self {
        Self { inputs: inputs.to_vec(), core: Arc::new(core), output, gate: Gate::Open }
    }

    /// Its gate's projection if it has one, its inputs, and its output.
    pub fn matrices(&self) -> impl Iterator<Item = TensorId> {
        self.gate.tensor().into_iter().chain(self.inputs.iter().copied()).chain([self.output])
    }
}

/// How a branch's output is weighted.
#[derive(Clone, Debug)]
pub enum Gate {
    /// Every token, at weight 1.
    Open,
    /// Every token, at the sigmoid of this one-row projection.
    Sigmoid(TensorId),
    /// Each token takes a few experts of a stack.
    Routed(Router),
}

impl Gate {
    /// The projection that the gate reads.
    pub fn tensor(&self) -> Option<TensorId> {
        match self {
            Self::Open => None,
            Self::Sigmoid(tensor) | Self::Routed(Router { tensor, .. }) => Some(*tensor),
        }
    }
}

/// Picks the experts with the largest `logit + bias`.
#[derive(Clone, Debug)]
pub struct Router {
    /// The projection to one logit per expert.
    pub tensor: TensorId,
    /// Added for the choice, but not for the weights.
    pub bias: Option<TensorId>,
    /// Experts per token.
    pub top_k: usize,
    /// How logits become weights.
    pub scoring: Scoring,
}

/// How the chosen experts' logits become weights.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scoring {
    /// A softmax over the chosen.
    Softmax,
    /// Each one's sigmoid.
    Sigmoid,
    /// Each one's sigmoid, over their sum.
    NormalizedSigmoid,
}

/// Drafts token `t + 2` from the trunk's final state at `t` and the embedding of token `t + 1`.
#[derive(Clone, Debug)]
pub struct MtpHead {
    /// The norm of the embedding.
    pub embedding_norm: TensorId,
    /// The norm of the trunk's state.
    pub hidden_norm: TensorId,
    /// The projection of those two, side by side in that order.
    pub join: TensorId,
    /// The head's own layer.
    pub blocks: Vec<Block>,
    /// The norm before the trunk's head.
    pub final_norm: TensorId,
}
