//! Tells our part of a card's text from the user's.

use std::ops::Range;

const BEGIN: &str = "<!-- quantloom writes everything from here to its closing mark. Add your own text outside. -->";
const END: &str = "<!-- end of quantloom -->";

/// What stands before and after our part and its marks.
pub(super) struct UserText {
    before: String,
    after: String,
}

impl UserText {
    /// `ours` is what we last wrote, if that is known. It finds our part where marks were deleted or copied.
    pub fn of(text: &str, ours: Option<&str>) -> Result<Self, String> {
        let outside = |part: Range<usize>| Self { before: text[..part.start].into(), after: text[part.end..].into() };
        if let Some(part) = ours.and_then(|ours| unedited_part(text, ours.trim())) {
            return Ok(outside(part));
        }
        let begins = lines_that_start_with(text, BEGIN);
        let ends = lines_that_start_with(text, END);
        match (&begins[..], &ends[..]) {
            ([], []) => Ok(Self { before: format!("{text}\n"), after: "\n".into() }),
            (&[begin], &[end]) if begin < end => Ok(outside(begin..end + END.len())),
            _ => Err(format!(
                "your text cannot be told from quantloom's; put the line {BEGIN} once before quantloom's part, \
                 and the line {END} once after it"
            )),
        }
    }

    pub fn around(&self, ours: &str) -> String {
        let line_end = if self.before.is_empty() || self.before.ends_with('\n') { "" } else { "\n" };
        format!("{}{line_end}{BEGIN}\n{ours}{END}{}", self.before, self.after)
    }
}

/// The offsets of `mark` where only blanks stand before it on its line.
fn lines_that_start_with(text: &str, mark: &str) -> Vec<usize> {
    let starts_line =
        |&offset: &usize| matches!(text[..offset].trim_end_matches([' ', '\t']).chars().next_back(), None | Some('\n'));
    text.match_indices(mark).map(|(offset, _)| offset).filter(starts_line).collect()
}

/// Where `ours` stands word for word, with the marks that are next to it.
fn unedited_part(text: &str, ours: &str) -> Option<Range<usize>> {
    let (before, after) = text.split_once(ours)?;
    let before = before.trim_end().strip_suffix(BEGIN).unwrap_or(before);
    let after = after.trim_start().strip_prefix(END).unwrap_or(after);
    Some(before.len()..text.len() - after.len())
}
