//! What each attention head's queries, keys and results go through: norms, rotation and gates.

use std::ops::Range;

use quantloom_arch::Attention;
use rayon::prelude::*;

use crate::kernels::{kernels, rms_norm, rms_norm_backward, sigmoid};
use crate::matrix::{row, rows_mut};
use crate::{Batch, Error, Matrix, Runner};

pub(super) struct Heads<'a> {
    settings: &'a Attention,
    norms: Option<[Vec<f32>; 2]>,
    epsilon: f32,
    /// For each position in the batch, the cosines and then the sines.
    turns: Matrix,
    /// Each token's row of `turns`.
    turn_of: Vec<usize>,
}

kernels! {
    fn rotate(head: &mut [f32], turn: &[f32], direction: f32) {
        let (cosines, sines) = turn.split_at(turn.len() / 2);
        let (first, second) = head.split_at_mut(cosines.len());
        for ((a, b), (cosine, sine)) in first.iter_mut().zip(second).zip(cosines.iter().zip(sines)) {
            (*a, *b) = (*a * cosine - *b * sine * direction, *b * cosine + *a * sine * direction);
        }
    }

    fn gate_gradients(at_gates: &mut [f32], gates: &[f32], results: &[f32], at_results: &[f32]) {
        for ((at_gate, &gate), (result, at_result)) in at_gates.iter_mut().zip(gates).zip(results.iter().zip(at_results)) {
            *at_gate = at_result * result * (1.0 - sigmoid(gate));
        }
    }

    fn apply_gate(values: &mut [f32], gates: &[f32]) {
        for (value, &gate) in values.iter_mut().zip(gates) {
            *value *= sigmoid(gate);
        }
    }
}

impl<'a> Heads<'a> {
    /// For the tokens of `batch`, each moved `ahead` positions on.
    pub fn new(runner: &Runner, settings: &'a Attention, batch: &Batch, ahead: usize) -> Result<Self, Error> {
        let unsupported =
            |kind| Error::Unsupported(format!("a model with {kind:?} RoPE scaling can be converted, but not run"));
        let (frequencies, amplitude) = match &settings.rope {
            Some(rope) => (rope.frequencies.as_deref().map_err(unsupported)?, rope.amplitude),
            None => (&[][..], 1.0),
        };
        let mut positions: Vec<usize> = batch.places().map(|(_, position)| position).collect();
        positions.sort();
        positions.dedup();
        let turn_of = batch.places().map(|(_, position)| positions.partition_point(|&p| p < position)).collect();
        let mut turns = Matrix::zeros((positions.len(), 2 * frequencies.len()));
        rows_mut(&mut turns).zip(positions).for_each(|(turn, position)| {
            for (pair, frequency) in frequencies.iter().enumerate() {
                let (sine, cosine) = ((position + ahead) as f64 * frequency).sin_cos();
                (turn[pair], turn[frequencies.len() + pair]) = (cosine as f32 * amplitude, sine as f32 * amplitude);
            }
        });
        let norms = settings.qk_norms.map(|ids| ids.map(|id| runner.weights.whole(id)));
        let norms = norms.map(|[q, k]| Ok::<_, Error>([q?, k?])).transpose()?;
        Ok(Self { settings, norms, epsilon: runner.model().epsilon, turns, turn_of })
    }

    /// The distance between heads in q (`which` 0), where each may be followed by its gate, or in k (1).
    pub fn stride(&self, which: usize) -> usize {
        self.settings.head_dim * if which == 0 && self.settings.gated { 2 } else { 1 }
    }

    pub fn forward(&self, which: usize, mut part: Matrix) -> Matrix {
        rows_mut(&mut part).enumerate().for_each(|(token, heads)| {
            for head in heads.chunks_mut(self.stride(which)).map(|head| &mut head[..self.settings.head_dim]) {
                self.norms.iter().for_each(|norms| rms_norm(head, &norms[which], self.epsilon));
                rotate(head, row(&self.turns, self.turn_of[token]), 1.0);
            }
        });
        part
    }

    pub fn backward(&self, which: usize, part: &Matrix, gradients: &mut Matrix) {
        let (stride, width) = (self.stride(which), self.settings.head_dim);
        rows_mut(gradients).enumerate().for_each(|(token, heads)| {
            for (head, input) in heads.chunks_mut(stride).zip(row(part, token).chunks(stride)) {
                rotate(&mut head[..width], row(&self.turns, self.turn_of[token]), -1.0);
                self.norms
                    .iter()
                    .for_each(|n| rms_norm_backward(&mut head[..width], &input[..width], &n[which], self.epsilon));
            }
        });
    }

    pub fn gate(&self, queries: &Matrix, values: &mut Matrix) {
        let width = self.settings.head_dim;
        if self.settings.gated {
            rows_mut(values).enumerate().for_each(|(token, heads)| {
                heads
                    .chunks_mut(width)
                    .zip(row(queries, token).chunks(2 * width))
                    .for_each(|(h, q)| apply_gate(h, &q[width..]));
            });
        }
    }

    /// Fills in the gradients at the gates, which lie between the heads of `q`.
    pub fn gate_backward(&self, q: &Matrix, result: &Matrix, at_result: &Matrix, at_q: &mut Matrix) {
        let width = self.settings.head_dim;
        if self.settings.gated {
            rows_mut(at_q).enumerate().for_each(|(token, at_q)| {
                for (head, (at_q, q)) in at_q.chunks_mut(2 * width).zip(row(q, token).chunks(2 * width)).enumerate() {
                    let [result, at_result] = [result, at_result].map(|matrix| &row(matrix, token)[self.columns(head)]);
                    gate_gradients(&mut at_q[width..], &q[width..], result, at_result);
                }
            });
        }
    }

    pub fn query_columns(&self, head: usize) -> Range<usize> {
        head * self.stride(0)..head * self.stride(0) + self.settings.head_dim
    }

    pub fn columns(&self, head: usize) -> Range<usize> {
        head * self.settings.head_dim..(head + 1) * self.settings.head_dim
    }
}
