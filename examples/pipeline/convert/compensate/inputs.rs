//! What a block's projections, or the head, are fed.

use ndarray::ArrayView2;

use super::matrix::Correction;
use super::stream::Streams;
use crate::Result;
use crate::arch::TensorId;
use crate::forward::Matrix;
use crate::imatrix::Hessian;

pub(super) struct Inputs {
    /// What the build feeds them, one matrix per batch.
    pub normed: Vec<Matrix>,
    /// What the source does.
    pub wanted: Vec<Matrix>,
    pub weights: Vec<Vec<f32>>,
    /// Over all tokens.
    pub hessian: Hessian,
    drift: Option<Matrix>,
}

impl Inputs {
    /// Behind the `norm` in front of block `number`. `token_norms` are the squared gradient norms there.
    pub fn gather(streams: &Streams, number: usize, norm: TensorId, token_norms: &[f32]) -> Result<Self> {
        let tuning = streams.tuning;
        let mut inputs = Self {
            normed: Vec::new(),
            wanted: Vec::new(),
            weights: streams.token_weights(token_norms),
            hessian: Hessian::new(streams.source.model().hidden),
            drift: None,
        };
        for (index, weights) in inputs.weights.iter().enumerate() {
            let normed = streams.build.norm(norm, streams.build_states(index)?)?;
            let wanted = streams.source.norm(norm, streams.source_states(number, index)?)?;
            let drift = (tuning.input_correction > 0.0).then(|| &wanted - &normed);
            inputs.hessian.add(normed.view(), weights, drift.as_ref().map(ArrayView2::from));
            inputs.normed.push(normed);
            inputs.wanted.push(wanted);
        }
        inputs.drift = tuning.ridge().regression(&inputs.hessian, tuning.input_correction);
        inputs.hessian.shrink(None, tuning.shrinkage);
        Ok(inputs)
    }

    pub fn correction(&self) -> Correction<'_> {
        self.drift.as_ref().map_or(Correction::None, Correction::Inputs)
    }
}
