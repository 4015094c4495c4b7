//! Chooses the windows that calibration runs on, and those that it is checked on.

use std::borrow::Cow;

use crate::quality::{self, Weakness};
use crate::repeats::{PASSAGE, Seen};
use crate::windows::{WINDOW, count_tokens, cut, take_evenly};
use crate::{Coverage, Result, Tokenizer};

const SHORT_WINDOW: usize = 32;
const HELD_BACK_WINDOWS: usize = 8;
/// One window in this many is held back.
const HELD_BACK_ONE_IN: usize = 12;
/// Ordinary text repeats itself too, source code in up to half its tokens, and is left as it is.
const MAX_REPEATED_SHARE: f64 = 2.0 / 3.0;
/// A text with fewer tokens is too short to serve alone.
const ENOUGH_TOKENS: usize = 1024;
/// What a short text is made up to.
const MADE_UP_TOKENS: usize = 4096;

/// What calibration asks of a text.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Request {
    /// The most tokens to gather statistics on.
    pub tokens: usize,
    /// `Leading` takes the first windows, as llama-imatrix does, and holds none back. `Spread` takes windows from all
    /// over the text, holds up to eight back, and asks more of the text, as compensated rounding does.
    pub coverage: Coverage,
    /// The share of the windows that are cut into windows of 32, for their many first tokens.
    pub short_share: f32,
}

/// Windows of tokens, each of which starts with BOS if the model's texts do.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selection {
    /// The windows to gather statistics on.
    pub windows: Vec<Vec<u32>>,
    /// Windows that share no passage of 12 tokens with those, or with each other.
    pub held_back: Vec<Vec<u32>>,
    /// The tokens that were dropped from the text as repeats.
    pub repeats: usize,
    /// Why the general text was drawn on, if it was.
    pub weakness: Option<Weakness>,
    /// The tokens in `windows` that come from the general text.
    pub general_tokens: usize,
}

impl Selection {
    /// Takes windows from a text that is known to be good.
    pub fn of_general(tokenizer: &Tokenizer, general: &[u32], request: &Request) -> Self {
        let drawer = Drawer { request, bos: tokenizer.bos() };
        let selection = drawer.finish(vec![drawer.draw(general, request.tokens)]);
        Self { general_tokens: count_tokens(&selection.windows), ..selection }
    }

    /// Takes windows from any text. If it mostly repeats itself, the repeats are dropped. If it then cannot serve
    /// alone, it is made up from `general`.
    ///
    /// # Errors
    /// If the tokenizer fails.
    pub fn of(tokenizer: &Tokenizer, text: &[u32], general: &[u32], request: &Request) -> Result<Self> {
        let drawer = Drawer { request, bos: tokenizer.bos() };
        let mut kept = Cow::Borrowed(text);
        let mut draw = drawer.draw(text, request.tokens);
        if draw.is_repetitive() {
            kept = Seen::default().fresh_runs(text).concat().into();
            draw = drawer.draw(&kept, request.tokens);
        }
        let repeats = text.len() - kept.len();

        // Fitting to an imatrix cannot go as far astray as compensation can, so a short or narrow text serves for it.
        let is_spread = request.coverage == Coverage::Spread;
        let total = request.tokens.min(if is_spread { text.len().max(MADE_UP_TOKENS) } else { text.len() });
        let used = draw.windows.concat();
        let weakness = if kept.len() < total.min(ENOUGH_TOKENS) {
            Weakness::Short
        } else if quality::is_monotonous(&used, general) {
            Weakness::Monotonous
        } else if is_spread && quality::is_narrow(tokenizer, &used, general)? {
            Weakness::Narrow
        } else {
            return Ok(Self { repeats, ..drawer.finish(vec![draw]) });
        };

        let draw = drawer.draw(&kept, general.len().min(total / 2));
        let addition = drawer.draw(general, total - count_tokens(&draw.windows));
        let general_tokens = count_tokens(&drawer.with_short_windows(addition.windows.clone()));
        Ok(Self { repeats, weakness: Some(weakness), general_tokens, ..drawer.finish(vec![draw, addition]) })
    }
}

/// Whole windows from one text.
struct Draw {
    windows: Vec<Vec<u32>>,
    held_back: Vec<Vec<u32>>,
}

impl Draw {
    fn is_repetitive(&self) -> bool {
        let mut seen = Seen::default();
        [&self.windows, &self.held_back].into_iter().any(|windows| seen.repeated_share(windows) > MAX_REPEATED_SHARE)
    }
}

struct Drawer<'a> {
    request: &'a Request,
    bos: Option<u32>,
}

impl Drawer<'_> {
    fn draw(&self, text: &[u32], tokens: usize) -> Draw {
        let mut windows = cut(text, WINDOW, self.bos);
        let mut held_back = Vec::new();
        let count = tokens.div_ceil(WINDOW);
        match self.request.coverage {
            Coverage::Leading => windows.truncate(count),
            Coverage::Spread => {
                held_back = hold_back(&mut windows);
                windows = take_evenly(&mut windows, count);
            }
        }
        let surplus = count_tokens(&windows).saturating_sub(tokens);
        if let Some(last) = windows.last_mut() {
            last.truncate(last.len() - surplus);
        }
        Draw { windows, held_back }
    }

    fn finish(&self, draws: Vec<Draw>) -> Selection {
        let mut held_back: Vec<_> = draws.iter().flat_map(|draw| draw.held_back.clone()).collect();
        let held_back = take_evenly(&mut held_back, HELD_BACK_WINDOWS);
        let held_back = self.unshared(&held_back, draws.iter().flat_map(|draw| &draw.windows));
        let windows = draws.into_iter().flat_map(|draw| self.with_short_windows(draw.windows)).collect();
        Selection { windows, held_back, ..Selection::default() }
    }

    /// What is left of `held_back` between the passages that it shares with `used`, which would flatter a build.
    fn unshared<'a>(&self, held_back: &'a [Vec<u32>], used: impl Iterator<Item = &'a Vec<u32>>) -> Vec<Vec<u32>> {
        let mut seen = Seen::default();
        for window in used {
            seen.fresh_runs(window);
        }
        let mut unshared = Vec::new();
        for window in held_back {
            let shortest = window.len().clamp(PASSAGE, SHORT_WINDOW);
            let runs = seen.fresh_runs(window).into_iter().filter(|run| run.len() >= shortest);
            unshared.extend(runs.flat_map(|run| cut(run, WINDOW, self.bos)));
        }
        unshared
    }

    fn with_short_windows(&self, mut windows: Vec<Vec<u32>>) -> Vec<Vec<u32>> {
        let count = (windows.len() as f32 * self.request.short_share) as usize;
        let to_cut = take_evenly(&mut windows, count);
        windows.extend(to_cut.iter().flat_map(|window| cut(window, SHORT_WINDOW, self.bos)));
        windows
    }
}

fn hold_back(windows: &mut Vec<Vec<u32>>) -> Vec<Vec<u32>> {
    let count = (windows.len() / HELD_BACK_ONE_IN).min(HELD_BACK_WINDOWS);
    match windows.first_mut() {
        // A short text cannot spare a whole window.
        Some(first) if count == 0 => vec![first.split_off((first.len() * 7 / 8).max(1))],
        _ => take_evenly(windows, count),
    }
}
