//! The report on the terminal.

use super::notes::{flagged, legend, not_run, warnings};
use super::tables::Table;
use super::{by_measure, headline};
use crate::results::Results;
use crate::study::Finding;

pub(crate) fn text(results: &Results) -> String {
    let draw_all = |tables: Vec<Table>| String::from_iter(tables.iter().map(|it| draw(it) + "\n"));
    let mut text = String::new();
    if results.study.tables_by_measure {
        for measure in &results.study.measures {
            let tables = draw_all(by_measure::tables(results, measure));
            text += &format!("{}\n\n{tables}", measure.title);
            if let Some((note, table)) = by_measure::fleet(results, measure) {
                text += &format!("{note}\n\n{}\n", draw(&table));
            }
        }
        if results.study.finding == Finding::Network {
            text += &draw_all(headline::summary(results));
        }
    } else {
        text = draw_all(headline::summary(results));
    }
    let finding = results.finding();
    let flagged = flagged(results).into_iter().map(|line| format!("  {line}"));
    for line in [finding, legend(results)]
        .into_iter()
        .chain(not_run(results))
        .chain(warnings(results))
        .chain(flagged)
    {
        text += &(line + "\n");
    }
    text
}

pub(super) fn draw(table: &Table) -> String {
    let width = |text: &str| text.chars().count();
    let columns = table.headings.len();
    let mut widths: Vec<_> = table
        .headings
        .iter()
        .map(|heading| width(heading))
        .collect();
    let mut numeric = vec![false; columns];
    for row in &table.rows {
        for (column, cell) in row.iter().enumerate() {
            widths[column] = widths[column].max(width(&cell.text)).max(width(&cell.note));
            numeric[column] |= cell.is_number;
        }
    }
    let line = |texts: Vec<&str>| {
        let padded = texts
            .iter()
            .zip(&widths)
            .zip(&numeric)
            .map(|((text, width), numeric)| match numeric {
                true => format!("{text:>width$}"),
                false => format!("{text:<width$}"),
            });
        padded.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    let rules: Vec<_> = widths.iter().map(|width| "-".repeat(*width)).collect();
    let mut lines = vec![
        line(table.headings.iter().map(String::as_str).collect()),
        rules.join("  "),
    ];
    for row in &table.rows {
        lines.push(line(row.iter().map(|cell| cell.text.as_str()).collect()));
        lines.push(line(row.iter().map(|cell| cell.note.as_str()).collect()));
    }
    lines.retain(|line| !line.is_empty());
    lines.join("\n") + "\n"
}
