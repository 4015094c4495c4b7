//! Gathers one block's Hessians and corrections from the build and the source side by side, and has it rounded.

use ndarray::{ArrayView2, Axis, aview1};
use rayon::prelude::*;

use super::matrix::Correction;
use super::{BUILD, SOURCE, Sweep};
use crate::Result;
use crate::affine::OutputMetric;
use crate::arch::{Block, Branch, TensorId};
use crate::forward::{Carry, Matrix, Precision, Route, Runner, Site};
use crate::imatrix::{Hessian, clip_rows, token_weights};

/// What the build feeds to a block's projections.
pub(super) struct Inputs {
    /// One matrix per batch.
    normed: Vec<Matrix>,
    /// What the source feeds to them.
    wanted: Vec<Matrix>,
    weights: Vec<Vec<f32>>,
    /// Over all tokens.
    pub hessian: Hessian,
    drift: Option<Matrix>,
}

impl Inputs {
    pub fn correction(&self) -> Correction<'_> {
        self.drift.as_ref().map_or(Correction::None, Correction::Inputs)
    }
}

/// One expert of one branch, or a whole dense branch, and its route in each batch.
struct Unit<'a> {
    branch: &'a Branch,
    expert: usize,
    routes: Vec<(usize, Route)>,
}

impl Unit<'_> {
    fn output(&self) -> Site {
        Site { tensor: self.branch.output, expert: self.expert }
    }
}

/// What a block's output projections are fitted to, batch by batch.
struct Outputs {
    weights: Vec<Vec<f32>>,
    /// What a unit should add to the stream, per unit of route weight.
    owed: Vec<Matrix>,
}

impl Sweep<'_> {
    /// The source's input to a block.
    fn source_states(&self, number: usize, batch: usize) -> Result<Matrix> {
        let saved = batch < self.calibration.sweeps.batches.len();
        Ok(if saved { self.calibration.sweeps.states.get((number, batch)) } else { self.stream.get((SOURCE, batch)) }?)
    }

    /// Each batch's token weights.
    fn token_weights(&self, norms: &[f32]) -> Vec<Vec<f32>> {
        let (text, lone) = self.batches.split_at(self.calibration.sweeps.batches.len());
        let weights = token_weights(norms, self.tuning.token_power);
        let lone = lone.iter().map(|batch| vec![self.tuning.first_token_weight; batch.tokens.len()]);
        text.iter().map(|batch| weights[batch.span()].to_vec()).chain(lone).collect()
    }

    /// The regression that `hessian` gathered, times `strength`, unless so few tokens would leave next to nothing of it.
    fn regression(&self, hessian: &Hessian, columns: usize, strength: f32) -> Option<Matrix> {
        let scarcity = Some(columns as f64 / hessian.effective_inputs()).filter(|&scarcity| scarcity < 8.0)?;
        let ridge = self.tuning.damping + self.tuning.ridge * scarcity as f32;
        hessian.regression(ridge).map(|solution| solution * strength)
    }

    pub(super) fn inputs(&self, number: usize, norm: TensorId, norms: &[f32]) -> Result<Inputs> {
        let (hidden, strength) = (self.source.model().hidden, self.tuning.input_correction);
        let mut inputs = Inputs {
            normed: Vec::new(),
            wanted: Vec::new(),
            weights: self.token_weights(norms),
            hessian: Hessian::new(hidden),
            drift: None,
        };
        for (index, weights) in inputs.weights.iter().enumerate() {
            let normed = self.build.norm(norm, self.stream.get((BUILD, index))?)?;
            let wanted = self.source.norm(norm, self.source_states(number, index)?)?;
            let drift = (strength > 0.0).then(|| &wanted - &normed);
            inputs.hessian.add(normed.view(), weights, drift.as_ref().map(ArrayView2::from));
            inputs.normed.push(normed);
            inputs.wanted.push(wanted);
        }
        inputs.drift = self.regression(&inputs.hessian, hidden, strength);
        inputs.hessian.shrink(None, self.tuning.shrinkage);
        Ok(inputs)
    }

    fn metrics(&self, tensors: &[TensorId]) -> Result<Vec<Option<OutputMetric>>> {
        tensors
            .iter()
            .map(|&tensor| self.calibration.sweeps.output_metric(tensor, self.tuning.output_damping))
            .collect()
    }

    /// Rounds a branch's gate, and routes every batch through it.
    fn units<'b>(&self, branch: &'b Branch, inputs: &Inputs) -> Result<Vec<Unit<'b>>> {
        self.round(branch.gate.tensor().as_slice(), 0, &inputs.hessian, inputs.correction(), &[])?;
        let experts = 0..self.source.model()[branch.output].experts();
        let mut units: Vec<Unit> = experts.map(|expert| Unit { branch, expert, routes: Vec::new() }).collect();
        for (index, normed) in inputs.normed.iter().enumerate() {
            for route in self.build.routes(&branch.gate, normed.view())? {
                units[route.expert].routes.push((index, route));
            }
        }
        Ok(units)
    }

    pub(super) fn block(&self, number: usize, block: &Block) -> Result<()> {
        let [input_norms, output_norms] = &self.calibration.sweeps.gathered.findings.token_norms[number];
        let inputs = self.inputs(number, block.norm, input_norms)?;
        let branches: Vec<Vec<Unit>> =
            block.branches.iter().map(|branch| self.units(branch, &inputs)).collect::<Result<_>>()?;
        let outputs = Outputs { weights: self.token_weights(output_norms), owed: self.owed(number, block, &branches)? };
        let mut sums: Vec<Matrix> = inputs.normed.iter().map(|normed| Matrix::zeros(normed.dim())).collect();
        for units in &branches {
            let branch = units[0].branch;
            let (before, after) = (self.metrics(&branch.inputs)?, self.metrics(&[branch.output])?);
            // A few experts at a time, added in their own order.
            for wave in units.chunks(rayon::current_num_threads()) {
                wave.par_iter().try_for_each(|unit| {
                    self.round_inputs(unit, &inputs, &before)?;
                    self.round_output(unit, &inputs, &outputs, &after)
                })?;
                for unit in wave {
                    let routes = sums.iter_mut().enumerate().filter_map(|(index, sum)| {
                        Some((index, sum, &unit.routes.iter().find(|(batch, _)| *batch == index)?.1))
                    });
                    routes.par_bridge().try_for_each(|(index, sum, route)| {
                        let output =
                            self.build.project(unit.output(), self.inner.take((unit.expert, index))?.view())?;
                        route.scatter(output.view(), |weight| weight, sum);
                        Ok::<_, crate::Error>(())
                    })?;
                }
            }
        }
        for (index, (sum, batch)) in sums.into_iter().zip(&self.batches).enumerate() {
            let states = self.build.add_to_stream(block, self.stream.take((BUILD, index))?, sum)?;
            self.stream.put((BUILD, index), states, Precision::Exact)?;
            if index >= self.calibration.sweeps.batches.len() {
                let states =
                    self.source.block(block, batch, self.stream.take((SOURCE, index))?, &mut Carry::default())?;
                self.stream.put((SOURCE, index), states, Precision::Exact)?;
            }
        }
        Ok(())
    }

    /// Each unit on a token's way takes a share of the stream's error: the split with the least squared change.
    fn owed(&self, number: usize, block: &Block, branches: &[Vec<Unit>]) -> Result<Vec<Matrix>> {
        // A norm after the branches makes the stream no linear function of their output.
        if self.tuning.stream_correction == 0.0 || block.post_norm.is_some() {
            return Ok(Vec::new());
        }
        let mut squares: Vec<Vec<f32>> = self.batches.iter().map(|batch| vec![1e-12; batch.tokens.len()]).collect();
        for (index, route) in branches.iter().flatten().flat_map(|unit| &unit.routes) {
            route.rows.iter().zip(&route.weights).for_each(|(&row, weight)| squares[*index][row] += weight * weight);
        }
        let strength = self.tuning.stream_correction / self.source.model().residual_scale;
        let owed = |(index, squares): (usize, &Vec<f32>)| {
            let mut error = self.source_states(number, index)? - self.stream.get((BUILD, index))?;
            clip_rows(&mut error, self.tuning.clip);
            Ok(error * (strength / &aview1(squares)).insert_axis(Axis(1)))
        };
        squares.iter().enumerate().map(owed).collect()
    }

    /// An expert has a Hessian of its own, over its tokens, shrunk toward the layer's. A dense branch uses the layer's.
    fn round_inputs(&self, unit: &Unit, inputs: &Inputs, metrics: &[Option<OutputMetric>]) -> Result<()> {
        let model = self.source.model();
        let own = (model[unit.branch.output].experts() > 1).then(|| {
            let mut hessian = Hessian::new(model.hidden);
            for (index, route) in &unit.routes {
                // Squared route weights would leave too few effective tokens for so many columns.
                let weights = route_weights(&inputs.weights[*index], route, 1);
                hessian.add(route.gather(inputs.normed[*index].view()).view(), &weights, None);
            }
            hessian.shrink(Some(&inputs.hessian), self.tuning.shrinkage / 2.0);
            hessian
        });
        let hessian = own.as_ref().unwrap_or(&inputs.hessian);
        self.round(&unit.branch.inputs, unit.expert, hessian, inputs.correction(), metrics)
    }

    /// Aims a unit's output projection at what the source's unit gives, plus its share of the stream's error.
    fn round_output(
        &self,
        unit: &Unit,
        inputs: &Inputs,
        outputs: &Outputs,
        metrics: &[Option<OutputMetric>],
    ) -> Result<()> {
        let columns = self.source.model()[unit.branch.output].columns();
        let mut hessian = Hessian::new(columns);
        for (index, route) in &unit.routes {
            let inner = |runner: &Runner, normed: &Matrix| {
                let (batch, normed) = (&self.batches[*index], route.gather(normed.view()));
                runner.inner(unit.branch, unit.expert, batch, normed.view(), &mut Carry::default())
            };
            let (values, wanted) = rayon::join(
                || inner(&self.build, &inputs.normed[*index]),
                || inner(&self.source, &inputs.wanted[*index]),
            );
            let values = values?;
            let mut targets = self.source.project_linearly(unit.output(), (wanted? - &values).view())?;
            clip_rows(&mut targets, self.tuning.clip);
            targets *= self.tuning.output_correction;
            if let Some(owed) = outputs.owed.get(*index) {
                for ((mut target, &row), &weight) in targets.rows_mut().into_iter().zip(&route.rows).zip(&route.weights)
                {
                    target.scaled_add(weight, &owed.row(row));
                }
            }
            hessian.add(values.view(), &route_weights(&outputs.weights[*index], route, 2), Some(targets.view()));
            self.inner.put((unit.expert, *index), values, Precision::Exact)?;
        }
        let change = self.regression(&hessian, columns, 1.0);
        hessian.shrink(None, self.tuning.shrinkage);
        let correction = change.as_ref().map_or(Correction::None, Correction::Outputs);
        self.round(&[unit.branch.output], unit.expert, &hessian, correction, metrics)
    }
}

/// The weights of a route's tokens. An expert's error reaches the stream times its route weight.
fn route_weights(token_weights: &[f32], route: &Route, power: i32) -> Vec<f32> {
    route.rows.iter().zip(&route.weights).map(|(&row, weight)| token_weights[row] * weight.powi(power)).collect()
}
