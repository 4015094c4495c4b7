//! Judges a calibration text beside a general one.

use std::collections::HashSet;
use std::fmt;

use crate::{Result, Tokenizer};

/// A text needs one distinct token for this many in as much general text. Source code has one for three.
const VARIETY: usize = 8;
/// The least overlap with a general text in pairs of bytes. English prose has 0.6, code 0.5, German 0.45, random
/// letters 0.38, and digits or another script under 0.1.
const MIN_LIKENESS: f64 = 0.4;
/// Fewer bytes cannot show all the common pairs, so less is asked of them.
const BYTES_FOR_FULL_LIKENESS: f64 = 2000.0;

/// Why a text cannot serve alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Weakness {
    /// It has too few tokens, once repeats are dropped.
    Short,
    /// It has too few distinct tokens.
    Monotonous,
    /// It is so unlike general text that rounding for it alone would harm everything else.
    Narrow,
}

impl fmt::Display for Weakness {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Short => "it has too little text",
            Self::Monotonous => "it has too few distinct tokens",
            Self::Narrow => "it is too unlike general text",
        })
    }
}

pub(crate) fn is_monotonous(text: &[u32], general: &[u32]) -> bool {
    let distinct = |tokens: &[u32]| HashSet::<&u32>::from_iter(tokens).len();
    VARIETY * distinct(text) < distinct(&general[..text.len().min(general.len())])
}

/// Bytes are compared, since an overlap in tokens would depend on the size of the vocabulary.
pub(crate) fn is_narrow(tokenizer: &Tokenizer, text: &[u32], general: &[u32]) -> Result<bool> {
    let text = tokenizer.decode(text)?;
    let general = tokenizer.decode(general)?;
    let likeness: f64 = pair_shares(&text).into_iter().zip(pair_shares(&general)).map(|(a, b)| a.min(b)).sum();
    let allowance = (text.len() as f64 / BYTES_FOR_FULL_LIKENESS).sqrt().min(1.0);
    Ok(likeness < MIN_LIKENESS * allowance)
}

fn pair_shares(text: &str) -> Vec<f64> {
    let mut shares = vec![0.0; 1 << 16];
    for pair in text.as_bytes().windows(2) {
        shares[usize::from(pair[0]) << 8 | usize::from(pair[1])] += 1.0 / text.len() as f64;
    }
    shares
}
