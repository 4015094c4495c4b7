//! Causal attention, forward and backward.

use std::ops::Range;

use ndarray::{ArrayView2, Axis, s};
use quantloom_arch::Attention;
use rayon::prelude::*;

use crate::kernels::{add_scaled, dot, kernels, rms_norm, rms_norm_backward, row, rows_mut, sigmoid, softmax};
use crate::product::product;
use crate::{Batch, Error, Matrix, Runner, Segment};

/// Queries per block. Smaller blocks waste less work above the diagonal.
pub(crate) const QUERIES: usize = 64;

/// The keys and values of the last batch, after those of the sequence that it continued.
#[derive(Default)]
pub(crate) struct Memory {
    context: [Matrix; 2],
    /// Above 0, each row is an MTP draft that many steps ahead. It sees the context up to its own row, and then the
    /// keys and values of its own chain of drafts.
    pub draft_depth: usize,
    drafts: Vec<[Matrix; 2]>,
}

/// The per-head norms and the rotation that queries and keys go through.
struct Heads<'a> {
    settings: &'a Attention,
    norms: Option<[Vec<f32>; 2]>,
    epsilon: f32,
    /// Per row, the cosines and then the sines.
    turns: Matrix,
}

kernels! {
    fn rotate(head: &mut [f32], turn: &[f32], direction: f32) {
        let (cosines, sines) = turn.split_at(turn.len() / 2);
        let (first, second) = head.split_at_mut(cosines.len());
        for ((a, b), (cosine, sine)) in first.iter_mut().zip(second).zip(cosines.iter().zip(sines)) {
            (*a, *b) = (*a * cosine - *b * sine * direction, *b * cosine + *a * sine * direction);
        }
    }

    fn apply_gate(values: &mut [f32], gates: &[f32]) {
        for (value, &gate) in values.iter_mut().zip(gates) {
            *value *= sigmoid(gate);
        }
    }
}

impl Heads<'_> {
    /// The distance between heads in q (`which` 0), where each may be followed by its gate, or in k (1).
    fn stride(&self, which: usize) -> usize {
        self.settings.head_dim * if which == 0 && self.settings.gated { 2 } else { 1 }
    }

    fn forward(&self, which: usize, mut part: Matrix) -> Matrix {
        rows_mut(&mut part).enumerate().for_each(|(token, heads)| {
            for head in heads.chunks_mut(self.stride(which)).map(|head| &mut head[..self.settings.head_dim]) {
                self.norms.iter().for_each(|norms| rms_norm(head, &norms[which], self.epsilon));
                rotate(head, row(&self.turns, token), 1.0);
            }
        });
        part
    }

    fn backward(&self, which: usize, part: &Matrix, gradients: &mut Matrix) {
        let (stride, width) = (self.stride(which), self.settings.head_dim);
        rows_mut(gradients).enumerate().for_each(|(token, heads)| {
            for (head, input) in heads.chunks_mut(stride).zip(row(part, token).chunks(stride)) {
                rotate(&mut head[..width], row(&self.turns, token), -1.0);
                self.norms
                    .iter()
                    .for_each(|n| rms_norm_backward(&mut head[..width], &input[..width], &n[which], self.epsilon));
            }
        });
    }

    fn gate(&self, queries: &Matrix, values: &mut Matrix) {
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

    fn query_columns(&self, head: usize) -> Range<usize> {
        head * self.stride(0)..head * self.stride(0) + self.settings.head_dim
    }

    fn columns(&self, head: usize) -> Range<usize> {
        head * self.settings.head_dim..(head + 1) * self.settings.head_dim
    }

    /// The weights of some queries, the first of them at `position`, on the keys that they see, which start at the
    /// position returned. `extra` holds each query's scores on further keys, and receives the weights on those.
    fn weights(
        &self,
        queries: ArrayView2<f32>,
        position: usize,
        keys: ArrayView2<f32>,
        extra: &mut Matrix,
    ) -> (usize, Matrix) {
        let oldest = |position: usize| (position + 1).saturating_sub(self.settings.window.unwrap_or(usize::MAX));
        let (first, end, more) = (oldest(position), position + queries.nrows(), extra.ncols());
        let mut scores = Matrix::zeros((queries.nrows(), end - first + more));
        product(
            self.settings.scale,
            queries,
            keys.slice(s![first..end, ..]).t(),
            0.0,
            scores.slice_mut(s![.., ..end - first]),
        );
        for (query, scores) in scores.rows_mut().into_iter().enumerate() {
            let scores = scores.into_slice().expect("rows are contiguous");
            let (start, stop) = (oldest(position + query) - first, position + query + 1 - first);
            scores[stop..stop + more].copy_from_slice(row(&*extra, query));
            softmax(&mut scores[start..stop + more]);
            extra.row_mut(query).iter_mut().zip(&scores[stop..]).for_each(|(extra, weight)| *extra = *weight);
            scores[..start].fill(0.0);
            scores[stop..].fill(0.0);
        }
        (first, scores.slice_move(s![.., ..end - first]))
    }
}

/// Each block of a segment's queries: its rows in the batch, and its first position.
fn query_blocks(segment: &Segment) -> impl Iterator<Item = (Range<usize>, usize)> {
    let blocks = segment.rows.clone().step_by(QUERIES);
    blocks.map(|start| (start..segment.rows.end.min(start + QUERIES), segment.position + start - segment.rows.start))
}

impl Runner<'_> {
    fn heads<'s>(&self, settings: &'s Attention, batch: &Batch, ahead: usize) -> Result<Heads<'s>, Error> {
        let unsupported =
            |kind| Error::Unsupported(format!("a model with {kind:?} RoPE scaling can be converted, but not run"));
        let (frequencies, amplitude) = match &settings.rope {
            Some(rope) => (rope.frequencies.as_deref().map_err(unsupported)?, rope.amplitude),
            None => (&[][..], 1.0),
        };
        let positions: Vec<usize> = batch.places().map(|(_, position)| position + ahead).collect();
        let mut turns = Matrix::zeros((positions.len(), 2 * frequencies.len()));
        rows_mut(&mut turns).zip(positions).for_each(|(turn, position)| {
            for (pair, frequency) in frequencies.iter().enumerate() {
                let (sine, cosine) = (position as f64 * frequency).sin_cos();
                (turn[pair], turn[frequencies.len() + pair]) = (cosine as f32 * amplitude, sine as f32 * amplitude);
            }
        });
        let norms = settings.qk_norms.map(|[q, k]| Ok::<_, Error>([self.weights.whole(q)?, self.weights.whole(k)?]));
        Ok(Heads { settings, norms: norms.transpose()?, epsilon: self.model().epsilon, turns })
    }

    pub(crate) fn attend(
        &self,
        settings: &Attention,
        batch: &Batch,
        [q, k, v]: [Matrix; 3],
        memory: &mut Memory,
    ) -> Result<Matrix, Error> {
        let heads = self.heads(settings, batch, memory.draft_depth)?;
        let (queries, own, past) = (heads.forward(0, q), [heads.forward(1, k), v], batch.past());
        if memory.draft_depth > 0 {
            memory.drafts.push(own);
        } else {
            memory.drafts.clear();
            for (kept, own) in memory.context.iter_mut().zip(own) {
                *kept = match kept.nrows().checked_sub(past) {
                    _ if past == 0 => own,
                    Some(first) => ndarray::concatenate![Axis(0), kept.slice(s![first.., ..]), own],
                    None => {
                        return Err(Error::Unsupported(
                            "a sequence that was cut needs the same Carry throughout".into(),
                        ));
                    }
                };
            }
        }
        let Memory { context: [keys, values], drafts, .. } = &*memory;

        let mut out = Matrix::zeros((queries.nrows(), settings.heads * settings.head_dim));
        let mut tasks = Vec::new();
        for (head, mut rest) in out.axis_chunks_iter_mut(Axis(1), settings.head_dim).enumerate() {
            for (segment, (rows, position)) in
                batch.segments.iter().flat_map(|s| query_blocks(s).map(move |block| (s, block)))
            {
                let (block, later) = rest.split_at(Axis(0), rows.len());
                tasks.push((head, past + segment.rows.start - segment.position, rows, position, block));
                rest = later;
            }
        }
        tasks.into_par_iter().for_each(|(head, origin, rows, position, mut out)| {
            let shared = heads.columns(head / (settings.heads / settings.kv_heads));
            let queries = queries.slice(s![rows.clone(), heads.query_columns(head)]);
            let drafted = |query: usize, depth: usize, which: usize| {
                &row(&drafts[depth][which], rows.start + query)[shared.clone()]
            };
            let score = |(query, depth)| settings.scale * dot(row(queries, query), drafted(query, depth, 0));
            let mut on_drafts = Matrix::from_shape_fn((rows.len(), drafts.len()), score);
            let (first, weights) =
                heads.weights(queries, position, keys.slice(s![origin.., shared.clone()]), &mut on_drafts);
            let seen = origin + first..origin + first + weights.ncols();
            product(1.0, weights.view(), values.slice(s![seen, shared.clone()]), 0.0, out.view_mut());
            for ((query, depth), &weight) in on_drafts.indexed_iter() {
                add_scaled(
                    out.row_mut(query).into_slice().expect("rows are contiguous"),
                    weight,
                    drafted(query, depth, 1),
                );
            }
        });
        heads.gate(&queries, &mut out);
        Ok(out)
    }

    /// The gradients at q, k and v, given the result of [`attend`](Self::attend) and the gradient at it.
    pub(crate) fn attend_backward(
        &self,
        settings: &Attention,
        batch: &Batch,
        [q, k, values]: [Matrix; 3],
        result: &Matrix,
        mut at_result: Matrix,
    ) -> Result<[Matrix; 3], Error> {
        let (heads, width, group) =
            (self.heads(settings, batch, 0)?, settings.head_dim, settings.heads / settings.kv_heads);
        let (queries, keys) = (heads.forward(0, q.clone()), heads.forward(1, k.clone()));
        let (mut at_q, mut at_k, mut at_v) = (Matrix::zeros(q.dim()), Matrix::zeros(k.dim()), Matrix::zeros(k.dim()));
        if settings.gated {
            rows_mut(&mut at_q).enumerate().for_each(|(token, at_q)| {
                for (column, (result, gradient)) in row(result, token).iter().zip(row(&at_result, token)).enumerate() {
                    let gate = column + (column / width + 1) * width;
                    at_q[gate] = gradient * result * (1.0 - sigmoid(q[[token, gate]]));
                }
            });
        }
        heads.gate(&q, &mut at_result);

        let by_kv_head = (
            at_q.axis_chunks_iter_mut(Axis(1), group * heads.stride(0)).into_par_iter(),
            at_k.axis_chunks_iter_mut(Axis(1), width).into_par_iter(),
            at_v.axis_chunks_iter_mut(Axis(1), width).into_par_iter(),
        );
        by_kv_head.into_par_iter().enumerate().for_each(|(kv_head, (mut at_q, mut at_k, mut at_v))| {
            let (keys, values) =
                (keys.slice(s![.., heads.columns(kv_head)]), values.slice(s![.., heads.columns(kv_head)]));
            let blocks = batch.segments.iter().flat_map(query_blocks);
            for ((rows, position), member) in
                blocks.flat_map(|block| (0..group).map(move |member| (block.clone(), member)))
            {
                let (head, origin) = (kv_head * group + member, rows.start - position);
                let queries = queries.slice(s![rows.clone(), heads.query_columns(head)]);
                let at_result = at_result.slice(s![rows.clone(), heads.columns(head)]);
                let (first, weights) =
                    heads.weights(queries, position, keys.slice(s![origin.., ..]), &mut Matrix::zeros((rows.len(), 0)));
                let seen = origin + first..rows.end;
                product(1.0, weights.t(), at_result, 1.0, at_v.slice_mut(s![seen.clone(), ..]));
                let mut at_scores = Matrix::zeros(weights.dim());
                product(settings.scale, at_result, values.slice(s![seen.clone(), ..]).t(), 0.0, at_scores.view_mut());
                for (mut at_scores, weights) in at_scores.rows_mut().into_iter().zip(weights.rows()) {
                    let mean = at_scores.dot(&weights);
                    at_scores.zip_mut_with(&weights, |gradient, weight| *gradient = weight * (*gradient - mean));
                }
                product(
                    1.0,
                    at_scores.view(),
                    keys.slice(s![seen.clone(), ..]),
                    0.0,
                    at_q.slice_mut(s![rows, heads.query_columns(member)]),
                );
                product(1.0, at_scores.t(), queries, 1.0, at_k.slice_mut(s![seen, ..]));
            }
        });
        heads.backward(0, &q, &mut at_q);
        heads.backward(1, &k, &mut at_k);
        Ok([at_q, at_k, at_v])
    }
}
