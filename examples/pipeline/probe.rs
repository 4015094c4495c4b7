//! Measures on a sample how much compensated rounding will gain, so that the plan can count on it.

use ndarray::ArrayView2;
use rayon::prelude::*;

use crate::affine::{self, Compensator, Dtype, Effort, Format};
use crate::arch::{TensorId, Weights};
use crate::imatrix::Hessian;
use crate::output::rounding_error;
use crate::{Result, Source};

// These are no `Tuning`, so that one calibration serves every recipe.
const DAMPING: f32 = 0.02;
const SHRINKAGE: f32 = 1.0;

/// For tensors that read the same inputs: the cost of compensated rounding over that of a fit, at 2, 3 and 4 bits,
/// measured on a sample of one expert's rows.
pub(crate) fn compensated_shares(
    source: &Source,
    tensors: &[TensorId],
    expert: usize,
    mut hessian: Hessian,
) -> Result<Vec<[f32; 3]>> {
    const ROWS: usize = 64;
    let model = source.model();
    let Some(group) =
        Format::all_for(model[tensors[0]].columns()).map(Format::group).filter(|&group| group <= 64).max()
    else {
        return Ok(vec![[1.0; 3]; tensors.len()]);
    };
    hessian.shrink(None, SHRINKAGE);
    let matrix = hessian.matrix();
    let (diagonal, compensator) =
        (matrix.diag().to_vec(), Compensator::new(matrix.view(), group, DAMPING).expect("the width was checked"));
    let measure = |&id: &TensorId| {
        let (tensor, rows) = (&model[id], model[id].expert_rows(expert));
        let sample = rows.clone().step_by(rows.len().div_ceil(ROWS)).map(|row| source.rows(id, row..row + 1));
        let sample = sample.collect::<Result<Vec<_>, _>>()?.concat();
        let weights = ArrayView2::from_shape((sample.len() / tensor.columns(), tensor.columns()), &sample)
            .expect("whole rows were read");
        let cost =
            |packed: affine::Packed| compensator.row_costs((packed.decode() - weights).view()).iter().sum::<f32>();
        let share = |bits| {
            let format = Format::new(bits, group)?;
            let fitted =
                cost(affine::fit(weights, format, Dtype::Bf16, (!compensator.repaired()).then_some(&diagonal[..]))?);
            let compensated = cost(compensator.round(weights, format, Dtype::Bf16, Effort::default(), None)?);
            Ok(if fitted > 0.0 { compensated / fitted } else { 1.0 })
        };
        let share = |bits| share(bits).map_err(|error| rounding_error(source, tensor, &error));
        Ok([share(2)?, share(3)?, share(4)?])
    };
    tensors.par_iter().map(measure).collect()
}
