//! A build's activations drift from its source's. What is predictable of that, later weights can undo.

use ndarray::{Array2, Axis, aview1};

use crate::predict::median;
use crate::{Hessian, row_squares};

/// With more columns than this to a token, the ridge would leave next to nothing of a regression.
const MAX_COLUMNS_PER_TOKEN: f64 = 8.0;

/// How far a regression on few tokens is held back.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ridge {
    /// The share of its diagonal that is always added to the Hessian.
    pub damping: f32,
    /// What is added beside that, in tokens per column.
    pub tokens: f32,
}

impl Ridge {
    /// The [regression](Hessian::regression) that `hessian` has gathered, times `strength`. `None` if it has no
    /// targets, or too few tokens.
    pub fn regression(self, hessian: &Hessian, strength: f32) -> Option<Array2<f32>> {
        let scarcity = hessian.columns() as f64 / hessian.effective_inputs();
        if scarcity >= MAX_COLUMNS_PER_TOKEN {
            return None;
        }
        let solution = hessian.regression(self.damping + self.tokens * scarcity as f32)?;
        Some(solution * strength)
    }
}

/// What one batch's residual stream lacks, split among the branches and experts that each token takes so that they
/// change least.
#[derive(Clone, Debug)]
pub struct StreamError {
    /// What a branch should add to its output, per unit of route weight.
    owed: Array2<f32>,
}

impl StreamError {
    /// `error` is the source's stream minus the build's, of which `strength` is to be undone, with rows
    /// [clipped](clip_rows) at `clip`. `routes` has a row and a route weight for every branch that a token takes.
    ///
    /// # Panics
    /// If a route has a row that `error` lacks.
    pub fn new(mut error: Array2<f32>, routes: impl Iterator<Item = (usize, f32)>, strength: f32, clip: f32) -> Self {
        let mut squares = vec![1e-12; error.nrows()];
        for (row, weight) in routes {
            squares[row] += weight * weight;
        }
        clip_rows(&mut error, clip);
        let factors = strength / &aview1(&squares);
        Self { owed: error * factors.insert_axis(Axis(1)) }
    }

    /// Adds one route's share to its `targets`, which have a row for each of its rows and weights.
    ///
    /// # Panics
    /// If the sizes do not fit.
    pub fn add_share(&self, route: impl Iterator<Item = (usize, f32)>, targets: &mut Array2<f32>) {
        for (mut target, (row, weight)) in targets.rows_mut().into_iter().zip(route) {
            target.scaled_add(weight, &self.owed.row(row));
        }
    }
}

/// Shortens every row that is more than `limit` times as long as the median one. A few tokens have states a thousand
/// times the usual, and as targets of a [regression](Hessian::regression) their errors would drown all the others.
pub fn clip_rows(targets: &mut Array2<f32>, limit: f32) {
    let squares = row_squares(targets.view());
    let most = limit * limit * median(squares.clone());
    for (mut row, square) in targets.rows_mut().into_iter().zip(squares) {
        if square > most {
            row *= (most / square).sqrt();
        }
    }
}
