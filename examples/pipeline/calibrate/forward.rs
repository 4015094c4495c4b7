//! The first sweep: it keeps each block's input, and gathers the second moments of every projection's inputs.

use std::sync::Mutex;

use ndarray::ArrayView2;

use super::findings::Ledger;
use crate::arch::Model;
use crate::forward::{Batch, Carry, Observer, Precision, Runner, Site, Stop, Visitor};
use crate::imatrix::Importance;
use crate::progress::Meter;
use crate::{Error, Result};

pub(super) struct ForwardSweep<'a, 'j> {
    pub runner: Runner<'a>,
    /// The sequences that the batches were packed from.
    pub windows: &'a [Vec<u32>],
    /// Whether a backward sweep will follow, which needs each block's input.
    pub keeps_states: bool,
    pub ledger: &'a mut Ledger<'j>,
    pub meter: Meter<'a>,
}

/// The moments of the projections at one stop, by tensor.
pub(super) struct Moments<'a> {
    model: &'a Model,
    entries: Vec<Mutex<Option<Importance>>>,
}

impl Observer for Moments<'_> {
    fn inputs(&self, site: Site, inputs: ArrayView2<f32>) {
        let tensor = &self.model[site.tensor];
        let mut entry = self.entries[site.tensor].lock().expect("no observer panics");
        entry.get_or_insert_with(|| Importance::new(tensor.experts(), tensor.columns())).add(site.expert, inputs);
    }
}

impl<'a> Visitor for ForwardSweep<'a, '_> {
    type Visit = Moments<'a>;
    type Error = Error;

    fn arrive(&mut self, _: Stop) -> Result<Moments<'a>> {
        let model = self.runner.model();
        Ok(Moments { model, entries: model.tensors().iter().map(|_| Mutex::default()).collect() })
    }

    fn cross(&mut self, stop: Stop, moments: &mut Moments<'a>, index: usize, batch: &Batch) -> Result<()> {
        let runner = self.runner.observed_by(moments);
        let tapes = &self.ledger.tapes;
        let states = runner.cross(stop, batch, &tapes.flow, (0, index), &mut Carry::default())?;
        let next_block = match stop {
            Stop::Entry => 0,
            Stop::Block(number, _) => number + 1,
            Stop::Exit => {
                moments.inputs(runner.model().head.into(), states.view());
                if runner.model().mtp.is_some() {
                    runner.drafts(batch, &states, &batch.following(self.windows, 1), &mut Vec::new())?;
                }
                return self.meter.advance(1);
            }
        };
        if self.keeps_states {
            tapes.states.put((next_block, index), states.clone(), Precision::Half)?;
        }
        tapes.flow.put((0, index), states, Precision::Exact)?;
        self.meter.advance(1)
    }

    fn leave(&mut self, _: Stop, moments: Moments<'a>) -> Result<()> {
        for (tensor, entry) in moments.model.tensors().iter().zip(moments.entries) {
            if let Some(importance) = entry.into_inner().expect("no observer panics") {
                self.ledger.findings.statistics.insert_importance(tensor, importance);
            }
        }
        self.ledger.end_stop()
    }
}
