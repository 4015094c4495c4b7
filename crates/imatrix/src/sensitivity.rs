use ndarray::{Array1, ArrayView2, Axis, s};
use serde::{Deserialize, Serialize};

use crate::exchange::{gather_columns, take};
use crate::{Array, Error};

const SUFFIXES: [&str; 3] = [".kl_rows", ".kl_columns", ".kl_compensated"];

/// What errors in one weight cost in nats of KL per token.
///
/// With `g` the gradient of a sampled label's loss at the projection's output and `x` its input, an error `E` costs
/// about the sum of `rows[r] * columns[c] * E[r, c]²`. `rows` is half the mean of `g[r]² |x|²`, and `columns` is
/// the sum of `|g|² x[c]²`, scaled to add up to 1.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sensitivity {
    rows: Array,
    columns: Array,
    /// The share of that cost which is left after compensated rounding, at 2, at 3, and at more bits.
    pub compensated: [f32; 3],
}

/// The squared norm of each row.
pub fn row_squares(matrix: ArrayView2<f32>) -> Vec<f32> {
    matrix.rows().into_iter().map(|row| row.dot(&row)).collect()
}

/// The sum over rows of `weights[row] * matrix[row, c]²`.
fn column_squares(matrix: ArrayView2<f32>, weights: &[f32]) -> Array1<f32> {
    let mut sums = Array1::zeros(matrix.ncols());
    for (row, weight) in matrix.rows().into_iter().zip(weights) {
        sums.zip_mut_with(&row, |sum, value| *sum += weight * value * value);
    }
    sums
}

impl Sensitivity {
    /// No tokens yet, for `experts` matrices of `rows` by `columns`.
    pub fn new(experts: usize, rows: usize, columns: usize) -> Self {
        Self { rows: Array::zeros((experts, rows)), columns: Array::zeros((experts, columns)), compensated: [1.0; 3] }
    }

    /// Adds tokens' inputs and their gradients at the outputs from `first_row` on, out of `total` tokens in all.
    /// Returns each token's squared gradient norm.
    ///
    /// # Panics
    /// If the sizes do not fit.
    pub fn add(
        &mut self,
        expert: usize,
        first_row: usize,
        inputs: ArrayView2<f32>,
        gradients: ArrayView2<f32>,
        total: usize,
    ) -> Vec<f32> {
        let norms = row_squares(gradients);
        let share = 0.5 / total as f32;
        let rows = column_squares(gradients, &row_squares(inputs));
        self.rows.slice_mut(s![expert, first_row..first_row + rows.len()]).scaled_add(share, &rows);
        self.columns.row_mut(expert).scaled_add(share, &column_squares(inputs, &norms));
        norms
    }

    /// Adds the use of this weight as an embedding: the rows looked up, and the gradients at the vectors found.
    ///
    /// # Panics
    /// If the sizes do not fit.
    pub fn add_lookups(&mut self, rows: &[u32], gradients: ArrayView2<f32>, total: usize) {
        let share = 0.5 / total as f32;
        for (&row, norm) in rows.iter().zip(row_squares(gradients)) {
            self.rows[[0, row as usize]] += share * norm;
        }
        self.columns.row_mut(0).scaled_add(share, &column_squares(gradients, &vec![1.0; rows.len()]));
    }

    /// The cost of a unit error in each row of an expert.
    pub fn rows(&self, expert: usize) -> Vec<f32> {
        self.rows.row(expert).to_vec()
    }

    /// The sum of each expert's [`rows`](Self::rows).
    pub fn expert_totals(&self) -> Vec<f32> {
        self.rows.sum_axis(Axis(1)).to_vec()
    }

    /// Each column's share of an expert's cost, or `None` if it saw no token.
    pub fn columns(&self, expert: usize) -> Option<Vec<f32>> {
        let row = self.columns.row(expert);
        let total = row.sum();
        (total > 0.0).then(|| row.iter().map(|value| value / total).collect())
    }

    /// [`compensated`](Self::compensated) at this width.
    pub fn compensated_share(&self, bits: usize) -> f32 {
        self.compensated[bits.clamp(2, 4) - 2]
    }

    /// The same with column `c` taken from column `source(c)`.
    #[must_use]
    pub fn reordered(self, source: impl Fn(usize) -> usize) -> Self {
        Self { columns: gather_columns(&self.columns, source), ..self }
    }

    /// Reads what was stored for the weight `name` of `[experts, rows, columns]`, or `None` if nothing was.
    ///
    /// # Errors
    /// What `read` returns, and [`Error::Entry`] for a missing part, another shape, or a value that is negative or
    /// not finite.
    pub fn read<E: From<Error>>(
        name: &str,
        shape: [usize; 3],
        read: impl FnMut(&str) -> Result<Option<Array>, E>,
    ) -> Result<Option<Self>, E> {
        let Some([rows, columns, shares]) = take(name, SUFFIXES, read)? else { return Ok(None) };
        if (rows.dim(), columns.dim(), shares.dim()) != ((shape[0], shape[1]), (shape[0], shape[2]), (1, 3)) {
            return Err(Error::entry(name, format!("has sensitivities that do not fit this model's {shape:?}")).into());
        }
        Ok(Some(Self { rows, columns, compensated: [0, 1, 2].map(|index| shares[[0, index]]) }))
    }

    /// Whether an array of this name holds sensitivities.
    pub fn owns_array(name: &str) -> bool {
        SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
    }

    /// The arrays to store beside an imatrix's own. llama.cpp skips them.
    pub fn into_arrays(self, name: &str) -> impl Iterator<Item = (String, Array)> {
        let arrays = [self.rows, self.columns, ndarray::arr2(&[self.compensated])];
        SUFFIXES.map(|suffix| format!("{name}{suffix}")).into_iter().zip(arrays)
    }
}
