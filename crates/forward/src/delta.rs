//! The gated delta net around its recurrence: convolution, norms and gates, forward and backward.

use std::ops::Range;

use ndarray::{ArrayView2, Axis, s};
use quantloom_arch::Delta;
use rayon::prelude::*;

use crate::kernels::{
    add_product, kernels, rms_norm, rms_norm_backward, sigmoid, silu, silu_slope, swiglu, swiglu_backward,
};
use crate::matrix::{row, rows_mut, zeros};
use crate::recurrence::{self, Head};
use crate::{Batch, Carry, Error, Matrix, Runner};

kernels! {
    fn activate(values: &mut [f32]) {
        for value in values {
            *value = silu(*value);
        }
    }

    fn activate_backward(gradients: &mut [f32], inputs: &[f32]) {
        for (gradient, &input) in gradients.iter_mut().zip(inputs) {
            *gradient *= silu_slope(input);
        }
    }
}

/// One layer's small weights, and the projections `a` and `b` of one batch.
struct Net<'a> {
    settings: &'a Delta,
    /// One row per tap; the last meets the current token.
    taps: Matrix,
    rates: Vec<f32>,
    dt_bias: Vec<f32>,
    norm: Vec<f32>,
    /// Dividing a head by its length is an RMS norm with these weights, for q and for k.
    unit_weights: [Vec<f32>; 2],
    a: &'a Matrix,
    b: &'a Matrix,
}

impl Net<'_> {
    /// The convolution's output before its activation. `past` holds the inputs from before the batch.
    fn convolve(&self, batch: &Batch, inputs: &Matrix, past: &[f32]) -> Matrix {
        let (positions, width) = (Vec::from_iter(batch.places().map(|(_, position)| position)), inputs.ncols());
        let mut out = zeros(inputs.dim());
        rows_mut(&mut out).enumerate().for_each(|(token, out)| {
            for back in 0..self.taps.nrows().min(positions[token] + 1) {
                let input = if back <= token {
                    row(inputs, token - back)
                } else {
                    &past[past.len() - (back - token) * width..]
                };
                add_product(out, row(&self.taps, self.taps.nrows() - 1 - back), input);
            }
        });
        out
    }

    /// Each head of q and then of k: its columns, its norm's weights, and that norm's epsilon.
    fn unit_heads(&self) -> impl Iterator<Item = (Range<usize>, &[f32], f32)> {
        let Delta { key_heads, key_dim, .. } = *self.settings;
        (0..2 * key_heads).map(move |h| {
            (h * key_dim..(h + 1) * key_dim, &self.unit_weights[h / key_heads][..], 1e-6 / key_dim as f32)
        })
    }

    fn activate_and_normalize(&self, mut convolved: Matrix) -> Matrix {
        rows_mut(&mut convolved).for_each(|values| {
            activate(values);
            self.unit_heads().for_each(|(columns, weights, epsilon)| rms_norm(&mut values[columns], weights, epsilon));
        });
        convolved
    }

    /// The columns of a value head's q, k and v.
    fn columns(&self, head: usize) -> [Range<usize>; 3] {
        let Delta { key_heads, value_heads, key_dim, value_dim, .. } = *self.settings;
        let (q, v) = (head / (value_heads / key_heads) * key_dim, 2 * key_heads * key_dim + head * value_dim);
        [q..q + key_dim, q + key_heads * key_dim..q + (key_heads + 1) * key_dim, v..v + value_dim]
    }

    fn head(&self, mixed: &Matrix, head: usize, rows: Range<usize>) -> Head {
        let [queries, keys, values] = self.columns(head).map(|columns| {
            let mut values = Vec::with_capacity(rows.len() * columns.len());
            rows.clone().for_each(|token| values.extend_from_slice(&row(mixed, token)[columns.clone()]));
            Matrix::from_shape_vec((rows.len(), columns.len()), values).expect("one row each")
        });
        let softplus = |x: f32| x.max(0.0) + (-x.abs()).exp().ln_1p();
        let decay = |token| (-self.rates[head] * softplus(self.a[[token, head]] + self.dt_bias[head])).exp();
        Head {
            queries,
            keys,
            values,
            decays: rows.clone().map(decay).collect(),
            betas: rows.map(|t| sigmoid(self.b[[t, head]])).collect(),
        }
    }

    /// Runs every head over every segment. `states` holds each head's state before the batch, and then after it.
    fn recur(&self, batch: &Batch, mixed: &Matrix, states: &mut Vec<Vec<f32>>) -> Matrix {
        let Delta { value_heads, value_dim, .. } = *self.settings;
        let mut out = zeros((mixed.nrows(), value_heads * value_dim));
        states.resize(value_heads, Vec::new());
        let heads = out.axis_chunks_iter_mut(Axis(1), value_dim).into_par_iter().zip(states).enumerate();
        heads.for_each(|(index, (mut out, state))| {
            for segment in &batch.segments {
                let head = self.head(mixed, index, segment.rows.clone());
                if segment.position == 0 {
                    *state = head.empty_state();
                }
                out.slice_mut(s![segment.rows.clone(), ..]).assign(&recurrence::forward(&head, state));
            }
        });
        out
    }

    /// The gradients at the normalised q, k and v, at `a` and at `b`.
    fn recur_backward(&self, batch: &Batch, mixed: &Matrix, at_out: &Matrix) -> [Matrix; 3] {
        let Delta { value_heads, value_dim, .. } = *self.settings;
        let [mut at_mixed, mut at_a, mut at_b] = [mixed, self.a, self.b].map(|matrix| Matrix::zeros(matrix.dim()));
        for rows in batch.segments.iter().map(|segment| &segment.rows) {
            let backward = |index: usize| {
                let head = self.head(mixed, index, rows.clone());
                (
                    recurrence::backward(
                        &head,
                        at_out.slice(s![rows.clone(), index * value_dim..(index + 1) * value_dim]),
                    ),
                    head,
                )
            };
            let results: Vec<_> = (0..value_heads).into_par_iter().map(backward).collect();
            for (index, (at, head)) in results.iter().enumerate() {
                for (columns, gradients) in self.columns(index).into_iter().zip([&at.queries, &at.keys, &at.values]) {
                    at_mixed.slice_mut(s![rows.clone(), columns]).scaled_add(1.0, gradients);
                }
                for (t, token) in rows.clone().enumerate() {
                    let step_slope = sigmoid(self.a[[token, index]] + self.dt_bias[index]);
                    at_a[[token, index]] = -at.decays[t] * head.decays[t] * self.rates[index] * step_slope;
                    at_b[[token, index]] = at.betas[t] * head.betas[t] * (1.0 - head.betas[t]);
                }
            }
        }
        [at_mixed, at_a, at_b]
    }
}

impl Runner<'_> {
    fn net<'n>(&self, settings: &'n Delta, a: &'n Matrix, b: &'n Matrix) -> Result<Net<'n>, Error> {
        let (convolution, width) = (&self.model()[settings.convolution], settings.key_dim);
        let taps = self.weights.whole(convolution.id)?;
        let taps =
            ArrayView2::from_shape((convolution.rows(), convolution.columns()), &taps).expect("it was read whole");
        Ok(Net {
            settings,
            taps: taps.t().as_standard_layout().into_owned(),
            rates: self.weights.whole(settings.a_log)?.into_iter().map(f32::exp).collect(),
            dt_bias: self.weights.whole(settings.dt_bias)?,
            norm: self.weights.whole(settings.norm)?,
            unit_weights: [vec![1.0 / width as f32; width], vec![(width as f32).powf(-0.5); width]],
            a,
            b,
        })
    }

    pub(crate) fn delta_net(
        &self,
        settings: &Delta,
        batch: &Batch,
        [qkv, z, a, b]: &[Matrix; 4],
        carry: &mut Carry,
    ) -> Result<Matrix, Error> {
        if batch.past() > 0 && carry.states.is_empty() {
            return Err(Error::lost_carry());
        }
        let (net, epsilon) = (self.net(settings, a, b)?, self.model().epsilon);
        let mixed = net.activate_and_normalize(net.convolve(batch, qkv, &carry.convolution));
        let kept = net.taps.nrows() - 1;
        carry.convolution.extend(qkv.slice(s![qkv.nrows().saturating_sub(kept).., ..]));
        carry.convolution.drain(..carry.convolution.len().saturating_sub(kept * qkv.ncols()));

        let mut out = net.recur(batch, &mixed, &mut carry.states);
        rows_mut(&mut out).enumerate().for_each(|(token, out)| {
            out.chunks_mut(settings.value_dim).for_each(|head| rms_norm(head, &net.norm, epsilon));
            swiglu(out, row(z, token));
        });
        Ok(out)
    }

    /// The gradients at qkv, z, a and b, given that at the result of [`delta_net`](Self::delta_net).
    pub(crate) fn delta_net_backward(
        &self,
        settings: &Delta,
        batch: &Batch,
        [qkv, mut z, a, b]: [Matrix; 4],
        mut gradients: Matrix,
    ) -> Result<[Matrix; 4], Error> {
        let (net, epsilon, width) = (self.net(settings, &a, &b)?, self.model().epsilon, settings.value_dim);
        let convolved = net.convolve(batch, &qkv, &[]);
        let mixed = net.activate_and_normalize(convolved.clone());
        let recurred = net.recur(batch, &mixed, &mut Vec::new());
        rows_mut(&mut gradients).zip(rows_mut(&mut z)).enumerate().for_each(|(token, (gradients, z))| {
            let mut normed = row(&recurred, token).to_vec();
            normed.chunks_mut(width).for_each(|head| rms_norm(head, &net.norm, epsilon));
            swiglu_backward(&mut normed, z, gradients);
            gradients.copy_from_slice(&normed);
            let heads = gradients.chunks_mut(width).zip(row(&recurred, token).chunks(width));
            heads.for_each(|(gradient, head)| rms_norm_backward(gradient, head, &net.norm, epsilon));
        });

        let [mut at_convolved, at_a, at_b] = net.recur_backward(batch, &mixed, &gradients);
        rows_mut(&mut at_convolved).enumerate().for_each(|(token, gradients)| {
            let mut activated = row(&convolved, token).to_vec();
            activate(&mut activated);
            net.unit_heads()
                .for_each(|(at, weights, e)| rms_norm_backward(&mut gradients[at.clone()], &activated[at], weights, e));
            activate_backward(gradients, row(&convolved, token));
        });
        let ends: Vec<usize> =
            batch.segments.iter().flat_map(|segment| segment.rows.clone().map(|_| segment.rows.end)).collect();
        let mut at_qkv = qkv;
        rows_mut(&mut at_qkv).enumerate().for_each(|(token, out)| {
            out.fill(0.0);
            for ahead in 0..net.taps.nrows().min(ends[token] - token) {
                add_product(out, row(&net.taps, net.taps.nrows() - 1 - ahead), row(&at_convolved, token + ahead));
            }
        });
        Ok([at_qkv, z, at_a, at_b])
    }
}
