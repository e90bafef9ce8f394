//! The tables that summarise a whole study.

use culvert_results::format::{MISSING, Unit};

use super::by_measure;
use super::tables::{Cell, Table, estimate, judged, must, tone, value};
use crate::plane::Plane;
use crate::results::{Results, Row};
use crate::study::{Finding, Trial};

/// The tables that come straight after the finding.
pub(super) fn summary(results: &Results) -> Vec<Table> {
    if results.study.finding == Finding::Network {
        return Vec::from_iter(targets(results));
    }
    if results.study.tables_by_measure {
        return Vec::from_iter(by_measure::comparisons(results, &results.headlines()));
    }
    let main = targets(results).or_else(|| overview(results));
    main.into_iter().chain(differences(results)).collect()
}

/// Every figure of every variant, for a study whose measures all have the same variants.
fn overview(results: &Results) -> Option<Table> {
    let study = results.study;
    let row = |trial: &Trial| {
        let values = study
            .figures()
            .map(|(measure, figure)| value(results, measure, figure, trial));
        [Cell::text(&trial.label)]
            .into_iter()
            .chain(values)
            .collect()
    };
    let titles = study.figures().map(|(_, figure)| figure.title);
    Some(Table {
        headings: ["Variant"]
            .into_iter()
            .chain(titles)
            .map(Into::into)
            .collect(),
        rows: study.common_trials()?.iter().map(row).collect(),
    })
}

/// The comparisons that have no goal.
fn differences(results: &Results) -> Option<Table> {
    let rows = results.rows().into_iter().filter(|row| row.goal.is_none());
    let rows: Vec<_> = rows.collect();
    let same_figure = |one: &Row, other: &Row| one.figure.title == other.figure.title;
    let columns: Vec<_> = rows.chunk_by(same_figure).collect();
    let first = columns.first()?;
    let mut headings = vec!["Comparison".to_owned()];
    headings.extend(
        columns
            .iter()
            .map(|column| column[0].figure.title.to_owned()),
    );
    let cell = |row: &Row| match row.outcome {
        Ok((ratio, verdict)) => {
            let cell = estimate(results, ratio, Unit::Ratio);
            Cell {
                text: format!("{} {}", cell.text, verdict.words()),
                tone: tone(verdict),
                ..cell
            }
        }
        Err(_) => Cell::number(MISSING, ""),
    };
    let line = |Row {
                    subject, reference, ..
                }: &Row| {
        let own = rows.iter().filter(|row| row.subject.id == subject.id);
        let title = Cell {
            note: format!("against {}", reference.label),
            ..Cell::text(&subject.label)
        };
        [title].into_iter().chain(own.map(cell)).collect()
    };
    Some(Table {
        headings,
        rows: first.iter().map(line).collect(),
    })
}

/// The comparisons that have a goal.
fn targets(results: &Results) -> Option<Table> {
    // Where every measure has the same variants, each of them gets a column.
    let common = (results.study.common_trials()).filter(|_| results.study.tables_by_measure);
    let line = |row: Row| {
        let goal = row.goal?;
        let own = |trial| Cell {
            note: String::new(),
            ..value(results, row.measure, row.figure, trial)
        };
        let title = Cell {
            note: match common {
                Some(_) => row.measure.title.to_owned(),
                None => format!("{} against {}", row.subject.label, row.reference.label),
            },
            ..Cell::text(row.figure.title)
        };
        let mut cells = vec![title];
        cells.extend(judged(results, &row));
        let aim = goal
            .aim
            .map(|aim| format!("{}{aim}×", row.figure.metric.bound()));
        cells.extend([
            Cell::number(must(&row, goal), ""),
            Cell::number(aim.unwrap_or_default(), ""),
        ]);
        if common.is_some() {
            cells.extend(row.measure.trials.iter().map(own));
        } else {
            cells.extend([row.subject, row.reference].map(own));
            let mut trials = row.measure.trials.iter();
            let relay = trials.find(|trial| trial.variant.plane == Plane::Relay);
            cells.push(relay.map_or_else(|| Cell::number("", ""), own));
        }
        Some(cells)
    };
    let rows: Vec<_> = results.rows().into_iter().filter_map(line).collect();
    let mut headings = vec!["Target", "Ratio", "Verdict", "Must", "Aim"];
    match common {
        Some(trials) => headings.extend(trials.iter().map(|trial| trial.label.as_str())),
        None => headings.extend(["Ours", "Against", "Plain relay"]),
    }
    (!rows.is_empty()).then(|| Table {
        headings: headings.into_iter().map(Into::into).collect(),
        rows,
    })
}
