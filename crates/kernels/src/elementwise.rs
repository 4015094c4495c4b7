//! Element-wise work on rows. Each kernel is plain code that is compiled once per instruction set.

/// Defines functions whose bodies run with the widest vectors that the CPU has.
#[macro_export]
macro_rules! kernels {
    ($($(#[$doc:meta])* $vis:vis fn $name:ident($($arg:ident: $type:ty),* $(,)?) $(-> $result:ty)? $body:block)*) => {$(
        $(#[$doc])*
        $vis fn $name($($arg: $type),*) $(-> $result)? {
            #[inline(always)]
            fn body($($arg: $type),*) $(-> $result)? $body
            $crate::fearless_simd::dispatch!($crate::fearless_simd::Level::new(), _simd => body($($arg),*))
        }
    )*};
}

/// The values in the widest vector.
pub const LANES: usize = 16;

/// `e^x` to about one unit in the last place, without branches, and within a kernel without calls. It is exactly 0
/// below -80, where the subnormal products that would follow are slow on some processors.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding 1.5 * 2^23 rounds to a whole number and leaves it in the low mantissa bits.
    const SHIFT: f32 = 12_582_912.0;
    const LN_2_HIGH: f32 = 0.693_359_4;
    const LN_2_LOW: f32 = -2.121_944_4e-4;
    let bounded = x.clamp(-80.0, 88.0);
    let shifted = bounded.mul_add(std::f32::consts::LOG2_E, SHIFT);
    let rest = (shifted - SHIFT).mul_add(-LN_2_LOW, (shifted - SHIFT).mul_add(-LN_2_HIGH, bounded));
    let terms = [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let taylor = terms.into_iter().fold(1.0f32 / 720.0, |sum, term| sum.mul_add(rest, term));
    if x < -80.0 { 0.0 } else { taylor * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23) }
}

/// `1 / (1 + e^-x)`.
#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// `x * sigmoid(x)`.
#[inline(always)]
pub fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

/// The derivative of [`silu`].
#[inline(always)]
pub fn silu_slope(x: f32) -> f32 {
    sigmoid(x) * (1.0 + x * (1.0 - sigmoid(x)))
}

/// Folds `term(a[i], b[i])` in 16 interleaved chains, which fixes the order of a sum and lets it be vector code.
#[inline(always)]
fn reduce(a: &[f32], b: &[f32], start: f32, term: impl Fn(f32, f32) -> f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    let ((a_blocks, a_rest), (b_blocks, b_rest)) = (a.as_chunks::<LANES>(), b[..a.len()].as_chunks::<LANES>());
    let mut lanes = [start; LANES];
    for (a, b) in a_blocks.iter().zip(b_blocks) {
        for lane in 0..LANES {
            lanes[lane] = join(lanes[lane], term(a[lane], b[lane]));
        }
    }
    a_rest.iter().zip(b_rest).fold(join_lanes(lanes, &join), |sum, (&a, &b)| join(sum, term(a, b)))
}

#[inline(always)]
fn join_lanes(lanes: [f32; LANES], join: impl Fn(f32, f32) -> f32) -> f32 {
    // Kept opaque, or the compiler narrows the loop that made them to suit this step.
    let lanes = std::hint::black_box(lanes);
    let quarters: [f32; 4] =
        std::array::from_fn(|i| join(join(lanes[i], lanes[i + 4]), join(lanes[i + 8], lanes[i + 12])));
    join(join(quarters[0], quarters[1]), join(quarters[2], quarters[3]))
}

/// [`dot`] for use within a kernel.
#[inline(always)]
pub fn inner_product(a: &[f32], b: &[f32]) -> f32 {
    reduce(a, b, 0.0, |a, b| a * b, |a, b| a + b)
}

/// The nearest bfloat16, ties to even.
#[inline(always)]
pub(crate) fn half_bits(value: f32) -> u16 {
    let bits = value.to_bits();
    (bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16
}

#[inline(always)]
fn maximum(values: &[f32]) -> f32 {
    reduce(values, values, f32::NEG_INFINITY, |a, _| a, |a, b| if b > a { b } else { a })
}

#[inline(always)]
fn exp_and_sum(values: &mut [f32], offset: f32) -> f32 {
    let ((blocks, rest), mut lanes) = (values.as_chunks_mut::<LANES>(), [0.0; LANES]);
    for block in blocks {
        for (value, sum) in block.iter_mut().zip(&mut lanes) {
            *value = exp(*value - offset);
            *sum += *value;
        }
    }
    rest.iter_mut().for_each(|value| *value = exp(*value - offset));
    rest.iter().fold(join_lanes(lanes, |a, b| a + b), |sum, value| sum + value)
}

kernels! {
    /// Rounds to bfloat16, as bits.
    pub fn halve(values: &[f32], halves: &mut [u16]) {
        for (half, &value) in halves.iter_mut().zip(values) {
            *half = half_bits(value);
        }
    }

    /// The sum of `a * b`.
    pub fn dot(a: &[f32], b: &[f32]) -> f32 {
        inner_product(a, b)
    }

    /// `y += factor * x`.
    pub fn add_scaled(y: &mut [f32], factor: f32, x: &[f32]) {
        for (y, x) in y.iter_mut().zip(x) {
            *y += factor * x;
        }
    }

    /// `y += a * b`.
    pub fn add_product(y: &mut [f32], a: &[f32], b: &[f32]) {
        for ((y, a), b) in y.iter_mut().zip(a).zip(b) {
            *y += a * b;
        }
    }

    /// The largest value.
    pub fn largest(values: &[f32]) -> f32 {
        maximum(values)
    }

    /// Replaces each value by `e^(value - offset)`, and returns their sum.
    pub fn exponentiate(values: &mut [f32], offset: f32) -> f32 {
        exp_and_sum(values, offset)
    }

    /// Replaces scores by their softmax.
    pub fn softmax(values: &mut [f32]) {
        let factor = exp_and_sum(values, maximum(values)).recip();
        for value in values {
            *value *= factor;
        }
    }

    /// `x = x / sqrt(mean(x²) + epsilon) * weight`.
    pub fn rms_norm(x: &mut [f32], weight: &[f32], epsilon: f32) {
        let inverse = (inner_product(x, x) / x.len() as f32 + epsilon).sqrt().recip();
        for (x, weight) in x.iter_mut().zip(weight) {
            *x = *x * inverse * weight;
        }
    }

    /// Turns the gradient at [`rms_norm`]'s output into that at its input `x`.
    pub fn rms_norm_backward(gradient: &mut [f32], x: &[f32], weight: &[f32], epsilon: f32) {
        let inverse = (inner_product(x, x) / x.len() as f32 + epsilon).sqrt().recip();
        for (gradient, weight) in gradient.iter_mut().zip(weight) {
            *gradient *= weight * inverse;
        }
        let along = inner_product(gradient, x) * inverse * inverse / x.len() as f32;
        for (gradient, x) in gradient.iter_mut().zip(x) {
            *gradient -= along * x;
        }
    }

    /// `value *= silu(gate)`.
    pub fn swiglu(value: &mut [f32], gate: &[f32]) {
        for (value, &gate) in value.iter_mut().zip(gate) {
            *value *= silu(gate);
        }
    }

    /// Replaces [`swiglu`]'s two inputs by their gradients.
    pub fn swiglu_backward(value: &mut [f32], gate: &mut [f32], gradient: &[f32]) {
        for ((value, gate), gradient) in value.iter_mut().zip(gate).zip(gradient) {
            (*value, *gate) = (gradient * silu(*gate), gradient * *value * silu_slope(*gate));
        }
    }
}
