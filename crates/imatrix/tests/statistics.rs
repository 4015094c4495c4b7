//! The statistics against their definitions.

use ndarray::{Array2, Axis, aview1, s};
use quantloom_imatrix::{
    Error, Hessian, Importance, Ridge, Sensitivity, StreamError, TokenNorms, clip_rows, parse_legacy, routed_weights,
    sample_rows, token_weights, weighted_squares,
};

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

fn hessian_of(inputs: &Array2<f32>, targets: Option<&Array2<f32>>) -> Hessian {
    let mut hessian = Hessian::new(inputs.ncols());
    hessian.add(inputs.view(), &vec![1.0; inputs.nrows()], targets.map(|targets| targets.view()));
    hessian
}

/// The squared distance from `truth`, as a share of its own size.
fn miss(found: &Array2<f32>, truth: &Array2<f32>) -> f32 {
    (found - truth).pow2().sum() / truth.pow2().sum()
}

#[test]
fn a_token_counts_by_a_power_of_its_gradient_norm_and_of_its_route_weight() {
    // The second token's gradients are those of the whole token, scaled by its routes' weights.
    let mut norms = TokenNorms::default();
    norms.begin("first expert", [(0, 1.0), (1, 0.5)].into_iter());
    norms.add(&"first expert", &[1.0, 2.25]);
    norms.begin("second expert", [(1, 0.5)].into_iter());
    norms.add(&"second expert", &[2.25]);
    assert_eq!(norms.per_token(2), [1.0, 9.0]);

    let weights = token_weights(&norms.per_token(2), 0.5);
    assert_eq!(weights, [0.5, 1.5]);
    assert_eq!([1, 2].map(|power| routed_weights(&weights, &[1], &[0.5], power)), [[0.75], [0.375]]);
}

#[test]
fn shrinkage_brings_a_hessian_of_few_tokens_closer_to_the_truth_and_fades_with_many() {
    let shape = |hessian: &Hessian| hessian.matrix() / hessian.matrix().diag().sum();
    // An expert's inputs are correlated as its layer's are, and the identity suits inputs that are not.
    for (mixing, has_prior) in [(random(9, (64, 64)), true), (Array2::eye(64), false)] {
        let sample = |seed, tokens| hessian_of(&random(seed, (tokens, 64)).dot(&mixing), None);
        let (truth, layer) = (shape(&sample(10, 20_000)), sample(11, 4000));
        let shrunk = |mut hessian: Hessian| {
            hessian.shrink(has_prior.then_some(&layer), 1.0);
            shape(&hessian)
        };
        let (few, many) = (sample(12, 32), sample(13, 4000));
        let share = miss(&shrunk(few.clone()), &truth) / miss(&shape(&few), &truth);
        let change = miss(&shrunk(many.clone()), &shape(&many));
        assert!(share < 0.2 && change < 1e-3, "{has_prior}: {share} {change}");
    }
}

#[test]
fn a_ridge_keeps_a_correction_from_learning_noise_and_fades_with_many_tokens() {
    let drift = random(14, (32, 64)) * 0.25;
    let left = |tokens: usize, ridge: f32, strength: f32| {
        let inputs = random(15, (tokens, 64));
        let targets = inputs.dot(&drift.t()) + random(16, (tokens, 32));
        let ridge = Ridge { damping: 0.0, tokens: ridge };
        miss(&ridge.regression(&hessian_of(&inputs, Some(&targets)), strength).unwrap(), &drift)
    };
    // Above 1, the correction is worse than none.
    assert!(left(96, 2.0, 1.0) < 0.9 && left(96, 0.0, 1.0) > 2.0);
    assert!(left(8000, 2.0, 1.0) < 0.05);
    // Half the strength leaves half the drift, which is a quarter of its square.
    assert!((0.2..0.3).contains(&left(8000, 2.0, 0.5)));
}

#[test]
fn clipping_keeps_one_massive_token_from_drowning_a_correction() {
    let (inputs, drift) = (random(17, (1000, 16)), random(18, (16, 16)));
    let left = |limit| {
        let mut targets = inputs.dot(&drift.t());
        targets.row_mut(0).fill(1000.0);
        clip_rows(&mut targets, limit);
        miss(&hessian_of(&inputs, Some(&targets)).regression(0.0).unwrap(), &drift)
    };
    assert!(left(3.0) < 0.01 && left(f32::INFINITY) > 1.0, "{} {}", left(3.0), left(f32::INFINITY));
}

#[test]
fn experts_make_up_the_streams_error_between_them_by_route_weight() {
    let (error, weights) = (random(19, (50, 16)), [0.6, 0.3]);
    let route = |weight: f32| (0..50).map(move |row| (row, weight));
    let stream = StreamError::new(error.clone(), weights.into_iter().flat_map(route), 0.5, 3.0);
    let [first, second] = weights.map(|weight| {
        let mut targets = Array2::zeros(error.dim());
        stream.add_share(route(weight), &mut targets);
        targets
    });
    assert!(miss(&(&first * weights[0] + &second * weights[1]), &(error * 0.5)) < 1e-6);
    assert!(miss(&first, &(second * 2.0)) < 1e-6);
}
