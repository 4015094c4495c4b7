use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::triangular_solve::{solve_lower_triangular_in_place, solve_upper_triangular_in_place};
use faer::{MatMut, Par};
use ndarray::{Array2, ArrayView2, Axis, aview1, s};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::predict::median;
use crate::product::add_product;

/// Columns per task. It is fixed, so that sums do not depend on the thread count.
const BAND: usize = 128;

/// The weighted sum of `xᵀ x` over inputs `x`, and optionally of `tᵀ x` for targets `t` to regress on them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hessian {
    /// Only the bands from the diagonal down are kept current.
    lower: Array2<f32>,
    cross: Option<Array2<f32>>,
    weight: f64,
    weight_squares: f64,
}

impl Hessian {
    /// No inputs yet.
    pub fn new(columns: usize) -> Self {
        Self { lower: Array2::zeros((columns, columns)), cross: None, weight: 0.0, weight_squares: 0.0 }
    }

    /// Adds inputs, one per row, with a weight each, and their targets if there are any.
    ///
    /// # Panics
    /// If the sizes do not fit each other or earlier calls.
    pub fn add(&mut self, inputs: ArrayView2<f32>, weights: &[f32], targets: Option<ArrayView2<f32>>) {
        let weighted = &inputs * &aview1(weights).insert_axis(Axis(1));
        let bands = self.lower.axis_chunks_iter_mut(Axis(1), BAND).into_par_iter().with_max_len(1);
        bands.zip(weighted.axis_chunks_iter(Axis(1), BAND)).enumerate().for_each(|(index, (band, weighted))| {
            add_product(inputs.slice(s![.., index * BAND..]).t(), weighted, band.slice_move(s![index * BAND.., ..]));
        });
        if let Some(targets) = targets {
            let cross = self.cross.get_or_insert_with(|| Array2::zeros((targets.ncols(), inputs.ncols())));
            let bands = cross.axis_chunks_iter_mut(Axis(1), BAND).into_par_iter();
            bands.zip(weighted.axis_chunks_iter(Axis(1), BAND)).for_each(|(band, weighted)| {
                add_product(targets.t(), weighted, band);
            });
        }
        self.weight += weights.iter().map(|&weight| f64::from(weight)).sum::<f64>();
        self.weight_squares += weights.iter().map(|&weight| f64::from(weight).powi(2)).sum::<f64>();
    }

    /// The number of equally weighted inputs that would be as informative.
    pub fn effective_inputs(&self) -> f64 {
        if self.weight_squares > 0.0 { self.weight.powi(2) / self.weight_squares } else { 0.0 }
    }

    /// Mixes in `prior`, or without one the identity, as if it were `strength` more inputs per column.
    /// With no inputs of its own, the Hessian becomes the prior.
    ///
    /// # Panics
    /// If `prior` has another width.
    pub fn shrink(&mut self, prior: Option<&Self>, strength: f32) {
        // Medians, since a few huge inputs can hold most of a trace.
        let size = |hessian: &Self| median(hessian.lower.diag().to_vec());
        let share = strength * (self.lower.nrows() as f64 / self.effective_inputs()).min(1e3) as f32;
        let added =
            if size(self) > 0.0 { share * size(self) } else { self.lower.diag().fold(1e-20, |a: f32, &b| a.max(b)) };
        match prior.filter(|prior| size(prior) > 0.0) {
            Some(prior) => self.lower.scaled_add(added / size(prior), &prior.lower),
            None => self.lower.diag_mut().mapv_inplace(|value| value + added),
        }
    }

    /// The whole symmetric matrix.
    pub fn matrix(&self) -> Array2<f32> {
        let mut matrix = self.lower.clone();
        for start in (0..matrix.nrows()).step_by(32) {
            for i in start..matrix.nrows() {
                (start..i.min(start + 32)).for_each(|j| matrix[[j, i]] = self.lower[[i, j]]);
            }
        }
        matrix
    }

    /// The matrix `[targets, inputs]` that best predicts the targets, with `ridge` times the diagonal added.
    /// `None` if there were no targets or the solution is not finite.
    pub fn regression(&self, ridge: f32) -> Option<Array2<f32>> {
        let (mut solution, n) = (self.cross.clone()?, self.lower.nrows());
        let (mut damped, floor) = (self.lower.clone(), median(self.lower.diag().to_vec()));
        damped.diag_mut().mapv_inplace(|value| value + ridge * value.max(floor));
        let mut factor = MatMut::from_row_major_slice_mut(damped.as_slice_mut()?, n, n);
        let mut scratch = MemBuffer::new(cholesky_in_place_scratch::<f32>(n, Par::Seq, Default::default()));
        cholesky_in_place(
            factor.as_mut(),
            Default::default(),
            Par::Seq,
            MemStack::new(&mut scratch),
            Default::default(),
        )
        .ok()?;
        solution.as_slice_mut()?.par_chunks_mut(2 * BAND * n).for_each(|band| {
            let count = band.len() / n;
            let mut columns = MatMut::from_column_major_slice_mut(band, n, count);
            solve_lower_triangular_in_place(factor.as_ref(), columns.as_mut(), Par::Seq);
            solve_upper_triangular_in_place(factor.as_ref().transpose(), columns, Par::Seq);
        });
        solution.iter().all(|value| value.is_finite()).then_some(solution)
    }
}

/// Shortens every row that is more than `limit` times as long as the median one. A few tokens have states a thousand
/// times the usual, and as targets of a [regression](Hessian::regression) their errors would drown all the others.
pub fn clip_rows(targets: &mut Array2<f32>, limit: f32) {
    let squares = crate::row_squares(targets.view());
    let most = limit * limit * median(squares.clone());
    for (mut row, square) in targets.rows_mut().into_iter().zip(squares).filter(|(_, square)| *square > most) {
        row *= (most / square).sqrt();
    }
}

/// The second moments of the gradients at a projection's outputs, kept only in square panels along the diagonal.
/// A panel is wide enough to hold whole attention heads, and the memory grows only linearly with the outputs.
#[derive(Clone, Debug)]
pub struct PanelHessian(Vec<Hessian>);

fn panel_width(outputs: usize) -> usize {
    outputs.div_ceil(((outputs + 256) / 512).max(1)).next_multiple_of(64)
}

impl PanelHessian {
    /// No gradients yet.
    pub fn new(outputs: usize) -> Self {
        let width = panel_width(outputs);
        Self((0..outputs).step_by(width).map(|start| Hessian::new(width.min(outputs - start))).collect())
    }

    /// About the memory that one for `outputs` takes.
    pub fn bytes(outputs: usize) -> u64 {
        4 * (outputs * panel_width(outputs)) as u64
    }

    /// Adds gradients, one row per token.
    ///
    /// # Panics
    /// If they have another width.
    pub fn add(&mut self, gradients: ArrayView2<f32>) {
        let (ones, pieces) =
            (vec![1.0; gradients.nrows()], gradients.axis_chunks_iter(Axis(1), panel_width(gradients.ncols())));
        self.0.par_iter_mut().zip(pieces).for_each(|(panel, gradients)| panel.add(gradients, &ones, None));
    }

    /// The panels in order.
    pub fn matrices(&self) -> Vec<Array2<f32>> {
        self.0.iter().map(Hessian::matrix).collect()
    }
}
