//! `report.md`: the page without its charts.

use super::notes::{flagged, legend, not_run, warnings};
use super::paths::shorten;
use super::tables::{Cell, Table};
use super::{by_measure, headline, method, variants};
use crate::results::Results;

pub(crate) fn markdown(results: &Results) -> String {
    let study = results.study;
    let mut blocks = vec![
        format!("# {}", escape(study.title)),
        format!("**{}**", escape(&results.finding())),
    ];
    let cautions = results.faults().into_iter().chain(warnings(results));
    blocks.extend(cautions.map(|line| format!("> {}", escape(&shorten(&line)))));
    blocks.push(escape(&format!(
        "{} {}",
        study.introduction,
        legend(results)
    )));
    blocks.extend(headline::summary(results).iter().map(draw));
    for measure in &study.measures {
        blocks.extend([
            format!("## {}", escape(measure.title)),
            escape(measure.description),
        ]);
        blocks.extend(by_measure::tables(results, measure).iter().map(draw));
        if let Some((note, table)) = by_measure::fleet(results, measure) {
            blocks.extend([escape(&note), draw(&table)]);
        }
    }
    blocks.extend(["## Variants".to_owned(), draw(&variants::table(study))]);
    let facts = method::facts(results)
        .into_iter()
        .map(|(name, value)| format!("{name}: {value}"));
    for (heading, items) in [
        ("What did not run", Vec::from_iter(not_run(results))),
        ("Flagged runs", flagged(results)),
        (
            "Method",
            method::rules(results).into_iter().chain(facts).collect(),
        ),
    ] {
        if !items.is_empty() {
            let items = items
                .iter()
                .map(|item| format!("- {}", escape(&shorten(item))));
            blocks.extend([format!("## {heading}"), Vec::from_iter(items).join("\n")]);
        }
    }
    blocks.join("\n\n") + "\n"
}

pub(super) fn draw(table: &Table) -> String {
    let line = |cells: Vec<String>| format!("| {} |", cells.join(" | "));
    let cell = |cell: &Cell| match cell.note.as_str() {
        "" => escape(&cell.text),
        note => escape(&format!("{} ({})", cell.text, shorten(note))),
    };
    let rule = |column: usize| match table.rows.iter().any(|row| row[column].is_number) {
        true => "--:".to_owned(),
        false => "---".to_owned(),
    };
    let mut lines = vec![
        line(table.headings.iter().map(|it| escape(it)).collect()),
        line((0..table.headings.len()).map(rule).collect()),
    ];
    lines.extend(
        table
            .rows
            .iter()
            .map(|row| line(row.iter().map(cell).collect())),
    );
    lines.join("\n")
}

/// Keeps a study's labels, and what programs printed, from being read as markup.
pub(super) fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for character in text.trim().chars() {
        if "\\`*_[]<>|#&~$".contains(character) {
            escaped.push('\\');
        }
        escaped.push(if character.is_control() {
            ' '
        } else {
            character
        });
    }
    escaped
}
