//! Projections, with their weights streamed in bands.

use std::ops::Range;

use ndarray::{ArrayView2, ArrayViewMut2, Axis, aview1, s};
use quantloom_arch::Role;
use rayon::prelude::*;

use crate::product::weight_product;
use crate::{Error, Matrix, Precision, Runner, Site};

/// The most weight rows and tokens in one product. They are fixed, so that sums do not depend on the thread count.
pub(crate) const BAND_ROWS: usize = 512;
const TOKENS: usize = 1024;

/// The size of equal pieces of at most `most` that cover `total`.
fn piece(total: usize, most: usize) -> usize {
    total.div_ceil(total.div_ceil(most).max(1)).next_multiple_of(16)
}

/// [`weight_product`], in parallel over tokens.
pub(crate) fn product_by_tokens(
    precision: Precision,
    factor: f32,
    a: ArrayView2<f32>,
    b: ArrayView2<f32>,
    keep: f32,
    mut out: ArrayViewMut2<f32>,
) {
    let tokens = piece(a.nrows().max(1), TOKENS);
    let pieces = out.axis_chunks_iter_mut(Axis(0), tokens).into_par_iter().zip(a.axis_chunks_iter(Axis(0), tokens));
    pieces.for_each(|(out, a)| weight_product(precision, factor, a, b, keep, out));
}

pub(crate) fn bands(rows: usize) -> impl Iterator<Item = Range<usize>> {
    let size = piece(rows, BAND_ROWS);
    (0..rows).step_by(size).map(move |start| start..rows.min(start + size))
}

impl Runner<'_> {
    pub(crate) fn band(&self, site: Site, rows: Range<usize>) -> Result<Matrix, Error> {
        let tensor = &self.model()[site.tensor];
        let first = tensor.expert_rows(site.expert).start;
        let values = self.weights.rows(site.tensor, first + rows.start..first + rows.end)?;
        Ok(Matrix::from_shape_vec((rows.len(), tensor.columns()), values).expect("that many values were read"))
    }

    /// Applies one projection, with its bias, to each row of `inputs`.
    ///
    /// # Errors
    /// If its weights cannot be read.
    pub fn project(&self, site: impl Into<Site>, inputs: ArrayView2<f32>) -> Result<Matrix, Error> {
        let site = site.into();
        self.observer.inputs(site, inputs);
        let mut out = self.project_linearly(site, inputs)?;
        if let Some(bias) = self.model()[site.tensor].bias {
            out += &aview1(&self.weights.whole(bias)?);
        }
        Ok(out)
    }

    /// [`project`](Self::project) without the bias and unobserved: what a change in the inputs does to the outputs.
    ///
    /// # Errors
    /// If the weights cannot be read.
    pub fn project_linearly(&self, site: Site, inputs: ArrayView2<f32>) -> Result<Matrix, Error> {
        let tensor = &self.model()[site.tensor];
        // Rounded logits would tie, and pick other experts.
        let precision = if tensor.role == Role::Router { Precision::Exact } else { self.precision };
        let (mut out, size) = (Matrix::zeros((inputs.nrows(), tensor.outputs())), piece(tensor.outputs(), BAND_ROWS));
        out.axis_chunks_iter_mut(Axis(1), size).into_par_iter().enumerate().try_for_each(|(index, out)| {
            let band = self.band(site, index * size..index * size + out.ncols())?;
            product_by_tokens(precision, 1.0, inputs, band.t(), 0.0, out);
            Ok::<_, Error>(())
        })?;
        Ok(out)
    }

    /// Adds the gradient at a projection's inputs to `out`.
    pub(crate) fn project_backward(
        &self,
        site: Site,
        gradients: ArrayView2<f32>,
        out: &mut Matrix,
    ) -> Result<(), Error> {
        for rows in bands(gradients.ncols()) {
            let band = self.band(site, rows.clone())?;
            product_by_tokens(self.precision, 1.0, gradients.slice(s![.., rows]), band.view(), 1.0, out.view_mut());
        }
        Ok(())
    }
}
