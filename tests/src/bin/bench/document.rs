//! The tables between the markers of docs/performance.md. They are also the only store of earlier results.

use std::fs;

use softverbs_tests::repository;

use crate::cases::{Case, Suite};
use crate::chart;
use crate::line::{self, HEADINGS, Line};
use crate::site::Place;

/// Cases with neither rival nor target share a row, with a column for each place.
const PLACES: [Place; 2] = [Place::OneHost, Place::Veth];

/// Replaces the rows of the cases in `lines`, and redraws the chart.
pub fn merge(suite: Suite, lines: &[Line], caption: &str) {
    let path = repository().join("docs/performance.md");
    let text = fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    let text = merged(&text, suite, lines, caption);
    let results = |suite| results(split(&text, suite)[1], suite, &[]).into_iter().map(|(_, line)| line).collect();
    let chart = chart::draw(&[
        ("Against kernel rxe, both in one emulated guest", results(Suite::Rxe)),
        ("Against UCX, natively", results(Suite::Ucx)),
    ]);
    for (path, text) in [(path.with_extension("svg"), chart), (path, text)] {
        fs::write(&path, text).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    }
}

/// What is before, between and after a suite's markers.
fn split(text: &str, suite: Suite) -> [&str; 3] {
    let find = |marker: String| text.find(&marker).unwrap_or_else(|| panic!("the page has lost its `{marker}`"));
    let opening = format!("<!-- bench:{} -->", suite.name());
    let (start, end) = (opening.len() + find(opening), find(format!("<!-- /bench:{} -->", suite.name())));
    [&text[..start], &text[start..end], &text[end..]]
}

/// In the order of the suite, for each of its cases that is in `fresh` or in the `section`.
fn results(section: &str, suite: Suite, fresh: &[Line]) -> Vec<(Case, Line)> {
    let mut known = fresh.to_vec();
    known.extend(section.lines().filter_map(Line::parse));
    for [case, figures @ ..] in section.lines().filter_map(line::cells_of::<3>) {
        let line = |(place, ours): (Place, _)| Line {
            case: case.clone(),
            place: place.name().into(),
            ours,
            ..Line::default()
        };
        known.extend(PLACES.into_iter().zip(figures).map(line).filter(|line| !line.ours.is_empty()));
    }
    let result = |case| known.iter().find(|line| line.is_about(&case)).map(|line| (case, line.clone()));
    suite.cases().into_iter().filter_map(result).collect()
}

fn table(headings: &[&str], rows: Vec<String>) -> String {
    if rows.is_empty() {
        return String::new();
    }
    format!("{}\n{}|\n{}\n\n", line::row(headings), "|---".repeat(headings.len()), rows.join("\n"))
}

fn merged(text: &str, suite: Suite, lines: &[Line], caption: &str) -> String {
    let [before, section, after] = split(text, suite);
    let (plain, judged): (Vec<_>, Vec<_>) =
        results(section, suite, lines).into_iter().partition(|(case, _)| case.is_plain());
    let side_by_side = |group: &[(Case, Line)]| {
        let figure = |place| group.iter().find(|(case, _)| case.place == place).map_or("", |(_, line)| &line.ours);
        line::row([group[0].0.name.as_str()].into_iter().chain(PLACES.map(figure)))
    };
    let plain = plain.chunk_by(|a, b| a.0.name == b.0.name).map(side_by_side).collect();
    let plain = table(&["Case", "One host", "Veth"], plain);
    let judged = table(&HEADINGS, judged.iter().map(|(_, line)| line::row(line.cells())).collect());
    format!("{before}\n\n{caption}\n\n{plain}{judged}{after}")
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;

    use super::*;

    #[test]
    fn rows_that_are_run_separately_give_the_same_page_as_one_run() {
        let page = fs::read_to_string(repository().join("docs/performance.md")).unwrap();
        for &suite in Suite::value_variants() {
            let number = |(index, case): (usize, &Case)| Line { ours: format!("{index} M/s"), ..Line::blank(case) };
            let lines: Vec<_> = suite.cases().iter().enumerate().map(number).collect();
            let at_once = merged(&page, suite, &lines, "Caption.");
            let read_back = results(split(&at_once, suite)[1], suite, &[]);
            assert!(read_back.iter().map(|(_, line)| line).eq(&lines));

            let in_parts = lines.rchunks(7).fold(page.clone(), |page, part| merged(&page, suite, part, "Caption."));
            assert_eq!(in_parts, at_once);
            let ([before, _, after], [kept_before, _, kept_after]) = (split(&page, suite), split(&at_once, suite));
            assert_eq!((kept_before, kept_after), (before, after));
        }
    }
}
