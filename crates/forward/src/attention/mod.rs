//! Causal attention, forward and backward.

mod heads;

use std::ops::Range;

use ndarray::{ArrayView2, ArrayViewMut2, Axis, s};
use quantloom_arch::Attention;
use rayon::prelude::*;

use self::heads::Heads;
use crate::kernels::{LANES, add_scaled, dot, softmax};
use crate::matrix::{row, zeros};
use crate::product::{COLUMNS, Operand, Put};
use crate::{Batch, Error, Matrix, Precision, Runner, Segment};

/// Queries per block. Smaller blocks waste less work above the diagonal.
pub(crate) const QUERIES: usize = 48;

/// The keys and values of the last batch, after those of the sequence that it continued.
#[derive(Default)]
pub(crate) struct Memory {
    context: [Matrix; 2],
    /// Above 0, each row is an MTP draft that many steps ahead. It sees the context up to its own row, and then the
    /// keys and values of its own chain of drafts.
    pub draft_depth: usize,
    drafts: Vec<[Matrix; 2]>,
}

impl Memory {
    /// Takes in a batch's keys and values. Its first sequence has `past` tokens in earlier batches.
    fn remember(&mut self, own: [Matrix; 2], past: usize) -> Result<(), Error> {
        if self.draft_depth > 0 {
            self.drafts.push(own);
            return Ok(());
        }
        self.drafts.clear();
        for (kept, own) in self.context.iter_mut().zip(own) {
            *kept = match kept.nrows().checked_sub(past) {
                _ if past == 0 => own,
                Some(first) => ndarray::concatenate![Axis(0), kept.slice(s![first.., ..]), own],
                None => return Err(Error::lost_carry()),
            };
        }
        Ok(())
    }
}

/// One head's keys, as far as a segment's queries see them.
struct Keys<'a> {
    settings: &'a Attention,
    /// Their positions. Everything below counts keys from the first.
    positions: Range<usize>,
    columns: Operand,
}

impl<'a> Keys<'a> {
    /// `keys` has a row for each position of the segment's sequence.
    fn new(settings: &'a Attention, segment: &Segment, keys: ArrayView2<f32>) -> Self {
        let positions = oldest(settings, segment.position)..segment.position + segment.rows.len();
        Self { settings, columns: exact(keys.slice(s![positions.clone(), ..]).t()), positions }
    }

    /// The weights of some queries, the first of them at `position`, on the keys in the range returned.
    /// `extra` holds each query's scores on further keys, and receives the weights on those.
    fn weights(&self, queries: ArrayView2<f32>, position: usize, extra: &mut Matrix) -> (Range<usize>, Matrix) {
        let visible = |query: usize| {
            oldest(self.settings, position + query) - self.positions.start..position + query + 1 - self.positions.start
        };
        let (seen, more) = (visible(0).start / COLUMNS * COLUMNS..visible(queries.nrows() - 1).end, extra.ncols());
        let computed = seen.len().next_multiple_of(COLUMNS).min(self.positions.len() - seen.start);
        let mut scores = Matrix::zeros((queries.nrows(), computed + more.next_multiple_of(LANES) + LANES));
        let put = Put::Scaled(self.settings.scale);
        self.columns.multiply(queries, [0, seen.start], put, scores.slice_mut(s![.., ..computed]));
        for (query, scores) in scores.rows_mut().into_iter().enumerate() {
            let scores = scores.into_slice().expect("rows are contiguous");
            let (start, stop) = (visible(query).start - seen.start, visible(query).end - seen.start);
            // Padding without weight makes the row whole vectors.
            scores[stop + more..][..LANES].fill(f32::NEG_INFINITY);
            (0..more).for_each(|index| scores[stop + index] = extra[[query, index]]);
            softmax(&mut scores[start..][..(stop + more - start).next_multiple_of(LANES)]);
            (0..more).for_each(|index| extra[[query, index]] = scores[stop + index]);
            scores[..start].fill(0.0);
            scores[stop..seen.len()].fill(0.0);
        }
        (seen.clone(), scores.slice_move(s![.., ..seen.len()]))
    }
}

/// The first position that a query at `position` sees.
fn oldest(settings: &Attention, position: usize) -> usize {
    (position + 1).saturating_sub(settings.window.unwrap_or(usize::MAX))
}

fn exact(matrix: ArrayView2<f32>) -> Operand {
    Operand::new(matrix, Precision::Exact)
}

/// Each block of a segment's queries: its rows in the batch, and its first position.
fn query_blocks(segment: &Segment) -> impl Iterator<Item = (Range<usize>, usize)> {
    let blocks = segment.rows.clone().step_by(QUERIES);
    blocks.map(|start| (start..segment.rows.end.min(start + QUERIES), segment.position + start - segment.rows.start))
}

/// Cuts a batch's matrix into each segment's rows and each KV head's columns, in that order.
fn pieces<'a>(matrix: &'a mut Matrix, batch: &Batch, kv_heads: usize) -> Vec<ArrayViewMut2<'a, f32>> {
    let (width, mut rest, mut pieces) = (matrix.ncols() / kv_heads, matrix.view_mut(), Vec::new());
    for segment in &batch.segments {
        let (rows, later) = rest.split_at(Axis(0), segment.rows.len());
        pieces.extend(rows.into_axis_chunks_iter_mut(Axis(1), width));
        rest = later;
    }
    pieces
}

impl Runner<'_> {
    pub(crate) fn attend(
        &self,
        settings: &Attention,
        batch: &Batch,
        [q, k, v]: [Matrix; 3],
        memory: &mut Memory,
    ) -> Result<Matrix, Error> {
        let heads = Heads::new(self, settings, batch, memory.draft_depth)?;
        let (queries, group) = (heads.forward(0, q), settings.heads / settings.kv_heads);
        memory.remember([heads.forward(1, k), v], batch.past())?;
        let Memory { context: [keys, values], drafts, .. } = &*memory;

        let mut out = zeros((queries.nrows(), settings.heads * settings.head_dim));
        pieces(&mut out, batch, settings.kv_heads).into_par_iter().enumerate().for_each(|(piece, mut out)| {
            let (segment, kv_head) = (&batch.segments[piece / settings.kv_heads], piece % settings.kv_heads);
            let (origin, shared) = (batch.past() + segment.rows.start - segment.position, heads.columns(kv_head));
            let keys = Keys::new(settings, segment, keys.slice(s![origin.., shared.clone()]));
            let values = exact(values.slice(s![origin.., shared.clone()]).slice(s![keys.positions.clone(), ..]));
            let blocks: Vec<_> = query_blocks(segment).zip(out.axis_chunks_iter_mut(Axis(0), QUERIES)).collect();
            blocks.into_par_iter().for_each(|((rows, position), mut out)| {
                let drafted = |query: usize, depth: usize, which: usize| {
                    &row(&drafts[depth][which], rows.start + query)[shared.clone()]
                };
                for (head, mut out) in (kv_head * group..).zip(out.axis_chunks_iter_mut(Axis(1), settings.head_dim)) {
                    let queries = queries.slice(s![rows.clone(), heads.query_columns(head)]);
                    let score = |(query, depth)| settings.scale * dot(row(queries, query), drafted(query, depth, 0));
                    let mut on_drafts = Matrix::from_shape_fn((rows.len(), drafts.len()), score);
                    let (seen, weights) = keys.weights(queries, position, &mut on_drafts);
                    values.multiply(weights.view(), [seen.start, 0], Put::Scaled(1.0), out.view_mut());
                    for ((query, depth), &weight) in on_drafts.indexed_iter() {
                        let out = out.row_mut(query).into_slice().expect("rows are contiguous");
                        add_scaled(out, weight, drafted(query, depth, 1));
                    }
                }
            });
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
        let (heads, group) = (Heads::new(self, settings, batch, 0)?, settings.heads / settings.kv_heads);
        let (queries, keys) = (heads.forward(0, q.clone()), heads.forward(1, k.clone()));
        let (mut at_q, mut at_k, mut at_v) = (Matrix::zeros(q.dim()), Matrix::zeros(k.dim()), Matrix::zeros(k.dim()));
        heads.gate_backward(&q, result, &at_result, &mut at_q);
        heads.gate(&q, &mut at_result);

        let [q_pieces, k_pieces, v_pieces] =
            [&mut at_q, &mut at_k, &mut at_v].map(|matrix| pieces(matrix, batch, settings.kv_heads));
        (q_pieces, k_pieces, v_pieces).into_par_iter().enumerate().for_each(
            |(piece, (mut at_q, mut at_k, mut at_v))| {
                let (segment, kv_head) = (&batch.segments[piece / settings.kv_heads], piece % settings.kv_heads);
                let [keys, values] =
                    [&keys, &values].map(|all| all.slice(s![segment.rows.clone(), heads.columns(kv_head)]));
                let (key_rows, keys, values) = (exact(keys), Keys::new(settings, segment, keys), exact(values.t()));
                for ((rows, position), member) in
                    query_blocks(segment).flat_map(|block| (0..group).map(move |member| (block.clone(), member)))
                {
                    let queries = queries.slice(s![rows.clone(), heads.query_columns(kv_head * group + member)]);
                    let at_result = at_result.slice(s![rows.clone(), heads.columns(kv_head * group + member)]);
                    let (seen, weights) = keys.weights(queries, position, &mut Matrix::zeros((rows.len(), 0)));
                    exact(at_result).multiply(weights.t(), [0, 0], Put::Added, at_v.slice_mut(s![seen.clone(), ..]));
                    let mut at_scores = Matrix::zeros(weights.dim());
                    values.multiply(at_result, [0, seen.start], Put::Scaled(settings.scale), at_scores.view_mut());
                    for (mut at_scores, weights) in at_scores.rows_mut().into_iter().zip(weights.rows()) {
                        let mean = at_scores.dot(&weights);
                        at_scores.zip_mut_with(&weights, |gradient, weight| *gradient = weight * (*gradient - mean));
                    }
                    let at_q = at_q.slice_mut(s![position..position + rows.len(), heads.query_columns(member)]);
                    key_rows.multiply(at_scores.view(), [seen.start, 0], Put::Scaled(1.0), at_q);
                    exact(queries).multiply(at_scores.t(), [0, 0], Put::Added, at_k.slice_mut(s![seen, ..]));
                }
            },
        );
        heads.backward(0, &q, &mut at_q);
        heads.backward(1, &k, &mut at_k);
        Ok([at_q, at_k, at_v])
    }
}
