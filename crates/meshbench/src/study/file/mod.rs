//! Study files, checked and turned into a [`Study`]. Every mistake is reported at its line.

use culvert_yaml::{Diagnostics, File};

mod figures;
mod planes;
mod schema;
mod supplied;
#[cfg(test)]
mod tests;
mod trials;

use std::time::Duration;

use serde_saphyr::Spanned;

use super::{Finding, MAX_PODS, MAX_ROUNDS, Measure, Plan, Study, parse_length};
use crate::load::Metric;
use crate::place::{LinkSpec, Place};
use schema::{Document, Id, Versioned, Whole};

const VERSION: u64 = 1;
const DEFAULT_ROUNDS: u32 = 6;
const DEFAULT_LENGTH: Duration = Duration::from_secs(1);
/// Of any list in the file, which bounds the trials that lists multiply into.
const MAX_ITEMS: usize = 32;
const MAX_ID: usize = 40;

type Checked<T> = Result<T, Diagnostics>;

pub(super) fn read(file: &File, plan: &Plan) -> Checked<Study> {
    let Versioned { version } = file.parse_yaml()?;
    if version.value.0 != VERSION {
        let message = format!("this meshbench reads only `version: {VERSION}`");
        return Err(error(file, &version, message));
    }
    let document = &file.parse_yaml()?;
    Reader {
        file,
        document,
        plan,
    }
    .study(plan.full)
}

struct Reader<'a> {
    file: &'a File,
    document: &'a Document,
    plan: &'a Plan,
}

impl Reader<'_> {
    fn study(&self, full: bool) -> Checked<Study> {
        let document = self.document;
        self.check_id(&document.name)?;
        self.check_ids(&document.variants, |variant| &variant.value.id)?;
        self.check_ids(&document.loads, |load| &load.value.id)?;
        self.check_ids(&document.measures, |measure| &measure.value.id)?;
        // Also those that no measure uses.
        self.backend()?;
        for variant in &document.variants.value {
            self.plane(variant)?;
        }
        for load in &document.loads.value {
            self.steps(load, None)?;
        }

        let short = self.size(document.rounds.as_ref(), document.duration.as_ref())?;
        let long =
            (document.full.as_ref()).map(|it| self.size(Some(&it.rounds), Some(&it.duration)));
        let (rounds, length) = match (full, long.transpose()?) {
            (false, _) => short,
            (true, Some(long)) => long,
            (true, None) => {
                return Err(self
                    .file
                    .error("--full needs a `full` section in the study"));
            }
        };
        let mut measures = Vec::new();
        for Spanned { value: measure, .. } in &document.measures.value {
            self.check_ids(&measure.loads, |id| id)?;
            for id in &measure.loads.value {
                let load = self.find(id, &document.loads.value, |load| &load.value.id)?;
                measures.push(self.measure(measure, load, length)?);
            }
        }
        Ok(Study {
            name: keep(&document.name.value),
            title: keep(document.title.as_ref().unwrap_or(&document.name.value)),
            introduction: keep(&document.introduction),
            place: document.place,
            rounds,
            measures,
            finding: Finding::Comparisons,
            tables_by_measure: true,
            file: None,
        })
    }

    fn size(
        &self,
        rounds: Option<&Spanned<Whole>>,
        length: Option<&Spanned<String>>,
    ) -> Checked<(u32, Duration)> {
        Ok((
            rounds.map_or(Ok(DEFAULT_ROUNDS), |rounds| {
                self.at_most(MAX_ROUNDS, rounds)
            })?,
            self.parse(length, parse_length)?.unwrap_or(DEFAULT_LENGTH),
        ))
    }

    /// What the file calls a measure, under one of its loads.
    fn measure(
        &self,
        measure: &schema::Measure,
        load: &Spanned<schema::Load>,
        length: Duration,
    ) -> Checked<Measure> {
        let (id, load_id) = (&measure.id.value, &load.value.id.value);
        let title = measure.title.as_ref().unwrap_or(id);
        let steps = self.steps(load, measure.policy.as_ref())?;
        let trials = self.trials(measure, &steps)?;
        let figures = self.figures(measure, &trials)?;
        let mut fleet = None;
        if let Some(entry) = &measure.fleet {
            let has = |metric| {
                figures
                    .iter()
                    .any(|it| it.metric == metric && it.baseline.is_none())
            };
            self.require(
                has(Metric::ProxyCpu) && has(Metric::ResidentMemory),
                entry,
                "a fleet is projected from the figures `proxyCpu` and `residentMemory`; add them",
            )?;
            fleet = Some(self.at_most(MAX_PODS, &entry.value.pods)?);
        }
        let (full_id, title) = match measure.loads.value.len() {
            1 => (id.clone(), title.clone()),
            _ => (format!("{id}.{load_id}"), format!("{title} ({load_id})")),
        };
        let description = keep(&steps.description(&trials));
        Ok(Measure {
            aliases: vec![keep(id), keep(load_id)],
            axis: steps.axis,
            fleet,
            link: (self.link(measure.link.as_ref())?)
                .over(self.link(self.document.link.as_ref())?.over(None)),
            ..Measure::new(
                (keep(&full_id), keep(&title)),
                description,
                length,
                trials,
                figures,
            )
        })
    }

    fn link(&self, entry: Option<&Spanned<schema::Link>>) -> Checked<LinkSpec> {
        let Some(entry @ Spanned { value: link, .. }) = entry else {
            return Ok(LinkSpec::default());
        };
        let message = "loopback cannot be shaped; use `place: namespaces`";
        self.require(!self.is_on_loopback(), entry, message)?;
        let link = LinkSpec {
            rate: self.parse(link.rate.as_ref(), LinkSpec::parse_rate)?,
            delay: self.parse(link.delay.as_ref(), LinkSpec::parse_delay)?,
            loss_per_million: self.parse(link.loss.as_ref(), LinkSpec::parse_loss)?,
        };
        let message = "give the link a `rate`, a `delay` or a `loss`";
        self.require(link != LinkSpec::default(), entry, message)?;
        Ok(link)
    }

    fn parse<T>(
        &self,
        text: Option<&Spanned<String>>,
        parse: fn(&str) -> Result<T, String>,
    ) -> Checked<Option<T>> {
        text.map(|text| parse(&text.value).map_err(|why| error(self.file, text, why)))
            .transpose()
    }

    fn is_on_loopback(&self) -> bool {
        self.document.place == Place::Loopback && self.plan.cluster.is_none()
    }

    /// Ids name files, so they are plain.
    fn check_id(&self, id: &Id) -> Checked<()> {
        let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
        let text = &id.value;
        self.require(
            text.len() <= MAX_ID
                && text.starts_with(is_plain)
                && text.chars().all(|c| is_plain(c) || c == '-'),
            id,
            format!("use up to {MAX_ID} lower-case letters, digits and inner hyphens"),
        )
    }

    fn check_ids<T>(&self, list: &Spanned<Vec<T>>, id_of: impl Fn(&T) -> &Id) -> Checked<()> {
        let items = &list.value;
        self.check_length(items.len(), list)?;
        for (index, id) in items.iter().map(&id_of).enumerate() {
            self.check_id(id)?;
            let is_new = items[..index].iter().all(|it| id_of(it).value != id.value);
            self.require(is_new, id, format!("`{}` is listed twice", id.value))?;
        }
        Ok(())
    }

    fn check_length<T>(&self, length: usize, list: &Spanned<T>) -> Checked<()> {
        let message = format!("give 1 to {MAX_ITEMS} items");
        self.require((1..=MAX_ITEMS).contains(&length), list, message)
    }

    fn find<'a, T>(&self, id: &Id, items: &'a [T], id_of: impl Fn(&T) -> &Id) -> Checked<&'a T> {
        let found = items.iter().find(|item| id_of(item).value == id.value);
        found.ok_or_else(|| self.unknown(id, items.iter().map(|item| id_of(item).value.as_str())))
    }

    fn unknown<'a>(&self, id: &Id, known: impl Iterator<Item = &'a str>) -> Diagnostics {
        let known = Vec::from_iter(known).join(", ");
        error(
            self.file,
            id,
            format!("there is no {:?} here; choose from {known}", id.value),
        )
    }

    fn at_most(&self, most: u32, number: &Spanned<Whole>) -> Checked<u32> {
        self.require(
            (1..=most.into()).contains(&number.value.0),
            number,
            format!("give 1 to {most}"),
        )?;
        Ok(number.value.0 as u32)
    }

    fn require<T>(
        &self,
        holds: bool,
        at: &Spanned<T>,
        otherwise: impl Into<String>,
    ) -> Checked<()> {
        match holds {
            true => Ok(()),
            false => Err(error(self.file, at, otherwise)),
        }
    }
}

fn error<T>(file: &File, at: &Spanned<T>, message: impl Into<String>) -> Diagnostics {
    let at = at.referenced;
    file.error_at(at.line() as usize, at.column() as usize, message)
}

/// A process runs only one study, so its text may be static like that of the studies in code.
/// Control characters would reach the terminal, so they become spaces.
fn keep(text: &str) -> &'static str {
    text.trim().replace(char::is_control, " ").leak()
}
