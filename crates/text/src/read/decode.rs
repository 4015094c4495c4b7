//! A stream of bytes as text, without its byte order mark and with `\n` for any line end.

use std::io::Read;

use sha2::{Digest, Sha256};

use crate::{Error, Result};

pub(super) const MAX_BYTES: u64 = 256 << 20;
/// The unit in which text is read, and in which a long one is sampled. It is a few windows' worth.
pub(super) const BLOCK: usize = 8 << 10;

pub(super) fn too_large() -> Error {
    Error::Input(format!("the file passes the limit of {} MiB for text", MAX_BYTES >> 20))
}

/// The bytes that have been read of a stream.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Consumed {
    /// Their number.
    pub bytes: u64,
    /// Their SHA-256 in lower-case hex.
    pub sha256: String,
    /// Whether they are the whole stream.
    pub is_whole: bool,
}

pub(super) struct Decoded<'a> {
    source: Box<dyn Read + 'a>,
    decoder: encoding_rs::Decoder,
    pending: String,
    bytes_read: u64,
    hasher: Sha256,
    after_return: bool,
    ended: bool,
}

impl<'a> Decoded<'a> {
    pub fn new(source: impl Read + 'a) -> Self {
        Self {
            source: Box::new(source),
            decoder: encoding_rs::UTF_8.new_decoder(),
            pending: String::new(),
            bytes_read: 0,
            hasher: Sha256::new(),
            after_return: false,
            ended: false,
        }
    }

    /// The next `bytes` bytes in whole characters, or what is left.
    pub fn peek(&mut self, bytes: usize) -> Result<&str> {
        while self.pending.len() < bytes && !self.ended {
            self.decode_block()?;
        }
        Ok(&self.pending[..self.pending.floor_char_boundary(bytes)])
    }

    /// Removes and returns what [`peek`](Self::peek) shows.
    pub fn take(&mut self, bytes: usize) -> Result<String> {
        let end = self.peek(bytes)?.len();
        let rest = self.pending.split_off(end);
        Ok(std::mem::replace(&mut self.pending, rest))
    }

    pub fn consumed(&self) -> Consumed {
        let sha256 = self.hasher.clone().finalize().iter().map(|byte| format!("{byte:02x}")).collect();
        Consumed { bytes: self.bytes_read, sha256, is_whole: self.ended }
    }

    fn decode_block(&mut self) -> Result<()> {
        let mut raw = Vec::with_capacity(BLOCK);
        self.source.by_ref().take(BLOCK as u64).read_to_end(&mut raw)?;
        self.ended = raw.len() < BLOCK;
        self.hasher.update(&raw);
        self.bytes_read += raw.len() as u64;
        if self.bytes_read > MAX_BYTES {
            return Err(too_large());
        }
        let mut text = String::with_capacity(self.decoder.max_utf8_buffer_length(BLOCK).expect("a block is small"));
        let (_, _, malformed) = self.decoder.decode_to_string(&raw, &mut text, self.ended);
        if malformed {
            return Err(Error::Input("the file is not valid UTF-8; save it as UTF-8".into()));
        }
        // A block may end between the two halves of a line end.
        let fresh = text.strip_prefix('\n').filter(|_| self.after_return).unwrap_or(&text);
        if fresh.contains('\r') {
            self.pending += &fresh.replace("\r\n", "\n").replace('\r', "\n");
        } else {
            self.pending += fresh;
        }
        self.after_return = text.ends_with('\r');
        Ok(())
    }
}
