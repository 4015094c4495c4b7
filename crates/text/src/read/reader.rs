//! From a file to the text that a job needs of it.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::decode::{BLOCK, Consumed, Decoded, MAX_BYTES, too_large};
use super::layout::Layout;
use super::records::Records;
use super::sample::{Coverage, Piece, Sample};
use super::shorten::Shortened;
use crate::{Error, Omission, Result, Tokenizer};

/// The start of a file that its layout is told from.
const HEAD_BYTES: usize = 256 << 10;
/// Text up to this size is always kept whole.
const MIN_BUDGET: usize = 1 << 20;
/// Several times what a token covers in any ordinary text.
const BYTES_PER_TOKEN: usize = 16;

/// An open text: plain, or chats and texts as JSON Lines or in a JSON array. It is read once, so it may be a pipe.
pub struct Reader<'a> {
    text: Decoded<'a>,
    layout: Layout,
}

/// What a [`Reader`] kept of a text.
#[derive(Clone, Debug)]
pub struct Excerpt {
    /// Each is tokenized on its own.
    passages: Vec<String>,
    omissions: BTreeSet<Omission>,
}

impl<'a> Reader<'a> {
    /// Opens a file or a pipe. One that ends in `.json`, `.jsonl` or `.ndjson` must be JSON.
    ///
    /// # Errors
    /// As [`new`](Self::new), and if the file passes 256 MiB.
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        if file.metadata()?.len() > MAX_BYTES {
            return Err(too_large());
        }
        let extension = path.extension().unwrap_or_default();
        let named_json = ["json", "jsonl", "ndjson"].iter().any(|json| extension.eq_ignore_ascii_case(json));
        Self::start(Decoded::new(file), named_json)
    }

    /// Reads the start of a stream, and tells its layout from that.
    ///
    /// # Errors
    /// If it cannot be read, or is neither UTF-8 nor marked as UTF-16.
    pub fn new(stream: impl Read + 'a) -> Result<Self> {
        Self::start(Decoded::new(stream), false)
    }

    fn start(mut text: Decoded<'a>, named_json: bool) -> Result<Self> {
        let layout = Layout::of(text.peek(HEAD_BYTES)?, named_json);
        Ok(Self { text, layout })
    }

    /// Whether this is a suite of cases: one JSON object with `cases`. Such a file has no excerpt.
    pub fn is_suite(&self) -> bool {
        self.layout == Layout::Suite
    }

    /// The whole text, or `None` if it has more than `limit` bytes.
    ///
    /// # Errors
    /// If it cannot be read or decoded, or passes 256 MiB.
    pub fn whole(&mut self, limit: usize) -> Result<Option<String>> {
        let text = self.text.take(limit)?;
        Ok(self.text.peek(BLOCK)?.is_empty().then_some(text))
    }

    /// What has been read so far. Nothing else can identify what came out of a pipe.
    pub fn consumed(&self) -> Consumed {
        self.text.consumed()
    }

    /// The bytes of text that [`excerpt`](Self::excerpt) keeps for a job of `tokens` tokens.
    pub fn budget(tokens: usize) -> usize {
        tokens.saturating_mul(BYTES_PER_TOKEN).max(MIN_BUDGET)
    }

    /// Keeps the [`budget`](Self::budget) for `tokens` tokens, with chats put through the model's template.
    ///
    /// # Errors
    /// If the text cannot be read or decoded, passes 256 MiB or is a suite. With the line or record, if JSON is
    /// malformed, a record has no known layout, or the template fails.
    pub fn excerpt(&mut self, tokenizer: &Tokenizer, coverage: Coverage, tokens: usize) -> Result<Excerpt> {
        let budget = Self::budget(tokens);
        let mut sample = Sample::new(coverage, budget);
        match self.layout {
            Layout::Suite => Err(Error::Input("it is a suite of cases, not a text".into())),
            Layout::Plain => {
                while !sample.is_complete() && !self.text.peek(BLOCK)?.is_empty() {
                    sample.offer(self.text.take(BLOCK)?);
                }
                Ok(Excerpt { passages: join_neighbours(&sample.take()), omissions: BTreeSet::new() })
            }
            Layout::Sequence | Layout::Array => {
                let json = Shortened::new(&mut self.text, Sample::new(coverage, budget));
                let mut records = Records::new(tokenizer, &mut sample, budget);
                records.read(json, self.layout == Layout::Array)?;
                let omissions = records.omissions;
                Ok(Excerpt { passages: sample.take().into_iter().map(|piece| piece.text).collect(), omissions })
            }
        }
    }
}

fn join_neighbours(blocks: &[Piece]) -> Vec<String> {
    let runs = blocks.chunk_by(|a, b| a.index + 1 == b.index);
    runs.map(|run| run.iter().map(|block| block.text.as_str()).collect()).collect()
}

impl Excerpt {
    /// Its first `count` tokens, or as many as it has. They start with BOS if the model's texts do.
    ///
    /// # Errors
    /// If the tokenizer fails.
    pub fn tokens(&self, tokenizer: &Tokenizer, count: usize) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        for passage in &self.passages {
            if tokens.len() == count {
                break;
            }
            tokens.extend(tokenizer.encode_start(passage, count - tokens.len())?);
        }
        let mut tokens = tokenizer.with_bos(tokens);
        tokens.truncate(count);
        Ok(tokens)
    }

    /// What the template left out of its chats.
    pub fn omissions(&self) -> &BTreeSet<Omission> {
        &self.omissions
    }
}
