use quantloom_arch::{Branch, Gate, Load, Model};

use crate::linear::BAND_ROWS;

/// An upper estimate of what one block holds while it runs a batch of `rows` tokens on the current thread pool,
/// with sequences of up to `longest` tokens. Tapes are not included.
pub fn working_bytes(model: &Model, rows: usize, longest: usize, backward: bool) -> u64 {
    let load = Load { rows, longest, threads: rayon::current_num_threads(), backward };
    let branches = model.all_blocks().flat_map(|block| &block.branches);
    let floats = branches.map(|branch| working_floats(model, branch, load)).max().unwrap_or(0);
    (size_of::<f32>() * floats) as u64
}

fn working_floats(model: &Model, branch: &Branch, load: Load) -> usize {
    let parts: usize = branch.inputs.iter().map(|&input| model[input].outputs()).sum();
    let inner = model[branch.output].columns();
    // A wave of experts holds up to three batches' worth of tokens.
    let copies = if let Gate::Routed(router) = &branch.gate { router.top_k.min(3) } else { 1 };
    let activations = load.rows * (3 * model.hidden + copies * (parts + inner + 2 * model.hidden));
    let gradients = if load.backward { activations } else { 0 };
    let bands = 4 * load.threads * BAND_ROWS * model.hidden.max(inner);
    branch.core.working_floats(load) + activations + gradients + bands
}
