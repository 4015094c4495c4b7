//! JSON with its very long strings thinned out, since a parser holds each string whole.

use std::io::{self, Cursor, Read};

use super::decode::{BLOCK, Decoded};
use super::sample::Sample;
use crate::Result;

/// A pair of surrogates, as `\ud83d\ude00`.
const LONGEST_ESCAPE: usize = 12;

pub(super) struct Shortened<'a, 'source> {
    text: &'a mut Decoded<'source>,
    in_string: bool,
    /// The blocks that lie wholly inside the present string.
    inner_blocks: Sample,
    ready: Cursor<String>,
}

impl<'a, 'source> Shortened<'a, 'source> {
    /// Of each string, its two ends are kept, and what `sample` chooses from between them.
    pub fn new(text: &'a mut Decoded<'source>, sample: Sample) -> Self {
        Self { text, in_string: false, inner_blocks: sample, ready: Cursor::default() }
    }

    fn next_output(&mut self) -> Result<String> {
        loop {
            let starts_in_string = self.in_string;
            let (block, has_quote) = self.next_block()?;
            if starts_in_string && !has_quote && !block.is_empty() {
                self.inner_blocks.offer(block);
            } else {
                return Ok(self.inner_blocks.take().into_iter().map(|piece| piece.text).chain([block]).collect());
            }
        }
    }

    /// A block that does not end inside an escape, and whether a string starts or ends in it.
    fn next_block(&mut self) -> Result<(String, bool)> {
        let ahead = self.text.peek(BLOCK + LONGEST_ESCAPE)?.as_bytes();
        let mut end = 0;
        let mut has_quote = false;
        while end < ahead.len().min(BLOCK) {
            end += match ahead[end..] {
                [b'"', ..] => {
                    self.in_string = !self.in_string;
                    has_quote = true;
                    1
                }
                [b'\\', b'u', b'd' | b'D', b'8' | b'9' | b'a' | b'b' | b'A' | b'B', _, _, b'\\', b'u', ..] => {
                    LONGEST_ESCAPE
                }
                [b'\\', b'u', ..] => 6,
                [b'\\', ..] => 2,
                _ => 1,
            };
        }
        Ok((self.text.take(end)?, has_quote))
    }
}

impl Read for Shortened<'_, '_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.ready.position() == self.ready.get_ref().len() as u64 {
            self.ready = Cursor::new(self.next_output().map_err(io::Error::other)?);
        }
        self.ready.read(buffer)
    }
}
