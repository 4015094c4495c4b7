//! The gradient of a block. It recomputes what the forward pass dropped.

use ndarray::{ArrayView2, Axis, aview1};
use quantloom_arch::{Block, Branch, Core, TensorId};
use rayon::prelude::*;

use crate::kernels::{dot, rms_norm_backward, swiglu_backward};
use crate::matrix::{row, rows_mut};
use crate::routing::{gate_backward, waves};
use crate::runner::unpack;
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
        let (quiet, normed) = (self.observed_by(&()), self.norm(block.norm, states.clone())?);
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
        let (inputs, at_output) = (route.gather(normed), route.gather(at_sum));
        let parts = self.observed_by(&()).parts(branch, route.expert, inputs.view())?;
        let inner = self.core(&branch.core, batch, parts.clone(), &mut Carry::default())?;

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

        let at_parts: Vec<Matrix> = match &branch.core {
            Core::Attention(attention) => {
                self.attend_backward(attention, batch, unpack(parts), &inner, at_inner)?.into()
            }
            Core::Delta(delta) => self.delta_net_backward(delta, batch, unpack(parts), at_inner)?.into(),
            Core::Swiglu => {
                let [mut gate, mut up] = unpack(parts);
                let pairs = rows_mut(&mut up).zip(rows_mut(&mut gate)).enumerate();
                pairs.for_each(|(token, (up, gate))| swiglu_backward(up, gate, row(&at_inner, token)));
                vec![gate, up]
            }
        };
        let mut at_inputs = Matrix::zeros(inputs.dim());
        for (&tensor, at_part) in branch.inputs.iter().zip(&at_parts) {
            let observe = || self.observer.gradients(site(tensor), batch, route, 0, inputs.view(), at_part.view());
            rayon::join(observe, || self.project_backward(site(tensor), 0, at_part.view(), &mut at_inputs)).1?;
        }
        Ok((at_inputs, at_weights))
    }

    /// The gradient at a norm's input `states`, given that at its output.
    pub(crate) fn norm_backward(
        &self,
        weight: TensorId,
        states: &Matrix,
        mut gradients: Matrix,
    ) -> Result<Matrix, Error> {
        let (weight, epsilon) = (self.weights.whole(weight)?, self.model().epsilon);
        rows_mut(&mut gradients)
            .enumerate()
            .for_each(|(token, g)| rms_norm_backward(g, row(states, token), &weight, epsilon));
        Ok(gradients)
    }
}
