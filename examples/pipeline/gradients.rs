//! The backward sweep of calibration: what errors cost, and which tokens and directions matter.

use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;

use ndarray::ArrayView2;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::affine::OutputMetric;
use crate::arch::{Block, Core, Model, Tensor, TensorId, Weights};
use crate::forward::{Batch, Matrix, Observer, Precision, Route, Runner, Site};
use crate::imatrix::{Hessian, PanelHessian, Sensitivity, row_squares, token_weights};
use crate::probe::compensated_shares;
use crate::sweeps::Sweeps;
use crate::{Result, Runtime, Source, Statistics};

const LABEL_SEED: u64 = 0x5eed;
/// Enough tokens per column to tell how much a tensor gains from compensation.
const PROBE_TOKENS: f64 = 8.0;
// What the sweep finds depends on no `Tuning`, so that one calibration serves them all. It uses these in its place.
const TOKEN_POWER: f32 = 0.5;
const PROBE_OUTPUT_DAMPING: f32 = 0.2;

/// What compensated rounding needs from the backward sweep, beside the panels.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Findings {
    /// For each block, each token's squared gradient norm at the input projections and at the sum of the branches.
    pub token_norms: Vec<[Vec<f32>; 2]>,
    /// The same at the logits.
    pub head_norms: Vec<f32>,
    /// The Hessian of the embedding's columns: over its lookups and, if it is tied, its use as the head.
    pub embedding: Option<Hessian>,
    panel_counts: HashMap<TensorId, usize>,
    /// Of the head and the embedding, until the gradients have come all the way back.
    unfinished: BTreeMap<TensorId, Mutex<Sensitivity>>,
}

/// The projections whose output errors interact. Those in front of a SwiGLU hardly do: its gating decorrelates them.
fn with_panels(block: &Block) -> impl Iterator<Item = TensorId> {
    let mixers = block.branches.iter().filter(|branch| !matches!(branch.core, Core::Swiglu));
    mixers.flat_map(|branch| branch.inputs.iter().copied()).chain(block.branches.iter().map(|branch| branch.output))
}

fn panel_bytes(model: &Model, block: &Block) -> u64 {
    with_panels(block).map(|tensor| PanelHessian::bytes(model[tensor].outputs())).sum()
}

/// What the sweep leaves on its tape.
pub(crate) fn kept_bytes(model: &Model) -> u64 {
    model.blocks.iter().map(|block| panel_bytes(model, block)).sum()
}

/// What the sweep holds beside the backward pass itself.
pub(crate) fn working_bytes(model: &Model) -> u64 {
    let probes = |block: &Block| {
        block.branches.iter().map(|b| 20 * (model.hidden.pow(2) + model[b.output].columns().pow(2)) as u64).sum::<u64>()
    };
    model.blocks.iter().map(|block| 3 * panel_bytes(model, block) + probes(block)).max().unwrap_or(0)
}

fn locked<T>(mutex: &Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().expect("no observer panics")
}

/// Each token's row, squared gradient norm and squared route weight.
type Norms = Vec<(usize, f32, f32)>;

/// Watches the gradients of one block, or of the head.
#[derive(Default)]
struct Watcher {
    tokens: usize,
    sensitivities: BTreeMap<TensorId, Mutex<Sensitivity>>,
    /// The projections that read the block's input.
    readers: Vec<TensorId>,
    /// Kept apart by site and summed at the end, so that the order of the calls does not matter.
    input_norms: Mutex<BTreeMap<Site, Norms>>,
    output_norms: Mutex<Vec<f32>>,
    panels: BTreeMap<TensorId, Mutex<PanelHessian>>,
    summed_panels: Option<Mutex<PanelHessian>>,
    /// A sample of the input Hessians, to measure what compensation gains.
    probes: BTreeMap<Site, Mutex<Hessian>>,
}

impl Watcher {
    fn new<'a>(tensors: impl Iterator<Item = &'a Tensor>, readers: Vec<TensorId>, tokens: usize) -> Self {
        let sensitivities =
            tensors.map(|t| (t.id, Sensitivity::new(t.experts(), t.outputs(), t.columns()).into())).collect();
        Self { tokens, sensitivities, readers, ..Self::default() }
    }

    fn of_block(model: &Model, block: &Block, statistics: &Statistics, tokens: usize) -> Result<Self> {
        let readers: Vec<TensorId> = block.branches.iter().flat_map(|branch| branch.inputs.clone()).collect();
        let others = block.branches.iter().flat_map(|branch| branch.gate.tensor().into_iter().chain([branch.output]));
        let mut watcher = Self::new(others.chain(readers.clone()).map(|id| &model[id]), readers, tokens);
        let panels = with_panels(block).filter(|tensor| watcher.readers.contains(tensor));
        watcher.panels = panels.map(|tensor| (tensor, PanelHessian::new(model[tensor].outputs()).into())).collect();
        watcher.summed_panels = Some(PanelHessian::new(model.hidden).into());
        for branch in &block.branches {
            let counts = statistics
                .importance(&model[branch.output])?
                .map(|importance| importance.counts().to_vec())
                .unwrap_or_default();
            let mut experts: Vec<usize> = (0..counts.len()).collect();
            experts.sort_by(|&a, &b| counts[b].total_cmp(&counts[a]));
            // Well used, but not the most: that one often holds the attention sink.
            let expert = experts.get(experts.len() / 4).copied().unwrap_or(0);
            let probes = [branch.inputs[0], branch.output]
                .map(|tensor| (Site { tensor, expert }, Hessian::new(model[tensor].columns()).into()));
            watcher.probes.extend(probes);
        }
        Ok(watcher)
    }

    /// Each token's squared gradient norm at the readers, per unit of route weight.
    fn input_norms(&self) -> Vec<f32> {
        let mut sums = vec![(0.0, 0.0); self.tokens];
        for &(row, norm, weight) in locked(&self.input_norms).values().flatten() {
            sums[row] = (sums[row].0 + norm, sums[row].1 + weight);
        }
        sums.into_iter().map(|(norm, weight)| norm / weight.max(1e-12)).collect()
    }
}

impl Observer for Watcher {
    fn gradients(
        &self,
        site: Site,
        batch: &Batch,
        route: &Route,
        first_row: usize,
        inputs: ArrayView2<f32>,
        gradients: ArrayView2<f32>,
    ) {
        let norms =
            locked(&self.sensitivities[&site.tensor]).add(site.expert, first_row, inputs, gradients, self.tokens);
        if let Some(panels) = self.panels.get(&site.tensor) {
            locked(panels).add(gradients);
        }
        if let Some(mut probe) = self.probes.get(&site).map(locked)
            && probe.effective_inputs() < PROBE_TOKENS * inputs.ncols() as f64
        {
            probe.add(inputs, &norms.iter().map(|norm| norm.powf(TOKEN_POWER)).collect::<Vec<_>>(), None);
        }
        if self.readers.contains(&site.tensor) {
            let mut all = locked(&self.input_norms);
            let kept = all.entry(site).or_default();
            if first_row == 0 {
                kept.extend(
                    route
                        .rows
                        .iter()
                        .zip(&route.weights)
                        .map(|(row, weight)| (batch.first + row, 0.0, weight * weight)),
                );
            }
            kept.iter_mut().rev().zip(norms.iter().rev()).for_each(|(kept, norm)| kept.1 += norm);
        }
    }

    fn summed_gradients(&self, _: &Batch, gradients: ArrayView2<f32>) {
        locked(&self.output_norms).extend(row_squares(gradients));
        self.summed_panels.iter().for_each(|panels| locked(panels).add(gradients));
    }
}

/// The steps that run the gradient of sampled labels back through the saved states.
impl Sweeps {
    pub fn output_metric(&self, tensor: TensorId, damping: Option<f32>) -> Result<Option<OutputMetric>> {
        let (Some(&count), Some(damping)) = (self.gathered.findings.panel_counts.get(&tensor), damping) else {
            return Ok(None);
        };
        let panels: Vec<Matrix> = (0..count).map(|panel| self.panels.get((tensor, panel))).collect::<Result<_, _>>()?;
        Ok(OutputMetric::new(&panels, damping).ok())
    }

    pub fn head_backward(&mut self, source: &Source, runtime: &Runtime) -> Result<()> {
        let model = source.model();
        let head =
            Watcher::new([&model[model.head], &model[model.embedding]].into_iter(), vec![model.head], self.tokens());
        self.each_batch(runtime, |index, batch| {
            let last = self.states.get((model.blocks.len(), index))?;
            let gradients =
                Runner::new(source).approximate().observed_by(&head).head_backward(batch, &last, LABEL_SEED)?.1;
            Ok(self.flow.put((0, index), gradients, Precision::Exact)?)
        })?;
        (self.gathered.findings.head_norms, self.gathered.findings.unfinished) =
            (head.input_norms(), head.sensitivities);
        Ok(())
    }

    pub fn block_backward(&mut self, source: &Source, number: usize, runtime: &Runtime) -> Result<()> {
        let block = &source.model().blocks[number];
        let watcher = Watcher::of_block(source.model(), block, &self.gathered.statistics, self.tokens())?;
        self.each_batch(runtime, |index, batch| {
            let (runner, states) =
                (Runner::new(source).approximate().observed_by(&watcher), self.states.get((number, index))?);
            let gradients = runner.block_backward(block, batch, &states, self.flow.take((0, index))?)?;
            Ok(self.flow.put((0, index), gradients, Precision::Exact)?)
        })?;
        self.gathered.findings.token_norms.insert(0, [watcher.input_norms(), locked(&watcher.output_norms).clone()]);
        self.finish_block(source, block, watcher)
    }

    /// The embedding's columns meet gradients where it is looked up, and final states where it is the head.
    pub fn embedding_backward(&mut self, source: &Source, runtime: &Runtime) -> Result<()> {
        let (model, tokens, findings) = (source.model(), self.tokens(), &self.gathered.findings);
        let mean = findings.head_norms.iter().sum::<f32>() / tokens as f32;
        let weights: Vec<f32> =
            token_weights(&findings.head_norms, TOKEN_POWER).iter().map(|weight| weight * mean).collect();
        let (mut embedding, mut head) = (Hessian::new(model.hidden), Hessian::new(model.hidden));
        self.each_batch(runtime, |index, batch| {
            let gradients = self.flow.take((0, index))? * model.embedding_scale;
            locked(&findings.unfinished[&model.embedding]).add_lookups(&batch.tokens, gradients.view(), tokens);
            embedding.add(gradients.view(), &vec![1.0; batch.tokens.len()], None);
            let last = Runner::new(source).norm(model.final_norm, self.states.get((model.blocks.len(), index))?)?;
            let hessian = if model.head == model.embedding { &mut embedding } else { &mut head };
            hessian.add(last.view(), &weights[batch.span()], None);
            Ok(())
        })?;
        for (id, sensitivity) in std::mem::take(&mut self.gathered.findings.unfinished) {
            let hessian = if id == model.embedding { &embedding } else { &head };
            let mut sensitivity = sensitivity.into_inner().expect("no observer panics");
            sensitivity.compensated = compensated_shares(source, &[id], 0, hessian.clone())?[0];
            self.gathered.statistics.insert_sensitivity(&model[id], sensitivity);
        }
        self.gathered.findings.embedding = Some(embedding);
        Ok(())
    }

    /// Keeps a block's output Hessians, and stores its sensitivities with what compensation leaves of them.
    fn finish_block(&mut self, source: &Source, block: &Block, watcher: Watcher) -> Result<()> {
        for tensor in with_panels(block) {
            let panels = watcher.panels.get(&tensor).or(watcher.summed_panels.as_ref());
            let panels = panels.map(|panels| locked(panels).matrices()).unwrap_or_default();
            self.gathered.findings.panel_counts.insert(tensor, panels.len());
            (0..)
                .zip(panels)
                .try_for_each(|(index, panel)| self.panels.put((tensor, index), panel, Precision::Exact))?;
        }
        let measure = |(site, probe): (Site, Mutex<Hessian>)| {
            let branch = block.branches.iter().find(|branch| branch.inputs[0] == site.tensor);
            let sharing = branch.map_or(vec![site.tensor], |branch| branch.inputs.clone());
            let shares =
                compensated_shares(source, &sharing, site.expert, probe.into_inner().expect("no observer panics"))?;
            Ok(sharing.into_iter().zip(shares).collect::<Vec<_>>())
        };
        let shares: Vec<Vec<_>> = watcher.probes.into_par_iter().map(measure).collect::<Result<_>>()?;
        let shares: HashMap<TensorId, [f32; 3]> = shares.into_iter().flatten().collect();
        for (id, sensitivity) in watcher.sensitivities {
            let mut sensitivity = sensitivity.into_inner().expect("no observer panics");
            let across_rows =
                self.output_metric(id, Some(PROBE_OUTPUT_DAMPING))?.map_or(1.0, |metric| metric.remaining_share());
            sensitivity.compensated = shares.get(&id).unwrap_or(&[1.0; 3]).map(|share| share * across_rows);
            self.gathered.statistics.insert_sensitivity(&source.model()[id], sensitivity);
        }
        Ok(())
    }
}
