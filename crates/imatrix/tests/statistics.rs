//! The statistics against their definitions.

use ndarray::{Array2, Axis, aview1, s};
use quantloom_imatrix::{Error, Hessian, Importance, Sensitivity, parse_legacy, sample_rows, weighted_squares};

fn random(seed: u64, shape: (usize, usize)) -> Array2<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    Array2::from_shape_simple_fn(shape, || rng.f32() - 0.5)
}

#[test]
fn merged_importance_predicts_the_output_error() {
    let inputs = random(1, (20_000, 8)) * aview1(&[1.0, 2.0, 3.0, 4.0, 0.0, 0.1, 9.0, 1.0]);
    let (mut first, mut second) = (Importance::new(2, 8), Importance::new(2, 8));
    first.add(1, inputs.slice(s![..5000, ..]));
    second.add(1, inputs.slice(s![5000.., ..]));
    first.merge(&second);
    let error = random(2, (5, 8));
    let predicted: f64 = weighted_squares(error.view(), &first.mean_squares(1).unwrap()).iter().sum();
    let actual = f64::from(inputs.dot(&error.t()).pow2().sum()) / 20_000.0;
    assert!((predicted / actual - 1.0).abs() < 0.02, "{predicted} {actual}");
    assert_eq!(first.mean_squares(0), None);
}

#[test]
fn sensitivity_predicts_half_the_mean_squared_change_of_the_loss() {
    let (inputs, gradients) =
        (random(3, (20_000, 4)) * aview1(&[1.0, 5.0, 1.0, 0.2]), random(4, (20_000, 3)) * aview1(&[3.0, 1.0, 0.1]));
    let (mut sensitivity, error) = (Sensitivity::new(1, 3, 4), random(5, (3, 4)));
    sensitivity.add(0, 0, inputs.view(), gradients.view(), 20_000);
    let rows = weighted_squares(error.view(), &sensitivity.columns(0).unwrap());
    let predicted: f64 = rows.iter().zip(sensitivity.rows(0)).map(|(error, weight)| error * f64::from(weight)).sum();
    let actual = 0.5 * (inputs.dot(&error.t()) * gradients).sum_axis(Axis(1)).pow2().mean().unwrap();
    assert!((predicted / f64::from(actual) - 1.0).abs() < 0.05, "{predicted} {actual}");
}

#[test]
fn a_hessian_is_the_weighted_product_and_recovers_a_linear_map() {
    let (inputs, map, weights) = (random(6, (900, 150)), random(7, (300, 150)), random(8, (900, 1)).abs());
    let mut hessian = Hessian::new(150);
    hessian.add(inputs.view(), weights.as_slice().unwrap(), Some(inputs.dot(&map.t()).view()));
    assert!((hessian.matrix() - inputs.t().dot(&(&inputs * &weights))).abs().iter().all(|&gap| gap < 1e-3));
    assert!((hessian.regression(0.0).unwrap() - map).abs().iter().all(|&gap| gap < 1e-3));

    let mut unseen = Hessian::new(150);
    unseen.shrink(Some(&hessian), 1.0);
    let ratio = unseen.matrix() / hessian.matrix();
    assert!(ratio[[0, 0]] > 0.0 && (ratio[[9, 3]] / ratio[[0, 0]] - 1.0).abs() < 1e-3);
}

#[test]
fn a_sample_keeps_the_mass_and_never_misses_a_heavy_row() {
    let mut weights = vec![1.0; 1000];
    weights[777] = 1000.0;
    let sample = sample_rows(&weights, 64);
    assert!((sample.iter().map(|row| row.1).sum::<f64>() - 1999.0).abs() < 1e-6);
    assert!(sample.iter().any(|&(row, mass)| row == 777 && (mass - 1000.0).abs() < 64.0));
}

#[test]
fn the_legacy_layout_gives_experts_and_refuses_every_truncation() {
    let numbers = [4, 4].map(i32::to_le_bytes).concat();
    let bytes = [
        &[1, 1].map(i32::to_le_bytes).concat()[..],
        b"w",
        &numbers,
        &[8.0f32, 2.0, 4.0, 4.0].map(f32::to_le_bytes).concat(),
    ]
    .concat();
    let arrays = parse_legacy(&bytes).unwrap();
    let entry = Importance::read::<Error>("w", |name| Ok(arrays.get(name).cloned())).unwrap().unwrap();
    assert!(entry.clone().shaped("w", 3, 2).is_err());
    let entry = entry.shaped("w", 2, 2).unwrap();
    assert_eq!((entry.mean_squares(0), entry.mean_squares(1)), (Some(vec![2.0, 0.5]), None));
    assert!((0..bytes.len()).all(|length| parse_legacy(&bytes[..length]).is_err()));
}
