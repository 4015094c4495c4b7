//! Gates: which tokens take a branch, and with what weight.

use ndarray::ArrayView2;
use quantloom_arch::{Gate, Router, Scoring};
use quantloom_kernels::elementwise::{sigmoid, softmax};
use quantloom_kernels::matrix::row;
use rayon::prelude::*;

use crate::{Error, Matrix, Route, Runner};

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
        let all = Route::all(normed.nrows());
        let Some(tensor) = gate.tensor() else { return Ok((vec![all], Matrix::default((0, 0)))) };
        let logits = self.project(tensor, normed)?;
        let routes = match gate {
            Gate::Routed(router) => self.route(router, &logits)?,
            _ => vec![Route { weights: logits.iter().map(|&logit| sigmoid(logit)).collect(), ..all }],
        };
        Ok((routes, logits))
    }

    fn route(&self, router: &Router, logits: &Matrix) -> Result<Vec<Route>, Error> {
        let experts = logits.ncols();
        let bias = match router.bias {
            Some(bias) => self.weights.whole(bias)?,
            None => vec![0.0; experts],
        };
        let tokens = (0..logits.nrows()).into_par_iter();
        let choices: Vec<_> = tokens.map(|token| choose(router, row(logits, token), &bias)).collect();
        let mut routes: Vec<Route> = (0..experts).map(|expert| Route { expert, ..Route::default() }).collect();
        for (token, chosen) in choices.into_iter().enumerate() {
            for (expert, weight) in chosen {
                routes[expert].rows.push(token);
                routes[expert].weights.push(weight);
            }
        }
        routes.retain(|route| !route.rows.is_empty());
        Ok(routes)
    }
}

/// One token's experts, each with its weight.
fn choose(router: &Router, logits: &[f32], bias: &[f32]) -> Vec<(usize, f32)> {
    let score = |expert: usize| logits[expert] + bias[expert];
    let mut chosen: Vec<usize> = (0..logits.len()).collect();
    chosen.select_nth_unstable_by(router.top_k - 1, |&a, &b| score(b).total_cmp(&score(a)).then(a.cmp(&b)));
    let mut weights: Vec<f32> = chosen[..router.top_k].iter().map(|&expert| logits[expert]).collect();
    match router.scoring {
        Scoring::Softmax => softmax(&mut weights),
        Scoring::Sigmoid | Scoring::NormalizedSigmoid => {
            weights.iter_mut().for_each(|weight| *weight = sigmoid(*weight))
        }
    }
    let total = if router.scoring == Scoring::NormalizedSigmoid { weights.iter().sum() } else { 1.0 };
    chosen.iter().zip(weights).map(|(&expert, weight)| (expert, weight / total)).collect()
}

/// The gradient at a gate's logits, from that at each route's weights. The choice of experts has none.
pub(crate) fn gate_backward(gate: &Gate, logits: &Matrix, routes: &[Route], weight_gradients: &[Vec<f32>]) -> Matrix {
    let scoring = if let Gate::Routed(router) = gate { router.scoring } else { Scoring::Sigmoid };
    // Where a token's weights add up to 1, what one gains the others lose.
    let mut shared = vec![0.0; logits.nrows()];
    if scoring != Scoring::Sigmoid {
        for (route, gradients) in routes.iter().zip(weight_gradients) {
            for ((token, weight), gradient) in route.weighted_rows().zip(gradients) {
                shared[token] += weight * gradient;
            }
        }
    }
    let mut out = Matrix::zeros(logits.dim());
    for (route, gradients) in routes.iter().zip(weight_gradients) {
        for ((token, weight), gradient) in route.weighted_rows().zip(gradients) {
            let at = [token, route.expert];
            let slope = if scoring == Scoring::Softmax { 1.0 } else { 1.0 - sigmoid(logits[at]) };
            out[at] = weight * slope * (gradient - shared[token]);
        }
    }
    out
}
