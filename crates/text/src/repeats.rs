//! Finds the passages of a text that were there before.

use std::collections::HashSet;

/// The tokens that make a passage: about a line, and more than a set phrase or the marks between two turns of a chat.
pub(crate) const PASSAGE: usize = 12;

/// The passages that have been met.
#[derive(Default)]
pub(crate) struct Seen<'a>(HashSet<&'a [u32]>);

impl<'a> Seen<'a> {
    /// The stretches of `tokens` that lie between passages met before, in earlier calls or in this one.
    pub fn fresh_runs(&mut self, tokens: &'a [u32]) -> Vec<&'a [u32]> {
        let mut runs = Vec::new();
        let mut run_start = 0;
        for (start, passage) in tokens.windows(PASSAGE).enumerate() {
            if !self.0.insert(passage) {
                runs.extend(tokens.get(run_start..start).filter(|run| !run.is_empty()));
                run_start = start + PASSAGE;
            }
        }
        runs.extend(Some(&tokens[run_start..]).filter(|run| !run.is_empty()));
        runs
    }

    /// The share of the tokens of `windows` that lie in passages met before.
    pub fn repeated_share(&mut self, windows: &'a [Vec<u32>]) -> f64 {
        let all: usize = windows.iter().map(Vec::len).sum();
        let fresh: usize = windows.iter().flat_map(|window| self.fresh_runs(window)).map(<[u32]>::len).sum();
        (all - fresh) as f64 / all.max(1) as f64
    }
}
