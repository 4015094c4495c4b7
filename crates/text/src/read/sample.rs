//! A bounded choice from a stream of unknown length.

use std::collections::BTreeMap;

/// Which parts of a text are read, if it has more than is needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coverage {
    /// Its start.
    Leading,
    /// Pieces from all over it.
    Spread,
}

impl Coverage {
    /// Pieces of low rank are kept. The multiples of the golden ratio that stay under any bound are evenly spaced, and
    /// unlike a fixed stride they do not fall in step with a file that alternates between kinds of text.
    fn rank(self, index: u64) -> u64 {
        match self {
            Self::Leading => index,
            Self::Spread => index.wrapping_mul(0x9e37_79b9_7f4a_7c15),
        }
    }
}

pub(super) struct Piece {
    /// Its place in the stream.
    pub index: u64,
    pub text: String,
}

impl Piece {
    fn bytes(&self) -> usize {
        // Empty pieces must fill a sample too.
        self.text.len().max(16)
    }
}

/// The pieces of lowest rank that together just reach a budget of bytes.
pub(super) struct Sample {
    coverage: Coverage,
    budget: usize,
    by_rank: BTreeMap<u64, Piece>,
    bytes: usize,
    next_index: u64,
}

impl Sample {
    pub fn new(coverage: Coverage, budget: usize) -> Self {
        Self { coverage, budget, by_rank: BTreeMap::new(), bytes: 0, next_index: 0 }
    }

    /// Whether the next piece would be kept, and so is worth making.
    pub fn wants_next(&self) -> bool {
        let rank = self.coverage.rank(self.next_index);
        self.bytes < self.budget || self.by_rank.last_key_value().is_some_and(|(&worst, _)| rank < worst)
    }

    /// Whether no later piece would be kept.
    pub fn is_complete(&self) -> bool {
        self.coverage == Coverage::Leading && !self.wants_next()
    }

    pub fn skip(&mut self) {
        self.next_index += 1;
    }

    pub fn offer(&mut self, text: String) {
        if self.wants_next() {
            let mut piece = Piece { index: self.next_index, text };
            piece.text.shrink_to_fit();
            self.bytes += piece.bytes();
            self.by_rank.insert(self.coverage.rank(piece.index), piece);
        }
        while let Some(worst) = self.by_rank.last_entry()
            && self.bytes - worst.get().bytes() >= self.budget
        {
            self.bytes -= worst.remove().bytes();
        }
        self.skip();
    }

    /// The pieces in the stream's order. The sample is then as new.
    pub fn take(&mut self) -> Vec<Piece> {
        let taken = std::mem::replace(self, Self::new(self.coverage, self.budget));
        let mut pieces: Vec<_> = taken.by_rank.into_values().collect();
        pieces.sort_by_key(|piece| piece.index);
        pieces
    }
}
