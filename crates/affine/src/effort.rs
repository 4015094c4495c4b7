/// How hard a [`Compensator`](crate::Compensator) works. The default is 24 grids, one sweep, and gains restored up to 3 bits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Effort {
    /// How many scales and biases each group tries. Each is judged by rounding the whole group with feedback.
    pub grids: usize,
    /// Passes of coordinate descent over the finished codes, scales and biases, against the whole Hessian.
    pub sweeps: usize,
    /// Up to this many bits, each row is scaled until its error is orthogonal to it. Least squares shrinks rows, and
    /// the shrinkage adds up over layers.
    pub restore_gain_to_bits: usize,
}

impl Default for Effort {
    fn default() -> Self {
        Self { grids: 24, sweeps: 1, restore_gain_to_bits: 3 }
    }
}
