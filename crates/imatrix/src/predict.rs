//! The error model, and the sampling that makes it cheap.

use ndarray::ArrayView2;

/// For each row, the sum of `columns[c] * row[c]²`.
///
/// With a weight error as `rows` and mean squared inputs as `columns`, these add up to the projection's mean squared
/// output error.
///
/// # Panics
/// Unless there is one of `columns` for each column.
pub fn weighted_squares(rows: ArrayView2<f32>, columns: &[f32]) -> Vec<f64> {
    rows.pow2().dot(&ndarray::aview1(columns)).into_iter().map(f64::from).collect()
}

/// [`weighted_squares`] of weights, with no column counting for more than 30 times the median.
///
/// A few inputs are huge on one token in hundreds. They would make every error look small beside the output.
///
/// # Panics
/// As `weighted_squares`.
pub fn typical_energy(weights: ArrayView2<f32>, columns: &[f32]) -> Vec<f64> {
    weighted_squares(weights, &clipped(columns))
}

pub(crate) fn clipped(columns: &[f32]) -> Vec<f32> {
    let typical = median(columns.to_vec());
    let limit = if typical > 0.0 { 30.0 * typical } else { f32::INFINITY };
    columns.iter().map(|column| column.min(limit)).collect()
}

pub(crate) fn median(mut values: Vec<f32>) -> f32 {
    let middle = values.len() / 2;
    if values.is_empty() { 0.0 } else { *values.select_nth_unstable_by(middle, f32::total_cmp).1 }
}

/// Up to `count` indices, evenly spaced through the mass of `weights`, each with the mass that it stands for.
///
/// The sum of `mass * f(index)` estimates the sum of `weights[index] * f(index)`. It is exact if there are no more
/// than `count` weights.
pub fn sample_rows(weights: &[f32], count: usize) -> Vec<(usize, f64)> {
    let masses = weights.iter().map(|&weight| f64::from(weight)).enumerate();
    if weights.len() <= count {
        return masses.filter(|&(_, mass)| mass > 0.0).collect();
    }
    let stride = masses.clone().map(|(_, mass)| mass).sum::<f64>() / count as f64;
    // The marks move about within their strides, so that they do not fall in step with heads or experts.
    let mark = |number: usize| (number as f64 + (0.5 + number as f64 * 0.618_033_988_749_895).fract()) * stride;
    let mut sample = Vec::new();
    let mut passed = 0.0;
    let mut marks = 0;
    for (index, mass) in masses {
        passed += mass;
        let hits = (marks..count).take_while(|&number| mark(number) < passed).count();
        marks += hits;
        if hits > 0 {
            sample.push((index, hits as f64 * stride));
        }
    }
    sample
}
