use ndarray::{Array1, ArrayView2, Axis};

use crate::exchange::{COUNTS, SUMS, gather_columns, take};
use crate::predict::clipped;
use crate::{Array, Error};

/// The second moments of one projection's inputs, per expert and column: one entry of an imatrix.
#[derive(Clone, Debug, PartialEq)]
pub struct Importance {
    sums: Array,
    counts: Vec<f32>,
}

impl Importance {
    /// No inputs yet. A projection that is no stack has one expert.
    pub fn new(experts: usize, columns: usize) -> Self {
        Self { sums: Array::zeros((experts, columns)), counts: vec![0.0; experts] }
    }

    /// Reads the entry for the weight `name`, or `None` if there is none. `read` gives an array by its name.
    ///
    /// # Errors
    /// What `read` returns, and [`Error::Entry`] for a missing part, or a value that is negative or not finite.
    pub fn read<E: From<Error>>(
        name: &str,
        read: impl FnMut(&str) -> Result<Option<Array>, E>,
    ) -> Result<Option<Self>, E> {
        let Some([sums, counts]) = take(name, [SUMS, COUNTS], read)? else { return Ok(None) };
        let counts = counts.into_iter().collect::<Vec<_>>();
        if counts.is_empty() || !sums.len().is_multiple_of(counts.len()) {
            return Err(Error::entry(name, format!("has {} sums for {} counts", sums.len(), counts.len())).into());
        }
        let shape = (counts.len(), sums.len() / counts.len());
        Ok(Some(Self { sums: sums.into_shape_clone(shape).expect("the sizes were checked"), counts }))
    }

    /// The entry's arrays, named as llama.cpp names them.
    pub fn into_arrays(self, name: &str) -> [(String, Array); 2] {
        [
            (format!("{name}{SUMS}"), self.sums),
            (format!("{name}{COUNTS}"), Array1::from(self.counts).insert_axis(Axis(1))),
        ]
    }

    /// Checks the entry against the weight `name`. A legacy entry, which has one count, is cut into experts.
    ///
    /// # Errors
    /// [`Error::Entry`] if it has another size.
    pub fn shaped(self, name: &str, experts: usize, columns: usize) -> Result<Self, Error> {
        let found = self.sums.dim();
        match self.sums.into_shape_clone((experts, columns)) {
            Ok(sums) if found.0 == experts => Ok(Self { sums, counts: self.counts }),
            Ok(sums) if found.0 == 1 => {
                // The legacy layout writes all ones for an expert that was never chosen.
                let count = |row: ndarray::ArrayView1<f32>| {
                    if row.iter().all(|&sum| sum == self.counts[0]) { 0.0 } else { self.counts[0] }
                };
                Ok(Self { counts: sums.rows().into_iter().map(count).collect(), sums })
            }
            _ => Err(Error::entry(name, format!("is {found:?}, but this model needs {:?}", (experts, columns)))),
        }
    }

    /// The same entry with column `c` taken from column `source(c)`.
    #[must_use]
    pub fn reordered(self, source: impl Fn(usize) -> usize) -> Self {
        Self { sums: gather_columns(&self.sums, source), ..self }
    }

    /// Adds the inputs, one per row, that `expert` saw.
    ///
    /// # Panics
    /// If there is no such expert, or the inputs have another width.
    pub fn add(&mut self, expert: usize, inputs: ArrayView2<f32>) {
        let mut sums = Array1::zeros(inputs.ncols());
        for row in inputs.rows() {
            sums.zip_mut_with(&row, |sum, value| *sum += value * value);
        }
        self.sums.row_mut(expert).scaled_add(1.0, &sums);
        self.counts[expert] += inputs.nrows() as f32;
    }

    /// Adds what another run saw.
    ///
    /// # Panics
    /// If it has another shape.
    pub fn merge(&mut self, other: &Self) {
        assert_eq!(self.sums.dim(), other.sums.dim());
        self.sums += &other.sums;
        self.counts.iter_mut().zip(&other.counts).for_each(|(count, more)| *count += more);
    }

    /// How many inputs each expert saw.
    pub fn counts(&self) -> &[f32] {
        &self.counts
    }

    /// An expert that is well used, but not the most: that one often holds the attention sink.
    pub fn typical_expert(&self) -> usize {
        let mut experts: Vec<usize> = (0..self.counts.len()).collect();
        experts.sort_by(|&a, &b| self.counts[b].total_cmp(&self.counts[a]));
        experts.get(experts.len() / 4).copied().unwrap_or(0)
    }

    /// Whether nine tenths of the inputs' energy lie in a few huge columns. In front of a down projection, that marks
    /// a block that builds or removes the first token's attention sink.
    pub fn has_massive_inputs(&self) -> bool {
        let ordinary = self.sums.rows().into_iter().flat_map(|row| clipped(&row.to_vec()));
        self.sums.sum() > 10.0 * ordinary.sum::<f32>()
    }

    /// The mean square of each input column, or `None` for an expert that saw nothing.
    pub fn mean_squares(&self, expert: usize) -> Option<Vec<f32>> {
        let count = self.counts[expert];
        let sums = self.sums.row(expert);
        let saw_any = count > 0.0 && sums.iter().any(|&sum| sum > 0.0);
        saw_any.then(|| sums.iter().map(|sum| sum / count).collect())
    }
}
