use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::triangular_solve::{solve_lower_triangular_in_place, solve_upper_triangular_in_place};
use faer::{MatMut, Par};
use ndarray::{Array2, ArrayView2, Axis, aview1, s};
use quantloom_kernels::serial::add_product;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::predict::median;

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

    /// A Hessian as [`matrix`](Self::matrix) and [`weights`](Self::weights) gave it, or `None` if it is not square.
    pub fn from_parts(matrix: Array2<f32>, [weight, weight_squares]: [f64; 2]) -> Option<Self> {
        matrix.is_square().then_some(Self { lower: matrix, cross: None, weight, weight_squares })
    }

    /// The sum of the inputs' weights, and of their squares.
    pub fn weights(&self) -> [f64; 2] {
        [self.weight, self.weight_squares]
    }

    /// The width of an input.
    pub fn columns(&self) -> usize {
        self.lower.nrows()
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
        let share = strength * (self.columns() as f64 / self.effective_inputs()).min(1e3) as f32;
        let added = match self.typical_diagonal() {
            size if size > 0.0 => share * size,
            _ => self.lower.diag().fold(1e-20, |largest: f32, &value| largest.max(value)),
        };
        match prior.filter(|prior| prior.typical_diagonal() > 0.0) {
            Some(prior) => self.lower.scaled_add(added / prior.typical_diagonal(), &prior.lower),
            None => self.lower.diag_mut().mapv_inplace(|value| value + added),
        }
    }

    /// The median, since a few huge inputs can hold most of a trace.
    fn typical_diagonal(&self) -> f32 {
        median(self.lower.diag().to_vec())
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
        let mut solution = self.cross.clone()?;
        let n = self.columns();
        let floor = self.typical_diagonal();
        let mut damped = self.lower.clone();
        damped.diag_mut().mapv_inplace(|value| value + ridge * value.max(floor));
        let mut factor = MatMut::from_row_major_slice_mut(damped.as_slice_mut()?, n, n);
        let mut scratch = MemBuffer::new(cholesky_in_place_scratch::<f32>(n, Par::Seq, Default::default()));
        let stack = MemStack::new(&mut scratch);
        cholesky_in_place(factor.as_mut(), Default::default(), Par::Seq, stack, Default::default()).ok()?;
        solution.as_slice_mut()?.par_chunks_mut(2 * BAND * n).for_each(|band| {
            let count = band.len() / n;
            let mut columns = MatMut::from_column_major_slice_mut(band, n, count);
            solve_lower_triangular_in_place(factor.as_ref(), columns.as_mut(), Par::Seq);
            solve_upper_triangular_in_place(factor.as_ref().transpose(), columns, Par::Seq);
        });
        solution.iter().all(|value| value.is_finite()).then_some(solution)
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
        Self(Self::widths(outputs).map(Hessian::new).collect())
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
        let ones = vec![1.0; gradients.nrows()];
        let pieces = gradients.axis_chunks_iter(Axis(1), panel_width(gradients.ncols()));
        self.0.par_iter_mut().zip(pieces).for_each(|(panel, gradients)| panel.add(gradients, &ones, None));
    }

    /// The width of each panel of one for `outputs`.
    pub fn widths(outputs: usize) -> impl Iterator<Item = usize> {
        let width = panel_width(outputs);
        (0..outputs).step_by(width).map(move |start| width.min(outputs - start))
    }

    /// The panels in order.
    pub fn matrices(&self) -> Vec<Array2<f32>> {
        self.0.iter().map(Hessian::matrix).collect()
    }
}
