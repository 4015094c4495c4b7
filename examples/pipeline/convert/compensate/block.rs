//! Gathers one block's Hessians and corrections from the build and the source side by side, and has it rounded.

use rayon::prelude::*;

use super::inputs::Inputs;
use super::matrix::{Correction, MatrixRounding};
use super::stream::Streams;
use crate::Result;
use crate::affine::OutputMetric;
use crate::arch::{Block, Branch, Model, TensorId};
use crate::forward::{Carry, Matrix, Precision, Route, Runner, Site, Tape};
use crate::imatrix::{Hessian, StreamError, clip_rows, routed_weights};

/// One expert of one branch, or a whole dense branch.
struct Unit<'a> {
    branch: &'a Branch,
    expert: usize,
    /// Its route in each batch that has tokens for it, with that batch's index.
    routes: Vec<(usize, Route)>,
}

impl Unit<'_> {
    fn output(&self) -> Site {
        Site { tensor: self.branch.output, expert: self.expert }
    }

    fn route_in(&self, batch: usize) -> Option<&Route> {
        self.routes.iter().find(|(index, _)| *index == batch).map(|(_, route)| route)
    }
}

/// What a block's output projections are fitted to, batch by batch.
struct Outputs {
    weights: Vec<Vec<f32>>,
    /// Empty if the stream's error is left alone.
    stream_errors: Vec<StreamError>,
}

pub(super) struct BlockRounding<'a> {
    streams: &'a Streams<'a>,
    matrices: &'a MatrixRounding<'a>,
    /// Under `(expert, batch)`, what an output projection reads, until it is rounded.
    waiting: &'a Tape,
    inputs: Inputs,
}

impl<'a> BlockRounding<'a> {
    /// Rounds and writes the block, and returns for each batch the sum of its branches as they are now.
    pub fn run(
        streams: &'a Streams,
        matrices: &'a MatrixRounding,
        waiting: &'a Tape,
        number: usize,
        block: &Block,
    ) -> Result<Vec<Matrix>> {
        let norms = &streams.calibration.token_norms()[number];
        let inputs = Inputs::gather(streams, number, block.norm, &norms.inputs)?;
        let rounding = Self { streams, matrices, waiting, inputs };
        let branches: Vec<Vec<Unit>> =
            block.branches.iter().map(|branch| rounding.units(branch)).collect::<Result<_>>()?;
        let stream_errors = rounding.stream_errors(number, block, &branches)?;
        let outputs = Outputs { weights: streams.token_weights(&norms.outputs), stream_errors };

        let mut sums: Vec<Matrix> = rounding.inputs.normed.iter().map(|normed| Matrix::zeros(normed.dim())).collect();
        for (branch, units) in block.branches.iter().zip(&branches) {
            rounding.round_branch(branch, units, &outputs, &mut sums)?;
        }
        Ok(sums)
    }

    fn model(&self) -> &'a Model {
        self.streams.source.model()
    }

    /// Rounds a branch's gate, and routes every batch through it.
    fn units<'b>(&self, branch: &'b Branch) -> Result<Vec<Unit<'b>>> {
        let inputs = &self.inputs;
        self.matrices.round(branch.gate.tensor().as_slice(), 0, &inputs.hessian, inputs.correction(), &[])?;
        let experts = 0..self.model()[branch.output].experts();
        let mut units: Vec<Unit> = experts.map(|expert| Unit { branch, expert, routes: Vec::new() }).collect();
        for (index, normed) in inputs.normed.iter().enumerate() {
            for route in self.streams.build.routes(&branch.gate, normed.view())? {
                units[route.expert].routes.push((index, route));
            }
        }
        Ok(units)
    }

    fn stream_errors(&self, number: usize, block: &Block, branches: &[Vec<Unit>]) -> Result<Vec<StreamError>> {
        let tuning = self.streams.tuning;
        // A norm after the branches makes the stream no linear function of their output.
        if tuning.stream_correction == 0.0 || block.post_norm.is_some() {
            return Ok(Vec::new());
        }
        let strength = tuning.stream_correction / self.model().residual_scale;
        let of_batch = |index: usize| {
            let error = self.streams.source_states(number, index)? - self.streams.build_states(index)?;
            let routes = branches.iter().flatten().filter_map(|unit| unit.route_in(index));
            Ok(StreamError::new(error, routes.flat_map(Route::weighted_rows), strength, tuning.clip))
        };
        (0..self.streams.batches.len()).map(of_batch).collect()
    }

    /// A few experts are rounded at a time, and added to `sums` in their own order.
    fn round_branch(&self, branch: &Branch, units: &[Unit], outputs: &Outputs, sums: &mut [Matrix]) -> Result<()> {
        let input_metrics = self.metrics(&branch.inputs)?;
        let output_metrics = self.metrics(&[branch.output])?;
        for wave in units.chunks(rayon::current_num_threads()) {
            wave.par_iter().try_for_each(|unit| {
                self.round_inputs(unit, &input_metrics)?;
                self.round_output(unit, outputs, &output_metrics)
            })?;
            for unit in wave {
                sums.par_iter_mut().enumerate().try_for_each(|(index, sum)| self.add_output(unit, index, sum))?;
            }
        }
        Ok(())
    }

    fn metrics(&self, tensors: &[TensorId]) -> Result<Vec<Option<OutputMetric>>> {
        let Some(damping) = self.streams.tuning.output_damping else { return Ok(Vec::new()) };
        let metric = |&tensor: &TensorId| {
            let panels = self.streams.calibration.output_moments(self.model()[tensor].module())?;
            Ok(OutputMetric::new(&panels, damping).ok().filter(|_| !panels.is_empty()))
        };
        tensors.iter().map(metric).collect()
    }

    /// An expert has a Hessian of its own, over its tokens, shrunk toward the layer's. A dense branch uses the layer's.
    fn round_inputs(&self, unit: &Unit, metrics: &[Option<OutputMetric>]) -> Result<()> {
        let is_expert = self.model()[unit.branch.output].experts() > 1;
        let own = is_expert.then(|| self.expert_hessian(unit));
        let hessian = own.as_ref().unwrap_or(&self.inputs.hessian);
        self.matrices.round(&unit.branch.inputs, unit.expert, hessian, self.inputs.correction(), metrics)
    }

    fn expert_hessian(&self, unit: &Unit) -> Hessian {
        let mut hessian = Hessian::new(self.model().hidden);
        for (index, route) in &unit.routes {
            // Squared route weights would leave too few effective tokens for so many columns.
            let weights = routed_weights(&self.inputs.weights[*index], &route.rows, &route.weights, 1);
            hessian.add(route.gather(self.inputs.normed[*index].view()).view(), &weights, None);
        }
        hessian.shrink(Some(&self.inputs.hessian), self.streams.tuning.shrinkage / 2.0);
        hessian
    }

    /// Aims a unit's output projection at what the source's unit gives, plus its share of the stream's error.
    fn round_output(&self, unit: &Unit, outputs: &Outputs, metrics: &[Option<OutputMetric>]) -> Result<()> {
        let Streams { source, build, tuning, .. } = self.streams;
        let mut hessian = Hessian::new(self.model()[unit.branch.output].columns());
        for &(index, ref route) in &unit.routes {
            let inner = |runner: &Runner, normed: &[Matrix]| {
                let normed = route.gather(normed[index].view());
                runner.inner(
                    unit.branch,
                    unit.expert,
                    &self.streams.batches[index],
                    normed.view(),
                    &mut Carry::default(),
                )
            };
            let (values, wanted) =
                rayon::join(|| inner(build, &self.inputs.normed), || inner(source, &self.inputs.wanted));
            let values = values?;

            let mut targets = source.project_linearly(unit.output(), (wanted? - &values).view())?;
            clip_rows(&mut targets, tuning.clip);
            targets *= tuning.output_correction;
            if let Some(error) = outputs.stream_errors.get(index) {
                error.add_share(route.weighted_rows(), &mut targets);
            }
            // An expert's error reaches the stream times its route weight.
            let weights = routed_weights(&outputs.weights[index], &route.rows, &route.weights, 2);
            hessian.add(values.view(), &weights, Some(targets.view()));
            self.waiting.put((unit.expert, index), values, Precision::Exact)?;
        }
        let change = tuning.ridge().regression(&hessian, 1.0);
        hessian.shrink(None, tuning.shrinkage);
        let correction = change.as_ref().map_or(Correction::None, Correction::Outputs);
        self.matrices.round(&[unit.branch.output], unit.expert, &hessian, correction, metrics)
    }

    fn add_output(&self, unit: &Unit, index: usize, sum: &mut Matrix) -> Result<()> {
        let Some(route) = unit.route_in(index) else { return Ok(()) };
        let inner = self.waiting.take((unit.expert, index))?;
        let output = self.streams.build.project(unit.output(), inner.view())?;
        route.scatter(output.view(), |weight| weight, sum);
        Ok(())
    }
}
