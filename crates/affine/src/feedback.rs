//! Factors a Hessian into the coefficients that pass rounding errors forward.
//!
//! With `H = Lᵀ D L` and `L` unit lower triangular, the error `eᵀ H e` is the sum over `j` of
//! `D[j] * (e[j] + Σ L[j, i] e[i])²` with `i < j`. Rounding entry `j` toward `w[j] + Σ L[j, i] e[i]` therefore
//! minimises its term, given the entries before it.

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::triangular_solve::solve_unit_lower_triangular_in_place;
use faer::{MatMut, Par};
use ndarray::{Array2, ArrayView2, s};

pub(crate) struct Feedback {
    /// The original index of each position.
    pub order: Vec<usize>,
    /// The damped Hessian, by position, with a mean diagonal of about 1.
    pub hessian: Array2<f32>,
    /// `L` within each block. Left of a block, what earlier errors add to its entries while none of them is rounded.
    pub lower: Array2<f32>,
    /// `D`.
    pub pivots: Vec<f32>,
    /// Whether the Hessian needed more than the damping asked for.
    pub repaired: bool,
}

/// Indices by falling importance, keeping each run of `group` together.
pub(crate) fn importance_order(hessian: ArrayView2<f32>, group: usize) -> Vec<usize> {
    let diagonal = hessian.diag().to_vec();
    let totals: Vec<f32> = diagonal.chunks(group).map(|run| run.iter().sum()).collect();
    let mut order: Vec<usize> = (0..diagonal.len()).collect();
    order.sort_by(|&a, &b| {
        let by_group = totals[b / group].total_cmp(&totals[a / group]).then((a / group).cmp(&(b / group)));
        by_group.then(diagonal[b].total_cmp(&diagonal[a]))
    });
    order
}

impl Feedback {
    pub fn new(hessian: ArrayView2<f32>, order: Vec<usize>, block: usize, damping: f32) -> Self {
        let n = order.len();
        let normalized = normalize(hessian, &order);
        let mut repaired = normalized.is_none();
        let (mut damped, median) = normalized.unwrap_or_else(|| (Array2::eye(n), 1.0));
        // An input that calibration never excited still matters a little. A few huge inputs would swamp a mean.
        let floor = (0.01 * median).max(1e-12);
        let mut damping = damping;
        let mut lower = loop {
            damped.diag_mut().mapv_inplace(|value| value + damping * (value + floor));
            if let Some(lower) = reversed_cholesky(&damped) {
                break lower;
            }
            repaired = true;
            damping = (damping * 4.0).max(0.01);
            if damping > 100.0 {
                damped = Array2::eye(n);
                damping = 0.0;
            }
        };
        let pivots = lower.diag().iter().map(|root| root * root).collect();
        for (j, mut row) in lower.rows_mut().into_iter().enumerate() {
            let root = row[j];
            row.slice_mut(s![..=j]).mapv_inplace(|value| value / root);
        }
        let mut matrix = MatMut::from_row_major_slice_mut(lower.as_slice_mut().expect("it is contiguous"), n, n);
        for start in (block..n).step_by(block) {
            let size = block.min(n - start);
            let (before, own) = matrix.as_mut().subrows_mut(start, size).split_at_col_mut(start);
            solve_unit_lower_triangular_in_place(own.subcols_mut(0, size).as_ref(), before, Par::Seq);
        }
        Self { order, hessian: damped, lower, pivots, repaired }
    }
}

/// The Hessian in this order with a mean diagonal of 1, and the median of that diagonal. `None` if it cannot be one.
fn normalize(hessian: ArrayView2<f32>, order: &[usize]) -> Option<(Array2<f32>, f32)> {
    let n = order.len();
    let mut diagonal = hessian.diag().to_vec();
    let mean = (diagonal.iter().map(|&value| f64::from(value)).sum::<f64>() / n as f64) as f32;
    let is_positive = mean > f32::MIN_POSITIVE && diagonal.iter().all(|&value| value >= 0.0);
    if !is_positive || !hessian.iter().all(|value| (value / mean).is_finite()) {
        return None;
    }
    let median = *diagonal.select_nth_unstable_by(n / 2, f32::total_cmp).1;
    Some((Array2::from_shape_fn((n, n), |(i, j)| hessian[[order[i], order[j]]] / mean), median / mean))
}

/// The lower triangular `R` with `Rᵀ R = hessian`: a Cholesky factor taken from the last entry backwards.
fn reversed_cholesky(hessian: &Array2<f32>) -> Option<Array2<f32>> {
    let n = hessian.nrows();
    let mut values = hessian.as_slice().expect("it is contiguous").to_vec();
    values.reverse();
    let mut scratch = MemBuffer::new(cholesky_in_place_scratch::<f32>(n, Par::Seq, Default::default()));
    let matrix = MatMut::from_column_major_slice_mut(&mut values, n, n);
    cholesky_in_place(matrix, Default::default(), Par::Seq, MemStack::new(&mut scratch), Default::default()).ok()?;
    values.reverse();
    values.iter().all(|value| value.is_finite()).then(|| Array2::from_shape_vec((n, n), values).expect("n by n"))
}
