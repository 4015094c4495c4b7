//! All that reaches the terminal: results on standard output, and progress, notes and errors on standard error.

use std::io::{IsTerminal, Write};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use quantloom::printable;
use quantloom::{Event, Progress};

use crate::allocator;

/// How often a log, which cannot redraw a bar, gets a line.
const LOG_INTERVAL: Duration = Duration::from_secs(30);

pub struct Console {
    bar: ProgressBar,
    last_line: Mutex<Instant>,
    notes: Mutex<Vec<String>>,
}

fn report(line: &str) {
    // Nothing useful can be done if standard error is closed.
    _ = writeln!(std::io::stderr(), "{}", printable(line));
}

/// Parsers quote the input on lines of their own. The margin keeps those from passing for lines of ours.
pub fn report_error(message: &str) {
    let mut lines = message.lines();
    report(&format!("error: {}", lines.next().unwrap_or_default()));
    for line in lines {
        report(&format!("     | {line}"));
    }
}

/// Writes a result. Whatever a name within a line holds, it stays within that line.
pub fn print(lines: &[String]) -> std::io::Result<()> {
    let text: String = lines.iter().map(|line| printable(line) + "\n").collect();
    std::io::stdout().write_all(text.as_bytes())
}

impl Console {
    pub fn new() -> Self {
        let style = ProgressStyle::with_template("{msg:24} {wide_bar} {percent:>3}%  {eta} left")
            .expect("the template is valid");
        Self {
            bar: ProgressBar::no_length().with_style(style),
            last_line: Instant::now().into(),
            notes: Mutex::default(),
        }
    }

    /// Clears the bar, and returns the notes given.
    pub fn finish(&self) -> Vec<String> {
        self.bar.finish_and_clear();
        self.notes.lock().map(|notes| notes.clone()).unwrap_or_default()
    }
}

impl Progress for Console {
    fn event(&self, event: Event) {
        match event {
            Event::Began { name, total, .. } => self.stage(name, total),
            Event::Advanced { units, .. } => self.advance(units),
            Event::Budgeted { needed, limit } => allocator::keep_within(needed, limit),
            Event::Note(text) => self.note(text),
            _ => {}
        }
    }

    fn stage(&self, name: &str, total: u64) {
        self.bar.reset();
        self.bar.set_length(total);
        self.bar.set_message(printable(name));
    }

    fn advance(&self, units: u64) {
        self.bar.inc(units);
        if let Ok(mut last) = self.last_line.try_lock()
            && last.elapsed() > LOG_INTERVAL
        {
            *last = Instant::now();
            if !std::io::stderr().is_terminal() {
                let percent = 100 * self.bar.position() / self.bar.length().unwrap_or(1).max(1);
                report(&format!("{}: {percent}%, {} left", self.bar.message(), HumanDuration(self.bar.eta())));
            }
        }
    }

    fn note(&self, text: &str) {
        if let Ok(mut notes) = self.notes.lock()
            && !notes.iter().any(|note| note == text)
        {
            notes.push(text.to_owned());
            self.bar.suspend(|| report(&format!("note: {text}")));
        }
    }
}
