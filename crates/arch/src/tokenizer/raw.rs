//! Cuts a JSON object into its members' texts, so that a large vocabulary is copied and never built as a tree.

use std::collections::BTreeMap;

/// As deep as serde_json goes.
const MAX_DEPTH: usize = 128;

/// The text of each member of the object in `text`, or `None` if that is no well-formed object.
pub(super) fn members(text: &str) -> Option<BTreeMap<String, &str>> {
    let mut cursor = Cursor { text, at: 0 };
    let mut members = BTreeMap::new();
    cursor.take(b'{')?;
    cursor.items(b'}', |cursor| {
        let key = serde_json::from_str(cursor.key()?).ok()?;
        members.insert(key, cursor.value(1)?);
        Some(())
    })?;
    cursor.peek().is_none().then_some(members)
}

struct Cursor<'a> {
    text: &'a str,
    at: usize,
}

impl<'a> Cursor<'a> {
    fn skip(&mut self, skipped: impl Fn(u8) -> bool) -> usize {
        let count = self.text.as_bytes()[self.at..].iter().take_while(|&&byte| skipped(byte)).count();
        self.at += count;
        count
    }

    /// The next byte that is no white space.
    fn peek(&mut self) -> Option<u8> {
        self.skip(|byte| byte.is_ascii_whitespace());
        self.text.as_bytes().get(self.at).copied()
    }

    fn take(&mut self, byte: u8) -> Option<()> {
        (self.peek()? == byte).then(|| self.at += 1)
    }

    /// Reads items with commas between them, and then `close`.
    fn items(&mut self, close: u8, mut item: impl FnMut(&mut Self) -> Option<()>) -> Option<()> {
        if self.take(close).is_some() {
            return Some(());
        }
        item(self)?;
        while self.take(b',').is_some() {
            item(self)?;
        }
        self.take(close)
    }

    fn string(&mut self) -> Option<&'a str> {
        self.take(b'"')?;
        let start = self.at - 1;
        loop {
            self.skip(|byte| byte >= b' ' && byte != b'"' && byte != b'\\');
            match self.text.as_bytes()[self.at..] {
                [b'\\', _, ..] => self.at += 2,
                [b'"', ..] => break,
                _ => return None,
            }
        }
        self.at += 1;
        Some(&self.text[start..self.at])
    }

    fn key(&mut self) -> Option<&'a str> {
        let key = self.string()?;
        self.take(b':')?;
        Some(key)
    }

    fn value(&mut self, depth: usize) -> Option<&'a str> {
        let first = self.peek().filter(|_| depth < MAX_DEPTH)?;
        let start = self.at;
        match first {
            b'"' => return self.string(),
            b'[' => {
                self.at += 1;
                self.items(b']', |cursor| cursor.value(depth + 1).map(drop))?;
            }
            b'{' => {
                self.at += 1;
                self.items(b'}', |cursor| cursor.key().and_then(|_| cursor.value(depth + 1)).map(drop))?;
            }
            _ => _ = self.skip(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(&byte)),
        }
        (self.at > start).then(|| &self.text[start..self.at])
    }
}
