//! What each attention head's queries, keys and results go through: norms, rotation and gates.

use std::ops::Range;

use quantloom_kernels::elementwise::{rms_norm, rms_norm_backward, sigmoid};
use quantloom_kernels::matrix::{row, rows_mut};
use quantloom_kernels::{Matrix, kernels};
use rayon::prelude::*;

use crate::{Batch, Error, Pass, Rope, TensorId};

pub(super) struct HeadSettings<'a> {
    pub width: usize,
    /// Whether each head of q is followed by a gate for that head's result.
    pub gated: bool,
    /// Those of queries and of keys.
    pub norms: Option<[TensorId; 2]>,
    pub rope: Option<&'a Rope>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Part {
    Queries,
    Keys,
}

pub(super) struct Heads {
    width: usize,
    gated: bool,
    norms: Option<[Vec<f32>; 2]>,
    epsilon: f32,
    turns: Turns,
}

/// The rotation at each position of a batch.
struct Turns {
    /// For each distinct position, the cosines and then the sines.
    table: Matrix,
    /// Each token's row of the table.
    row_of: Vec<usize>,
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

impl Turns {
    fn new(rope: Option<&Rope>, batch: &Batch, ahead: usize) -> Result<Self, Error> {
        let unrunnable =
            |kind| Error::Unrunnable(format!("a model with {kind:?} RoPE scaling can be converted, but not run"));
        let (frequencies, amplitude) = match rope {
            Some(rope) => (rope.frequencies.as_deref().map_err(unrunnable)?, rope.amplitude),
            None => (&[][..], 1.0),
        };
        let mut positions: Vec<usize> = batch.places().map(|(_, position)| position).collect();
        positions.sort();
        positions.dedup();
        let row_of = batch.places().map(|(_, position)| positions.partition_point(|&p| p < position)).collect();
        let mut table = Matrix::zeros((positions.len(), 2 * frequencies.len()));
        rows_mut(&mut table).zip(positions).for_each(|(turn, position)| {
            for (pair, frequency) in frequencies.iter().enumerate() {
                let (sine, cosine) = ((position + ahead) as f64 * frequency).sin_cos();
                turn[pair] = cosine as f32 * amplitude;
                turn[frequencies.len() + pair] = sine as f32 * amplitude;
            }
        });
        Ok(Self { table, row_of })
    }

    fn of(&self, token: usize) -> &[f32] {
        row(&self.table, self.row_of[token])
    }
}

impl Heads {
    /// For the tokens of a pass, each moved `ahead` positions on.
    pub fn new(settings: HeadSettings, pass: &Pass, ahead: usize) -> Result<Self, Error> {
        let norms = match settings.norms {
            Some([queries, keys]) => Some([(pass.read)(queries)?, (pass.read)(keys)?]),
            None => None,
        };
        let turns = Turns::new(settings.rope, pass.batch, ahead)?;
        Ok(Self { width: settings.width, gated: settings.gated, norms, epsilon: pass.epsilon, turns })
    }

    /// The distance between heads.
    fn stride(&self, part: Part) -> usize {
        if part == Part::Queries && self.gated { 2 * self.width } else { self.width }
    }

    fn norm(&self, part: Part) -> Option<&[f32]> {
        self.norms.as_ref().map(|norms| &norms[part as usize][..])
    }

    pub fn forward(&self, part: Part, mut values: Matrix) -> Matrix {
        rows_mut(&mut values).enumerate().for_each(|(token, heads)| {
            for head in heads.chunks_mut(self.stride(part)) {
                let head = &mut head[..self.width];
                if let Some(norm) = self.norm(part) {
                    rms_norm(head, norm, self.epsilon);
                }
                rotate(head, self.turns.of(token), 1.0);
            }
        });
        values
    }

    /// Turns the gradients at the result of [`forward`](Self::forward) into those at its `inputs`.
    pub fn backward(&self, part: Part, inputs: &Matrix, gradients: &mut Matrix) {
        let stride = self.stride(part);
        rows_mut(gradients).enumerate().for_each(|(token, heads)| {
            for (head, input) in heads.chunks_mut(stride).zip(row(inputs, token).chunks(stride)) {
                let head = &mut head[..self.width];
                rotate(head, self.turns.of(token), -1.0);
                if let Some(norm) = self.norm(part) {
                    rms_norm_backward(head, &input[..self.width], norm, self.epsilon);
                }
            }
        });
    }

    pub fn gate(&self, queries: &Matrix, values: &mut Matrix) {
        if !self.gated {
            return;
        }
        rows_mut(values).enumerate().for_each(|(token, heads)| {
            for (head, query) in heads.chunks_mut(self.width).zip(row(queries, token).chunks(2 * self.width)) {
                apply_gate(head, &query[self.width..]);
            }
        });
    }

    /// Fills in the gradients at the gates, which lie between the heads of `q`.
    pub fn gate_backward(&self, q: &Matrix, result: &Matrix, at_result: &Matrix, at_q: &mut Matrix) {
        if !self.gated {
            return;
        }
        let width = self.width;
        rows_mut(at_q).enumerate().for_each(|(token, at_q)| {
            let heads = at_q.chunks_mut(2 * width).zip(row(q, token).chunks(2 * width));
            for (head, (at_q, q)) in heads.enumerate() {
                let [result, at_result] = [result, at_result].map(|matrix| &row(matrix, token)[self.columns(head)]);
                gate_gradients(&mut at_q[width..], &q[width..], result, at_result);
            }
        });
    }

    pub fn query_columns(&self, head: usize) -> Range<usize> {
        let first = head * self.stride(Part::Queries);
        first..first + self.width
    }

    pub fn columns(&self, head: usize) -> Range<usize> {
        head * self.width..(head + 1) * self.width
    }
}
