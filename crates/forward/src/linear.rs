//! Projections, with their weights streamed in bands.

use std::ops::Range;

use ndarray::{ArrayView2, ArrayViewMut2, Axis, aview1, s};
use quantloom_arch::Role;
use quantloom_kernels::matrix::zeros;
use quantloom_kernels::{COLUMNS, Operand, Put};
use rayon::prelude::*;

use crate::{Error, Matrix, Precision, Runner, Site};

/// The most weight rows in one product.
pub(crate) const BAND_ROWS: usize = 512;

/// The size of nearly equal bands of at most `most` rows that cover `rows`.
fn band_size(rows: usize, most: usize) -> usize {
    rows.div_ceil(rows.div_ceil(most).max(1)).next_multiple_of(COLUMNS)
}

pub(crate) fn bands(rows: usize) -> impl Iterator<Item = Range<usize>> {
    let size = band_size(rows, BAND_ROWS);
    (0..rows).step_by(size).map(move |start| start..rows.min(start + size))
}

/// `inputs` times `weights`, in parallel over tokens.
pub(crate) fn apply(inputs: ArrayView2<f32>, weights: &Operand, put: Put, mut out: ArrayViewMut2<f32>) {
    let pieces = out.axis_chunks_iter_mut(Axis(0), Operand::ROWS).into_par_iter();
    let pieces = pieces.zip(inputs.axis_chunks_iter(Axis(0), Operand::ROWS)).with_max_len(1);
    pieces.for_each(|(out, inputs)| weights.multiply(inputs, [0, 0], put, out));
}

/// `a b` in f32 on all threads, by the kernel that applies projections.
///
/// # Panics
/// If the shapes do not fit, or neither the rows nor the columns of a matrix are contiguous.
pub fn product(a: ArrayView2<f32>, b: ArrayView2<f32>) -> Matrix {
    assert_eq!(a.ncols(), b.nrows(), "the shapes must fit");
    let mut out = zeros((a.nrows(), b.ncols()));
    let bands =
        out.axis_chunks_iter_mut(Axis(1), BAND_ROWS).into_par_iter().zip(b.axis_chunks_iter(Axis(1), BAND_ROWS));
    bands.for_each(|(out, b)| apply(a, &Operand::new(b, Precision::Exact), Put::Scaled(1.0), out));
    out
}

impl Runner<'_> {
    /// Some rows of a matrix, as the operand that takes inputs to those outputs.
    pub(crate) fn band(&self, site: Site, rows: Range<usize>) -> Result<Operand, Error> {
        let tensor = &self.model()[site.tensor];
        let first = tensor.expert_rows(site.expert).start + rows.start;
        // Rounded logits would tie, and pick other experts.
        let precision = if tensor.role == Role::Router { Precision::Exact } else { self.precision };
        Operand::read((tensor.columns(), rows.len()), precision, |part, out| {
            Ok(self.weights.read_rows(site.tensor, first + part.start..first + part.end, out)?)
        })
    }

    /// Applies one projection, with its bias, to each row of `inputs`.
    ///
    /// # Errors
    /// If its weights cannot be read, the inputs have another width, or there is no such expert.
    pub fn project(&self, site: impl Into<Site>, inputs: ArrayView2<f32>) -> Result<Matrix, Error> {
        let site = site.into();
        let mut out = self.project_linearly(site, inputs)?;
        self.observer.inputs(site, inputs);
        if let Some(bias) = self.model()[site.tensor].bias {
            out += &aview1(&self.weights.whole(bias)?);
        }
        self.check_range(site.tensor, out.view())?;
        Ok(out)
    }

    /// [`project`](Self::project) without the bias and unobserved: what a change in the inputs does to the outputs.
    ///
    /// # Errors
    /// As `project`.
    pub fn project_linearly(&self, site: Site, inputs: ArrayView2<f32>) -> Result<Matrix, Error> {
        let tensor = &self.model()[site.tensor];
        let (outputs, columns) = (tensor.outputs(), tensor.columns());
        let refuse = |cause| Err(Error::Unsupported(format!("tensor {:?} {cause}", tensor.name)));
        if inputs.ncols() != columns {
            return refuse(format!("has {columns} columns, and cannot take inputs of {}", inputs.ncols()));
        } else if site.expert >= tensor.experts() {
            return refuse(format!("has no expert {}", site.expert));
        }
        // Rows that are cut from a wider matrix are read where they lie.
        let inputs = if inputs.strides()[1] == 1 { inputs.into() } else { inputs.as_standard_layout() };
        // With few tokens, the weights are the larger side, and a narrow band of them stays in cache.
        let size = band_size(outputs, (inputs.nrows() / 2).clamp(COLUMNS, BAND_ROWS));
        let mut out = zeros((inputs.nrows(), outputs));
        out.axis_chunks_iter_mut(Axis(1), size).into_par_iter().enumerate().try_for_each(|(index, out)| {
            let band = self.band(site, index * size..index * size + out.ncols())?;
            apply(inputs.view(), &band, Put::Scaled(1.0), out);
            Ok::<_, Error>(())
        })?;
        Ok(out)
    }

    /// Adds to `out` the gradient at a projection's inputs, given that at its outputs from `first_row` on.
    pub(crate) fn project_backward(
        &self,
        site: Site,
        first_row: usize,
        gradients: ArrayView2<f32>,
        out: &mut Matrix,
    ) -> Result<(), Error> {
        let first = self.model()[site.tensor].expert_rows(site.expert).start + first_row;
        for rows in bands(gradients.ncols()) {
            let band = self.weights.rows(site.tensor, first + rows.start..first + rows.end)?;
            let band = ArrayView2::from_shape((rows.len(), out.ncols()), &band).expect("whole rows were read");
            apply(gradients.slice(s![.., rows]), &Operand::new(band, self.precision), Put::Added, out.view_mut());
        }
        Ok(())
    }
}
