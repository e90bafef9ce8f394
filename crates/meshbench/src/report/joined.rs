//! One report of several studies, such as one from each cluster. A figure is only ever set against
//! the baseline of its own study, since their machines and their days differ.

use std::collections::BTreeSet;

use culvert_results::chart::{Bar, BarChart};
use culvert_results::format::Unit;
use culvert_results::page::{Html, Page, Tone};
use culvert_results::stats::Estimate;

use super::notes::{legend, not_run, warnings};
use super::paths::shorten;
use super::tables::{self, Cell, Table};
use super::{html, markdown, method, text};
use crate::plane::Plane;
use crate::results::Results;
use crate::study::{Figure, Measure, Trial};

const TITLE: &str = "Studies side by side";
const NOTE: &str = "An added figure is on top of its own study's run with no proxy, and a ratio is against \
    that run, round by round. Compare those between studies, and not the plain figures.";
const MAX_SENTENCES: usize = 2;

/// Each study, by the name of its folder.
pub(crate) struct Joined<'a>(pub(crate) Vec<(String, Results<'a>)>);

/// A trial that ran, in one of the studies.
struct Entry<'a> {
    source: &'a str,
    results: &'a Results<'a>,
    measure: &'a Measure,
    trial: &'a Trial,
}

impl Entry<'_> {
    fn figure(&self, like: &Figure) -> Option<&Figure> {
        let mut own = self.measure.figures.iter();
        own.find(|it| it.title == like.title)
    }

    /// Against the study's own trial with no proxy, for a figure that is not already on top of that.
    fn ratio(&self, like: &Figure) -> Option<Estimate> {
        let figure = self.figure(like).filter(|it| it.baseline.is_none())?;
        let step = |trial: &Trial| trial.point.as_ref().map(|point| point.value);
        let trials = self.measure.trials.iter();
        let plain =
            trials.filter(|it| it.variant.plane == Plane::None && step(it) == step(self.trial));
        // Where generators are compared no trial has a proxy, and none is the baseline.
        let [base] = Vec::from_iter(plain)[..] else {
            return None;
        };
        let ratio = self
            .results
            .ratio(self.measure, figure, self.trial.id, base.id);
        ratio.ok().filter(|_| base.id != self.trial.id)
    }

    /// What can be set beside another study's.
    fn comparable(&self, like: &Figure, as_ratio: bool) -> Option<Estimate> {
        let figure = self.figure(like).filter(|it| it.applies_to(self.trial))?;
        match as_ratio {
            true => self.ratio(like),
            false => self
                .results
                .estimate(self.measure, figure, self.trial.id)
                .ok(),
        }
    }
}

/// The measures of one id.
struct Section<'a> {
    first: &'a Measure,
    entries: Vec<Entry<'a>>,
}

impl Section<'_> {
    /// A figure's title, unit and labelled values, as its chart has them.
    fn series(&self, figure: &Figure) -> (String, Unit, Vec<(&Entry<'_>, Estimate)>) {
        let as_ratio = self
            .entries
            .iter()
            .any(|entry| entry.ratio(figure).is_some());
        let values = (self.entries.iter())
            .filter_map(|entry| Some((entry, entry.comparable(figure, as_ratio)?)));
        match as_ratio {
            true => (
                format!("{}, against no proxy", figure.title),
                Unit::Ratio,
                values.collect(),
            ),
            false => (
                figure.title.to_owned(),
                figure.metric.unit(),
                values.collect(),
            ),
        }
    }

    /// An entry's label, with its study if another has the same.
    fn label(&self, entry: &Entry) -> String {
        let label = &entry.trial.label;
        match self
            .entries
            .iter()
            .filter(|it| it.trial.label == *label)
            .count()
        {
            1 => label.clone(),
            _ => format!("{label} · {}", entry.source),
        }
    }

    fn chart(&self, figure: &Figure) -> BarChart {
        let (title, unit, values) = self.series(figure);
        let bars = (values.iter()).map(|(entry, estimate)| Bar::new(self.label(entry), *estimate));
        BarChart::new(title, unit)
            .note(super::charts::direction(figure))
            .bars(bars)
    }

    fn sentence(&self) -> Option<String> {
        self.first.figures.iter().find_map(|it| self.range(it))
    }

    /// Only of ratios and added figures: a plain one would set one machine against another.
    fn range(&self, figure: &Figure) -> Option<String> {
        let (title, unit, mut values) = self.series(figure);
        values.retain(|(entry, _)| {
            let is_added = entry.figure(figure).is_some_and(|it| it.baseline.is_some());
            is_added || entry.ratio(figure).is_some()
        });
        values.sort_by(|(_, one), (_, other)| one.value.total_cmp(&other.value));
        let [(least, low), .., (most, high)] = values[..] else {
            return None;
        };
        let overlap = if low.high >= high.low {
            "; their intervals overlap"
        } else {
            ""
        };
        Some(format!(
            "{}: {title} ranged from {} with “{}” to {} with “{}”{overlap}.",
            self.first.title,
            unit.format(low.value),
            self.label(least),
            unit.format(high.value),
            self.label(most)
        ))
    }

    fn table(&self) -> Table {
        let figures = &self.first.figures;
        let row = |entry: &Entry| {
            let cell = |like| {
                let Some(figure) = entry.figure(like) else {
                    return Cell::number("", "");
                };
                let mut cell = tables::value(entry.results, entry.measure, figure, entry.trial);
                if let Some(ratio) = entry.ratio(like) {
                    cell.text += &format!(", {}", Unit::Ratio.format(ratio.value));
                }
                cell
            };
            let names = [Cell::text(&entry.trial.label), Cell::text(entry.source)];
            names.into_iter().chain(figures.iter().map(cell)).collect()
        };
        let headings = ["Variant", "Study"]
            .into_iter()
            .chain(figures.iter().map(|it| it.title));
        Table {
            headings: headings.map(Into::into).collect(),
            rows: self.entries.iter().map(row).collect(),
        }
    }
}

impl Joined<'_> {
    /// Measures are the same if their ids and their loads are.
    fn sections(&self) -> Vec<Section<'_>> {
        let mut sections = Vec::<Section>::new();
        for (source, results) in &self.0 {
            for (measure, trial) in results.study.trials() {
                if results.clean_runs(measure, trial.id).next().is_none() {
                    continue;
                }
                let entry = Entry {
                    source,
                    results,
                    measure,
                    trial,
                };
                let is_same = |it: &&mut Section| {
                    (it.first.id, it.first.description) == (measure.id, measure.description)
                };
                match sections.iter_mut().find(is_same) {
                    Some(section) => section.entries.push(entry),
                    None => sections.push(Section {
                        first: measure,
                        entries: vec![entry],
                    }),
                }
            }
        }
        sections
    }

    fn finding(&self) -> String {
        let sections = self.sections();
        let sentences = sections
            .iter()
            .filter_map(Section::sentence)
            .take(MAX_SENTENCES);
        match Vec::from_iter(sentences).join(" ") {
            none if none.is_empty() => {
                "These studies have no two ratios or added figures to set side by side.".to_owned()
            }
            some => some,
        }
    }

    /// Each line once, after the names of its studies unless all have it.
    fn lines(&self, of: impl Fn(&Results) -> Vec<String>) -> Vec<String> {
        let each = Vec::from_iter(
            self.0
                .iter()
                .map(|(source, results)| (source.as_str(), of(results))),
        );
        let mut seen = BTreeSet::new();
        let all = each
            .iter()
            .flat_map(|(_, lines)| lines)
            .filter(|line| seen.insert(*line));
        let named = all.map(|line| {
            let sources = Vec::from_iter(
                each.iter()
                    .filter(|(_, own)| own.contains(line))
                    .map(|(source, _)| *source),
            );
            match sources.len() == each.len() {
                true => line.clone(),
                false => format!("{}: {line}", sources.join(", ")),
            }
        });
        named.collect()
    }

    fn cautions(&self) -> Vec<String> {
        self.lines(|results| {
            let faults = results.faults().into_iter().map(|fault| fault + ".");
            faults.chain(warnings(results)).collect()
        })
    }

    fn legend(&self) -> String {
        format!(
            "{NOTE} {}",
            self.lines(|results| vec![legend(results)]).join(" ")
        )
    }

    fn not_run(&self) -> Vec<String> {
        self.lines(|results| Vec::from_iter(not_run(results)))
    }

    pub(crate) fn html(&self) -> String {
        let sources = Vec::from_iter(self.0.iter().map(|(source, _)| source.as_str()));
        let mut page = Page::new(super::PROGRAM, TITLE, sources.join(" · "));
        page.push(Html::notice(Tone::Plain, "Finding", &self.finding()));
        if let cautions @ [_, ..] = &self.cautions()[..] {
            page.push(Html::notice(
                Tone::Warning,
                "Read with care",
                &shorten(&cautions.join(" ")),
            ));
        }
        page.push(Html::paragraph(&self.legend()));
        for section in self.sections() {
            let charts = section
                .first
                .figures
                .iter()
                .map(|figure| section.chart(figure));
            page.section(section.first.title)
                .push(Html::paragraph(section.first.description));
            page.push(Html::grid(charts))
                .push(html::convert(section.table()));
        }
        if let not_run @ [_, ..] = &self.not_run()[..] {
            page.section("What did not run")
                .push(Html::list(not_run.iter().map(|line| shorten(line))));
        }
        page.section("Method")
            .push(Html::list(self.lines(method::rules)));
        for (source, results) in &self.0 {
            let details = [
                html::set_up(results.study),
                Html::facts(method::facts(results)),
                html::proofs(results).into(),
            ];
            page.push(Html::folded(
                &format!("{source}: set-up and proofs"),
                Html::from_iter(details),
            ));
        }
        page.to_string()
    }

    pub(crate) fn markdown(&self) -> String {
        let list = |lines: Vec<String>| {
            Vec::from_iter(
                lines
                    .iter()
                    .map(|it| format!("- {}", markdown::escape(&shorten(it)))),
            )
            .join("\n")
        };
        let mut blocks = vec![
            format!("# {TITLE}"),
            format!("**{}**", markdown::escape(&self.finding())),
        ];
        blocks.extend([list(self.cautions()), markdown::escape(&self.legend())]);
        for section in self.sections() {
            blocks.extend([
                format!("## {}", markdown::escape(section.first.title)),
                markdown::draw(&section.table()),
            ]);
        }
        blocks.push(list(self.not_run()));
        for (source, results) in &self.0 {
            blocks.extend([
                format!("## Variants of {}", markdown::escape(source)),
                markdown::draw(&super::variants::table(results.study)),
            ]);
        }
        blocks.retain(|block| !block.is_empty());
        blocks.join("\n\n") + "\n"
    }

    pub(crate) fn text(&self) -> String {
        let sections = self.sections();
        let tables = sections
            .iter()
            .map(|it| format!("{}\n\n{}", it.first.title, text::draw(&it.table())));
        let lines = [
            vec![self.finding(), self.legend()],
            self.not_run(),
            self.cautions(),
        ];
        tables
            .chain(lines.concat())
            .map(|line| line + "\n")
            .collect()
    }
}
