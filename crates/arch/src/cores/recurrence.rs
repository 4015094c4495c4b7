//! The gated delta rule for one value head: `S = decay * S + k ⊗ beta * (v - decay * Sᵀk)`, `out = Sᵀq`.
//!
//! The state's columns do not interact, so each strip of them runs through all tokens while it stays in cache.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x16};
use ndarray::ArrayView2;
use quantloom_kernels::Matrix;
use quantloom_kernels::elementwise::inner_product;
use quantloom_kernels::matrix::row;

const STRIP: usize = 32;
type Strip = [f32; STRIP];

/// One head's inputs, a row per token. They are copies, since rows that lie a whole layer apart thrash the cache.
pub(crate) struct Head {
    pub queries: Matrix,
    pub keys: Matrix,
    pub values: Matrix,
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
    let rest = &row[index * STRIP..];
    rest.first_chunk().copied().unwrap_or_else(|| std::array::from_fn(|at| rest.get(at).copied().unwrap_or(0.0)))
}

#[inline(always)]
fn store(matrix: &mut Matrix, token: usize, index: usize, strip: &Strip) {
    let rest = &mut matrix.row_mut(token).into_slice().expect("rows are contiguous")[index * STRIP..];
    let width = rest.len().min(STRIP);
    rest[..width].copy_from_slice(&strip[..width]);
}

/// `Sᵀ vector`.
#[inline(always)]
fn read<S: Simd>(simd: S, state: &[Strip], vector: &[f32]) -> Strip {
    let mut sum = [f32x16::splat(simd, 0.0); 2];
    for (state, &factor) in state.iter().zip(vector) {
        let state = load(simd, state);
        sum = [state[0].mul_add(factor, sum[0]), state[1].mul_add(factor, sum[1])];
    }
    unload(sum)
}

/// `S = keep * S + vector ⊗ strip`. Returns the new `Sᵀ reader` for each of `readers`, which costs no second pass.
#[inline(always)]
fn write<S: Simd, const N: usize>(
    simd: S,
    state: &mut [Strip],
    keep: f32,
    (vector, strip): (&[f32], &Strip),
    readers: [&[f32]; N],
) -> [Strip; N] {
    let (strip, mut sums) = (load(simd, strip), [[f32x16::splat(simd, 0.0); 2]; N]);
    for (index, (state, &factor)) in state.iter_mut().zip(vector).enumerate() {
        let old = load(simd, state);
        let new = [strip[0].mul_add(factor, old[0] * keep), strip[1].mul_add(factor, old[1] * keep)];
        for (sum, reader) in sums.iter_mut().zip(readers) {
            *sum = [new[0].mul_add(reader[index], sum[0]), new[1].mul_add(reader[index], sum[1])];
        }
        *state = unload(new);
    }
    let mut read = [[0.0; STRIP]; N];
    for (read, sum) in read.iter_mut().zip(sums) {
        *read = unload(sum);
    }
    read
}

#[inline(always)]
fn load<S: Simd>(simd: S, strip: &Strip) -> [f32x16<S>; 2] {
    let halves = strip.as_chunks().0;
    [f32x16::load_array_ref(simd, &halves[0]), f32x16::load_array_ref(simd, &halves[1])]
}

#[inline(always)]
fn unload<S: Simd>(vectors: [f32x16<S>; 2]) -> Strip {
    let mut strip = [0.0; STRIP];
    for (vector, half) in vectors.into_iter().zip(strip.as_chunks_mut().0) {
        vector.store_array(half);
    }
    strip
}

impl Head {
    pub fn empty_state(&self) -> Vec<f32> {
        vec![0.0; self.keys.ncols() * self.values.ncols().next_multiple_of(STRIP)]
    }

    /// How far this token's value is from what the state `recalled` for its key, once that has decayed.
    #[inline(always)]
    fn miss(&self, token: usize, index: usize, recalled: &Strip) -> Strip {
        let mut miss = strip(row(&self.values, token), index);
        for (miss, recalled) in miss.iter_mut().zip(recalled) {
            *miss -= self.decays[token] * recalled;
        }
        miss
    }

    /// Takes in one token. Returns its output, and what the state then recalls for the next token's key.
    #[inline(always)]
    fn step<S: Simd>(&self, simd: S, state: &mut [Strip], token: usize, index: usize, recalled: &Strip) -> [Strip; 2] {
        let mut change = self.miss(token, index, recalled);
        change.iter_mut().for_each(|miss| *miss *= self.betas[token]);
        let readers = [row(&self.queries, token), row(&self.keys, (token + 1).min(self.decays.len() - 1))];
        write(simd, state, self.decays[token], (row(&self.keys, token), &change), readers)
    }
}

pub(crate) fn forward(head: &Head, state: &mut [f32]) -> Matrix {
    dispatch!(Level::new(), simd => forward_with(simd, head, state))
}

/// For a sequence that starts from an empty state.
pub(crate) fn backward(head: &Head, at_out: ArrayView2<f32>) -> Gradients {
    dispatch!(Level::new(), simd => backward_with(simd, head, at_out))
}

#[inline(always)]
fn forward_with<S: Simd>(simd: S, head: &Head, state: &mut [f32]) -> Matrix {
    let mut out = Matrix::zeros(head.values.dim());
    for (index, state) in state.as_chunks_mut::<STRIP>().0.chunks_mut(head.keys.ncols()).enumerate() {
        let mut recalled = read(simd, state, row(&head.keys, 0));
        for token in 0..head.decays.len() {
            let [output, next] = head.step(simd, state, token, index, &recalled);
            store(&mut out, token, index, &output);
            recalled = next;
        }
    }
    out
}

#[inline(always)]
fn backward_with<S: Simd>(simd: S, head: &Head, at_out: ArrayView2<f32>) -> Gradients {
    let (tokens, width) = head.keys.dim();
    let zeros = || Matrix::zeros((tokens, width));
    let (decays, betas) = (vec![0.0; tokens], vec![0.0; tokens]);
    let mut at = Gradients { queries: zeros(), keys: zeros(), values: Matrix::zeros(head.values.dim()), decays, betas };
    let (mut states, mut recalled) = (vec![[0.0; STRIP]; (tokens + 1) * width], vec![[0.0; STRIP]; tokens + 1]);
    for index in 0..head.values.ncols().div_ceil(STRIP) {
        for token in 0..tokens {
            states.copy_within(token * width..(token + 1) * width, (token + 1) * width);
            let state = &mut states[(token + 1) * width..][..width];
            recalled[token + 1] = head.step(simd, state, token, index, &recalled[token])[1];
        }
        let mut at_state = vec![[0.0; STRIP]; width];
        for token in (0..tokens).rev() {
            let (before, after) = states[token * width..][..2 * width].split_at(width);
            let (key, decay, beta) = (row(&head.keys, token), head.decays[token], head.betas[token]);
            let (at_out, miss) = (strip(row(at_out, token), index), head.miss(token, index, &recalled[token]));
            let [at_change] = write(simd, &mut at_state, 1.0, (row(&head.queries, token), &at_out), [key]);
            let at_recalled = at_change.map(|gradient| -decay * beta * gradient);
            for i in 0..width {
                at.queries[[token, i]] += inner_product(&after[i], &at_out);
                at.keys[[token, i]] +=
                    beta * inner_product(&at_state[i], &miss) + inner_product(&before[i], &at_recalled);
            }
            at.betas[token] += inner_product(&at_change, &miss);
            at.decays[token] += inner_product(at_state.as_flattened(), before.as_flattened())
                - beta * inner_product(&at_change, &recalled[token]);
            store(&mut at.values, token, index, &at_change.map(|gradient| beta * gradient));
            write(simd, &mut at_state, decay, (key, &at_recalled), []);
        }
    }
    at
}
