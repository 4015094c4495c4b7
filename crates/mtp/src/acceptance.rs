use serde::{Deserialize, Serialize};

/// How often the draft at one depth was the trunk's own greedy choice.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Acceptance {
    /// 1 for the first drafted token.
    pub depth: usize,
    /// The drafts judged.
    pub drafts: u64,
    /// The share accepted, if any was judged.
    pub rate: Option<f64>,
}

/// Counts greedy acceptance along a fixed text, each depth given that the earlier drafts were accepted.
///
/// The trunk's choice is known only along the text, so a chain of drafts is followed only as far as the text agrees.
#[derive(Clone, Debug, Default)]
pub struct AcceptanceCounter {
    /// Drafts and acceptances by depth.
    counts: Vec<(u64, u64)>,
}

impl AcceptanceCounter {
    /// Adds one chain. Each step holds the draft, the trunk's choice for that place, and the text's token there.
    pub fn add(&mut self, chain: impl IntoIterator<Item = (u32, u32, Option<u32>)>) {
        for (depth, (draft, choice, text)) in chain.into_iter().enumerate() {
            if depth == self.counts.len() {
                self.counts.push((0, 0));
            }
            self.counts[depth].0 += 1;
            self.counts[depth].1 += u64::from(draft == choice);
            if draft != choice || text != Some(draft) {
                break;
            }
        }
    }

    /// The acceptance at depths 1 to `depths`.
    pub fn rates(&self, depths: usize) -> Vec<Acceptance> {
        let at = |index: usize| {
            let (drafts, accepted) = self.counts.get(index).copied().unwrap_or_default();
            Acceptance { depth: index + 1, drafts, rate: (drafts > 0).then(|| accepted as f64 / drafts as f64) }
        };
        (0..depths).map(at).collect()
    }
}
