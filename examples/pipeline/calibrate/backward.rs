//! The second sweep: it runs the gradient of sampled labels back through the kept states, to learn what errors cost,
//! and which tokens and directions matter.

use std::collections::HashMap;

use ndarray::Array2;
use rayon::prelude::*;

use super::findings::{BlockNorms, Ledger, PanelKeys, with_panels};
use super::watcher::{TOKEN_POWER, Watcher, locked, unlocked};
use crate::affine::{OutputMetric, Probe};
use crate::arch::{Block, Model, TensorId, Weights};
use crate::forward::{Batch, Precision, Runner, Site, Stop, Visitor};
use crate::imatrix::{Hessian, unscaled_token_weights};
use crate::progress::Meter;
use crate::source::Source;
use crate::{Error, Result};

const LABEL_SEED: u64 = 0x5eed;
// What the sweep finds depends on no `Tuning`, so that one calibration serves them all. These take its place.
const PROBE_SHRINKAGE: f32 = 1.0;
const PROBE_OUTPUT_DAMPING: f32 = 0.2;

pub(super) struct BackwardSweep<'a, 'j> {
    pub source: &'a Source,
    /// Of all batches together.
    pub tokens: usize,
    pub ledger: &'a mut Ledger<'j>,
    pub meter: Meter<'a>,
}

pub(super) enum Visit {
    /// At the head or at a block.
    Watched(Watcher),
    Embedding(Columns),
}

/// The embedding's columns meet gradients where it is looked up, and final states where it is the head.
pub(super) struct Columns {
    embedding: Hessian,
    /// Stays empty if the head is tied.
    head: Hessian,
    head_weights: Vec<f32>,
}

impl Visitor for BackwardSweep<'_, '_> {
    type Visit = Visit;
    type Error = Error;

    fn arrive(&mut self, stop: Stop) -> Result<Visit> {
        let (model, findings) = (self.source.model(), &self.ledger.findings);
        Ok(match stop {
            Stop::Exit => Visit::Watched(Watcher::of_head(model, self.tokens)),
            Stop::Block(_, block) => {
                Visit::Watched(Watcher::of_block(model, block, &findings.statistics, self.tokens)?)
            }
            Stop::Entry => Visit::Embedding(Columns {
                embedding: Hessian::new(model.hidden),
                head: Hessian::new(model.hidden),
                head_weights: unscaled_token_weights(&findings.head_norms, TOKEN_POWER),
            }),
        })
    }

    fn cross(&mut self, stop: Stop, visit: &mut Visit, index: usize, batch: &Batch) -> Result<()> {
        match visit {
            Visit::Watched(watcher) => self.pass_back(stop, watcher, index, batch)?,
            Visit::Embedding(columns) => self.reach_embedding(columns, index, batch)?,
        }
        self.meter.advance(1)
    }

    fn leave(&mut self, stop: Stop, visit: Visit) -> Result<()> {
        match (visit, stop) {
            (Visit::Embedding(columns), _) => self.finish_embedding(columns)?,
            (Visit::Watched(watcher), Stop::Block(_, block)) => self.finish_block(block, watcher)?,
            (Visit::Watched(head), _) => {
                self.ledger.findings.head_norms = head.input_norms();
                self.ledger.findings.unfinished = head.sensitivities;
            }
        }
        self.ledger.end_stop()
    }
}

impl BackwardSweep<'_, '_> {
    fn model(&self) -> &Model {
        self.source.model()
    }

    fn pass_back(&self, stop: Stop, watcher: &Watcher, index: usize, batch: &Batch) -> Result<()> {
        let runner = Runner::new(self.source).approximate().observed_by(watcher);
        let tapes = &self.ledger.tapes;
        let gradients = if let Stop::Block(number, block) = stop {
            let states = tapes.states.get((number, index))?;
            runner.block_backward(block, batch, &states, tapes.flow.take((0, index))?)?
        } else {
            let last = tapes.states.get((self.model().blocks.len(), index))?;
            let (_labels, gradients) = runner.head_backward(batch, &last, LABEL_SEED)?;
            gradients
        };
        Ok(tapes.flow.put((0, index), gradients, Precision::Exact)?)
    }

    fn reach_embedding(&self, columns: &mut Columns, index: usize, batch: &Batch) -> Result<()> {
        let (model, tapes) = (self.model(), &self.ledger.tapes);
        let gradients = tapes.flow.take((0, index))? * model.embedding_scale;
        let sensitivity = &self.ledger.findings.unfinished[&model.embedding];
        locked(sensitivity).add_lookups(&batch.tokens, gradients.view(), self.tokens);
        columns.embedding.add(gradients.view(), &vec![1.0; batch.tokens.len()], None);

        let last = Runner::new(self.source).norm(model.final_norm, tapes.states.get((model.blocks.len(), index))?)?;
        let hessian = if model.head == model.embedding { &mut columns.embedding } else { &mut columns.head };
        hessian.add(last.view(), &columns.head_weights[batch.span()], None);
        Ok(())
    }

    fn finish_embedding(&mut self, columns: Columns) -> Result<()> {
        let model = self.source.model();
        for (id, sensitivity) in std::mem::take(&mut self.ledger.findings.unfinished) {
            let hessian = if id == model.embedding { &columns.embedding } else { &columns.head };
            let mut sensitivity = unlocked(sensitivity);
            sensitivity.compensated = remaining_shares(self.source, &[id], 0, hessian.clone())?[0].1;
            self.ledger.findings.statistics.insert_sensitivity(&model[id], sensitivity);
        }
        self.ledger.findings.embedding = Some(columns.embedding);
        Ok(())
    }

    /// Keeps a block's norms and panels, and its sensitivities with what compensation leaves of them.
    fn finish_block(&mut self, block: &Block, watcher: Watcher) -> Result<()> {
        let (source, model) = (self.source, self.source.model());
        let Ledger { findings, tapes, .. } = &mut *self.ledger;
        let outputs = std::mem::take(&mut *locked(&watcher.output_norms));
        findings.token_norms.insert(0, BlockNorms { inputs: watcher.input_norms(), outputs });
        for tensor in with_panels(block) {
            let panels = watcher.panels_of(tensor);
            findings.panels.insert(model[tensor].module().to_owned(), PanelKeys { tensor, count: panels.len() });
            for (index, panel) in panels.into_iter().enumerate() {
                tapes.panels.put((tensor, index), panel, Precision::Exact)?;
            }
        }

        let probed = watcher.probes.into_par_iter();
        let probed = probed
            .map(|(site, probe)| remaining_shares(source, &sharing_inputs(block, site), site.expert, unlocked(probe)));
        let within_rows: HashMap<_, _> = probed.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect();
        for (id, sensitivity) in watcher.sensitivities {
            let panels = findings.panels.get(model[id].module()).map(|&keys| tapes.panels_of(keys)).transpose()?;
            let metric = panels.and_then(|panels| OutputMetric::new(&panels, PROBE_OUTPUT_DAMPING).ok());
            let across_rows = metric.map_or(1.0, |metric| metric.remaining_share());
            let mut sensitivity = unlocked(sensitivity);
            sensitivity.compensated = within_rows.get(&id).unwrap_or(&[1.0; 3]).map(|share| share * across_rows);
            findings.statistics.insert_sensitivity(&model[id], sensitivity);
        }
        Ok(())
    }
}

/// The tensors that read what `site` reads.
fn sharing_inputs(block: &Block, site: Site) -> Vec<TensorId> {
    let branch = block.branches.iter().find(|branch| branch.inputs[0] == site.tensor);
    branch.map_or(vec![site.tensor], |branch| branch.inputs.clone())
}

/// What compensation leaves of a fit's cost at 2, 3 and 4 bits, in a sample of one expert of each tensor.
fn remaining_shares(
    source: &Source,
    tensors: &[TensorId],
    expert: usize,
    mut hessian: Hessian,
) -> Result<Vec<(TensorId, [f32; 3])>> {
    hessian.shrink(None, PROBE_SHRINKAGE);
    let probe = Probe::new(hessian.matrix().view());
    let measure = |&id: &TensorId| {
        let Some(probe) = &probe else { return Ok((id, [1.0; 3])) };
        let tensor = &source.model()[id];
        let rows = tensor.expert_rows(expert);
        let step = rows.len().div_ceil(Probe::ROWS);
        let mut sample = Array2::zeros((rows.len().div_ceil(step), tensor.columns()));
        for (out, row) in sample.rows_mut().into_iter().zip(rows.step_by(step)) {
            source.read_rows(id, row..row + 1, out.into_slice().expect("rows are contiguous"))?;
        }
        let shares = probe.remaining_shares(sample.view()).map_err(|error| source.tensor_error(tensor, &error))?;
        Ok((id, shares))
    };
    tensors.par_iter().map(measure).collect()
}
