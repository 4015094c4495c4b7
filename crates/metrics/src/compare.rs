use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x16, f64x8, u64x8};
use ndarray::ArrayView2;
use serde::{Deserialize, Serialize};

use crate::Error;

/// What was found at one position.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Position {
    /// KL(reference ‖ candidate) in nats.
    pub kl: f64,
    /// Whether both put the same token first.
    pub agree: bool,
    /// The reference's lead of its first token over its second, in logits.
    pub margin: f64,
    /// The target's log-probability under the reference and under the candidate.
    pub target: Option<[f64; 2]>,
}

/// One model's softmax so far.
#[derive(Clone, Copy)]
struct Side {
    first: f32,
    second: f32,
    best: usize,
    /// The sum of `e^(logit - first)`.
    mass: f64,
    target: f32,
}

#[derive(Clone, Copy)]
struct Running {
    reference: Side,
    candidate: Side,
    /// The sum of `e^(reference - first) * (reference - candidate)`.
    gap: f64,
    target: Option<u32>,
}

/// Compares two models at some positions without ever holding all of their logits. Otherwise, see [`compare`].
#[derive(Clone)]
pub struct Comparison {
    positions: Vec<Running>,
    seen: usize,
}

/// Compares whole rows of `vocabulary` logits, one row per entry of `targets`: the true next token, where it is known.
///
/// A token that a runtime masks out must have the logit `f32::MIN`, not minus infinity. Mask it in both: where only the
/// candidate rules out a token, the KL is all but infinite.
///
/// # Errors
/// [`Error::Shape`] unless both hold that many rows and every target is in them, and [`Error::NotFinite`].
pub fn compare(
    reference: &[f32],
    candidate: &[f32],
    vocabulary: usize,
    targets: &[Option<u32>],
) -> Result<Vec<Position>, Error> {
    let rows = |logits| {
        let view = ndarray::aview1(logits);
        let misfit = |_| Error::Shape(format!("{} logits are not {} rows of {vocabulary}", view.len(), targets.len()));
        view.into_shape_with_order((targets.len(), vocabulary)).map_err(misfit)
    };
    let mut comparison = Comparison::new(targets);
    comparison.add_band(rows(reference)?, rows(candidate)?)?;
    comparison.finish()
}

impl Comparison {
    /// Starts on one position per entry of `targets`: the true next token, where it is known.
    pub fn new(targets: &[Option<u32>]) -> Self {
        let side = Side { first: f32::MIN, second: f32::MIN, best: 0, mass: 0.0, target: 0.0 };
        let start = |&target| Running { reference: side, candidate: side, gap: 0.0, target };
        Self { positions: targets.iter().map(start).collect(), seen: 0 }
    }

    /// Adds a band of the vocabulary: the logits of the token ids after those added so far, one row per position.
    ///
    /// # Errors
    /// [`Error::Shape`] if the shapes differ or have another number of rows, and [`Error::NotFinite`].
    pub fn add_band(&mut self, reference: ArrayView2<f32>, candidate: ArrayView2<f32>) -> Result<(), Error> {
        if reference.dim() != candidate.dim() || reference.nrows() != self.positions.len() {
            let shapes = format!("{:?} and {:?}", reference.shape(), candidate.shape());
            return Err(Error::Shape(format!("logits of {shapes} do not fit {} positions", self.positions.len())));
        }
        let reference = reference.as_standard_layout();
        let candidate = candidate.as_standard_layout();
        let pairs = reference.rows().into_iter().zip(candidate.rows());
        for (running, (reference, candidate)) in self.positions.iter_mut().zip(pairs) {
            let rows = [reference, candidate].map(|row| row.to_slice().expect("the layout is standard"));
            dispatch!(Level::new(), simd => running.add(simd, self.seen, rows))?;
        }
        self.seen += reference.ncols();
        Ok(())
    }

    /// The results, once the whole vocabulary has been added.
    ///
    /// # Errors
    /// [`Error::Shape`] if no logits were added, or a target lies past them.
    pub fn finish(self) -> Result<Vec<Position>, Error> {
        self.positions.iter().map(|running| running.finish(self.seen)).collect()
    }
}

/// Sixteen logits from `start` on. The padding has no mass.
#[inline(always)]
fn load<S: Simd>(simd: S, logits: &[f32], start: usize) -> f32x16<S> {
    let padded = || std::array::from_fn(|lane| logits.get(start + lane).copied().unwrap_or(f32::MIN));
    f32x16::load_array(simd, logits[start..].first_chunk().copied().unwrap_or_else(padded))
}

/// `e^x` for `x <= 0`, to 1e-11.
#[inline(always)]
fn exp<S: Simd>(x: f64x8<S>) -> f64x8<S> {
    // Adding 1.5 * 2^52 rounds to a whole number and leaves it in the low mantissa bits.
    const SHIFT: f64 = 6_755_399_441_055_744.0;
    let shifted = x.max(-700.0).mul_add(std::f64::consts::LOG2_E, SHIFT);
    let rest = (shifted - SHIFT).mul_add(-std::f64::consts::LN_2, x.max(-700.0));
    let mut taylor = f64x8::splat(x.token(), 1.0 / 362_880.0);
    for factorial in [40_320.0, 5040.0, 720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        taylor = taylor.mul_add(rest, 1.0 / factorial);
    }
    let exponent: u64x8<S> = (shifted.to_bits() + 1023) << 52;
    taylor * f64x8::from_bits(exponent)
}

impl Side {
    /// The logarithm of the softmax's denominator.
    fn normalizer(&self) -> f64 {
        f64::from(self.first) + self.mass.ln()
    }

    /// Takes in a band's leaders and target, and returns the factor on earlier sums. `None` if it is not finite.
    #[inline(always)]
    fn scan<S: Simd>(&mut self, simd: S, seen: usize, logits: &[f32], target: Option<u32>) -> Option<f64> {
        let earlier_first = self.first;
        let mut largest = f32x16::splat(simd, f32::MIN);
        // Zero times an infinity or a NaN is NaN, and times anything else zero.
        let mut poison = f32x16::splat(simd, 0.0);
        for start in (0..logits.len()).step_by(16) {
            let values = load(simd, logits, start);
            largest = largest.max(values);
            poison += values * 0.0;
        }
        if largest.reduce_max() > self.second {
            for (token, &logit) in (seen..).zip(logits) {
                if logit > self.first {
                    self.second = self.first;
                    self.first = logit;
                    self.best = token;
                } else if logit > self.second {
                    self.second = logit;
                }
            }
        }
        if let Some(&logit) = target.and_then(|target| logits.get((target as usize).checked_sub(seen)?)) {
            self.target = logit;
        }
        poison.simd_eq(0.0).all_true().then(|| (f64::from(earlier_first) - f64::from(self.first)).exp())
    }
}

impl Running {
    fn finish(&self, vocabulary: usize) -> Result<Position, Error> {
        let Self { reference, candidate, gap, target } = self;
        let token = target.unwrap_or(0);
        if token as usize >= vocabulary {
            return Err(Error::Shape(format!("token {token} is past the {vocabulary} logits given")));
        }
        let normalizers = [reference.normalizer(), candidate.normalizer()];
        let log_probabilities =
            [f64::from(reference.target) - normalizers[0], f64::from(candidate.target) - normalizers[1]];
        Ok(Position {
            kl: (gap / reference.mass - (normalizers[0] - normalizers[1])).max(0.0),
            agree: reference.best == candidate.best,
            margin: f64::from(reference.first) - f64::from(reference.second),
            target: target.and(Some(log_probabilities)),
        })
    }

    #[inline(always)]
    fn add<S: Simd>(&mut self, simd: S, seen: usize, [reference, candidate]: [&[f32]; 2]) -> Result<(), Error> {
        let Self { reference: ours, candidate: theirs, .. } = self;
        let our_factor = ours.scan(simd, seen, reference, self.target).ok_or(Error::NotFinite("reference"))?;
        let their_factor = theirs.scan(simd, seen, candidate, self.target).ok_or(Error::NotFinite("candidate"))?;
        let [mut our_mass, mut their_mass, mut gap] = [f64x8::splat(simd, 0.0); 3];
        for start in (0..reference.len()).step_by(16) {
            let (p_low, p_high) = load(simd, reference, start).widen();
            let (q_low, q_high) = load(simd, candidate, start).widen();
            for (p, q) in [(p_low, q_low), (p_high, q_high)] {
                let weight = exp(p - f64::from(ours.first));
                our_mass += weight;
                gap = weight.mul_add(p - q, gap);
                their_mass += exp(q - f64::from(theirs.first));
            }
        }
        ours.mass = ours.mass * our_factor + our_mass.reduce_sum();
        theirs.mass = theirs.mass * their_factor + their_mass.reduce_sum();
        self.gap = self.gap * our_factor + gap.reduce_sum();
        Ok(())
    }
}
