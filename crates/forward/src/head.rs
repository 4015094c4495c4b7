//! The projection to logits, a band of the vocabulary at a time, and the loss that the backward pass starts from.

use std::ops::Range;

use ndarray::ArrayView2;
use quantloom_kernels::elementwise::{exponentiate, largest};
use quantloom_kernels::matrix::rows_mut;
use quantloom_kernels::{Operand, Put};
use rayon::prelude::*;

use crate::linear::{apply, bands};
use crate::{Batch, Error, Matrix, Route, Runner};

/// The head's weights for a range of tokens.
pub struct HeadBand {
    weights: Operand,
    hidden: usize,
    tokens: usize,
    scale: f32,
}

impl HeadBand {
    /// The logits of those tokens, for final normed states.
    ///
    /// # Panics
    /// If the states are not as wide as the model.
    pub fn logits(&self, states: ArrayView2<f32>) -> Matrix {
        assert_eq!(states.ncols(), self.hidden, "the states must be as wide as the model");
        let mut logits = Matrix::zeros((states.nrows(), self.tokens));
        apply(states, &self.weights, Put::Scaled(self.scale), logits.view_mut());
        logits
    }
}

/// A softmax's normaliser and one draw from it, built up band by band.
struct Draw {
    largest: f32,
    total: f64,
    label: usize,
    random: fastrand::Rng,
}

impl Draw {
    fn new(seed: u64, row: usize) -> Self {
        let random = fastrand::Rng::with_seed(seed ^ (row as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        Self { largest: f32::MIN, total: 0.0, label: 0, random }
    }

    /// Turns the logits of some `tokens` into the gradient of the label's loss at them, times `scale`.
    fn gradient(&self, tokens: &Range<usize>, values: &mut [f32], scale: f32) {
        exponentiate(values, self.largest + self.total.ln() as f32);
        if tokens.contains(&self.label) {
            values[self.label - tokens.start] -= 1.0;
        }
        for value in values {
            // Far below any probability that matters, and far above the subnormals that slow a product down.
            *value = if value.abs() < 1e-12 { 0.0 } else { *value * scale };
        }
    }

    fn add(&mut self, first: usize, logits: &mut [f32]) {
        let peak = largest(logits).max(self.largest);
        let mass = f64::from(exponentiate(logits, peak));
        self.total = self.total * f64::from(self.largest - peak).exp() + mass;
        self.largest = peak;
        // The band takes over with its share of the mass so far, and the same number then picks within it.
        let mut rest = self.random.f64() * self.total;
        if rest < mass {
            let passed = |value: &f32| {
                rest -= f64::from(*value);
                rest < 0.0
            };
            self.label = first + logits.iter().position(passed).unwrap_or(logits.len() - 1);
        }
    }
}

impl Runner<'_> {
    /// Ranges of token ids that cover the vocabulary, each small enough to hold.
    pub fn vocabulary_bands(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        bands(self.model().vocabulary)
    }

    /// Reads the head's rows for `tokens`.
    ///
    /// # Errors
    /// If they cannot be read.
    pub fn head_band(&self, tokens: Range<usize>) -> Result<HeadBand, Error> {
        let model = self.model();
        Ok(HeadBand {
            hidden: model.hidden,
            tokens: tokens.len(),
            weights: self.band(model.head.into(), tokens)?,
            scale: model.logit_scale,
        })
    }

    /// All logits of some final normed states. Prefer [`head_band`](Self::head_band) for more than a few.
    ///
    /// # Errors
    /// As [`project`](Self::project).
    pub fn logits(&self, states: ArrayView2<f32>) -> Result<Matrix, Error> {
        Ok(self.project(self.model().head, states)? * self.model().logit_scale)
    }

    /// The most likely token for each final normed state.
    ///
    /// # Errors
    /// If the head cannot be read.
    pub fn greedy(&self, states: ArrayView2<f32>) -> Result<Vec<u32>, Error> {
        let mut best = vec![(f32::NEG_INFINITY, 0); states.nrows()];
        for tokens in self.vocabulary_bands() {
            let mut logits = self.head_band(tokens.clone())?.logits(states);
            rows_mut(&mut logits).zip(&mut best).for_each(|(logits, best)| {
                let peak = largest(logits);
                if peak > best.0 {
                    *best = (peak, tokens.start + logits.iter().position(|&logit| logit == peak).unwrap_or(0));
                }
            });
        }
        Ok(best.into_iter().map(|(_, token)| token as u32).collect())
    }

    /// Draws a label at each position from the model's own output, and returns the labels and the gradient of their
    /// summed negative log-likelihood at `states`, the last block's output. Squares of such gradients estimate the
    /// curvature of the KL. The draws depend only on `seed` and the position.
    ///
    /// # Errors
    /// If weights cannot be read.
    pub fn head_backward(&self, batch: &Batch, states: &Matrix, seed: u64) -> Result<(Vec<u32>, Matrix), Error> {
        let model = self.model();
        let normed = self.norm(model.final_norm, states.clone())?;
        let mut draws: Vec<Draw> = batch.span().map(|row| Draw::new(seed, row)).collect();
        for tokens in self.vocabulary_bands() {
            let mut logits = self.head_band(tokens.clone())?.logits(normed.view());
            rows_mut(&mut logits).zip(&mut draws).for_each(|(logits, draw)| draw.add(tokens.start, logits));
        }

        let site = model.head.into();
        let route = Route::all(states.nrows());
        let mut at_normed = Matrix::zeros(states.dim());
        for tokens in self.vocabulary_bands() {
            let mut at_logits = self.head_band(tokens.clone())?.logits(normed.view());
            rows_mut(&mut at_logits)
                .zip(&draws)
                .for_each(|(values, draw)| draw.gradient(&tokens, values, model.logit_scale));
            let observe =
                || self.observer.gradients(site, batch, &route, tokens.start, normed.view(), at_logits.view());
            let project = || self.project_backward(site, tokens.start, at_logits.view(), &mut at_normed);
            rayon::join(observe, project).1?;
        }
        let labels = draws.iter().map(|draw| draw.label as u32).collect();
        Ok((labels, self.norm_backward(model.final_norm, states, at_normed)?))
    }
}
