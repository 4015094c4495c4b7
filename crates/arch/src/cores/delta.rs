//! The gated delta net around its recurrence: convolution, norms and gates, forward and backward.

use std::ops::Range;

use ndarray::{ArrayView2, Axis, s};
use quantloom_kernels::elementwise::{
    add_product, rms_norm, rms_norm_backward, sigmoid, silu, silu_slope, swiglu, swiglu_backward,
};
use quantloom_kernels::matrix::{row, rows_mut, zeros};
use quantloom_kernels::{Matrix, kernels};
use rayon::prelude::*;

use super::recurrence::{self, Head};
use crate::builder::Builder;
use crate::core::{lost_carry, unpack};
use crate::tensor::{Form, Order};
use crate::{Batch, Branch, Carry, Core, Error, Load, Pass, Role, TensorId};

/// A gated delta net, over the parts qkv, z, a and b.
#[derive(Clone, Debug)]
pub struct Delta {
    /// Query and key heads.
    pub key_heads: usize,
    /// Value heads.
    pub value_heads: usize,
    /// The width of a key head.
    pub key_dim: usize,
    /// The width of a value head.
    pub value_dim: usize,
    /// How many tokens the convolution sees.
    pub taps: usize,
    /// The causal convolution over q, k and v.
    pub convolution: TensorId,
    /// The logarithm of each head's decay rate.
    pub a_log: TensorId,
    /// Each head's bias on the time step.
    pub dt_bias: TensorId,
    /// The per-head norm of the result.
    pub norm: TensorId,
}

impl Builder<'_> {
    pub fn delta_net(&mut self) -> Result<Branch, Error> {
        let config = self.config;
        let hidden = self.model.hidden;
        let key_heads = config.size("linear_num_key_heads")?;
        let value_heads = config.size("linear_num_value_heads")?;
        let key_dim = config.size("linear_key_head_dim")?;
        let value_dim = config.size("linear_value_head_dim")?;
        config.require(value_heads.is_multiple_of(key_heads), "linear_num_key_heads", "must divide the value heads")?;
        let keys = 2 * key_heads * key_dim;
        let values = value_heads * value_dim;
        let dealt = |first, width| Order::ValueHeads { first, width, key_heads, per_key: value_heads / key_heads };

        let inputs = [
            ("attn_qkv", "qkv", Role::SsmQkv, keys + values, dealt(keys, value_dim)),
            ("attn_gate", "z", Role::SsmGate, values, dealt(0, value_dim)),
            ("ssm_alpha", "a", Role::SsmRate, value_heads, dealt(0, 1)),
            ("ssm_beta", "b", Role::SsmRate, value_heads, dealt(0, 1)),
        ]
        .map(|(gguf, x, role, rows, order)| {
            let matrix = self.matrix(gguf, &format!("linear_attn.in_proj_{x}"), role, rows, hidden);
            matrix.gguf_rows = order;
            matrix.id
        });
        self.may_join("attn_qkv_gate", &inputs[..2]);
        self.may_join("ssm_beta_alpha", &[inputs[3], inputs[2]]);

        let taps = config.size("linear_conv_kernel_dim")?;
        let tensor = self.weight("ssm_conv1d", "linear_attn.conv1d", Role::Small, &[keys + values, taps, 1]);
        tensor.form = Form::Convolution;
        tensor.gguf_rows = dealt(keys, value_dim);
        let convolution = tensor.id;
        let tensor = self.tensor("ssm_a", "linear_attn.A_log", Role::Small, &[value_heads]);
        tensor.form = Form::LogDecay;
        tensor.gguf_columns = dealt(0, 1);
        tensor.keep_f32 = true;
        let a_log = tensor.id;
        let tensor = self.tensor("ssm_dt.bias", "linear_attn.dt_bias", Role::Small, &[value_heads]);
        tensor.gguf_columns = dealt(0, 1);
        let dt_bias = tensor.id;
        let norm = self.weight("ssm_norm", "linear_attn.norm", Role::Small, &[value_dim]).id;
        let output = self.matrix("ssm_out", "linear_attn.out_proj", Role::SsmOut, hidden, values);
        output.gguf_columns = dealt(0, value_dim);

        let delta = Delta { key_heads, value_heads, key_dim, value_dim, taps, convolution, a_log, dt_bias, norm };
        Ok(Branch::new(&inputs, delta, output.id))
    }
}

/// What a delta net keeps from one batch to the next.
#[derive(Default)]
struct Memory {
    /// The inputs that the convolution still needs, oldest first.
    convolution: Vec<f32>,
    /// Each value head's state.
    states: Vec<Vec<f32>>,
}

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
    epsilon: f32,
    a: &'a Matrix,
    b: &'a Matrix,
}

impl Net<'_> {
    /// The convolution's output before its activation. `past` holds the inputs from before the batch.
    fn convolve(&self, batch: &Batch, inputs: &Matrix, past: &[f32]) -> Matrix {
        let positions: Vec<usize> = batch.places().map(|(_, position)| position).collect();
        let width = inputs.ncols();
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
        let q = head / (value_heads / key_heads) * key_dim;
        let k = q + key_heads * key_dim;
        let v = 2 * key_heads * key_dim + head * value_dim;
        [q..q + key_dim, k..k + key_dim, v..v + value_dim]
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
                let at_out = at_out.slice(s![rows.clone(), index * value_dim..(index + 1) * value_dim]);
                (recurrence::backward(&head, at_out), head)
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

impl Delta {
    /// The channels of q, k and v together.
    fn channels(&self) -> usize {
        2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim
    }

    fn net<'n>(&'n self, pass: &Pass, a: &'n Matrix, b: &'n Matrix) -> Result<Net<'n>, Error> {
        let taps = (pass.read)(self.convolution)?;
        let taps = ArrayView2::from_shape((self.channels(), self.taps), &taps).expect("it was read whole");
        let width = self.key_dim;
        Ok(Net {
            settings: self,
            taps: taps.t().as_standard_layout().into_owned(),
            rates: (pass.read)(self.a_log)?.into_iter().map(f32::exp).collect(),
            dt_bias: (pass.read)(self.dt_bias)?,
            norm: (pass.read)(self.norm)?,
            unit_weights: [vec![1.0 / width as f32; width], vec![(width as f32).powf(-0.5); width]],
            epsilon: pass.epsilon,
            a,
            b,
        })
    }
}

impl Net<'_> {
    fn normalize_heads(&self, values: &mut [f32]) {
        for head in values.chunks_mut(self.settings.value_dim) {
            rms_norm(head, &self.norm, self.epsilon);
        }
    }

    /// Turns the gradients at the result into those at the recurrence's output, and `z` into those at it.
    fn gate_backward(&self, recurred: &Matrix, z: &mut Matrix, gradients: &mut Matrix) {
        let width = self.settings.value_dim;
        rows_mut(gradients).zip(rows_mut(z)).enumerate().for_each(|(token, (gradients, z))| {
            let mut normed = row(recurred, token).to_vec();
            self.normalize_heads(&mut normed);
            swiglu_backward(&mut normed, z, gradients);
            gradients.copy_from_slice(&normed);
            for (gradient, head) in gradients.chunks_mut(width).zip(row(recurred, token).chunks(width)) {
                rms_norm_backward(gradient, head, &self.norm, self.epsilon);
            }
        });
    }

    fn activate_and_normalize_backward(&self, convolved: &Matrix, gradients: &mut Matrix) {
        rows_mut(gradients).enumerate().for_each(|(token, gradients)| {
            let mut activated = row(convolved, token).to_vec();
            activate(&mut activated);
            for (columns, weights, epsilon) in self.unit_heads() {
                rms_norm_backward(&mut gradients[columns.clone()], &activated[columns], weights, epsilon);
            }
            activate_backward(gradients, row(convolved, token));
        });
    }

    /// Overwrites `out` with the gradients at the convolution's inputs.
    fn convolve_backward(&self, batch: &Batch, at_convolved: &Matrix, out: &mut Matrix) {
        let segments = batch.segments.iter();
        let ends: Vec<usize> = segments.flat_map(|segment| segment.rows.clone().map(|_| segment.rows.end)).collect();
        let taps = self.taps.nrows();
        rows_mut(out).enumerate().for_each(|(token, out)| {
            out.fill(0.0);
            for ahead in 0..taps.min(ends[token] - token) {
                add_product(out, row(&self.taps, taps - 1 - ahead), row(at_convolved, token + ahead));
            }
        });
    }
}

impl Core for Delta {
    fn forward(&self, pass: &Pass, parts: Vec<Matrix>, carry: &mut Carry) -> Result<Matrix, Error> {
        let [qkv, z, a, b] = &unpack(parts);
        let memory: &mut Memory = carry.state();
        if pass.batch.past() > 0 && memory.states.is_empty() {
            return Err(lost_carry());
        }
        let net = self.net(pass, a, b)?;
        let mixed = net.activate_and_normalize(net.convolve(pass.batch, qkv, &memory.convolution));
        let kept = self.taps - 1;
        memory.convolution.extend(qkv.slice(s![qkv.nrows().saturating_sub(kept).., ..]));
        memory.convolution.drain(..memory.convolution.len().saturating_sub(kept * qkv.ncols()));

        let mut out = net.recur(pass.batch, &mixed, &mut memory.states);
        rows_mut(&mut out).enumerate().for_each(|(token, out)| {
            net.normalize_heads(out);
            swiglu(out, row(z, token));
        });
        Ok(out)
    }

    fn backward(
        &self,
        pass: &Pass,
        parts: Vec<Matrix>,
        _: &Matrix,
        mut gradients: Matrix,
    ) -> Result<Vec<Matrix>, Error> {
        let [mut qkv, mut z, a, b] = unpack(parts);
        let net = self.net(pass, &a, &b)?;
        let convolved = net.convolve(pass.batch, &qkv, &[]);
        let mixed = net.activate_and_normalize(convolved.clone());
        let recurred = net.recur(pass.batch, &mixed, &mut Vec::new());

        net.gate_backward(&recurred, &mut z, &mut gradients);
        let [mut at_convolved, at_a, at_b] = net.recur_backward(pass.batch, &mixed, &gradients);
        net.activate_and_normalize_backward(&convolved, &mut at_convolved);
        net.convolve_backward(pass.batch, &at_convolved, &mut qkv);
        Ok(vec![qkv, z, at_a, at_b])
    }

    fn mixes_tokens(&self) -> bool {
        true
    }

    fn working_floats(&self, load: Load) -> usize {
        let values = self.value_heads * self.value_dim;
        let parts = load.rows * (self.channels() + values + 2 * self.value_heads);
        if load.backward {
            2 * parts + load.longest * (load.threads * 32 + 3 * self.value_heads) * self.key_dim
        } else {
            parts + values * self.key_dim
        }
    }

    /// The states in f32, and the convolution's inputs in 16 bits.
    fn cache_bytes(&self, _context: usize) -> usize {
        4 * self.value_heads * self.key_dim * self.value_dim + 2 * self.channels() * self.taps
    }

    fn activation_bytes(&self) -> usize {
        4
    }

    fn constants(&self) -> Vec<f32> {
        vec![self.key_heads as f32]
    }
}
