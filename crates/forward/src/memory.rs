use quantloom_arch::{Branch, Core, Gate, Model};

use crate::attention::QUERIES;
use crate::linear::BAND_ROWS;

/// An upper estimate of what one block holds while it runs a batch of `rows` tokens on the current thread pool,
/// with sequences of up to `longest` tokens. Tapes are not included.
pub fn working_bytes(model: &Model, rows: usize, longest: usize, backward: bool) -> u64 {
    let (threads, hidden) = (rayon::current_num_threads(), model.hidden);
    let floats = |branch: &Branch| {
        let parts: usize = branch.inputs.iter().map(|&input| model[input].outputs()).sum();
        let inner = model[branch.output].columns();
        // A wave of experts holds up to three batches' worth of tokens.
        let copies = if let Gate::Routed(router) = &branch.gate { router.top_k.min(3) } else { 1 };
        let core = match &branch.core {
            Core::Attention(a) => longest * (4 * a.kv_heads * a.head_dim + threads * 2 * (QUERIES + 2 * a.head_dim)),
            Core::Delta(d) if backward => 2 * rows * parts + longest * (threads * 32 + 3 * d.value_heads) * d.key_dim,
            Core::Delta(d) => rows * parts + inner * d.key_dim,
            Core::Swiglu => 0,
        };
        let activations = rows * (3 * hidden + copies * (parts + inner + 2 * hidden));
        core + activations * if backward { 2 } else { 1 } + 4 * threads * BAND_ROWS * hidden.max(inner)
    };
    4 * model.all_blocks().flat_map(|block| &block.branches).map(floats).max().unwrap_or(0) as u64
}
