use ndarray::{ArrayView1, ArrayView2, ArrayViewMut2, s};
use quantloom_arch::{Block, Branch, Core, Model, Tensor, TensorId, Weights};
use rayon::prelude::*;

use crate::kernels::{add_scaled, dot, rms_norm, swiglu};
use crate::matrix::{copy, row, rows_mut, zeros};
use crate::routing::waves;
use crate::{Batch, Carry, Error, Matrix, Observer, Precision, Route, Site, Tape};

/// A wide block takes a batch in parts of about this many projected values, since fresh memory costs more than decoding
/// the weights again, down to parts of `PART_ROWS`.
const PART_VALUES: usize = 16 << 20;
const PART_ROWS: usize = 1024;

/// Runs one source of weights. Its methods go from a whole pass down to single projections.
///
/// Matrices have one row per token and the standard layout; other shapes panic.
#[derive(Clone, Copy)]
pub struct Runner<'a> {
    pub(crate) weights: &'a dyn Weights,
    pub(crate) observer: &'a dyn Observer,
    pub(crate) precision: Precision,
    /// The largest activation that a runtime could hold, where that is less than f32 can.
    limit: Option<f32>,
}

impl<'a> Runner<'a> {
    /// A runner that nothing watches.
    pub fn new(weights: &'a dyn Weights) -> Self {
        Self { weights, observer: &(), precision: Precision::Exact, limit: None }
    }

    /// The same runner, failing with [`Error::Overflow`] where an activation is larger than `limit`. A runtime that
    /// computes in float16 has a limit of 65,504, and goes on with infinities.
    #[must_use]
    pub fn within(self, limit: Option<f32>) -> Self {
        Self { limit, ..self }
    }

    /// Checks activations next to `tensor` against the limit.
    pub(crate) fn check_range(&self, tensor: TensorId, values: ArrayView2<f32>) -> Result<(), Error> {
        let Some(limit) = self.limit else { return Ok(()) };
        let peak_of = |values: ArrayView1<f32>| values.fold(0, |peak, value| peak.max(value.abs().to_bits()));
        let peak = f32::from_bits(values.outer_iter().into_par_iter().map(peak_of).max().unwrap_or(0));
        if peak > limit {
            return Err(Error::Overflow { tensor: self.model()[tensor].name.clone(), peak, limit });
        }
        Ok(())
    }

    /// The same runner, free to apply projections in bfloat16, as a runtime does, on processors where that is faster.
    /// That is close enough for statistics, but not for scores.
    #[must_use]
    pub fn approximate(self) -> Self {
        Self { precision: Precision::Half, ..self }
    }

    /// The same runner, watched by `observer`.
    #[must_use]
    pub fn observed_by(self, observer: &'a dyn Observer) -> Self {
        Self { observer, ..self }
    }

    /// The model being run.
    pub fn model(&self) -> &'a Model {
        self.weights.model()
    }

    /// Runs the trunk, and leaves batch `b`'s final normed states on the tape under `(slot, b)`.
    ///
    /// Every batch passes through a block before the next block is read. `step` is called after each such passage.
    ///
    /// # Errors
    /// If a token is outside the vocabulary, weights cannot be read, activations stop being finite, or the tape fails.
    pub fn run(&self, batches: &[Batch], tape: &Tape, slot: usize, step: &dyn Fn()) -> Result<(), Error> {
        let model = self.model();
        for (index, batch) in batches.iter().enumerate() {
            tape.put((slot, index), self.embed(&batch.tokens)?, Precision::Exact)?;
        }
        for block in &model.blocks {
            let mut carry = Carry::default();
            for (index, batch) in batches.iter().enumerate() {
                let states = self.block(block, batch, tape.take((slot, index))?, &mut carry)?;
                tape.put((slot, index), states, Precision::Exact)?;
                step();
            }
        }
        (0..batches.len()).try_for_each(|index| {
            tape.put((slot, index), self.norm(model.final_norm, tape.take((slot, index))?)?, Precision::Exact)
        })
    }

    /// The first block's input for these tokens.
    ///
    /// # Errors
    /// If a token is outside the vocabulary, or the embedding cannot be read.
    pub fn embed(&self, tokens: &[u32]) -> Result<Matrix, Error> {
        let model = self.model();
        let mut states = Matrix::zeros((tokens.len(), model.hidden));
        rows_mut(&mut states).zip(tokens).try_for_each(|(state, &token)| {
            if token as usize >= model.vocabulary {
                return Err(Error::Token { token, vocabulary: model.vocabulary });
            }
            Ok(self.weights.read_rows(model.embedding, token as usize..token as usize + 1, state)?)
        })?;
        states *= model.embedding_scale;
        self.check_range(model.embedding, states.view())?;
        Ok(states)
    }

    /// Applies an RMS norm to each row.
    ///
    /// # Errors
    /// If its weight cannot be read.
    pub fn norm(&self, weight: TensorId, mut states: Matrix) -> Result<Matrix, Error> {
        let multipliers = self.weights.whole(weight)?;
        rows_mut(&mut states).for_each(|state| rms_norm(state, &multipliers, self.model().epsilon));
        self.check_range(weight, states.view())?;
        Ok(states)
    }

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
                wave.iter()
                    .zip(outputs)
                    .for_each(|(route, output)| route.scatter(output.view(), |weight| weight, &mut sum));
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
        let inner = self.core(&branch.core, batch, self.parts(branch, expert, inputs)?, carry)?;
        self.check_range(branch.output, inner.view())?;
        Ok(inner)
    }

    pub(crate) fn parts(&self, branch: &Branch, expert: usize, inputs: ArrayView2<f32>) -> Result<Vec<Matrix>, Error> {
        branch.inputs.par_iter().map(|&tensor| self.project(Site { tensor, expert }, inputs)).collect()
    }

    pub(crate) fn core(
        &self,
        core: &Core,
        batch: &Batch,
        parts: Vec<Matrix>,
        carry: &mut Carry,
    ) -> Result<Matrix, Error> {
        match core {
            Core::Attention(attention) => self.attend(attention, batch, unpack(parts), &mut carry.attention),
            Core::Delta(delta) => self.delta_net(delta, batch, &unpack(parts), carry),
            Core::Swiglu => {
                let [gate, mut up] = unpack(parts);
                rows_mut(&mut up).enumerate().for_each(|(token, up)| swiglu(up, row(&gate, token)));
                Ok(up)
            }
        }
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

pub(crate) fn unpack<const N: usize>(parts: Vec<Matrix>) -> [Matrix; N] {
    parts.try_into().expect("a branch has the inputs that its core takes")
}
