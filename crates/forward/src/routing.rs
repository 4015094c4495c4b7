//! Gates: which tokens take a branch, and with what weight.

use ndarray::{ArrayView2, Axis, CowArray, Ix2};
use quantloom_arch::{Gate, Scoring};
use rayon::prelude::*;

use crate::kernels::{add_scaled, sigmoid, softmax};
use crate::matrix::row;
use crate::{Error, Matrix, Runner};

/// The tokens of a batch that take one expert of a branch.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Route {
    /// The expert, or 0 where the branch is no stack.
    pub expert: usize,
    /// The batch's rows, rising.
    pub rows: Vec<usize>,
    /// The factor on the branch's output for each.
    pub weights: Vec<f32>,
}

impl Route {
    /// Every one of `rows` rows, at weight 1.
    pub fn all(rows: usize) -> Self {
        Self { expert: 0, rows: (0..rows).collect(), weights: vec![1.0; rows] }
    }

    /// The route's rows of a batch's matrix.
    pub fn gather<'a>(&self, matrix: ArrayView2<'a, f32>) -> CowArray<'a, f32, Ix2> {
        if self.rows.len() == matrix.nrows() {
            return matrix.into();
        }
        let mut values = Vec::with_capacity(self.rows.len() * matrix.ncols());
        self.rows.iter().for_each(|&index| values.extend_from_slice(row(matrix, index)));
        Matrix::from_shape_vec((self.rows.len(), matrix.ncols()), values).expect("one row each").into()
    }

    /// Adds `factor(weight)` times each row of `values` to the route's rows of a batch's matrix.
    pub fn scatter(&self, values: ArrayView2<f32>, factor: impl Fn(f32) -> f32 + Sync, out: &mut Matrix) {
        const ROWS: usize = 256;
        out.axis_chunks_iter_mut(Axis(0), ROWS).into_par_iter().enumerate().for_each(|(piece, mut out)| {
            let [first, end] = [piece, piece + 1].map(|piece| self.rows.partition_point(|&row| row < piece * ROWS));
            for index in first..end {
                let target = out.row_mut(self.rows[index] % ROWS).into_slice().expect("rows are contiguous");
                add_scaled(target, factor(self.weights[index]), row(values, index));
            }
        });
    }
}

/// Runs of routes with enough tokens to keep every thread busy, and few enough to hold their results at once.
pub(crate) fn waves(routes: &[Route], batch_rows: usize) -> impl Iterator<Item = &[Route]> {
    let (mut tokens, enough) = (0, (2 * batch_rows).min(512 * rayon::current_num_threads()));
    routes.split_inclusive(move |route| {
        tokens += route.rows.len();
        let full = tokens >= enough;
        tokens *= usize::from(!full);
        full
    })
}

impl Runner<'_> {
    /// The routes of a block's normed inputs through a gate, by rising expert. None is empty.
    ///
    /// # Errors
    /// If the gate's weights cannot be read.
    pub fn routes(&self, gate: &Gate, normed: ArrayView2<f32>) -> Result<Vec<Route>, Error> {
        Ok(self.routes_and_logits(gate, normed)?.0)
    }

    pub(crate) fn routes_and_logits(
        &self,
        gate: &Gate,
        normed: ArrayView2<f32>,
    ) -> Result<(Vec<Route>, Matrix), Error> {
        let all = || Route::all(normed.nrows());
        let Some(tensor) = gate.tensor() else { return Ok((vec![all()], Matrix::default((0, 0)))) };
        let logits = self.project(tensor, normed)?;
        let Gate::Routed(router) = gate else {
            return Ok((
                vec![Route { weights: logits.iter().map(|&logit| sigmoid(logit)).collect(), ..all() }],
                logits,
            ));
        };
        let experts = logits.ncols();
        let bias = router.bias.map_or_else(|| Ok(vec![0.0; experts]), |bias| self.weights.whole(bias))?;
        let choose = |token: usize| {
            let (logits, mut chosen) = (row(&logits, token), Vec::from_iter(0..experts));
            let score = |expert: usize| logits[expert] + bias[expert];
            chosen.select_nth_unstable_by(router.top_k - 1, |&a, &b| score(b).total_cmp(&score(a)).then(a.cmp(&b)));
            let mut weights: Vec<f32> = chosen[..router.top_k].iter().map(|&expert| logits[expert]).collect();
            match router.scoring {
                Scoring::Softmax => softmax(&mut weights),
                Scoring::Sigmoid | Scoring::NormalizedSigmoid => weights.iter_mut().for_each(|w| *w = sigmoid(*w)),
            }
            let total = if router.scoring == Scoring::NormalizedSigmoid { weights.iter().sum() } else { 1.0 };
            chosen.iter().zip(weights).map(|(&expert, weight)| (expert, weight / total)).collect::<Vec<_>>()
        };
        let choices: Vec<_> = (0..normed.nrows()).into_par_iter().map(choose).collect();
        let mut routes: Vec<Route> = (0..experts).map(|expert| Route { expert, ..Route::default() }).collect();
        for (token, chosen) in choices.into_iter().enumerate() {
            for (expert, weight) in chosen {
                routes[expert].rows.push(token);
                routes[expert].weights.push(weight);
            }
        }
        routes.retain(|route| !route.rows.is_empty());
        Ok((routes, logits))
    }
}

/// The gradient at a gate's logits, from that at each route's weights. The choice of experts has none.
pub(crate) fn gate_backward(gate: &Gate, logits: &Matrix, routes: &[Route], weight_gradients: &[Vec<f32>]) -> Matrix {
    let scoring = if let Gate::Routed(router) = gate { router.scoring } else { Scoring::Sigmoid };
    let entries = || {
        routes.iter().zip(weight_gradients).flat_map(|(route, gradients)| {
            (0..route.rows.len()).map(move |i| ([route.rows[i], route.expert], route.weights[i], gradients[i]))
        })
    };
    let mut shared = vec![0.0; logits.nrows()];
    if scoring != Scoring::Sigmoid {
        entries().for_each(|([token, _], weight, gradient)| shared[token] += weight * gradient);
    }
    let mut out = Matrix::zeros(logits.dim());
    for (at, weight, gradient) in entries() {
        let slope = if scoring == Scoring::Softmax { 1.0 } else { 1.0 - sigmoid(logits[at]) };
        out[at] = weight * slope * (gradient - shared[at[0]]);
    }
    out
}
