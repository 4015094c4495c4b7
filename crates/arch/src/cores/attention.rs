//! Causal grouped-query attention.

use std::ops::Range;

use ndarray::{ArrayView2, ArrayViewMut2, Axis, s};
use quantloom_kernels::elementwise::{LANES, add_scaled, dot, softmax};
use quantloom_kernels::matrix::{row, zeros};
use quantloom_kernels::{COLUMNS, Matrix, Operand, Precision, Put};
use rayon::prelude::*;
use serde_json::Value;

use super::heads::{HeadSettings, Heads, Part};
use crate::builder::Builder;
use crate::core::{lost_carry, unpack};
use crate::settings::head_dim;
use crate::tensor::Order;
use crate::{Batch, Branch, Carry, Core, Error, Load, Pass, Role, Rope, Segment, TensorId};

/// Queries per block. Smaller blocks waste less work above the diagonal.
const QUERIES: usize = 48;

/// Causal grouped-query attention, over the parts q, k and v.
#[derive(Clone, Debug)]
pub struct Attention {
    /// Query heads.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// The width of a head.
    pub head_dim: usize,
    /// The factor on the scores.
    pub scale: f32,
    /// The rotation of queries and keys.
    pub rope: Option<Rope>,
    /// How many tokens each one sees, itself included.
    pub window: Option<usize>,
    /// The per-head norms of queries and keys.
    pub qk_norms: Option<[TensorId; 2]>,
    /// Whether each head of q is followed by a gate for that head's result.
    pub gated: bool,
}

impl Builder<'_> {
    /// Plain attention with RoPE, as the config states it.
    pub fn attention_settings(&self) -> Result<Attention, Error> {
        let config = self.config;
        let heads = config.size("num_attention_heads")?;
        let kv_heads = config.size("num_key_value_heads")?;
        config.require(heads.is_multiple_of(kv_heads), "num_key_value_heads", "must divide num_attention_heads")?;
        let head_dim = head_dim(config)?;
        let rope = Some(Rope::from_config(config, head_dim)?);
        let scale = (head_dim as f32).powf(-0.5);
        Ok(Attention { heads, kv_heads, head_dim, scale, rope, window: None, qk_norms: None, gated: false })
    }

    pub fn with_qk_norms(&mut self, attention: &Attention) -> Attention {
        let mut norm =
            |x| self.norm_of_width(&format!("attn_{x}_norm"), &format!("self_attn.{x}_norm"), attention.head_dim);
        Attention { qk_norms: Some([norm("q"), norm("k")]), ..attention.clone() }
    }

    /// `interleaved` says that GGUF interleaves the rotary halves of q and k.
    pub fn attention(&mut self, attention: Attention, interleaved: bool) -> Result<Branch, Error> {
        let hidden = self.model.hidden;
        let width = attention.heads * attention.head_dim;
        let kv_width = attention.kv_heads * attention.head_dim;
        let q_rows = if attention.gated { 2 * width } else { width };
        let inputs = [("q", Role::AttnQ, q_rows), ("k", Role::AttnK, kv_width), ("v", Role::AttnV, kv_width)].map(
            |(x, role, rows)| {
                let matrix = self.matrix(&format!("attn_{x}"), &format!("self_attn.{x}_proj"), role, rows, hidden);
                if interleaved && role != Role::AttnV {
                    matrix.gguf_rows = Order::Rotary(attention.head_dim);
                }
                matrix.id
            },
        );
        self.may_join("attn_qkv", &inputs);
        let output = self.matrix("attn_output", "self_attn.o_proj", Role::AttnOut, hidden, width).id;
        let branch = Branch::new(&inputs, attention, output);
        self.biases_if("attention_bias", &branch)?;
        Ok(branch)
    }

    /// Each layer's attention window, from `layer_types`.
    pub fn window(&self, layer: usize) -> Result<Option<usize>, Error> {
        let Some(types) = self.config.get("layer_types") else { return Ok(None) };
        match types.get(layer).and_then(Value::as_str) {
            Some("full_attention") => Ok(None),
            Some("sliding_attention") => self.config.size("sliding_window").map(Some),
            _ => Err(self.config.error("layer_types", format!("does not name a kind of attention for layer {layer}"))),
        }
    }
}

#[derive(Default)]
struct KeysAndValues {
    keys: Matrix,
    values: Matrix,
}

/// What attention keeps from one batch to the next.
#[derive(Default)]
struct Memory {
    /// Those of the last batch, after those of the sequence that it continued.
    context: KeysAndValues,
    /// Those of each row's own chain of MTP drafts.
    drafts: Vec<KeysAndValues>,
}

impl Memory {
    /// Takes in a batch's keys and values. Its first sequence has `past` tokens in earlier batches.
    fn remember(&mut self, own: KeysAndValues, past: usize, draft_depth: usize) -> Result<(), Error> {
        if draft_depth > 0 {
            self.drafts.push(own);
            return Ok(());
        }
        self.drafts.clear();
        if past == 0 {
            self.context = own;
            return Ok(());
        }
        let first = self.context.keys.nrows().checked_sub(past).ok_or_else(lost_carry)?;
        let joined = |kept: &Matrix, own: Matrix| ndarray::concatenate![Axis(0), kept.slice(s![first.., ..]), own];
        self.context.keys = joined(&self.context.keys, own.keys);
        self.context.values = joined(&self.context.values, own.values);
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
        let seen = visible(0).start / COLUMNS * COLUMNS..visible(queries.nrows() - 1).end;
        let more = extra.ncols();
        let computed = seen.len().next_multiple_of(COLUMNS).min(self.positions.len() - seen.start);
        let mut scores = Matrix::zeros((queries.nrows(), computed + more.next_multiple_of(LANES) + LANES));
        let put = Put::Scaled(self.settings.scale);
        self.columns.multiply(queries, [0, seen.start], put, scores.slice_mut(s![.., ..computed]));
        for (query, scores) in scores.rows_mut().into_iter().enumerate() {
            let scores = scores.into_slice().expect("rows are contiguous");
            let start = visible(query).start - seen.start;
            let stop = visible(query).end - seen.start;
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

/// Up to [`QUERIES`] of a segment's queries.
#[derive(Clone)]
struct QueryBlock {
    /// Their rows in the batch.
    rows: Range<usize>,
    /// The position of the first.
    position: usize,
}

fn query_blocks(segment: &Segment) -> impl Iterator<Item = QueryBlock> {
    segment.rows.clone().step_by(QUERIES).map(|start| QueryBlock {
        rows: start..segment.rows.end.min(start + QUERIES),
        position: segment.position + start - segment.rows.start,
    })
}

/// What one task takes: one segment, and one KV head with the query heads that share it.
struct Piece<'a> {
    segment: &'a Segment,
    kv_head: usize,
}

impl Attention {
    fn piece<'a>(&self, batch: &'a Batch, index: usize) -> Piece<'a> {
        Piece { segment: &batch.segments[index / self.kv_heads], kv_head: index % self.kv_heads }
    }

    /// Cuts a batch's matrix into each piece's rows and columns.
    fn cut<'a>(&self, matrix: &'a mut Matrix, batch: &Batch) -> Vec<ArrayViewMut2<'a, f32>> {
        let width = matrix.ncols() / self.kv_heads;
        let mut rest = matrix.view_mut();
        let mut pieces = Vec::new();
        for segment in &batch.segments {
            let (rows, later) = rest.split_at(Axis(0), segment.rows.len());
            pieces.extend(rows.into_axis_chunks_iter_mut(Axis(1), width));
            rest = later;
        }
        pieces
    }

    /// The query heads to each KV head.
    fn group(&self) -> usize {
        self.heads / self.kv_heads
    }

    fn prepare(&self, pass: &Pass, ahead: usize) -> Result<Heads, Error> {
        let settings =
            HeadSettings { width: self.head_dim, gated: self.gated, norms: self.qk_norms, rope: self.rope.as_ref() };
        Heads::new(settings, pass, ahead)
    }

    /// One piece's results. Its sequence begins at row `origin` of the context.
    fn attend(
        &self,
        piece: &Piece,
        heads: &Heads,
        queries: &Matrix,
        memory: &Memory,
        origin: usize,
        mut out: ArrayViewMut2<f32>,
    ) {
        let shared = heads.columns(piece.kv_head);
        let keys = Keys::new(self, piece.segment, memory.context.keys.slice(s![origin.., shared.clone()]));
        let values = memory.context.values.slice(s![origin.., shared.clone()]);
        let values = exact(values.slice(s![keys.positions.clone(), ..]));
        let blocks: Vec<_> = query_blocks(piece.segment).zip(out.axis_chunks_iter_mut(Axis(0), QUERIES)).collect();
        blocks.into_par_iter().for_each(|(block, mut out)| {
            let own = s![block.rows.clone(), shared.clone()];
            let outs = out.axis_chunks_iter_mut(Axis(1), self.head_dim);
            for (head, mut out) in (piece.kv_head * self.group()..).zip(outs) {
                let queries = queries.slice(s![block.rows.clone(), heads.query_columns(head)]);
                let score = |(query, depth): (usize, usize)| {
                    self.scale * dot(row(queries, query), row(memory.drafts[depth].keys.slice(own), query))
                };
                let mut on_drafts = Matrix::from_shape_fn((block.rows.len(), memory.drafts.len()), score);
                let (seen, weights) = keys.weights(queries, block.position, &mut on_drafts);
                values.multiply(weights.view(), [seen.start, 0], Put::Scaled(1.0), out.view_mut());
                for ((query, depth), &weight) in on_drafts.indexed_iter() {
                    let out = out.row_mut(query).into_slice().expect("rows are contiguous");
                    add_scaled(out, weight, row(memory.drafts[depth].values.slice(own), query));
                }
            }
        });
    }

    /// Fills in one piece's gradients at its rotated queries, its rotated keys and its values.
    fn attend_backward(
        &self,
        piece: &Piece,
        heads: &Heads,
        [queries, keys, values]: [&Matrix; 3],
        at_result: &Matrix,
        [mut at_q, mut at_k, mut at_v]: [ArrayViewMut2<f32>; 3],
    ) {
        let own = s![piece.segment.rows.clone(), heads.columns(piece.kv_head)];
        let key_rows = exact(keys.slice(own));
        let keys = Keys::new(self, piece.segment, keys.slice(own));
        let values = exact(values.slice(own).t());
        for QueryBlock { rows, position } in query_blocks(piece.segment) {
            for member in 0..self.group() {
                let head = piece.kv_head * self.group() + member;
                let queries = queries.slice(s![rows.clone(), heads.query_columns(head)]);
                let at_result = at_result.slice(s![rows.clone(), heads.columns(head)]);
                let (seen, weights) = keys.weights(queries, position, &mut Matrix::zeros((rows.len(), 0)));
                exact(at_result).multiply(weights.t(), [0, 0], Put::Added, at_v.slice_mut(s![seen.clone(), ..]));

                let mut at_scores = Matrix::zeros(weights.dim());
                values.multiply(at_result, [0, seen.start], Put::Scaled(self.scale), at_scores.view_mut());
                softmax_backward(&mut at_scores, &weights);
                let at_q = at_q.slice_mut(s![position..position + rows.len(), heads.query_columns(member)]);
                key_rows.multiply(at_scores.view(), [seen.start, 0], Put::Scaled(1.0), at_q);
                exact(queries).multiply(at_scores.t(), [0, 0], Put::Added, at_k.slice_mut(s![seen, ..]));
            }
        }
    }
}

/// Turns the gradients at each row's `weights` into those at the scores that they came from.
fn softmax_backward(gradients: &mut Matrix, weights: &Matrix) {
    for (mut gradients, weights) in gradients.rows_mut().into_iter().zip(weights.rows()) {
        let mean = gradients.dot(&weights);
        gradients.zip_mut_with(&weights, |gradient, weight| *gradient = weight * (*gradient - mean));
    }
}

impl Core for Attention {
    fn forward(&self, pass: &Pass, parts: Vec<Matrix>, carry: &mut Carry) -> Result<Matrix, Error> {
        let [q, k, values] = unpack(parts);
        let (batch, draft_depth) = (pass.batch, carry.draft_depth);
        let heads = self.prepare(pass, draft_depth)?;
        let queries = heads.forward(Part::Queries, q);
        let keys = heads.forward(Part::Keys, k);
        let memory: &mut Memory = carry.state();
        memory.remember(KeysAndValues { keys, values }, batch.past(), draft_depth)?;

        let mut out = zeros((queries.nrows(), self.heads * self.head_dim));
        self.cut(&mut out, batch).into_par_iter().enumerate().for_each(|(index, out)| {
            let piece = self.piece(batch, index);
            let origin = batch.past() + piece.segment.rows.start - piece.segment.position;
            self.attend(&piece, &heads, &queries, memory, origin, out);
        });
        heads.gate(&queries, &mut out);
        Ok(out)
    }

    fn backward(
        &self,
        pass: &Pass,
        parts: Vec<Matrix>,
        result: &Matrix,
        mut at_result: Matrix,
    ) -> Result<Vec<Matrix>, Error> {
        let [q, k, values] = unpack(parts);
        let heads = self.prepare(pass, 0)?;
        let queries = heads.forward(Part::Queries, q.clone());
        let keys = heads.forward(Part::Keys, k.clone());
        let [mut at_q, mut at_k, mut at_v] = [&q, &k, &values].map(|part| Matrix::zeros(part.dim()));
        heads.gate_backward(&q, result, &at_result, &mut at_q);
        heads.gate(&q, &mut at_result);

        let pieces = [&mut at_q, &mut at_k, &mut at_v].map(|matrix| self.cut(matrix, pass.batch));
        <(_, _, _)>::from(pieces).into_par_iter().enumerate().for_each(|(index, gradients)| {
            let piece = self.piece(pass.batch, index);
            self.attend_backward(&piece, &heads, [&queries, &keys, &values], &at_result, gradients.into());
        });
        heads.backward(Part::Queries, &q, &mut at_q);
        heads.backward(Part::Keys, &k, &mut at_k);
        Ok(vec![at_q, at_k, at_v])
    }

    fn mixes_tokens(&self) -> bool {
        true
    }

    fn working_floats(&self, load: Load) -> usize {
        let context = 4 * self.kv_heads * self.head_dim;
        let each_thread = 2 * (QUERIES + 2 * self.head_dim);
        load.longest * (context + load.threads * each_thread)
    }

    /// Keys and values, in 16 bits.
    fn cache_bytes(&self, context: usize) -> usize {
        let tokens = context.min(self.window.unwrap_or(context));
        (4 * self.kv_heads * self.head_dim).saturating_mul(tokens)
    }

    fn constants(&self) -> Vec<f32> {
        let mut constants = vec![self.heads as f32, self.scale, self.window.unwrap_or(0) as f32];
        if let Some(rope) = &self.rope {
            constants.push(rope.amplitude);
            constants.extend(rope.frequencies.iter().flatten().map(|&frequency| frequency as f32));
        }
        constants
    }
}
