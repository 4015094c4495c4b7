//! What the backward sweep gathers from the gradients at one stop.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use ndarray::ArrayView2;

use super::findings::with_panels;
use super::statistics::Statistics;
use crate::Result;
use crate::arch::{Block, Branch, Model, TensorId};
use crate::forward::{Batch, Observer, Route, Site};
use crate::imatrix::{Hessian, PanelHessian, Sensitivity, TokenNorms, row_squares};

/// Enough tokens per column to tell how much a tensor gains from compensation.
const PROBE_TOKENS: f64 = 8.0;
/// What the sweep finds depends on no `Tuning`, so that one calibration serves them all. This takes its place.
pub(super) const TOKEN_POWER: f32 = 0.5;

pub(super) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no observer panics")
}

pub(super) fn unlocked<T>(mutex: Mutex<T>) -> T {
    mutex.into_inner().expect("no observer panics")
}

#[derive(Default)]
pub(super) struct Watcher {
    /// Of all batches together.
    tokens: usize,
    /// The projections that read the stop's input.
    readers: Vec<TensorId>,
    pub sensitivities: BTreeMap<TensorId, Mutex<Sensitivity>>,
    input_norms: Mutex<TokenNorms<Site>>,
    pub output_norms: Mutex<Vec<f32>>,
    panels: BTreeMap<TensorId, Mutex<PanelHessian>>,
    summed_panels: Option<Mutex<PanelHessian>>,
    /// A sample of the input Hessians, to measure what compensation gains.
    pub probes: BTreeMap<Site, Mutex<Hessian>>,
}

impl Watcher {
    fn new(model: &Model, tensors: impl Iterator<Item = TensorId>, readers: Vec<TensorId>, tokens: usize) -> Self {
        let mut watcher = Self { tokens, readers, ..Self::default() };
        for tensor in tensors.map(|id| &model[id]) {
            let sensitivity = Sensitivity::new(tensor.experts(), tensor.outputs(), tensor.columns());
            watcher.sensitivities.insert(tensor.id, sensitivity.into());
        }
        watcher
    }

    pub fn of_head(model: &Model, tokens: usize) -> Self {
        Self::new(model, [model.head, model.embedding].into_iter(), vec![model.head], tokens)
    }

    pub fn of_block(model: &Model, block: &Block, statistics: &Statistics, tokens: usize) -> Result<Self> {
        let readers = block.branches.iter().flat_map(|branch| branch.inputs.clone()).collect();
        let mut watcher = Self::new(model, block.branches.iter().flat_map(Branch::matrices), readers, tokens);
        for tensor in with_panels(block).filter(|tensor| watcher.readers.contains(tensor)) {
            watcher.panels.insert(tensor, PanelHessian::new(model[tensor].outputs()).into());
        }
        watcher.summed_panels = Some(PanelHessian::new(model.hidden).into());
        for branch in &block.branches {
            let importance = statistics.importance(&model[branch.output])?;
            let expert = importance.map_or(0, |importance| importance.typical_expert());
            for tensor in [branch.inputs[0], branch.output] {
                watcher.probes.insert(Site { tensor, expert }, Hessian::new(model[tensor].columns()).into());
            }
        }
        Ok(watcher)
    }

    pub fn input_norms(&self) -> Vec<f32> {
        locked(&self.input_norms).per_token(self.tokens)
    }

    /// The panels of a reader, or else those at the sum of the branches, which every output projection shares.
    pub fn panels_of(&self, tensor: TensorId) -> Vec<ndarray::Array2<f32>> {
        let panels = self.panels.get(&tensor).or(self.summed_panels.as_ref());
        panels.map(|panels| locked(panels).matrices()).unwrap_or_default()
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
            let weights: Vec<f32> = norms.iter().map(|norm| norm.powf(TOKEN_POWER)).collect();
            probe.add(inputs, &weights, None);
        }
        if self.readers.contains(&site.tensor) {
            let mut input_norms = locked(&self.input_norms);
            if first_row == 0 {
                input_norms.begin(site, route.weighted_rows().map(|(row, weight)| (batch.first + row, weight)));
            }
            input_norms.add(&site, &norms);
        }
    }

    fn summed_gradients(&self, _: &Batch, gradients: ArrayView2<f32>) {
        locked(&self.output_norms).extend(row_squares(gradients));
        if let Some(panels) = &self.summed_panels {
            locked(panels).add(gradients);
        }
    }
}
