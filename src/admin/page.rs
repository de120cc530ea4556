//! The status page: one document, with no script and nothing to load.

use std::fmt::Write;

use super::status::{Place, Row, Status};

const STYLE: &str = include_str!("page.css");
const MAX_ROWS: usize = 500;
/// The class and label of each `Place`.
const PLACES: [(&str, &str); 5] = [
    ("archived", "archived"),
    ("both", "archived and local"),
    ("pending", "pending"),
    ("gap", "gap"),
    ("nowhere", "not to be archived"),
];

fn escape(text: &str) -> String {
    [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("\"", "&quot;")]
        .iter()
        .fold(text.to_owned(), |text, (from, to)| text.replace(from, to))
}

fn problems(messages: &[String]) -> String {
    let items: String = messages
        .iter()
        .map(|message| format!("<li title=\"{0}\">{0}</li>", escape(message)))
        .collect();
    if items.is_empty() { items } else { format!("<ul class=\"problems\">{items}</ul>") }
}

fn row(row: &Row) -> String {
    let mut bar = String::new();
    for (place, (first, next)) in row.stretches() {
        let ((class, label), last) = (PLACES[place as usize], next + -1);
        let _ = write!(
            bar,
            "<span class=\"{class}\" style=\"flex-grow:{}\" title=\"{label}: offsets {first} to {last}\"></span>",
            next - first
        );
    }
    let ([archived, bytes, waiting], dir) =
        (row.figures(), escape(row.log_dir.as_deref().unwrap_or_default()));
    format!(
        "<tr><th scope=\"row\" title=\"{dir}\">{}</th><td><div class=\"bar\">{bar}</div>{}</td><td>{archived}</td><td>{bytes}</td><td>{waiting}</td></tr>\n",
        escape(&row.name()),
        problems(&row.problems)
    )
}

/// Shows the partitions whose names contain `search`.
pub fn render(status: &Status, search: &str) -> String {
    let wanted = search.trim().to_lowercase();
    let found: Vec<&Row> = status
        .partitions
        .iter()
        .filter(|row| row.name().to_lowercase().contains(&wanted))
        .collect();
    let rows: String = found.iter().take(MAX_ROWS).copied().map(row).collect();
    let legend = [Place::Archived, Place::Both, Place::Pending, Place::Gap]
        .map(|place| PLACES[place as usize]);
    let legend: String = legend
        .iter()
        .map(|(class, label)| format!("<span class=\"{class}\"></span>{label}"))
        .collect();
    format!(
        r#"<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="refresh" content="30"><link rel="icon" href="data:,"><title>Frostline</title><style>{STYLE}</style></head>
<body><header><h1>Frostline</h1><code>{store}</code></header>
<section class="verdict {verdict}"><p>{summary}</p>{problems}{notes}</section>
<form><input type="search" name="q" value="{search}" placeholder="Search partitions" aria-label="Search partitions">
<button>Search</button><span class="legend">{legend}</span></form>
<table><thead><tr><th>Partition</th><th>Offsets</th><th>Archived</th><th>Size</th><th>Pending</th></tr></thead>
<tbody>{rows}</tbody></table>
<footer>{shown} of {total} partitions. <a href="status.json">JSON</a> <a href="metrics">Metrics</a></footer></body></html>
"#,
        store = escape(&status.store),
        verdict = if status.healthy { "healthy" } else { "troubled" },
        summary = escape(&status.summary),
        problems = problems(&status.problems),
        notes = String::from_iter(
            status.notes.iter().map(|note| format!("<p>Note: {}</p>", escape(note)))
        ),
        search = escape(search),
        shown = found.len().min(MAX_ROWS),
        total = status.partitions.len(),
    )
}
