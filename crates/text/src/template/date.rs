//! `strftime_now`. Today's date in a prompt would make the same inputs give other figures tomorrow, so it is always
//! noon on 15 January 2025.

use minijinja::Error;

use super::values::invalid;

pub(super) fn strftime(format: &str) -> Result<String, Error> {
    let mut out = String::new();
    let mut chars = format.chars().peekable();
    while let Some(c) = chars.next() {
        if c != '%' {
            out.push(c);
            continue;
        }
        let unpadded = chars.next_if_eq(&'-').is_some();
        let code = chars.next().unwrap_or('%');
        let text = field(code).ok_or_else(|| invalid(format!("`strftime_now` has no field %{code}")))?;
        match text.parse::<u32>() {
            Ok(number) if unpadded => out += &number.to_string(),
            _ => out += text,
        }
    }
    Ok(out)
}

fn field(code: char) -> Option<&'static str> {
    Some(match code {
        'Y' | 'G' => "2025",
        'y' => "25",
        'm' => "01",
        'B' => "January",
        'b' | 'h' => "Jan",
        'd' | 'e' => "15",
        'j' => "015",
        'A' => "Wednesday",
        'a' => "Wed",
        'u' | 'w' => "3",
        'H' | 'I' => "12",
        'M' | 'S' => "00",
        'f' => "000000",
        'p' => "PM",
        'F' => "2025-01-15",
        'D' | 'x' => "01/15/25",
        'T' | 'X' => "12:00:00",
        'R' => "12:00",
        'c' => "Wed Jan 15 12:00:00 2025",
        'z' | 'Z' => "",
        '%' => "%",
        _ => return None,
    })
}
