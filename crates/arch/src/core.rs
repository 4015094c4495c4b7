//! What stands between a branch's projections. Each kind is a file in `cores/` that implements [`Core`].

use std::any::Any;
use std::fmt::Debug;

use quantloom_kernels::Matrix;

use crate::{Batch, Error, TensorId};

/// Joins the outputs of a branch's input projections, its *parts*, into what its output projection reads.
///
/// This is all that the passes, calibration, rounding and the memory estimates know of attention, a delta net or an
/// MLP. Matrices have one row per token.
pub trait Core: Any + Debug + Send + Sync {
    /// The result for one batch.
    ///
    /// # Errors
    /// If a weight cannot be read, or the batch continues a sequence that `carry` knows nothing of.
    fn forward(&self, pass: &Pass, parts: Vec<Matrix>, carry: &mut Carry) -> Result<Matrix, Error>;

    /// The gradients at the parts, given the `result` of [`forward`](Self::forward) and the gradient at it. Each
    /// sequence is whole within the batch.
    ///
    /// # Errors
    /// If a weight cannot be read.
    fn backward(
        &self,
        pass: &Pass,
        parts: Vec<Matrix>,
        result: &Matrix,
        at_result: Matrix,
    ) -> Result<Vec<Matrix>, Error>;

    /// Whether a token's result depends on the tokens before it.
    fn mixes_tokens(&self) -> bool;

    /// An upper estimate of the floats that a pass holds beside the parts and the result.
    fn working_floats(&self, _load: Load) -> usize {
        0
    }

    /// What a runtime keeps for one sequence of `context` tokens.
    fn cache_bytes(&self, _context: usize) -> usize {
        0
    }

    /// The size of one of its activations in a runtime.
    fn activation_bytes(&self) -> usize {
        2
    }

    /// The settings that change its results, and that its weights and their shapes do not show. They are part of a
    /// model's digest, which users' calibrations hold, so what a kind gives here never changes.
    fn constants(&self) -> Vec<f32> {
        Vec::new()
    }
}

impl dyn Core {
    /// The core as the kind that it is, such as [`Attention`](crate::Attention).
    pub fn as_kind<T: Core>(&self) -> Option<&T> {
        (self as &dyn Any).downcast_ref()
    }
}

/// What a core may use while it takes one batch.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    /// The tokens, and the sequences that they belong to.
    pub batch: &'a Batch,
    /// The epsilon of every RMS norm.
    pub epsilon: f32,
    /// Reads a whole small tensor.
    pub read: &'a (dyn Fn(TensorId) -> Result<Vec<f32>, Error> + Sync),
}

/// The size of a pass.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    /// The tokens in a batch.
    pub rows: usize,
    /// The tokens in the longest sequence.
    pub longest: usize,
    /// The threads that work on it.
    pub threads: usize,
    /// Whether it is a backward pass.
    pub backward: bool,
}

/// What one block remembers of the batch before, for a sequence that was cut. Use a new one for each block.
#[derive(Default)]
pub struct Carry {
    /// Above 0, each row is an MTP draft that many steps ahead. It sees its sequence up to its own row, and then its
    /// own chain of drafts.
    pub draft_depth: usize,
    states: Vec<Box<dyn Any + Send>>,
}

impl Carry {
    /// What a kind of core keeps here, which starts as its default.
    pub fn state<T: Any + Default + Send>(&mut self) -> &mut T {
        if !self.states.iter().any(|state| state.is::<T>()) {
            self.states.push(Box::new(T::default()));
        }
        self.states.iter_mut().find_map(|state| state.downcast_mut()).expect("it was just made")
    }
}

pub(crate) fn lost_carry() -> Error {
    Error::Unrunnable("a sequence that was cut needs the same Carry throughout".into())
}

pub(crate) fn unpack<const N: usize>(parts: Vec<Matrix>) -> [Matrix; N] {
    parts.try_into().expect("a branch has the inputs that its core takes")
}
