use fearless_simd::Level;
use ndarray::s;

use super::{COLUMNS, Put, blas, panels};
use crate::{Matrix, Precision};

/// Every instruction set with fused multiply-adds that this processor has.
fn levels() -> Vec<Level> {
    #[cfg(target_arch = "x86_64")]
    return [Level::new()].into_iter().chain(Level::new().as_avx2().map(Level::Avx2)).collect();
    #[cfg(not(target_arch = "x86_64"))]
    vec![Level::new()]
}

fn random(rng: &mut fastrand::Rng, shape: (usize, usize), by_columns: bool) -> Matrix {
    let values = Matrix::from_shape_simple_fn(if by_columns { (shape.1, shape.0) } else { shape }, || rng.f32() - 0.5);
    if by_columns { values.reversed_axes() } else { values }
}

#[test]
fn products_of_any_shape_and_layout_match_ndarray() {
    let mut rng = fastrand::Rng::with_seed(1);
    for case in 0..120 {
        let (rows, columns) = (rng.usize(1..if case % 8 == 0 { 220 } else { 20 }), rng.usize(1..150));
        let depth = rng.usize(1..if case % 10 == 1 { 3300 } else { 70 });
        let origin = [2 * rng.usize(..3), COLUMNS * rng.usize(..2)];
        let (left, out) =
            (random(&mut rng, (rows, depth), case & 1 == 1), random(&mut rng, (rows, columns + 3), false));
        let right = random(&mut rng, (origin[0] + depth, origin[1] + columns + case % 3), case & 2 == 2);
        let put = if rng.bool() { Put::Added } else { Put::Scaled(0.75) };
        let mut expected = out.clone();
        let yardstick = blas::Operand::new(right.view(), Precision::Exact);
        yardstick.multiply(left.view(), origin, put, expected.slice_mut(s![.., ..columns]));
        for level in levels().into_iter().chain([Level::baseline()]) {
            for (precision, tolerance) in [(Precision::Exact, 2e-6), (Precision::Half, 2e-3)] {
                let (operand, mut found) = (panels::Operand::at(level, right.view(), precision), out.clone());
                operand.multiply(left.view(), origin, put, found.slice_mut(s![.., ..columns]));
                let close = (&found - &expected).iter().all(|gap| gap.abs() < tolerance * (depth as f32).sqrt());
                assert!(close, "case {case}, {level:?}, {precision:?}");
            }
        }
    }
}

#[test]
fn sums_are_taken_in_order_on_every_instruction_set() {
    let mut rng = fastrand::Rng::with_seed(2);
    let (left, right) = (random(&mut rng, (7, 1700), false), random(&mut rng, (1700, 70), true));
    let sum = |(row, column)| (0..1700).fold(0.0, |sum, term| left[[row, term]].mul_add(right[[term, column]], sum));
    for level in levels() {
        let (operand, mut found) = (panels::Operand::at(level, right.view(), Precision::Exact), Matrix::zeros((7, 70)));
        operand.multiply(left.view(), [0, 0], Put::Scaled(1.0), found.view_mut());
        assert_eq!(found, Matrix::from_shape_fn((7, 70), sum), "{level:?}");
    }
}

#[test]
fn columns_are_read_in_order() {
    let right = random(&mut fastrand::Rng::with_seed(3), (700, 83), true);
    let read = |columns: std::ops::Range<usize>, out: &mut [f32]| {
        out.copy_from_slice(right.t().slice(s![columns, ..]).to_slice().unwrap());
        Ok::<(), std::convert::Infallible>(())
    };
    let (identity, [mut ours, mut theirs]) = (Matrix::eye(700), [0; 2].map(|_| Matrix::zeros(right.dim())));
    let operand = panels::Operand::read(right.dim(), Precision::Exact, read).unwrap();
    operand.multiply(identity.view(), [0, 0], Put::Added, ours.view_mut());
    let operand = blas::Operand::read(right.dim(), Precision::Exact, read).unwrap();
    operand.multiply(identity.view(), [0, 0], Put::Added, theirs.view_mut());
    assert_eq!([&ours, &theirs], [&right; 2]);
}
