//! The gradient of a block. It recomputes what the forward pass dropped.

use ndarray::{ArrayView2, Axis, aview1};
use quantloom_arch::{Block, Branch};
use quantloom_kernels::elementwise::dot;
use quantloom_kernels::matrix::row;
use rayon::prelude::*;

use crate::gates::gate_backward;
use crate::route::waves;
use crate::{Batch, Carry, Error, Matrix, Route, Runner, Site};

impl Runner<'_> {
    /// The gradient at a block's input `states`, given that at its output.
    ///
    /// # Errors
    /// If weights cannot be read, or the batch continues a sequence that was cut.
    pub fn block_backward(
        &self,
        block: &Block,
        batch: &Batch,
        states: &Matrix,
        gradients: Matrix,
    ) -> Result<Matrix, Error> {
        if batch.past() > 0 {
            return Err(Error::Unsupported("the backward pass needs each sequence whole within one batch".into()));
        }
        let quiet = self.observed_by(&());
        let normed = self.norm(block.norm, states.clone())?;
        let mut at_sum = &gradients * self.model().residual_scale;
        if let Some(weight) = block.post_norm {
            let sum = quiet.branches(block, batch, normed.view(), &mut Carry::default())?;
            at_sum = self.norm_backward(weight, &sum, at_sum)?;
        }
        self.observer.summed_gradients(batch, at_sum.view());

        let mut at_normed = Matrix::zeros(states.dim());
        for branch in &block.branches {
            let (routes, logits) = quiet.routes_and_logits(&branch.gate, normed.view())?;
            let mut at_weights = Vec::new();
            for wave in waves(&routes, states.nrows()) {
                let backward = |route| self.route_backward(branch, batch, route, normed.view(), at_sum.view());
                let results: Vec<_> = wave.par_iter().map(backward).collect::<Result<_, _>>()?;
                for (route, (at_inputs, at_route_weights)) in wave.iter().zip(results) {
                    route.scatter(at_inputs.view(), |_| 1.0, &mut at_normed);
                    at_weights.push(at_route_weights);
                }
            }
            if let Some(site) = branch.gate.tensor().map(Site::from) {
                let at_logits = gate_backward(&branch.gate, &logits, &routes, &at_weights);
                self.observer.gradients(site, batch, &Route::all(states.nrows()), 0, normed.view(), at_logits.view());
                self.project_backward(site, 0, at_logits.view(), &mut at_normed)?;
            }
        }
        Ok(gradients + self.norm_backward(block.norm, states, at_normed)?)
    }

    /// The gradients at one route's inputs and at its weights.
    fn route_backward(
        &self,
        branch: &Branch,
        batch: &Batch,
        route: &Route,
        normed: ArrayView2<f32>,
        at_sum: ArrayView2<f32>,
    ) -> Result<(Matrix, Vec<f32>), Error> {
        let site = |tensor| Site { tensor, expert: route.expert };
        let inputs = route.gather(normed);
        let at_output = route.gather(at_sum);
        let parts = self.observed_by(&()).parts(branch, route.expert, inputs.view())?;
        let inner = self.in_core(batch, |pass| branch.core.forward(pass, parts.clone(), &mut Carry::default()))?;

        let mut at_inner = Matrix::zeros(inner.dim());
        self.project_backward(site(branch.output), 0, at_output.view(), &mut at_inner)?;
        let at_weights = (0..inner.nrows()).map(|token| dot(row(&at_inner, token), row(&inner, token))).collect();
        let weights = aview1(&route.weights).insert_axis(Axis(1));
        at_inner *= &weights;
        self.observer.gradients(
            site(branch.output),
            batch,
            route,
            0,
            inner.view(),
            (at_output.into_owned() * weights).view(),
        );

        let at_parts = self.in_core(batch, |pass| branch.core.backward(pass, parts, &inner, at_inner))?;
        let mut at_inputs = Matrix::zeros(inputs.dim());
        for (&tensor, at_part) in branch.inputs.iter().zip(&at_parts) {
            let observe = || self.observer.gradients(site(tensor), batch, route, 0, inputs.view(), at_part.view());
            let project = || self.project_backward(site(tensor), 0, at_part.view(), &mut at_inputs);
            rayon::join(observe, project).1?;
        }
        Ok((at_inputs, at_weights))
    }
}
