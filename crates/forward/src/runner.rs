//! A source of weights, and how it is to be run. The other files add what can be done with it, each from those
//! before: `linear`, `gates`, `block`, and then `backward`, `head` and `inference`.

use ndarray::{ArrayView1, ArrayView2};
use quantloom_arch::{Model, TensorId, Weights};
use quantloom_kernels::elementwise::{rms_norm, rms_norm_backward};
use quantloom_kernels::matrix::{row, rows_mut};
use rayon::prelude::*;

use crate::{Error, Matrix, Observer, Precision};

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

    /// The gradient at a norm's input `states`, given that at its output.
    pub(crate) fn norm_backward(
        &self,
        weight: TensorId,
        states: &Matrix,
        mut gradients: Matrix,
    ) -> Result<Matrix, Error> {
        let multipliers = self.weights.whole(weight)?;
        rows_mut(&mut gradients).enumerate().for_each(|(token, gradient)| {
            rms_norm_backward(gradient, row(states, token), &multipliers, self.model().epsilon);
        });
        Ok(gradients)
    }
}
