//! Plain-text tables and sizes.

/// In decimal units, as budgets are.
pub fn size(bytes: u64) -> String {
    format!("{:.2}", bytesize::ByteSize(bytes).display().si())
}

/// A blank line and then the table, its first column flush left and the others flush right. Empty without rows.
pub fn table(header: &[impl AsRef<str>], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let rows: Vec<Vec<String>> =
        [header.iter().map(|cell| cell.as_ref().to_owned()).collect()].into_iter().chain(rows).collect();
    let widths: Vec<usize> = (0..header.len())
        .map(|column| rows.iter().map(|row| row[column].chars().count()).fold(0, usize::max))
        .collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).enumerate();
        let cells = cells.map(
            |(column, (cell, &width))| if column == 0 { format!("{cell:width$}") } else { format!("  {cell:>width$}") },
        );
        format!("{}\n", cells.collect::<String>().trim_end())
    };
    if rows.len() == 1 { String::new() } else { format!("\n{}", rows.iter().map(line).collect::<String>()) }
}
