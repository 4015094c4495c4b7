//! The third sweep: runs the calibration tokens through the build while it is being written, so that each block is
//! rounded for the inputs that it will really get, and can undo some of what the blocks before it did.

use std::sync::Mutex;

use ndarray::{ArrayView2, Axis, aview1};
use rayon::prelude::*;

use crate::affine::{Compensator, OutputMetric};
use crate::arch::{Block, Branch, Model, TensorId, Weights};
use crate::calibrate::BATCH_ROWS;
use crate::corpus::WINDOW;
use crate::error::abridged;
use crate::forward::{self, Carry, Matrix, Precision, Route, Runner, Site, Tape};
use crate::imatrix::Hessian;
use crate::output::{Writer, rounding_error};
use crate::{Calibration, Result, Source, Tuning};

/// Weights rounded at once, where no output Hessian ties the rows together.
const BAND_WEIGHTS: usize = 4 << 20;

/// An upper estimate of what the sweep holds, apart from its tapes.
pub(crate) fn working_bytes(model: &Model, tokens: usize) -> u64 {
    let (threads, hidden) = (rayon::current_num_threads(), model.hidden);
    let floats = |branch: &Branch| {
        let (output, inner) = (&model[branch.output], model[branch.output].columns());
        let widest = branch.inputs.iter().map(|&input| model[input].outputs()).max().unwrap_or(0);
        let (at_once, share) =
            if output.experts() > 1 { (threads, (2.0 / model.sparsity()).min(1.0)) } else { (1, 1.0) };
        // Hessians with their factors, the weights with their corrections, and the outputs that wait to be summed.
        at_once
            * (5 * hidden.max(inner).pow(2)
                + 4 * hidden * widest.max(inner)
                + ((tokens * hidden) as f64 * share) as usize)
    };
    let unit = model.blocks.iter().flat_map(|block| &block.branches).map(floats).max().unwrap_or(0);
    let streams = 2 * tokens * hidden + 4 * hidden * hidden + 3 * BAND_WEIGHTS;
    4 * (unit + streams) as u64 + forward::working_bytes(model, tokens.min(BATCH_ROWS), WINDOW, false) / 2
}

/// Rounds and writes every quantized matrix of the trunk. `build` reads what `writer` writes, and already holds the
/// tensors that stay in float.
pub(crate) fn round_trunk(writer: &Writer, build: &Source, calibration: &Calibration, tuning: &Tuning) -> Result<()> {
    let (model, scratch) = (writer.source.model(), &writer.runtime.scratch);
    let (stream, repaired) = (Tape::new(calibration.tape_memory / 2, scratch), Mutex::default());
    let sweep = Sweep {
        writer,
        source: Runner::new(writer.source),
        build: Runner::new(build),
        calibration,
        tuning,
        stream,
        repaired,
    };
    let mut hessian = calibration.findings.embedding.clone();
    hessian.shrink(None, tuning.shrinkage);
    sweep.round(&[model.embedding], 0, &hessian, Correction::None, &[])?;
    for (index, batch) in calibration.batches.iter().enumerate() {
        sweep.stream.put((0, index), sweep.build.embed(&batch.tokens)?, Precision::Exact)?;
    }
    for (number, block) in model.blocks.iter().enumerate() {
        sweep.block(number, block, &Tape::new(calibration.tape_memory / 2, scratch))?;
    }
    if model.head != model.embedding {
        let inputs = sweep.inputs(model.blocks.len(), model.final_norm, &calibration.findings.head_norms)?;
        sweep.round(&[model.head], 0, &inputs.hessian, inputs.correction(), &[])?;
    }
    let mut repaired = sweep.repaired.into_inner().expect("no rounding panics");
    repaired.sort();
    if !repaired.is_empty() {
        writer.runtime.note(format!("ill-conditioned Hessians were damped further: {}", abridged(&repaired)));
    }
    Ok(())
}

struct Sweep<'a> {
    writer: &'a Writer<'a>,
    source: Runner<'a>,
    build: Runner<'a>,
    calibration: &'a Calibration,
    tuning: &'a Tuning,
    /// The build's residual stream, under `(0, batch)`.
    stream: Tape,
    repaired: Mutex<Vec<String>>,
}

/// A change to the weights before they are rounded.
#[derive(Clone, Copy)]
enum Correction<'a> {
    None,
    /// `W + W * drift`, where `drift` predicts the source's input minus the build's from the build's.
    Inputs(&'a Matrix),
    /// `W + change`.
    Outputs(&'a Matrix),
}

/// What the build feeds to a block's projections.
struct Inputs {
    /// One matrix per batch.
    normed: Vec<Matrix>,
    weights: Vec<f32>,
    /// Over all tokens.
    hessian: Hessian,
    drift: Option<Matrix>,
}

impl Inputs {
    fn correction(&self) -> Correction<'_> {
        self.drift.as_ref().map_or(Correction::None, Correction::Inputs)
    }
}

/// One expert of one branch, or a whole dense branch, and its route in each batch.
struct Unit<'a> {
    branch: &'a Branch,
    expert: usize,
    routes: Vec<(usize, Route)>,
}

impl Sweep<'_> {
    fn token_weights(&self, norms: &[f32]) -> Vec<f32> {
        let firsts = self
            .calibration
            .batches
            .iter()
            .flat_map(|batch| batch.segments.iter().map(|segment| batch.first + segment.rows.start));
        self.tuning.token_weights().of(norms, firsts)
    }

    /// The weights of a route's tokens. An expert's error reaches the stream times its route weight.
    fn route_weights(&self, token_weights: &[f32], batch: usize, route: &Route) -> Vec<f32> {
        let token_weights = &token_weights[self.calibration.batches[batch].span()];
        route.rows.iter().zip(&route.weights).map(|(&row, weight)| token_weights[row] * weight * weight).collect()
    }

    /// The regression that `hessian` gathered, times `strength`.
    fn regression(&self, hessian: &Hessian, columns: usize, strength: f32) -> Option<Matrix> {
        let ridge = self.tuning.damping + self.tuning.ridge * (columns as f64 / hessian.effective_inputs()) as f32;
        hessian.regression(ridge).map(|solution| solution * strength)
    }

    fn inputs(&self, number: usize, norm: TensorId, norms: &[f32]) -> Result<Inputs> {
        let (hidden, strength) = (self.source.model().hidden, self.tuning.input_correction);
        let mut inputs = Inputs {
            normed: Vec::new(),
            weights: self.token_weights(norms),
            hessian: Hessian::new(hidden),
            drift: None,
        };
        for (index, batch) in self.calibration.batches.iter().enumerate() {
            let normed = self.build.norm(norm, self.stream.get((0, index))?)?;
            let drift = (strength > 0.0)
                .then(|| self.source.norm(norm, self.calibration.states.get((number, index))?))
                .transpose()?;
            inputs.hessian.add(
                normed.view(),
                &inputs.weights[batch.span()],
                drift.map(|wanted| wanted - &normed).as_ref().map(ArrayView2::from),
            );
            inputs.normed.push(normed);
        }
        inputs.drift = self.regression(&inputs.hessian, hidden, strength);
        inputs.hessian.shrink(None, self.tuning.shrinkage);
        Ok(inputs)
    }

    /// Rounds and writes one expert of each of `tensors`, which share `hessian`. `metrics` has one entry per tensor,
    /// or none.
    fn round(
        &self,
        tensors: &[TensorId],
        expert: usize,
        hessian: &Hessian,
        correction: Correction,
        metrics: &[Option<OutputMetric>],
    ) -> Result<()> {
        let (Writer { source, plan, .. }, model) = (self.writer, self.source.model());
        let formats =
            tensors.iter().enumerate().filter_map(|(index, &id)| Some((index, &model[id], plan.format(&model[id])?)));
        let mut formats: Vec<_> = formats.collect();
        formats.sort_by_key(|(_, _, format)| format.group());
        for sharing in formats.chunk_by(|a, b| a.2.group() == b.2.group()) {
            let (_, first, format) = sharing[0];
            let compensator = Compensator::new(hessian.matrix().view(), format.group(), self.tuning.damping);
            let compensator = compensator.map_err(|error| rounding_error(source, first, &error))?;
            if compensator.repaired() {
                self.repaired.lock().expect("no rounding panics").push(format!("{} (expert {expert})", first.module()));
            }
            sharing.par_iter().try_for_each(|&(index, tensor, format)| {
                let (metric, all) = (metrics.get(index).and_then(Option::as_ref), tensor.expert_rows(expert));
                let band = if metric.is_some() {
                    all.len()
                } else {
                    (BAND_WEIGHTS / tensor.columns()).next_multiple_of(64).max(64)
                };
                for rows in all.clone().step_by(band).map(|start| start..all.end.min(start + band)) {
                    let values = source.rows(tensor.id, rows.clone())?;
                    let mut weights =
                        Matrix::from_shape_vec((rows.len(), tensor.columns()), values).expect("whole rows were read");
                    match correction {
                        Correction::None => {}
                        Correction::Inputs(drift) => weights += &weights.dot(drift),
                        Correction::Outputs(change) => {
                            weights += &change.slice(ndarray::s![rows.start - all.start..rows.end - all.start, ..])
                        }
                    }
                    let packed = compensator.round(weights.view(), format, plan.dtype, self.tuning.effort(), metric);
                    self.writer.write_packed(
                        tensor,
                        rows.start,
                        &packed.map_err(|error| rounding_error(source, tensor, &error))?,
                    )?;
                }
                Ok::<_, crate::Error>(())
            })?;
        }
        Ok(())
    }

    fn metrics(&self, tensors: &[TensorId]) -> Result<Vec<Option<OutputMetric>>> {
        tensors
            .iter()
            .map(|&tensor| self.calibration.findings.output_metric(tensor, self.tuning.output_damping))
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

    /// Runs `work` on each unit, a few at a time, and adds `factor` times its outputs to `sums` in the units' order.
    fn for_each_unit(
        units: &[Unit],
        factor: f32,
        sums: &mut [Matrix],
        work: impl Fn(&Unit) -> Result<Vec<Matrix>> + Sync,
    ) -> Result<()> {
        for wave in units.chunks(rayon::current_num_threads()) {
            let outputs: Vec<_> = wave.par_iter().map(&work).collect::<Result<_>>()?;
            for ((index, route), output) in
                wave.iter().zip(outputs).flat_map(|(unit, outputs)| unit.routes.iter().zip(outputs))
            {
                route.scatter(output.view(), |weight| factor * weight, &mut sums[*index]);
            }
        }
        Ok(())
    }

    /// `inner` keeps what the output projections read, between the two passes over the units.
    fn block(&self, number: usize, block: &Block, inner: &Tape) -> Result<()> {
        let (model, batches) = (self.source.model(), &self.calibration.batches);
        let [input_norms, output_norms] = &self.calibration.findings.token_norms[number];
        let inputs = self.inputs(number, block.norm, input_norms)?;
        let branches: Vec<Vec<Unit>> =
            block.branches.iter().map(|branch| self.units(branch, &inputs)).collect::<Result<_>>()?;
        // A norm after the branches makes the stream's error no linear function of their output.
        let correcting = self.tuning.output_correction > 0.0 && block.post_norm.is_none();
        let key = |unit: &Unit, index: usize| (unit.branch.output, unit.expert * batches.len() + index);

        // What the sum of the branches would have to add, beyond what it does, to bring the stream back to the source's.
        let missing = |index| {
            Ok((self.calibration.states.get((number + 1, index))? - self.stream.get((0, index))?)
                / model.residual_scale)
        };
        let mut missing: Vec<Matrix> = (0..batches.len()).filter(|_| correcting).map(missing).collect::<Result<_>>()?;
        for units in &branches {
            let metrics = self.metrics(&units[0].branch.inputs)?;
            Self::for_each_unit(units, -1.0, &mut missing, |unit| {
                self.round_inputs(unit, &inputs, &metrics)?;
                let mut outputs = Vec::new();
                for (index, route) in &unit.routes {
                    let normed = route.gather(inputs.normed[*index].view());
                    let values = self.build.inner(
                        unit.branch,
                        unit.expert,
                        &batches[*index],
                        normed.view(),
                        &mut Carry::default(),
                    )?;
                    let site = Site { tensor: unit.branch.output, expert: unit.expert };
                    outputs.extend(correcting.then(|| self.source.project(site, values.view())).transpose()?);
                    inner.put(key(unit, *index), values, Precision::Exact)?;
                }
                Ok(outputs)
            })?;
        }

        // Each unit on a token's way takes a share of what is missing there: the split with the least squared change.
        let mut squares: Vec<Vec<f32>> = batches.iter().map(|batch| vec![1e-12; batch.tokens.len()]).collect();
        for (index, route) in branches.iter().flatten().flat_map(|unit| &unit.routes) {
            route.rows.iter().zip(&route.weights).for_each(|(&row, weight)| squares[*index][row] += weight * weight);
        }
        let share = |index: usize, route: &Route| {
            let shares: Vec<f32> =
                route.rows.iter().zip(&route.weights).map(|(&row, weight)| weight / squares[index][row]).collect();
            missing.get(index).map(|missing| &route.gather(missing.view()) * &aview1(&shares).insert_axis(Axis(1)))
        };
        let (weights, mut sums) = (self.token_weights(output_norms), inputs.normed);
        sums.iter_mut().for_each(|sum| sum.fill(0.0));
        for units in &branches {
            let (output, metrics) = (units[0].branch.output, self.metrics(&[units[0].branch.output])?);
            Self::for_each_unit(units, 1.0, &mut sums, |unit| {
                let mut hessian = Hessian::new(model[output].columns());
                for (index, route) in &unit.routes {
                    let (values, targets) = (inner.get(key(unit, *index))?, share(*index, route));
                    hessian.add(
                        values.view(),
                        &self.route_weights(&weights, *index, route),
                        targets.as_ref().map(ArrayView2::from),
                    );
                }
                let change = self.regression(&hessian, model[output].columns(), self.tuning.output_correction);
                hessian.shrink(None, self.tuning.shrinkage);
                self.round(
                    &[output],
                    unit.expert,
                    &hessian,
                    change.as_ref().map_or(Correction::None, Correction::Outputs),
                    &metrics,
                )?;
                let project = |index| {
                    Ok(self
                        .build
                        .project(Site { tensor: output, expert: unit.expert }, inner.take(key(unit, index))?.view())?)
                };
                unit.routes.iter().map(|(index, _)| project(*index)).collect()
            })?;
        }
        for (index, sum) in sums.into_iter().enumerate() {
            self.stream.put(
                (0, index),
                self.build.add_to_stream(block, self.stream.take((0, index))?, sum)?,
                Precision::Exact,
            )?;
        }
        Ok(())
    }

    /// An expert has a Hessian of its own, over its tokens, shrunk toward the layer's. A dense branch uses the layer's.
    fn round_inputs(&self, unit: &Unit, inputs: &Inputs, metrics: &[Option<OutputMetric>]) -> Result<()> {
        let model = self.source.model();
        let own = (model[unit.branch.output].experts() > 1).then(|| {
            let mut hessian = Hessian::new(model.hidden);
            for (index, route) in &unit.routes {
                hessian.add(
                    route.gather(inputs.normed[*index].view()).view(),
                    &self.route_weights(&inputs.weights, *index, route),
                    None,
                );
            }
            hessian.shrink(Some(&inputs.hessian), self.tuning.shrinkage);
            hessian
        });
        self.round(
            &unit.branch.inputs,
            unit.expert,
            own.as_ref().unwrap_or(&inputs.hessian),
            inputs.correction(),
            metrics,
        )
    }
}
