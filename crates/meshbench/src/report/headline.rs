//! The tables that summarise a whole study.

use culvert_results::format::{MISSING, Unit};

use super::by_measure;
use super::tables::{Cell, Table, estimate, judged, tone, value};
use crate::plane::Plane;
use crate::results::{Results, Row};
use crate::study::Trial;

/// The tables that come straight after the finding.
pub(super) fn summary(results: &Results) -> Vec<Table> {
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
    let mut headings = vec![format!("Against the {}", first[0].reference.label)];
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
    let line = |subject: &Trial| {
        let own = rows.iter().filter(|row| row.subject.id == subject.id);
        [Cell::text(&subject.label)]
            .into_iter()
            .chain(own.map(cell))
            .collect()
    };
    Some(Table {
        headings,
        rows: first.iter().map(|row| line(row.subject)).collect(),
    })
}

/// The comparisons that have a goal.
fn targets(results: &Results) -> Option<Table> {
    let line = |row: Row| {
        let goal = row.goal?;
        let own = |trial| Cell {
            note: String::new(),
            ..value(results, row.measure, row.figure, trial)
        };
        let title = Cell {
            note: format!("{} against {}", row.subject.label, row.reference.label),
            ..Cell::text(row.figure.title)
        };
        let mut cells = vec![title];
        cells.extend(judged(results, &row));
        let bound = |ratio| format!("{}{ratio}×", row.figure.metric.bound());
        cells.extend(
            [Some(goal.must), goal.aim]
                .map(|ratio| Cell::number(ratio.map(bound).unwrap_or_default(), "")),
        );
        cells.extend([row.subject, row.reference].map(own));
        let mut trials = row.measure.trials.iter();
        let relay = trials.find(|trial| trial.variant.plane == Plane::Relay);
        cells.push(relay.map_or_else(|| Cell::number("", ""), own));
        Some(cells)
    };
    let rows: Vec<_> = results.rows().into_iter().filter_map(line).collect();
    let headings = [
        "Target",
        "Ratio",
        "Verdict",
        "Must",
        "Aim",
        "Ours",
        "Against",
        "Plain relay",
    ];
    (!rows.is_empty()).then(|| Table {
        headings: headings.map(Into::into).into(),
        rows,
    })
}
