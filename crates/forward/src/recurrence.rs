//! The gated delta rule for one value head: `S = decay * S + k ⊗ beta * (v - decay * Sᵀk)`, `out = Sᵀq`.
//!
//! The state's columns do not interact, so each strip of them runs through all tokens while it stays in cache.

use ndarray::ArrayView2;

use crate::Matrix;
use crate::kernels::{inner_product, kernels, row};

const STRIP: usize = 32;
type Strip = [f32; STRIP];

/// One head's inputs, a row per token.
pub(crate) struct Head<'a> {
    pub queries: ArrayView2<'a, f32>,
    pub keys: ArrayView2<'a, f32>,
    pub values: ArrayView2<'a, f32>,
    pub decays: Vec<f32>,
    pub betas: Vec<f32>,
}

pub(crate) struct Gradients {
    pub queries: Matrix,
    pub keys: Matrix,
    pub values: Matrix,
    pub decays: Vec<f32>,
    pub betas: Vec<f32>,
}

/// Strip `index` of a row, padded with zeros.
#[inline(always)]
fn strip(row: &[f32], index: usize) -> Strip {
    let (mut strip, rest) = ([0.0; STRIP], &row[index * STRIP..]);
    strip[..rest.len().min(STRIP)].copy_from_slice(&rest[..rest.len().min(STRIP)]);
    strip
}

#[inline(always)]
fn store(matrix: &mut Matrix, token: usize, index: usize, strip: &Strip) {
    let rest = &mut matrix.row_mut(token).into_slice().expect("rows are contiguous")[index * STRIP..];
    let width = rest.len().min(STRIP);
    rest[..width].copy_from_slice(&strip[..width]);
}

/// `Sᵀ vector`.
#[inline(always)]
fn read(state: &[Strip], vector: &[f32]) -> Strip {
    let mut sum = [0.0; STRIP];
    for (state, factor) in state.iter().zip(vector) {
        for column in 0..STRIP {
            sum[column] += factor * state[column];
        }
    }
    sum
}

/// `S = keep * S + vector ⊗ strip`.
#[inline(always)]
fn write(state: &mut [Strip], keep: f32, vector: &[f32], strip: &Strip) {
    for (state, factor) in state.iter_mut().zip(vector) {
        for column in 0..STRIP {
            state[column] = keep * state[column] + factor * strip[column];
        }
    }
}

impl Head<'_> {
    pub fn empty_state(&self) -> Vec<f32> {
        vec![0.0; self.keys.ncols() * self.values.ncols().next_multiple_of(STRIP)]
    }

    /// What the state recalls for this token's key, and how far the value is from that once it has decayed.
    #[inline(always)]
    fn recall(&self, state: &[Strip], token: usize, index: usize) -> (Strip, Strip) {
        let (recalled, value) = (read(state, row(self.keys, token)), strip(row(self.values, token), index));
        (recalled, std::array::from_fn(|column| value[column] - self.decays[token] * recalled[column]))
    }

    #[inline(always)]
    fn step(&self, state: &mut [Strip], token: usize, index: usize) {
        let change = self.recall(state, token, index).1.map(|miss| self.betas[token] * miss);
        write(state, self.decays[token], row(self.keys, token), &change);
    }
}

kernels! {
    pub(crate) fn forward(head: &Head, state: &mut [f32]) -> Matrix {
        let mut out = Matrix::zeros(head.values.dim());
        for (index, state) in state.as_chunks_mut::<STRIP>().0.chunks_mut(head.keys.ncols()).enumerate() {
            for token in 0..head.decays.len() {
                head.step(state, token, index);
                store(&mut out, token, index, &read(state, row(head.queries, token)));
            }
        }
        out
    }

    /// For a sequence that starts from an empty state.
    pub(crate) fn backward(head: &Head, at_out: ArrayView2<f32>) -> Gradients {
        let (tokens, width) = head.keys.dim();
        let zeros = || Matrix::zeros((tokens, width));
        let (decays, betas) = (vec![0.0; tokens], vec![0.0; tokens]);
        let mut at = Gradients { queries: zeros(), keys: zeros(), values: Matrix::zeros(head.values.dim()), decays, betas };
        let mut states = vec![[0.0; STRIP]; (tokens + 1) * width];
        for index in 0..head.values.ncols().div_ceil(STRIP) {
            for token in 0..tokens {
                states.copy_within(token * width..(token + 1) * width, (token + 1) * width);
                head.step(&mut states[(token + 1) * width..][..width], token, index);
            }
            let mut at_state = vec![[0.0; STRIP]; width];
            for token in (0..tokens).rev() {
                let (before, after) = states[token * width..][..2 * width].split_at(width);
                let (key, decay, beta) = (row(head.keys, token), head.decays[token], head.betas[token]);
                let (at_out, (recalled, miss)) = (strip(row(at_out, token), index), head.recall(before, token, index));
                write(&mut at_state, 1.0, row(head.queries, token), &at_out);
                let at_change = read(&at_state, key);
                let at_recalled = at_change.map(|gradient| -decay * beta * gradient);
                for i in 0..width {
                    at.queries[[token, i]] += inner_product(&after[i], &at_out);
                    at.keys[[token, i]] += beta * inner_product(&at_state[i], &miss) + inner_product(&before[i], &at_recalled);
                }
                at.betas[token] += inner_product(&at_change, &miss);
                at.decays[token] += inner_product(at_state.as_flattened(), before.as_flattened()) - beta * inner_product(&at_change, &recalled);
                store(&mut at.values, token, index, &at_change.map(|gradient| beta * gradient));
                write(&mut at_state, decay, key, &at_recalled);
            }
        }
        at
    }
}
