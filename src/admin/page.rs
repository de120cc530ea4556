//! The status page: one document, with no script and nothing to load. The template escapes every
//! value that it is given.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::status::{Place, Row, Status};
use crate::format::describe_offsets;

const STYLE: &str = include_str!("page.css");
const MAX_ROWS: usize = 500;

/// Shows the partitions whose names contain `search`.
pub fn render(status: &Status, search: &str) -> Markup {
    let wanted = search.trim().to_lowercase();
    let matches = |row: &&Row| row.name().to_lowercase().contains(&wanted);
    let shown: Vec<&Row> = status.partitions.iter().filter(matches).take(MAX_ROWS).collect();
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
                    (problems(&status.problems))
                    @for note in &status.notes { p { "Note: " (note) } }
                }
                (search_form(search))
                table {
                    thead { tr {
                        @for heading in ["Partition", "Offsets", "Archived", "Size", "Pending"] {
                            th { (heading) }
                        }
                    } }
                    tbody { @for row in &shown { (partition(row)) } }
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
                @for place in [Place::Archived, Place::Both, Place::Pending, Place::Gap] {
                    @let (class, label) = class_and_label(place);
                    span class=(class) {} (label)
                }
            }
        }
    }
}

fn partition(row: &Row) -> Markup {
    html! {
        tr {
            th scope="row" title=(row.log_dir.as_deref().unwrap_or_default()) { (row.name()) }
            td {
                div.bar {
                    @for (place, (first, next)) in row.stretches() {
                        @let (class, label) = class_and_label(place);
                        span class=(class) style={ "flex-grow:" (next - first) }
                            title={ (label) ": " (describe_offsets(&(first..next))) } {}
                    }
                }
                (problems(&row.problems))
            }
            @for figure in row.figures() { td { (figure) } }
        }
    }
}

fn problems(messages: &[String]) -> Markup {
    html! {
        @if !messages.is_empty() {
            ul.problems { @for message in messages { li title=(message) { (message) } } }
        }
    }
}

fn class_and_label(place: Place) -> (&'static str, &'static str) {
    match place {
        Place::Archived => ("archived", "archived"),
        Place::Both => ("both", "archived and local"),
        Place::Pending => ("pending", "pending"),
        Place::Gap => ("gap", "gap"),
        Place::Nowhere => ("nowhere", "not to be archived"),
    }
}
