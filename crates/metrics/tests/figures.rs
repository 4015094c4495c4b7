//! The figures against SciPy's, and the decisions made from them.

use ndarray::{Array2, Axis};
use quantloom_metrics::{CaseScore, Comparison, Error, Gates, Position, Scores, Split, Summary, select};
use serde_json::Value;

fn assert_contains(found: &Value, expected: &Value, path: &str) {
    match expected {
        Value::Object(fields) => fields.iter().for_each(|(key, value)| assert_contains(&found[key], value, key)),
        Value::Array(items) => {
            items.iter().enumerate().for_each(|(index, item)| assert_contains(&found[index], item, path))
        }
        _ => assert!(
            (found.as_f64().unwrap() - expected.as_f64().unwrap()).abs() < 1e-7,
            "{path}: {found} is not {expected}"
        ),
    }
}

#[test]
fn the_summary_is_scipys_at_any_band_width() {
    let recorded: Value = serde_json::from_str(include_str!("scipy.json")).unwrap();
    let logits =
        |key: &str| Array2::from_shape_vec((24, 21), serde_json::from_value(recorded[key].clone()).unwrap()).unwrap();
    let (reference, candidate) = (logits("reference"), logits("candidate"));
    for width in [1, 5, 8, 21] {
        let mut comparison = Comparison::new(&serde_json::from_value::<Vec<_>>(recorded["targets"].clone()).unwrap());
        for (reference, candidate) in
            reference.axis_chunks_iter(Axis(1), width).zip(candidate.axis_chunks_iter(Axis(1), width))
        {
            comparison.add_band(reference, candidate).unwrap();
        }
        let summary = Summary::of(&comparison.finish().unwrap().chunks(6).collect::<Vec<_>>()).unwrap();
        assert_contains(&serde_json::json!(summary), &recorded["expected"], "");
    }
}

#[test]
fn logits_that_are_not_finite_give_no_figure() {
    for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        let candidate = Array2::from_shape_fn((1, 11), |(_, token)| if token == 9 { bad } else { 0.0 });
        assert!(matches!(
            Comparison::new(&[None]).add_band(Array2::zeros((1, 11)).view(), candidate.view()),
            Err(Error::NotFinite("candidate"))
        ));
    }
}

/// Cases by language, split, number of positions and KL.
fn scores(cases: &[(&str, Split, usize, f64)]) -> Scores {
    let case = |(index, &(language, split, count, kl)): (usize, &(&str, Split, usize, f64))| {
        let positions = vec![Position { kl, agree: true, margin: 1.0, target: Some([-1.0, -1.0]) }; count];
        CaseScore { id: index.to_string(), language: Some(language.into()), split, positions }
    };
    Scores(cases.iter().enumerate().map(case).collect())
}

#[test]
fn a_language_or_a_case_fails_even_when_the_whole_passes() {
    let failed = |cases: &[_]| {
        Vec::from_iter(
            Gates::default().check(&scores(cases)).unwrap().into_iter().map(|f| format!("{} {}", f.scope, f.gate)),
        )
    };
    let good = ("en", Split::Heldout, 100, 0.01);
    assert!(failed(&[good]).is_empty());
    assert_eq!(
        failed(&[good, ("de", Split::Heldout, 5, 0.2), ("de", Split::Calibration, 100, 0.0)]),
        ["language de kl"]
    );
    assert_eq!(failed(&[good, ("en", Split::Heldout, 5, 0.4)]), ["case 1 case_kl"]);
}

#[test]
fn selection_ignores_heldout_results_and_larger_builds() {
    let candidate = |bytes, calibration, heldout| {
        (
            bytes,
            scores(&[("en", Split::Calibration, 1, calibration), ("en", Split::Heldout, 9, heldout)])
                .calibration_kl()
                .unwrap(),
        )
    };
    let selection = select(&[candidate(1000, 0.2, 0.0), candidate(1005, 0.1, 9.0), candidate(1100, 0.0, 0.0)]).unwrap();
    assert_eq!((selection.selected, selection.controls), (1, vec![2]));
    assert_eq!(scores(&[("en", Split::Heldout, 9, 0.1)]).calibration_kl(), None);
}

#[test]
fn windows_that_agree_by_chance_leave_top1_uncertain() {
    let position = |index| quantloom_metrics::Position { kl: 0.1, agree: index > 0, margin: 1.0, target: None };
    let window: Vec<_> = (0..8).map(position).collect();
    let [low, high] = quantloom_metrics::Summary::of(&[&window[..]; 3]).unwrap().top1_interval.unwrap();
    // scipy.stats.binomtest(21, 24).proportion_ci(method="wilson")
    assert!((low - 0.689_961).abs() < 1e-6 && (high - 0.956_557).abs() < 1e-6, "{low} {high}");
}
