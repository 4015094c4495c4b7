//! Text from users, model files and servers, made safe to show.

/// `text` on one line, with each character that could steer a terminal, reorder what is shown, or break YAML or XML
/// written as its JSON escape. So a line of JSON keeps its value, and a second pass changes nothing.
///
/// ```
/// assert_eq!(quantloom::printable("Größe\n\u{202e}"), r"Größe\n\u202e");
/// ```
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '\n' => shown += "\\n",
            _ if is_hazard(character) => shown += &format!("\\u{:04x}", u32::from(character)),
            _ => shown.push(character),
        }
    }
    shown
}

fn is_hazard(character: char) -> bool {
    let sets_direction =
        matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{206f}');
    let ends_line = matches!(character, '\u{2028}' | '\u{2029}');
    // The zero-width joiners are left alone, since scripts and emoji need them.
    let is_invisible = matches!(character, '\u{200b}' | '\u{2060}'..='\u{2064}' | '\u{feff}' | '\u{fff9}'..='\u{fffb}');
    let is_illegal_in_xml = matches!(character, '\u{fffe}' | '\u{ffff}');
    character.is_control() || sets_direction || ends_line || is_invisible || is_illegal_in_xml
}
