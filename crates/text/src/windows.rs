//! Cuts tokens into windows, and picks among them.

/// The tokens in a calibration window.
pub const WINDOW: usize = 512;

/// Cuts `tokens` into windows of `length`, of which the last may be shorter.
///
/// As in llama.cpp, `bos` takes the place of each window's first token. It is never doubled: where it is the second
/// token, the window starts there.
///
/// ```
/// assert_eq!(quantloom_text::cut(&[0, 5, 6, 7, 0, 8, 9, 4, 3], 3, Some(0)), [vec![0, 5, 6], vec![0, 8, 9], vec![0, 3]]);
/// ```
///
/// # Panics
/// If `length` is zero.
pub fn cut(mut tokens: &[u32], length: usize, bos: Option<u32>) -> Vec<Vec<u32>> {
    let mut windows = Vec::new();
    while !tokens.is_empty() {
        while bos.is_some() && tokens.get(1).copied() == bos {
            tokens = &tokens[1..];
        }
        let (window, rest) = tokens.split_at(length.min(tokens.len()));
        let mut window = window.to_vec();
        window[0] = bos.unwrap_or(window[0]);
        windows.push(window);
        tokens = rest;
    }
    windows
}

pub(crate) fn count_tokens(windows: &[Vec<u32>]) -> usize {
    windows.iter().map(Vec::len).sum()
}

/// Takes `count` evenly spaced items out of `items`.
pub(crate) fn take_evenly<T>(items: &mut Vec<T>, count: usize) -> Vec<T> {
    let total = items.len();
    let count = count.min(total);
    let taken_of_first = |items: usize| (items * count + total / 2) / total;
    let mut seen = 0;
    let is_taken = |_: &mut T| {
        seen += 1;
        taken_of_first(seen) > taken_of_first(seen - 1)
    };
    items.extract_if(.., is_taken).collect()
}

/// Up to `count` windows of one token each, from all over a vocabulary of this size. A vocabulary starts with its
/// commonest tokens, so these are all the early ones and ever fewer of the later.
pub fn lone_tokens(count: usize, vocabulary: usize) -> Vec<Vec<u32>> {
    let count = count.min(vocabulary);
    let spread = |index: usize| (vocabulary as f64 * (index as f64 / count as f64).powi(3)) as usize;
    (0..count).map(|index| vec![index.max(spread(index)) as u32]).collect()
}
