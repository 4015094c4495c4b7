//! What a recipe's plan and rounding will go by. It is gathered and checked before any long work.

use std::ops::Deref;

use super::constraints::unconstrained;
use super::costs::CostTable;
use super::layout::layout;
use super::planner::Planner;
use super::recipe::{Recipe, Target};
use crate::arch::{Model, Weights};
use crate::calibrate::{Calibration, Corpus, Purpose, Statistics, is_saved_calibration};
use crate::source::Source;
use crate::{Error, Result, Runtime};

/// The imatrix, and the size to expect.
pub(crate) struct Evidence {
    /// The checked imatrix, unless there is none or calibration takes its place.
    pub imatrix: Option<Statistics>,
    /// About the output's size.
    pub bytes: u64,
}

impl Evidence {
    /// Refuses whatever can be refused without costs.
    pub fn gather(source: &Source, recipe: &Recipe, calibrates: bool, runtime: &Runtime) -> Result<Self> {
        let model = source.model();
        let imatrix = open_imatrix(model, recipe, calibrates, runtime)?;
        let is_measured = calibrates || imatrix.as_ref().is_some_and(Statistics::has_sensitivity);
        let unit = recipe.costs.as_ref().map_or(recipe.unit(is_measured), |costs| costs.unit);
        let blank = CostTable::blank(model, unit);
        let planner = Planner::new(model, &blank, recipe)?;
        if let Some(policy) = &recipe.policy {
            for idle in policy.constrain(&mut unconstrained(model, &blank)?)? {
                runtime.note(format!("{idle} applies to no tensor of this model"));
            }
        }

        let smallest = layout(model, &planner.choose()?.plan).file_bytes();
        let largest: u64 = model.tensors().iter().map(|tensor| 2 * tensor.values() as u64).sum();
        let asked = match recipe.target {
            Target::Size(bytes) => bytes,
            Target::BitsPerWeight(bpw) => model.bytes_at(bpw),
            _ => 0,
        };
        Ok(Self { imatrix, bytes: asked.min(largest).max(smallest) })
    }
}

fn open_imatrix(model: &Model, recipe: &Recipe, calibrates: bool, runtime: &Runtime) -> Result<Option<Statistics>> {
    let Some(path) = &recipe.imatrix else { return Ok(None) };
    let statistics = Statistics::open(path)?;
    // What it leaves uncovered does not matter beside calibration, but one for another model is still a mistake.
    let gaps = statistics.review(model, 1.0)?;
    if !calibrates {
        gaps.iter().for_each(|gap| runtime.note(gap));
    } else if !statistics.has_sensitivity() {
        runtime.note(format!("{}: it is not used, since calibration gathers its own statistics", path.display()));
        return Ok(None);
    }
    Ok(Some(statistics))
}

/// Where a job's calibration comes from.
pub(crate) enum Calibrating<'a> {
    /// It is still to be run, on this text.
    Text(Corpus),
    Saved(Box<Calibration>),
    Given(&'a Calibration),
}

/// A calibration that the job owns or borrows.
pub(crate) enum Finished<'a> {
    Own(Box<Calibration>),
    Borrowed(&'a Calibration),
}

impl Deref for Finished<'_> {
    type Target = Calibration;

    fn deref(&self) -> &Calibration {
        match self {
            Self::Own(calibration) => calibration,
            Self::Borrowed(calibration) => calibration,
        }
    }
}

impl Calibrating<'_> {
    /// Reads the text or the saved calibration that the recipe names, or else the built-in text.
    pub fn for_recipe(source: &Source, recipe: &Recipe, runtime: &Runtime) -> Result<Self> {
        let named = recipe.calibration.as_deref();
        let Some(path) = named.filter(|path| is_saved_calibration(path)) else {
            return Corpus::spread(source, named, recipe.tokens, recipe.tuning.short_share, runtime).map(Self::Text);
        };
        let calibration = Calibration::open(path)?;
        let tokens = calibration.text().tokens;
        match recipe.tokens {
            Some(asked) if asked < tokens => {
                return Err(Error::file(
                    path,
                    format!("it was run on {tokens} tokens, and cannot be cut to {asked} (--tokens)"),
                ));
            }
            Some(asked) if asked > tokens => {
                runtime.note(format!("{}: it was run on only {tokens} tokens", path.display()))
            }
            _ => {}
        }
        Ok(Self::Saved(calibration.into()))
    }

    pub fn tokens(&self) -> usize {
        match self {
            Self::Text(corpus) => corpus.tokens(),
            Self::Saved(calibration) => calibration.text().tokens,
            Self::Given(calibration) => calibration.text().tokens,
        }
    }

    /// Runs the sweeps, or checks that a calibration from before is this model's.
    pub fn finish(&self, source: &Source, purpose: Purpose, runtime: &Runtime) -> Result<Finished<'_>> {
        let calibration = match self {
            Self::Text(corpus) => {
                return Ok(Finished::Own(Calibration::sweep(source, corpus, purpose, runtime)?.into()));
            }
            Self::Saved(calibration) => calibration,
            Self::Given(calibration) => *calibration,
        };
        calibration.check_model(source, runtime)?;
        Ok(Finished::Borrowed(calibration))
    }
}
