//! Upper estimates of what calibration and compensated rounding hold, apart from their tapes.

use quantloom_text::WINDOW;

use super::findings::with_panels;
use crate::arch::{Block, Branch, Model, Weights};
use crate::forward;
use crate::imatrix::PanelHessian;
use crate::score::BATCH_ROWS;
use crate::source::Source;

/// Weights that compensation rounds at once, where no output Hessian ties the rows together.
pub(crate) const BAND_WEIGHTS: usize = 4 << 20;

/// How far a job takes the calibration tokens.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Depth {
    /// Forward only, for an imatrix.
    Forward,
    /// Forward and backward.
    Backward,
    /// Then through the build, for compensated rounding.
    Rounding,
}

pub(crate) fn needed_bytes(source: &Source, tokens: usize, depth: Depth) -> u64 {
    let model = source.model();
    let rows = tokens.min(BATCH_ROWS);
    let held = source.resident_bytes() + statistics_bytes(model);
    if depth == Depth::Forward {
        return held + forward::working_bytes(model, rows, WINDOW, false);
    }
    let token_norms = 2 * size_of::<f32>() * (model.blocks.len() + 1) * tokens;
    let watching = model.blocks.iter().map(|block| watcher_bytes(model, block)).max().unwrap_or(0);
    let backward = forward::working_bytes(model, rows, WINDOW, true) + watching;
    let rounding = if depth == Depth::Rounding { rounding_bytes(model, tokens) } else { 0 };
    held + token_norms as u64 + backward.max(rounding)
}

/// Importance and sensitivity of every matrix, and one copy while they are read.
pub(super) fn statistics_bytes(model: &Model) -> u64 {
    let matrices = model.tensors().iter().filter(|tensor| tensor.is_matrix());
    matrices.map(|tensor| 4 * (2 * tensor.experts() * tensor.columns() + tensor.rows()) as u64).sum()
}

pub(super) fn panel_bytes(model: &Model, block: &Block) -> u64 {
    with_panels(block).map(|tensor| PanelHessian::bytes(model[tensor].outputs())).sum()
}

/// What the backward sweep holds of one block, beside the pass itself.
fn watcher_bytes(model: &Model, block: &Block) -> u64 {
    let probes = |branch: &Branch| 20 * (model.hidden.pow(2) + model[branch.output].columns().pow(2)) as u64;
    3 * panel_bytes(model, block) + block.branches.iter().map(probes).sum::<u64>()
}

fn rounding_bytes(model: &Model, tokens: usize) -> u64 {
    // Lone first tokens add up to a quarter.
    let tokens = tokens + tokens / 4;
    let branches = model.blocks.iter().flat_map(|block| &block.branches);
    let units = branches.map(|branch| unit_floats(model, branch, tokens)).max().unwrap_or(0);
    let streams = 4 * tokens * model.hidden + 4 * model.hidden.pow(2) + 3 * BAND_WEIGHTS;
    4 * (units + streams) as u64 + forward::working_bytes(model, tokens.min(BATCH_ROWS), WINDOW, false) / 2
}

/// What is held of one branch, or of the experts that are rounded at once.
fn unit_floats(model: &Model, branch: &Branch, tokens: usize) -> usize {
    let output = &model[branch.output];
    let inner = output.columns();
    let widest = branch.inputs.iter().map(|&input| model[input].outputs()).fold(inner, usize::max);
    let hessians_and_factors = 5 * model.hidden.max(inner).pow(2);
    let weights_and_corrections = 4 * model.hidden * widest;
    let each = hessians_and_factors + weights_and_corrections;
    if output.experts() == 1 {
        return each;
    }
    let share_of_tokens = (2.0 / model.sparsity()).min(1.0);
    let waiting_outputs = ((tokens * model.hidden) as f64 * share_of_tokens) as usize;
    rayon::current_num_threads() * (each + waiting_outputs)
}
