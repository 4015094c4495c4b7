use ndarray::ArrayView2;
use quantloom_arch::TensorId;

use crate::{Batch, Route};

/// One matrix that multiplies activations: a tensor, or one expert of a stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Site {
    /// The tensor.
    pub tensor: TensorId,
    /// The expert, or 0.
    pub expert: usize,
}

impl From<TensorId> for Site {
    fn from(tensor: TensorId) -> Self {
        Self { tensor, expert: 0 }
    }
}

/// Watches a pass. Calls for different sites may come at once; those for one site come in batch order.
#[expect(unused_variables, reason = "the names document the default methods")]
pub trait Observer: Sync {
    /// Going forward: the inputs of a projection, one row per token. [`Runner::run`](crate::Runner::run) ends before
    /// the head, which shows only in [`Runner::logits`](crate::Runner::logits). Looking up an embedding is no projection.
    fn inputs(&self, site: Site, inputs: ArrayView2<f32>) {}

    /// Going backward: a projection's inputs, and the gradients at its outputs from `first_row` on, for the tokens of
    /// `route`. Only the head comes in more than one band of rows.
    fn gradients(
        &self,
        site: Site,
        batch: &Batch,
        route: &Route,
        first_row: usize,
        inputs: ArrayView2<f32>,
        gradients: ArrayView2<f32>,
    ) {
    }

    /// Going backward: the gradient at the sum of a block's branches.
    fn summed_gradients(&self, batch: &Batch, gradients: ArrayView2<f32>) {}
}

impl Observer for () {}
