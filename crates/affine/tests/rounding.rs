//! The vector kernels against plain scalar twins and against what MLX is recorded to give.

use ndarray::{Array2, ArrayView2, Axis};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use quantloom_affine::{Compensator, Dtype, Effort, Error, Fit, Format, OutputMetric, Packed, fit, stock};

/// MLX's rounding of one group, a value at a time.
fn scalar_stock(group: &[f32], bits: usize, dtype: Dtype) -> (Vec<u32>, f32, f32) {
    let group: Vec<f32> = group.iter().map(|&value| dtype.round(value)).collect();
    let (low, high) = group.iter().fold((f32::MAX, f32::MIN), |(low, high), &v| (low.min(v), high.max(v)));
    let top = ((1 << bits) - 1) as f32;
    let step = ((high - low) / top).max(1e-7);
    let (anchor, step) = if low.abs() > high.abs() { (low, step) } else { (high, -step) };
    let steps = (anchor / step).round_ties_even();
    let (scale, bias) = if steps == 0.0 { (step, 0.0) } else { (anchor / steps, anchor) };
    let codes = group.iter().map(|value| ((value - bias) / scale).round_ties_even().clamp(0.0, top) as u32);
    (codes.collect(), dtype.round(scale), dtype.round(bias))
}

/// The codes, a bit at a time.
fn scalar_unpack(packed: &Packed) -> Vec<u32> {
    let (bits, bit) = (packed.format().bits(), |at: usize| packed.words()[at / 32] >> (at % 32) & 1);
    (0..packed.words().len() * 32 / bits).map(|code| (0..bits).map(|i| bit(code * bits + i) << i).sum()).collect()
}

/// Rows of every kind: bell-shaped, one-signed, with outliers, constant, zero, tiny, and on exact ties.
fn weights(seed: u64, rows: usize, columns: usize) -> Array2<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let kinds: Vec<u8> = (0..rows).map(|_| rng.u8(..9)).collect();
    Array2::from_shape_fn((rows, columns), |(row, _)| {
        let bell = rng.f32() + rng.f32() + rng.f32() - 1.5;
        match kinds[row] {
            0 => 3.0 + bell,
            1 => bell.powi(7) * 100.0,
            2 => 0.5,
            3 => 0.0,
            4 => bell * 1e-6,
            5 => (bell * 8.0).round() / 2.0,
            _ => bell * 0.05,
        }
    })
}

fn group_errors(packed: &Packed, weights: ArrayView2<f32>, importance: &[f32]) -> Vec<f64> {
    let (group, codes) = (packed.format().group(), scalar_unpack(packed));
    let error = |(at, &weight): (usize, &f32)| {
        let level =
            f64::from(codes[at]) * f64::from(packed.scales()[at / group]) + f64::from(packed.biases()[at / group]);
        f64::from(importance[at % importance.len()]) * (level - f64::from(weight)).powi(2)
    };
    weights.iter().enumerate().map(error).collect::<Vec<_>>().chunks(group).map(|errors| errors.iter().sum()).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_classic_refit_changes_a_group_only_to_lower_its_error_and_says_so(seed: u64, rows in 1..20usize) {
        let (weights, importance) = (weights(seed, rows, 128), Vec::from_iter((0..128).map(|column| 1.0 + (column % 7) as f32)));
        for format in Format::all_for(128) {
            let (refit, statistics) = Fit::Classic.round(weights.view(), format, Dtype::Bf16, Some(&importance)).unwrap();
            let groups = |packed: &Packed| {
                let errors = (packed.decode().mapv(|level| Dtype::Bf16.round(level)) - &weights).pow2() * ndarray::aview1(&importance);
                let errors = errors.as_slice().unwrap().chunks(format.group()).map(|errors| errors.iter().map(|&e| f64::from(e)).sum::<f64>());
                let grids = packed.scales().iter().zip(packed.biases()).zip(packed.words().chunks(format.words(format.group())));
                errors.zip(grids.map(|((&scale, &bias), words)| (scale, bias, words.to_vec()))).collect::<Vec<_>>()
            };
            let (before, after) = (groups(&stock(weights.view(), format, Dtype::Bf16).unwrap()), groups(&refit));
            let changed: Vec<_> = before.iter().zip(&after).filter(|(before, after)| before.1 != after.1).collect();
            prop_assert!(changed.len() as u64 == statistics.improved && changed.iter().all(|(before, after)| after.0 < before.0 * 1.000_01));
            for (groups, reported) in [(&before, statistics.stock_error), (&after, statistics.error)] {
                prop_assert!((groups.iter().map(|group| group.0).sum::<f64>() - reported).abs() <= 1e-4 * reported);
            }
        }
    }

    #[test]
    fn stock_packing_and_decoding_equal_their_scalar_twins(seed: u64, rows in 1..20usize, groups in 1..4usize, half: bool) {
        let (weights, dtype) = (weights(seed, rows, 128 * groups), if half { Dtype::F16 } else { Dtype::Bf16 });
        for format in Format::all_for(128) {
            let packed = stock(weights.view(), format, dtype).unwrap();
            let (codes, decoded) = (scalar_unpack(&packed), packed.decode());
            for (index, group) in weights.as_slice().unwrap().chunks(format.group()).enumerate() {
                let span = index * group.len()..(index + 1) * group.len();
                let (expected, scale, bias) = scalar_stock(group, format.bits(), dtype);
                prop_assert_eq!((&codes[span.clone()], packed.scales()[index], packed.biases()[index]), (&expected[..], scale, bias));
                let levels: Vec<f32> = expected.iter().map(|&code| code as f32 * scale + bias).collect();
                prop_assert_eq!(&decoded.as_slice().unwrap()[span], &levels[..]);
            }
        }
    }

    #[test]
    fn fit_is_never_worse_than_stock_and_picks_the_nearest_codes(seed: u64, rows in 1..12usize, half: bool) {
        let (weights, dtype) = (weights(seed, rows, 384), if half { Dtype::F16 } else { Dtype::Bf16 });
        let mut rng = fastrand::Rng::with_seed(seed);
        let importance: Vec<f32> = (0..384).map(|_| rng.f32().powi(4) * 1e6).collect();
        for format in Format::all_for(384) {
            let fitted = fit(weights.view(), format, dtype, Some(&importance)).unwrap();
            let errors = [&fitted, &stock(weights.view(), format, dtype).unwrap()].map(|p| group_errors(p, weights.view(), &importance));
            for (ours, theirs) in errors[0].iter().zip(&errors[1]) {
                prop_assert!(*ours <= theirs * (1.0 + 1e-4), "{format}: {ours} > {theirs}");
            }
            prop_assert!(fitted.scales().iter().chain(fitted.biases()).all(|&value| dtype.round(value) == value));
            for (at, (&code, weight)) in scalar_unpack(&fitted).iter().zip(&weights).enumerate() {
                let position = (weight - fitted.biases()[at / format.group()]) / fitted.scales()[at / format.group()];
                prop_assert!((position.clamp(0.0, ((1 << format.bits()) - 1) as f32) - code as f32).abs() <= 0.501);
            }
        }
    }
}

#[test]
fn stock_gives_the_words_that_mlx_gives() {
    let ramp = |start: f32, step: f32| {
        let row = Array2::from_shape_fn((1, 32), |(_, i)| start + step * i as f32);
        stock(row.view(), Format::new(4, 32).unwrap(), Dtype::F16).unwrap()
    };
    assert_eq!(ramp(-10.0, 1.0).words(), [0xbccddeef, 0x8899aaab, 0x44556677, 0x00112233]);
    assert_eq!(ramp(-10.0, -1.0).words(), [0xccddeeff, 0x8899aabb, 0x44556677, 0x00112233]);
    assert_eq!((ramp(10.0, 1.0).scales(), ramp(10.0, 1.0).biases()), (&[Dtype::F16.round(-2.05)][..], &[41.0][..]));
}

fn bell(seed: u64, shape: (usize, usize)) -> Array2<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    Array2::from_shape_simple_fn(shape, || (0..6).map(|_| rng.f32() - 0.5).sum())
}

/// Second moments with a few strong directions, as activations have.
fn hessian(seed: u64, size: usize) -> Array2<f32> {
    let directions = bell(seed, (size / 8, size));
    directions.t().dot(&directions) + Array2::<f32>::eye(size)
}

#[test]
fn fit_beats_stock_clearly_on_bell_shaped_weights() {
    let weights = bell(1, (64, 256));
    for format in Format::all_for(256) {
        let error = |packed: Result<Packed, Error>| (packed.unwrap().decode() - &weights).pow2().sum();
        let ratio =
            error(fit(weights.view(), format, Dtype::Bf16, None)) / error(stock(weights.view(), format, Dtype::Bf16));
        assert!(ratio < 0.9, "{format}: {ratio}");
    }
}

#[test]
fn each_part_of_compensation_lowers_the_cost_at_every_width() {
    let (weights, inputs, outputs) = (bell(2, (200, 128)), hessian(3, 128), hessian(4, 200));
    let metric = OutputMetric::new(std::slice::from_ref(&outputs), 0.01).unwrap();
    for format in Format::all_for(128) {
        let cost = |packed: Packed| {
            let error = packed.decode() - &weights;
            (outputs.dot(&error).dot(&inputs) * error).sum()
        };
        let compensator = Compensator::new(inputs.view(), format.group(), 0.001).unwrap();
        let round = |grids, sweeps, metric| {
            let effort = Effort { grids, sweeps, restore_gain_to_bits: 0 };
            cost(compensator.round(weights.view(), format, Dtype::Bf16, effort, metric).unwrap())
        };
        let fitted = cost(fit(weights.view(), format, Dtype::Bf16, None).unwrap());
        let costs = [fitted * 0.7, round(1, 0, None), round(16, 2, None), round(16, 2, Some(&metric)) / 0.8];
        assert!(costs.is_sorted_by(|a, b| a > b), "{format}: {costs:?}");
    }
}

#[test]
fn restored_rows_are_orthogonal_to_their_error() {
    let (weights, identity, format) = (bell(5, (70, 256)), Array2::eye(256), Format::new(2, 128).unwrap());
    let compensator = Compensator::new(identity.view(), 128, 0.0).unwrap();
    let gain = |restore_gain_to_bits| {
        let effort = Effort { restore_gain_to_bits, ..Effort::default() };
        let decoded = compensator.round(weights.view(), format, Dtype::Bf16, effort, None).unwrap().decode();
        ((decoded * &weights).sum_axis(Axis(1)) / weights.pow2().sum_axis(Axis(1))).mean().unwrap()
    };
    assert!(gain(0) < 0.93 && (gain(2) - 1.0).abs() < 0.005, "{} {}", gain(0), gain(2));
}

#[test]
fn a_broken_hessian_is_repaired_and_never_gives_nan() {
    let (weights, format) = (weights(6, 9, 64), Format::new(3, 32).unwrap());
    let indefinite = Array2::from_shape_fn((64, 64), |(i, j)| if i == j { 1.0 } else { -1.0 });
    for broken in [Array2::zeros((64, 64)), Array2::from_elem((64, 64), f32::NAN), Array2::ones((64, 64)), indefinite] {
        let compensator = Compensator::new(broken.view(), 32, 0.0).unwrap();
        let decoded = compensator.round(weights.view(), format, Dtype::Bf16, Effort::default(), None).unwrap().decode();
        assert!(compensator.repaired() && decoded.iter().all(|value| value.is_finite()));
    }
}

#[test]
fn values_that_cannot_be_stored_are_refused_by_every_rounding() {
    let (format, compensator) =
        (Format::new(4, 32).unwrap(), Compensator::new(Array2::eye(32).view(), 32, 0.1).unwrap());
    for (value, message) in [(f32::NAN, "NaN"), (f32::NEG_INFINITY, "NaN"), (-7e4, "too large for float16")] {
        let mut weights = bell(7, (3, 32));
        weights[[1, 5]] = value;
        let (view, dtype) = (weights.view(), Dtype::F16);
        let results = [
            stock(view, format, dtype),
            fit(view, format, dtype, None),
            compensator.round(view, format, dtype, Effort::default(), None),
        ];
        for error in results.map(Result::unwrap_err).into_iter().chain(dtype.encode(&[value]).err()) {
            assert!(error.to_string().contains(message), "{value}: {error}");
        }
    }
    assert!(matches!(stock(bell(8, (2, 48)).view(), format, Dtype::Bf16), Err(Error::Shape(_))));
}

/// The sum of `e H eᵀ` over the rows of the error.
fn output_error(packed: Result<Packed, Error>, weights: &Array2<f32>, hessian: &Array2<f32>) -> f32 {
    let error = packed.unwrap().decode() - weights;
    (error.dot(hessian) * error).sum()
}

/// Error feedback and nothing else.
const FEEDBACK_ALONE: Effort = Effort { grids: 1, sweeps: 0, restore_gain_to_bits: 0 };

#[test]
fn many_starts_and_importance_each_improve_a_fit() {
    let (weights, format) = (bell(9, (256, 128)), Format::new(4, 32).unwrap());
    let importance = bell(10, (1, 128)).row(0).mapv(|value| (2.0 * value).exp());
    let error = |search: Fit, by| {
        let packed = search.round(weights.view(), format, Dtype::Bf16, by).map(|(packed, _)| packed);
        output_error(packed, &weights, &Array2::from_diag(&importance))
    };
    let best = error(Fit::Best, importance.as_slice());
    let (one_start, even) = (error(Fit::Classic, importance.as_slice()), error(Fit::Best, None));
    assert!(best < 0.9 * one_start && best < 0.85 * even, "{best} {one_start} {even}");
}

#[test]
fn grid_search_and_coordinate_descent_each_help_alone() {
    let (weights, inputs, format) = (bell(11, (512, 128)), hessian(12, 128), Format::new(3, 32).unwrap());
    let compensator = Compensator::new(inputs.view(), format.group(), 0.001).unwrap();
    let error =
        |effort| output_error(compensator.round(weights.view(), format, Dtype::Bf16, effort, None), &weights, &inputs);
    let Effort { grids, sweeps, .. } = Effort::default();
    for (effort, most) in [(Effort { grids, ..FEEDBACK_ALONE }, 0.95), (Effort { sweeps, ..FEEDBACK_ALONE }, 0.97)] {
        let share = error(effort) / error(FEEDBACK_ALONE);
        assert!(share < most, "{effort:?}: {share}");
    }
}

/// [`hessian`] with inputs that grow tenfold from the first to the last, so that their own order is the worst.
fn rising_hessian(seed: u64, size: usize) -> Array2<f32> {
    let scales = Array2::from_shape_fn((1, size), |(_, index)| 10f32.powf(index as f32 / size as f32));
    hessian(seed, size) * &scales * scales.t()
}

#[test]
fn important_columns_and_rows_go_first_so_that_the_others_can_make_up_for_them() {
    let (weights, format) = (bell(13, (256, 128)), Format::new(4, 32).unwrap());
    let fitted = || fit(weights.view(), format, Dtype::Bf16, None);
    let round = |inputs: &Array2<f32>, outputs| {
        let compensator = Compensator::new(inputs.view(), format.group(), 0.001).unwrap();
        compensator.round(weights.view(), format, Dtype::Bf16, FEEDBACK_ALONE, outputs)
    };

    let inputs = rising_hessian(14, 128);
    let columns = output_error(round(&inputs, None), &weights, &inputs) / output_error(fitted(), &weights, &inputs);

    let outputs = rising_hessian(15, 256);
    let metric = OutputMetric::new(std::slice::from_ref(&outputs), 0.001).unwrap();
    let downstream = |packed: Result<Packed, Error>| {
        let error = packed.unwrap().decode() - &weights;
        (outputs.dot(&error) * error).sum()
    };
    let rows = downstream(round(&Array2::eye(128), Some(&metric))) / downstream(fitted());
    assert!(columns < 0.3 && rows < 0.3, "{columns} {rows}");
}

#[test]
fn damping_keeps_feedback_from_trusting_a_few_tokens() {
    // The true moments are the identity, so any correlation that the samples show is noise.
    let (weights, format) = (bell(16, (128, 128)), Format::new(4, 32).unwrap());
    let (samples, identity) = (bell(17, (64, 128)), Array2::eye(128));
    let noisy = samples.t().dot(&samples);
    let error = |compensator: Result<Compensator, Error>, outputs: Option<OutputMetric>| {
        let packed = compensator.unwrap().round(weights.view(), format, Dtype::Bf16, FEEDBACK_ALONE, outputs.as_ref());
        output_error(packed, &weights, &identity)
    };
    let of_inputs = |damping| error(Compensator::new(noisy.view(), 32, damping), None);
    let of_outputs = |damping| {
        let metric = OutputMetric::new(std::slice::from_ref(&noisy), damping).unwrap();
        error(Compensator::new(identity.view(), 32, 0.0), Some(metric))
    };
    let shares = [of_inputs(0.2) / of_inputs(0.001), of_outputs(0.2) / of_outputs(0.001)];
    assert!(shares.iter().all(|&share| share < 0.5), "{shares:?}");
}
