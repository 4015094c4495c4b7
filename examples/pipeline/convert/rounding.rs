//! Rounds every tensor of a plan, from where an earlier run left off.

use std::collections::BTreeMap;
use std::sync::Mutex;

use serde::{Deserialize, Serialize};

use super::compensate::{Compensation, Position};
use super::writer::Writer;
use crate::affine::{FitStatistics, Rounding};
use crate::arch::{Model, Tensor};
use crate::calibrate::Statistics;
use crate::checkpoint::{Journal, Shards, Staging};
use crate::plan::Plan;
use crate::{Result, Runtime};

/// What the rounding has finished. It is saved with the shards.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Rounded {
    /// The tensors that were rounded alone or copied, by module.
    streamed: BTreeMap<String, FitStatistics>,
    compensated: Position,
}

/// The tensors that are still to be written.
pub(super) struct Waiting<'a> {
    /// Those that are rounded alone or copied.
    alone: Vec<&'a Tensor>,
    /// Their weights, and those that compensation has not come to.
    pub weights: usize,
}

impl Rounded {
    /// Forgets whatever has been damaged since it was saved.
    pub fn drop_damaged(&mut self, model: &Model, plan: &Plan, shards: &Shards, journal: &Journal, runtime: &Runtime) {
        let is_written = |tensor: &Tensor| match plan.format(tensor) {
            Some(_) => shards.is_module_complete(tensor.module()),
            None => shards.is_complete(&tensor.name),
        };
        for tensor in model.tensors().iter().filter(|tensor| !is_written(tensor)) {
            self.streamed.remove(tensor.module());
        }
        let mut passed = self.compensated.passed(model).filter(|tensor| plan.format(tensor).is_some());
        let can_go_on = passed.all(is_written) && self.compensated.has_intact_stream(journal);
        drop(passed);
        if !can_go_on {
            self.compensated = Position::default();
        }
        if !can_go_on || shards.damaged() > 0 {
            runtime.note("some of the saved rounding was damaged, so it is done again");
        }
    }

    pub fn waiting<'a>(&self, model: &'a Model, plan: &Plan, compensates: bool) -> Waiting<'a> {
        let is_alone = |tensor: &&Tensor| !compensates || tensor.mtp || plan.format(tensor).is_none();
        let unwritten = model.tensors().iter().filter(|tensor| !self.streamed.contains_key(tensor.module()));
        let passed = self.compensated.passed(model).filter(|tensor| !is_alone(tensor));
        let weights = unwritten.clone().map(Tensor::values).sum::<usize>() - passed.map(Tensor::values).sum::<usize>();
        Waiting { alone: unwritten.filter(is_alone).collect(), weights }
    }
}

/// Keeps track of what is done, and saves that with the shards when it is time.
pub(super) struct Rounder<'a> {
    writer: &'a Writer<'a>,
    staging: Option<&'a Staging>,
    rounded: Mutex<Rounded>,
}

impl<'a> Rounder<'a> {
    pub fn new(writer: &'a Writer<'a>, staging: Option<&'a Staging>, rounded: Rounded) -> Self {
        Self { writer, staging, rounded: rounded.into() }
    }

    /// Changes the record, and saves it if `save` says so.
    fn record(&self, save: impl FnOnce(&Journal) -> bool, change: impl FnOnce(&mut Rounded)) -> Result<()> {
        let mut rounded = self.rounded.lock().expect("nothing panics under this lock");
        change(&mut rounded);
        if let (Some(staging), Some(shards)) = (self.staging, self.writer.shards)
            && save(staging.journal())
        {
            staging.save_shards(shards, &*rounded)?;
        }
        Ok(())
    }

    pub fn round_alone(&self, waiting: &Waiting, rounding: Rounding, statistics: &Statistics) -> Result<()> {
        self.writer.write_tensors(&waiting.alone, rounding, statistics, |tensor, fitted| {
            self.record(Journal::is_due, |rounded| _ = rounded.streamed.insert(tensor.module().to_owned(), fitted))
        })
    }

    pub fn compensate(&self, compensation: &Compensation) -> Result<()> {
        let start = self.rounded.lock().expect("nothing panics under this lock").compensated.clone();
        compensation.run(start, &|position| self.record(|_| true, |rounded| rounded.compensated = position))
    }

    /// What the fit did to each module that it rounded.
    pub fn into_fit_statistics(self) -> BTreeMap<String, FitStatistics> {
        let mut streamed = self.rounded.into_inner().expect("nothing panics under this lock").streamed;
        streamed.retain(|_, fitted| fitted.groups > 0);
        streamed
    }
}
