//! The status page: one document, with no script and nothing to load. The template escapes every
//! value that it is given.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::status::{OffsetLocation, Status, StatusRow};
use crate::format::describe_offsets;

const STYLE: &str = include_str!("page.css");
const MAX_ROWS: usize = 500;
const LEGEND: [OffsetLocation; 4] = [
    OffsetLocation::Archived,
    OffsetLocation::ArchivedAndLocal,
    OffsetLocation::Pending,
    OffsetLocation::Gap,
];

/// Shows the partitions whose names contain `search`.
pub fn render(status: &Status, search: &str) -> Markup {
    let wanted = search.trim().to_lowercase();
    let matches = |row: &&StatusRow| row.name().to_lowercase().contains(&wanted);
    let shown: Vec<&StatusRow> = status.partitions.iter().filter(matches).take(MAX_ROWS).collect();
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width";
                meta http-equiv="refresh" content="30";
                link rel="icon" href="data:,";
                title { "Frostline" }
                style { (PreEscaped(STYLE)) }
            }
            body {
                header { h1 { "Frostline" } code { (status.store) } }
                section.verdict.healthy[status.healthy].troubled[!status.healthy] {
                    p { (status.summary) }
                    (problem_list(&status.problems))
                    @for note in &status.notes { p { "Note: " (note) } }
                }
                (search_form(search))
                table {
                    thead { tr {
                        @for heading in status.headings() {
                            th { (heading) }
                        }
                    } }
                    tbody { @for row in &shown { (partition_row(row, status.headings().len())) } }
                }
                footer {
                    (shown.len()) " of " (status.partitions.len()) " partitions. "
                    a href="status.json" { "JSON" } " " a href="metrics" { "Metrics" }
                }
            }
        }
    }
}

fn search_form(search: &str) -> Markup {
    html! {
        form {
            input type="search" name="q" value=(search) placeholder="Search partitions"
                aria-label="Search partitions";
            button { "Search" }
            span.legend {
                @for location in LEGEND {
                    @let (class, label) = class_and_label(location);
                    span class=(class) {} (label)
                }
            }
        }
    }
}

fn partition_row(row: &StatusRow, columns: usize) -> Markup {
    html! {
        tr {
            th scope="row" title=(row.log_dir.as_deref().unwrap_or_default()) { (row.name()) }
            td {
                div.bar {
                    @for (location, (first, next)) in row.offset_runs() {
                        @let (class, label) = class_and_label(location);
                        span class=(class) style={ "flex-grow:" (next - first) }
                            title={ (label) ": " (describe_offsets(&(first..next))) } {}
                    }
                }
                (problem_list(&row.problems))
            }
            @for cell in &row.table_cells()[..columns - 2] { td { (cell) } }
        }
    }
}

fn problem_list(messages: &[String]) -> Markup {
    html! {
        @if !messages.is_empty() {
            ul.problems { @for message in messages { li title=(message) { (message) } } }
        }
    }
}

fn class_and_label(location: OffsetLocation) -> (&'static str, &'static str) {
    match location {
        OffsetLocation::Archived => ("archived", "archived"),
        OffsetLocation::ArchivedAndLocal => ("both", "archived and local"),
        OffsetLocation::Pending => ("pending", "pending"),
        OffsetLocation::Gap => ("gap", "gap"),
        OffsetLocation::NotToBeArchived => ("nowhere", "not to be archived"),
    }
}
