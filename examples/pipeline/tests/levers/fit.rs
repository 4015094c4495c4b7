//! What a fit is weighted by.

use quantloom::affine::{Dtype, fit};
use quantloom::arch::{TensorId, Weights};
use quantloom::calibrate::Statistics;
use quantloom::plan::Method;
use quantloom::{Recipe, Runtime, Source, convert};

use super::{Calibrated, format, matrix, open, recipe};
use crate::harness::{IMATRIX, Scratch, fixture};

const BITS: usize = 3;

#[track_caller]
fn assert_fitted_by(source: &Source, build: &Source, id: TensorId, columns: &[f32]) {
    let fitted = |columns| fit(matrix(source, id, 0).view(), format(BITS), Dtype::Bf16, columns).unwrap().decode();
    let found = matrix(build, id, 0);
    assert!(found == fitted(Some(columns)) && found != fitted(None), "{}", source.model()[id].name);
}

#[test]
fn a_fit_goes_by_the_imatrix_and_where_that_has_no_entry_by_the_norm_before() {
    let (scratch, source) = (Scratch::new(), open(&fixture("qwen35moe/hf")));
    let recipe = Recipe { imatrix: Some(fixture(IMATRIX)), ..recipe(&source, |_| Some(BITS)) };
    convert(&source, &recipe, &scratch.path("build"), false, &Runtime::default()).unwrap();
    let (model, build) = (source.model(), open(&scratch.path("build")));

    let covered = model.blocks[0].branches[0].output;
    let entry = Statistics::open(&fixture(IMATRIX)).unwrap().importance(&model[covered]).unwrap().unwrap();
    assert_fitted_by(&source, &build, covered, &entry.mean_squares(0).unwrap());

    let squares: Vec<f32> = source.whole(model.final_norm).unwrap().iter().map(|weight| weight * weight).collect();
    assert_fitted_by(&source, &build, model.head, &squares);
}

#[test]
fn a_fit_goes_by_measured_sensitivity_where_there_is_any() {
    let model = Calibrated::fixture("qwen3");
    let build = model.build_by(&Recipe { method: Some(Method::Fit), ..recipe(&model.source, |_| Some(BITS)) });
    for tensor in model.source.model().matrices() {
        let sensitivity = model.calibration.statistics().sensitivity(tensor).unwrap().unwrap();
        assert_fitted_by(&model.source, &build.weights, tensor.id, &sensitivity.columns(0).unwrap());
    }
}
