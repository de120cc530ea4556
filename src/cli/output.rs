//! Writing to the terminal: lines, JSON, tables and progress bars.

use std::io::Write;

use comfy_table::{CellAlignment, ColumnConstraint, Table, Width, presets};
use indicatif::{ProgressBar, ProgressStyle};

use crate::base::{Error, Result};

/// Writes a line to standard output. If the pipe is closed, as by `head`, the process exits
/// quietly.
pub fn print_line(line: impl std::fmt::Display) -> Result<()> {
    let written = writeln!(std::io::stdout().lock(), "{line}").inspect_err(exit_on_closed_pipe);
    written.map_err(|cause| Error::unavailable(cause).at("cannot write the output"))
}

/// Exits with the status that a shell gives a program that SIGPIPE has ended.
pub fn exit_on_closed_pipe(cause: &std::io::Error) {
    if cause.kind() == std::io::ErrorKind::BrokenPipe {
        std::process::exit(141);
    }
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print_line(serde_json::to_string_pretty(value).map_err(Error::unavailable)?)
}

/// Drawn only on a terminal.
pub fn progress_bar(template: &str) -> ProgressBar {
    let style =
        ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(0).with_style(style).with_finish(indicatif::ProgressFinish::AndClear)
}

/// Joins `errors` into one error, or succeeds if there are none. For commands that continue after
/// one topic or partition fails.
pub fn fail_if_any(errors: impl IntoIterator<Item = Error>) -> Result<()> {
    let messages: Vec<String> = errors.into_iter().map(|error| error.to_string()).collect();
    if messages.is_empty() { Ok(()) } else { Err(Error::refused(messages.join("\nerror: "))) }
}

/// The bytes as text. Control characters are escaped, so that a record cannot send escape sequences
/// to the terminal.
pub fn printable(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for character in String::from_utf8_lossy(bytes).chars() {
        if character.is_control() {
            text.extend(character.escape_default())
        } else {
            text.push(character)
        }
    }
    text
}

/// Returns a callback that takes the amount done and the total. Dropping the callback clears the
/// bar.
pub fn show_progress(bar: ProgressBar) -> impl Fn(u64, u64) {
    move |done, total| {
        bar.set_length(total);
        bar.set_position(done);
    }
}

/// How a column is aligned, and its minimum width.
#[derive(Clone, Copy)]
pub enum Column {
    Left(u16),
    Right(u16),
}

/// Returns one line for each row. Control characters in the cells are escaped.
pub fn table<const N: usize>(
    columns: [Column; N],
    rows: impl IntoIterator<Item = [impl AsRef<str>; N]>,
) -> Vec<String> {
    const GAP: u16 = 2;
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| printable(cell.as_ref().as_bytes()))));
    for (column, layout) in table.column_iter_mut().zip(columns) {
        let (alignment, width) = match layout {
            Column::Left(width) => (CellAlignment::Left, width),
            Column::Right(width) => (CellAlignment::Right, width),
        };
        column
            .set_padding((0, GAP))
            .set_constraint(ColumnConstraint::LowerBoundary(Width::Fixed(width + GAP)));
        column.set_cell_alignment(alignment);
    }
    table.lines().map(|line| line.trim_end().to_owned()).collect()
}
