//! An estimate of the memory that a build needs on a Mac.

use serde::{Deserialize, Serialize};

use crate::{Branch, Model};

const MAC_SIZES_GIB: [u64; 13] = [8, 16, 18, 24, 32, 36, 48, 64, 96, 128, 192, 256, 512];
/// mlx-lm reads a prompt in pieces of this many tokens.
const PREFILL: usize = 2048;
const RUNTIME_BYTES: u64 = 300 << 20;
const HEADROOM: f64 = 0.03;

/// What running a build takes. It is computed from shapes, and was never measured on a Mac.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MemoryEstimate {
    /// The tokens of context assumed, in one sequence.
    pub context: usize,
    /// Keys, values and recurrent states.
    pub cache_bytes: u64,
    /// The runtime, and its activations while it reads a prompt.
    pub working_bytes: u64,
    /// Those two and the weights.
    pub total_bytes: u64,
    /// The Mac memory sizes in GiB whose default GPU limit holds that with 3% to spare.
    pub fits_mac_gib: Vec<u64>,
}

impl MemoryEstimate {
    /// For a build of `model` whose weights take `weight_bytes`.
    pub fn of(model: &Model, weight_bytes: u64, context: usize) -> Self {
        let branches = model.blocks.iter().flat_map(|block| &block.branches);
        let per_token = branches.map(|branch| bytes_per_token(model, branch));
        // The allocator keeps one layer's buffers while the next fills its own.
        let working_bytes = RUNTIME_BYTES + (2 * context.min(PREFILL) * per_token.max().unwrap_or(0)) as u64;
        let cache_bytes = model.cache_bytes(context);
        let total_bytes = cache_bytes.saturating_add(weight_bytes + working_bytes);
        let fits = |&gib: &u64| total_bytes as f64 <= gpu_limit(gib) * (1.0 - HEADROOM);
        let fits_mac_gib = MAC_SIZES_GIB.into_iter().filter(fits).collect();
        Self { context, cache_bytes, working_bytes, total_bytes, fits_mac_gib }
    }
}

/// The activations of one branch.
fn bytes_per_token(model: &Model, branch: &Branch) -> usize {
    let output = &model[branch.output];
    let copies = (output.experts() as f64 * model.read_share(output)).ceil() as usize;
    let parts: usize = branch.inputs.iter().map(|&input| model[input].outputs()).sum();
    branch.core.activation_bytes() * copies * (parts + output.columns() + 2 * model.hidden)
}

/// Unless told otherwise, macOS lets the GPU have two thirds of the memory, or from 36 GiB on three quarters.
fn gpu_limit(gib: u64) -> f64 {
    let share = if gib < 36 { 2.0 / 3.0 } else { 0.75 };
    (gib << 30) as f64 * share
}

impl std::fmt::Display for MemoryEstimate {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(
            f,
            "{:.1} at {} tokens of context, ",
            bytesize::ByteSize(self.total_bytes).display().si(),
            self.context
        )?;
        match self.fits_mac_gib.first() {
            Some(gib) => write!(f, "which fits a Mac with {gib} GB or more, with headroom"),
            None => write!(f, "which fits no Mac"),
        }
    }
}
