//! A block, going forward.

use ndarray::{ArrayView2, ArrayViewMut2, s};
use quantloom_arch::{Block, Branch, Pass, Tensor};
use quantloom_kernels::elementwise::{add_scaled, dot};
use quantloom_kernels::matrix::{copy, row, rows_mut, zeros};
use rayon::prelude::*;

use crate::route::waves;
use crate::{Batch, Carry, Error, Matrix, Route, Runner, Site};

/// A wide block takes a batch in parts of about this many projected values, since fresh memory costs more than decoding
/// the weights again, down to parts of `PART_ROWS`.
const PART_VALUES: usize = 16 << 20;
const PART_ROWS: usize = 1024;

impl Runner<'_> {
    /// Takes one batch's states through one block.
    ///
    /// # Errors
    /// If weights cannot be read, or the result is not finite.
    pub fn block(&self, block: &Block, batch: &Batch, mut states: Matrix, carry: &mut Carry) -> Result<Matrix, Error> {
        let inputs = || block.branches.iter().flat_map(|branch| &branch.inputs).map(|&input| &self.model()[input]);
        // Experts need all the tokens that they can get.
        let rows = match inputs().any(|tensor| tensor.experts() > 1) {
            true => usize::MAX,
            false => (PART_VALUES / inputs().map(Tensor::outputs).sum::<usize>()).max(PART_ROWS),
        };
        for part in batch.split(rows) {
            let rows = part.first - batch.first..part.span().end - batch.first;
            self.advance(block, &part, states.slice_mut(s![rows, ..]), carry)?;
        }
        Ok(states)
    }

    /// [`block`](Self::block) in one part, and in place.
    pub(crate) fn advance(
        &self,
        block: &Block,
        batch: &Batch,
        states: ArrayViewMut2<f32>,
        carry: &mut Carry,
    ) -> Result<(), Error> {
        let normed = self.norm(block.norm, copy(states.view()))?;
        self.add_sum(block, states, self.branches(block, batch, normed.view(), carry)?)
    }

    /// The weighted sum of a block's branches. Experts run in parallel, and are added in their own order.
    pub(crate) fn branches(
        &self,
        block: &Block,
        batch: &Batch,
        normed: ArrayView2<f32>,
        carry: &mut Carry,
    ) -> Result<Matrix, Error> {
        let through = |branch: &Branch, route: &Route, carry: &mut Carry| {
            let inner = self.inner(branch, route.expert, batch, route.gather(normed).view(), carry)?;
            self.project(Site { tensor: branch.output, expert: route.expert }, inner.view())
        };
        if let [branch] = &block.branches[..]
            && branch.gate.tensor().is_none()
        {
            return through(branch, &Route::all(normed.nrows()), carry);
        }
        let mut sum = zeros(normed.dim());
        for branch in &block.branches {
            let routes = self.routes(&branch.gate, normed)?;
            let output = |route, carry: &mut Carry| through(branch, route, carry);
            for wave in waves(&routes, normed.nrows()) {
                let outputs = match wave {
                    [route] => vec![output(route, carry)?],
                    _ => wave.par_iter().map(|route| output(route, &mut Carry::default())).collect::<Result<_, _>>()?,
                };
                for (route, output) in wave.iter().zip(outputs) {
                    route.scatter(output.view(), |weight| weight, &mut sum);
                }
            }
        }
        Ok(sum)
    }

    /// What a branch's output projection reads, given the normed inputs of the tokens on one route.
    ///
    /// # Errors
    /// If weights cannot be read, or the model's RoPE scaling is one that cannot be run.
    pub fn inner(
        &self,
        branch: &Branch,
        expert: usize,
        batch: &Batch,
        inputs: ArrayView2<f32>,
        carry: &mut Carry,
    ) -> Result<Matrix, Error> {
        let parts = self.parts(branch, expert, inputs)?;
        let inner = self.in_core(batch, |pass| branch.core.forward(pass, parts, carry))?;
        self.check_range(branch.output, inner.view())?;
        Ok(inner)
    }

    pub(crate) fn parts(&self, branch: &Branch, expert: usize, inputs: ArrayView2<f32>) -> Result<Vec<Matrix>, Error> {
        branch.inputs.par_iter().map(|&tensor| self.project(Site { tensor, expert }, inputs)).collect()
    }

    /// Calls a core's forward or backward pass with what it may use.
    pub(crate) fn in_core<T>(
        &self,
        batch: &Batch,
        call: impl FnOnce(&Pass) -> Result<T, quantloom_arch::Error>,
    ) -> Result<T, Error> {
        let read = |tensor| self.weights.whole(tensor);
        Ok(call(&Pass { batch, epsilon: self.model().epsilon, read: &read })?)
    }

    /// Ends a block: adds the sum of its branches to its input states.
    ///
    /// # Errors
    /// If the norm cannot be read, or the result is not finite.
    pub fn add_to_stream(&self, block: &Block, mut states: Matrix, sum: Matrix) -> Result<Matrix, Error> {
        self.add_sum(block, states.view_mut(), sum).map(|()| states)
    }

    fn add_sum(&self, block: &Block, mut states: ArrayViewMut2<f32>, mut sum: Matrix) -> Result<(), Error> {
        if let Some(weight) = block.post_norm {
            sum = self.norm(weight, sum)?;
        }
        let finite = rows_mut(states.view_mut()).enumerate().all(|(token, state)| {
            add_scaled(state, self.model().residual_scale, row(&sum, token));
            dot(state, state).is_finite()
        });
        finite.ok_or_else(|| Error::NotFinite(self.model()[block.norm].name.clone()))?;
        self.check_range(block.branches[0].output, states.view())
    }
}
