use std::ops::Range;

/// A run of one sequence's tokens within a batch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    /// Which sequence.
    pub sequence: usize,
    /// The position of the first token in that sequence. Above 0, the batch before holds the earlier ones.
    pub position: usize,
    /// The batch's rows.
    pub rows: Range<usize>,
}

/// Tokens that pass through a block together.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Batch {
    /// One token per row.
    pub tokens: Vec<u32>,
    /// The sequences that the rows belong to, in order.
    pub segments: Vec<Segment>,
    /// The number of rows in all batches before this one.
    pub first: usize,
}

impl Batch {
    /// Packs sequences in order into batches of at most `rows` tokens. Only a longer sequence is cut.
    ///
    /// # Panics
    /// If `rows` is 0.
    pub fn pack(sequences: &[Vec<u32>], rows: usize) -> Vec<Self> {
        let mut batches: Vec<Self> = Vec::new();
        for (sequence, tokens) in sequences.iter().enumerate() {
            for (piece, tokens) in tokens.chunks(rows).enumerate() {
                let is_full = batches.last().is_none_or(|batch| batch.tokens.len() + tokens.len() > rows);
                if is_full {
                    let first = batches.last().map_or(0, |batch| batch.span().end);
                    batches.push(Self { first, ..Self::default() });
                }
                let batch = batches.last_mut().expect("one was just made");
                let start = batch.tokens.len();
                batch.segments.push(Segment { sequence, position: piece * rows, rows: start..start + tokens.len() });
                batch.tokens.extend(tokens);
            }
        }
        batches
    }

    /// The batch's rows among those of all batches.
    pub fn span(&self) -> Range<usize> {
        self.first..self.first + self.tokens.len()
    }

    /// Each row's sequence and position.
    pub fn places(&self) -> impl Iterator<Item = (usize, usize)> {
        self.segments
            .iter()
            .flat_map(|s| (s.position..s.position + s.rows.len()).map(|position| (s.sequence, position)))
    }

    /// Runs of whole segments with at least `rows` rows, apart from the last, each as a batch of its own.
    pub fn split(&self, rows: usize) -> impl Iterator<Item = Self> {
        let mut start = 0;
        let runs = self.segments.split_inclusive(move |segment| {
            let full = segment.rows.end - start >= rows;
            start = if full { segment.rows.end } else { start };
            full
        });
        runs.map(|run| self.part(run))
    }

    /// A run of this batch's segments as a batch of its own.
    fn part(&self, run: &[Segment]) -> Self {
        let start = run[0].rows.start;
        let end = run[run.len() - 1].rows.end;
        let moved =
            |segment: &Segment| Segment { rows: segment.rows.start - start..segment.rows.end - start, ..*segment };
        Self {
            tokens: self.tokens[start..end].to_vec(),
            segments: run.iter().map(moved).collect(),
            first: self.first + start,
        }
    }

    /// For each of `1..=depths`, the token that many places after each row in its sequence, or 0 past the end.
    ///
    /// # Panics
    /// If these are not the sequences that the batch was packed from.
    pub fn following(&self, sequences: &[Vec<u32>], depths: usize) -> Vec<Vec<u32>> {
        let token_at = |sequence: usize, position: usize| sequences[sequence].get(position).copied().unwrap_or(0);
        let ahead = |depth| self.places().map(|(sequence, position)| token_at(sequence, position + depth)).collect();
        (1..=depths).map(ahead).collect()
    }

    /// How many tokens of the first sequence came in earlier batches.
    pub fn past(&self) -> usize {
        self.segments.first().map_or(0, |segment| segment.position)
    }
}
