//! Plain-text tables and sizes.

use quantloom::printable;

/// In decimal units, as budgets are.
pub fn size(bytes: u64) -> String {
    format!("{:.2}", bytesize::ByteSize(bytes).display().si())
}

/// A blank line and then the table, its first column flush left and the others flush right. Empty without rows.
pub fn table(header: &[impl AsRef<str>], rows: impl IntoIterator<Item = Vec<String>>) -> Vec<String> {
    let header: Vec<_> = header.iter().map(|cell| cell.as_ref().to_owned()).collect();
    let mut widths = vec![0; header.len()];
    let mut shown = Vec::new();
    for row in [header].into_iter().chain(rows) {
        // A cell is measured as it will be printed.
        let cells: Vec<_> = row.iter().map(|cell| printable(cell)).collect();
        for (width, cell) in widths.iter_mut().zip(&cells) {
            *width = cell.chars().count().max(*width);
        }
        shown.push(cells);
    }
    if shown.len() == 1 {
        return Vec::new();
    }
    [String::new()].into_iter().chain(shown.iter().map(|cells| line(cells, &widths))).collect()
}

fn line(cells: &[String], widths: &[usize]) -> String {
    let mut line = String::new();
    for (column, (cell, &width)) in cells.iter().zip(widths).enumerate() {
        let padding = " ".repeat(width - cell.chars().count());
        line += &if column == 0 { format!("{cell}{padding}") } else { format!("  {padding}{cell}") };
    }
    line.trim_end().to_owned()
}
