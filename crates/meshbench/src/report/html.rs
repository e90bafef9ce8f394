//! `report.html`: the finding, then the evidence, then the method.

use culvert_results::page::{Cell, Html, Page, Table, Tone};

use super::notes::{flagged, legend, not_run, warnings};
use super::paths::{shorten, shorten_study};
use super::{by_measure, charts, headline, method, tables, variants};
use crate::results::{Proof, Results};
use crate::study::Study;

pub(crate) fn html(results: &Results) -> String {
    let (study, environment) = (results.study, &results.environment);
    let subtitle = format!(
        "meshbench run {} · {} · {} cores of {}",
        study.name,
        environment.started.timestamp.strftime("%Y-%m-%d %H:%M UTC"),
        environment.cores,
        environment.cpu,
    );
    let mut page = Page::new(super::PROGRAM, study.title, subtitle);
    page.push(Html::notice(Tone::Plain, "Finding", &results.finding()));
    for fault in results.faults() {
        page.push(Html::notice(
            Tone::Bad,
            "Fault",
            &format!("{}.", shorten(&fault)),
        ));
    }
    if let warnings @ [_, ..] = &warnings(results)[..] {
        page.push(Html::notice(
            Tone::Warning,
            "Read with care",
            &shorten(&warnings.join(" ")),
        ));
    }
    summary(&mut page, results);
    for measure in &study.measures {
        page.section(measure.title);
        page.push(Html::paragraph(measure.description));
        page.push(Html::grid(charts::figures(results, measure)));
        if let Some(chart) = charts::percentiles(results, measure) {
            page.push(chart);
        }
        if study.tables_by_measure {
            let tables = by_measure::tables(results, measure).into_iter();
            let tables: Html = tables.map(|table| Html::from(convert(table))).collect();
            page.push(Html::folded("Figures and ratios", tables));
        }
        if let Some((note, table)) = by_measure::fleet(results, measure) {
            page.push(Html::paragraph(&note)).push(convert(table));
        }
    }
    page.section("Variants").push(set_up(study));
    page.section("Proofs").push(Html::paragraph(
        "Before anything is timed, meshbench stands at both ends of each variant and watches the \
         wire between. A variant that fails is not measured.",
    ));
    page.push(proofs(results));
    left_out(&mut page, results);
    method::describe(&mut page, results);
    page.to_string()
}

fn summary(page: &mut Page, results: &Results) {
    let legend = format!("{} {}", results.study.introduction, legend(results));
    page.section("Results").push(Html::paragraph(&legend));
    for table in headline::summary(results) {
        page.push(convert(table));
    }
    page.push(Html::paragraph(
        "Each ratio compares runs of the same round. A tie is a ratio whose interval includes 1, or \
         an added figure whose interval includes 0.",
    ));
}

/// What each variant is, and the study's file.
pub(super) fn set_up(study: &Study) -> Html {
    let file = (study.file.iter())
        .map(|text| Html::folded("The study's file", Html::code(&shorten_study(text))));
    [convert(variants::table(study)).into()]
        .into_iter()
        .chain(file)
        .collect()
}

pub(super) fn proofs(results: &Results) -> Table {
    let mut table = Table::new(["Of", "Proof", "What was seen"]);
    for (subject, proof) in results.all_proofs() {
        let (outcome, tone, detail) = match proof {
            Proof::Passed(seen) => ("passed", Tone::Good, seen.join("; ")),
            Proof::Failed(reason) => ("failed", Tone::Bad, reason.clone()),
            Proof::NotRun(reason) => ("not run", Tone::Plain, reason.clone()),
        };
        let outcome = Cell::text(outcome).tone(tone);
        table.row([Cell::text(subject), outcome, Cell::text(shorten(&detail))]);
    }
    table
}

fn left_out(page: &mut Page, results: &Results) {
    for (heading, items) in [
        ("What did not run", Vec::from_iter(not_run(results))),
        ("Flagged runs", flagged(results)),
    ] {
        if !items.is_empty() {
            page.section(heading)
                .push(Html::list(items.iter().map(|item| shorten(item))));
        }
    }
}

pub(super) fn convert(table: tables::Table) -> Table {
    let cell = |cell: tables::Cell| {
        let plain = match cell.is_number {
            true => Cell::number(cell.text),
            false => Cell::text(cell.text),
        };
        plain.note(shorten(&cell.note)).tone(cell.tone)
    };
    let mut converted = Table::new(table.headings);
    for row in table.rows {
        converted.row(row.into_iter().map(cell));
    }
    converted
}
