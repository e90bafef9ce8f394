//! Studies: what to measure and what to compare, as plain data.

mod build;
mod efficiency;
mod file;
mod finding;
mod network;
mod plan;
mod quick;
mod upgrade;

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use culvert_results::format::count;

use crate::load::{Load, Metric};
use crate::place::{LinkSpec, Place};
use crate::plane::{Plane, Variant};
use crate::tools::{Input, Tools};
pub(crate) use plan::{MAX_PODS, MAX_ROUNDS, Plan, Revision, Source, Target, parse_length};

pub(crate) struct Study {
    pub(crate) name: &'static str,
    pub(crate) title: &'static str,
    /// Comes before the first table.
    pub(crate) introduction: &'static str,
    pub(crate) place: Place,
    pub(crate) rounds: u32,
    pub(crate) measures: Vec<Measure>,
    pub(crate) finding: Finding,
    /// Whether each measure has tables of its own, or one table holds the study.
    pub(crate) tables_by_measure: bool,
    /// The text of its file, if it has one.
    pub(crate) file: Option<String>,
}

/// How a study's outcome is put in words.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Finding {
    Quick,
    Efficiency,
    Network,
    /// From the comparisons that a study file lists.
    Comparisons,
}

impl Study {
    /// Keeps only the measures with these ids or aliases.
    pub(crate) fn select(&mut self, names: &[String]) -> Result<()> {
        let mut known = Vec::new();
        for name in self.measures.iter().flat_map(Measure::names) {
            if !known.contains(&name) {
                known.push(name);
            }
        }
        for name in names {
            ensure!(
                known.contains(&name.as_str()),
                "`{}` has no measure {name:?}; choose from {}",
                self.name,
                known.join(", ")
            );
        }
        (self.measures).retain(|measure| {
            measure
                .names()
                .any(|it| names.iter().any(|name| name == it))
        });
        Ok(())
    }

    /// Keeps only the variants with these ids, those with no proxy, and comparisons among them.
    fn select_variants(&mut self, ids: &[String]) -> Result<()> {
        let known = BTreeSet::from_iter(self.trials().map(|(_, trial)| trial.series().0));
        for id in ids {
            ensure!(
                known.contains(id.as_str()),
                "these measures have no variant {id:?}; choose from {}",
                Vec::from_iter(known).join(", ")
            );
        }
        let is_named = |trial: &Trial| ids.iter().any(|id| id == trial.series().0);
        self.measures.retain(|it| it.trials.iter().any(is_named));
        for Measure {
            trials, figures, ..
        } in &mut self.measures
        {
            trials.retain(|trial| is_named(trial) || trial.variant.plane == Plane::None);
            let is_kept = |id| trials.iter().any(|trial| trial.id == id);
            for figure in figures {
                (figure.comparisons).retain(|it| is_kept(it.subject) && is_kept(it.reference));
            }
        }
        Ok(())
    }

    /// Fails if it has a link, and its place cannot shape one.
    pub(crate) fn check_links(&self) -> Result<()> {
        let Some(measure) = self.measures.iter().find(|it| it.link.is_some()) else {
            return Ok(());
        };
        let place = match self.place {
            Place::Namespaces => return Ok(()),
            Place::Loopback => "on loopback",
            Place::Kubernetes => "in Kubernetes",
        };
        bail!(
            "`{}` needs a link with a set rate, delay or loss, which cannot be made {place}; run a study with `place: namespaces` on one machine",
            measure.id
        )
    }

    /// Fails if a program or a file that it names is missing. Only a missing peer is passed over.
    pub(crate) fn check_inputs(&self, tools: &Tools) -> Result<()> {
        let inputs = self.trials().flat_map(|(_, trial)| trial.inputs());
        let mut named = inputs.filter(|input| !matches!(input, Input::Tool(_)));
        named.try_for_each(|input| tools.find(input).map(drop))
    }

    /// Every variant that is proved, some more than once.
    pub(crate) fn variants(&self) -> impl Iterator<Item = &Variant> {
        let pairs = self.measures.iter().flat_map(|it| &it.interoperation);
        pairs.chain(self.trials().map(|(_, trial)| &trial.variant))
    }

    pub(crate) fn trials(&self) -> impl Iterator<Item = (&Measure, &Trial)> {
        (self.measures.iter())
            .flat_map(|measure| measure.trials.iter().map(move |trial| (measure, trial)))
    }

    pub(crate) fn figures(&self) -> impl Iterator<Item = (&Measure, &Figure)> {
        (self.measures.iter())
            .flat_map(|measure| measure.figures.iter().map(move |figure| (measure, figure)))
    }

    /// The trials that every measure has, if all have the same, so that one table holds the study.
    pub(crate) fn common_trials(&self) -> Option<&[Trial]> {
        let ids = |measure: &Measure| {
            measure
                .trials
                .iter()
                .map(|trial| trial.id)
                .collect::<Vec<_>>()
        };
        let first = self.measures.first()?;
        (self
            .measures
            .iter()
            .all(|measure| ids(measure) == ids(first)))
        .then_some(&first.trials)
    }
}

/// Trials that run next to each other in every round, so that noise on the machine affects them
/// alike.
pub(crate) struct Measure {
    pub(crate) id: &'static str,
    pub(crate) title: &'static str,
    /// The load, in a sentence.
    pub(crate) description: &'static str,
    pub(crate) length: Duration,
    pub(crate) trials: Vec<Trial>,
    pub(crate) figures: Vec<Figure>,
    /// Pairs of different proxies that must carry a large transfer before this is measured.
    pub(crate) interoperation: Vec<Variant>,
    /// Other names that select it.
    aliases: Vec<&'static str>,
    /// What its trials step through, if anything.
    pub(crate) axis: Option<Axis>,
    /// The number of pods to project its figures to.
    pub(crate) fleet: Option<u32>,
    /// The emulated link between client and server, if there is one.
    pub(crate) link: Option<LinkSpec>,
    /// Whether its trials run at the same time, as those may that mostly wait.
    pub(crate) side_by_side: bool,
}

impl Measure {
    fn new(
        (id, title): (&'static str, &'static str),
        description: &'static str,
        length: Duration,
        trials: Vec<Trial>,
        figures: Vec<Figure>,
    ) -> Self {
        Self {
            id,
            title,
            description,
            length,
            trials,
            figures,
            interoperation: Vec::new(),
            aliases: Vec::new(),
            axis: None,
            fleet: None,
            link: None,
            side_by_side: false,
        }
    }

    fn names(&self) -> impl Iterator<Item = &'static str> {
        self.aliases.iter().copied().chain([self.id])
    }

    /// # Panics
    ///
    /// If the study names a trial that it does not have, which its tests rule out.
    pub(crate) fn trial(&self, id: &str) -> &Trial {
        let trial = self.trials.iter().find(|trial| trial.id == id);
        trial.unwrap_or_else(|| panic!("{} has no trial {id}", self.id))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Axis {
    Connections,
    Rate,
    Entries,
}

impl Axis {
    pub(crate) fn title(self) -> &'static str {
        match self {
            Self::Connections => "Connections",
            Self::Rate => "Requests/s",
            Self::Entries => "Entries",
        }
    }

    /// Such as "20 connections".
    fn at(self, value: u32) -> String {
        let noun = match (self, value) {
            (Self::Connections, 1) => "connection".to_owned(),
            (Self::Entries, 1) => "entry".to_owned(),
            _ => self.title().to_lowercase(),
        };
        format!("{} {noun}", count(value.into()))
    }
}

/// A trial's place on its measure's axis.
pub(crate) struct Point {
    /// The id and the label that it shares with the other points of its line.
    series: &'static str,
    label: String,
    pub(crate) value: u32,
}

/// One load on one variant.
pub(crate) struct Trial {
    pub(crate) id: &'static str,
    pub(crate) label: String,
    pub(crate) variant: Variant,
    pub(crate) load: Load,
    pub(crate) point: Option<Point>,
}

impl Trial {
    /// The same load on each variant.
    fn each(variants: &[Variant], load: Load) -> Vec<Self> {
        let trial = |variant: &Variant| Self {
            id: variant.id,
            label: variant.label.clone(),
            variant: variant.clone(),
            load,
            point: None,
        };
        variants.iter().map(trial).collect()
    }

    /// The id and the label of its line on a chart, or else its own.
    pub(crate) fn series(&self) -> (&'static str, &str) {
        match &self.point {
            Some(point) => (point.series, &point.label),
            None => (self.id, &self.label),
        }
    }

    pub(crate) fn shares_series(&self, other: &Self) -> bool {
        self.series().0 == other.series().0
    }

    /// Fails, saying what to supply, if this machine lacks something that the trial needs.
    pub(crate) fn check(&self, tools: &Tools) -> Result<()> {
        self.variant.check(tools)?;
        let mut inputs = self.load.inputs().into_iter();
        inputs.try_for_each(|input| tools.find(input).map(drop))
    }

    pub(crate) fn inputs(&self) -> Vec<Input> {
        [self.variant.inputs(), self.load.inputs()].concat()
    }
}

/// A metric to report for each trial of a measure.
pub(crate) struct Figure {
    pub(crate) title: &'static str,
    pub(crate) metric: Metric,
    /// A trial whose value in the same round is subtracted.
    pub(crate) baseline: Option<&'static str>,
    pub(crate) comparisons: Vec<Comparison>,
}

impl Figure {
    fn new(title: &'static str, metric: Metric) -> Self {
        Self {
            title,
            metric,
            baseline: None,
            comparisons: Vec::new(),
        }
    }

    /// With no proxy, nothing is added and there is no proxy to weigh.
    pub(crate) fn applies_to(&self, trial: &Trial) -> bool {
        let plane = trial.variant.plane;
        (plane != Plane::None || self.baseline.is_none())
            && (plane.has_proxies() || !self.metric.is_of_proxies())
    }

    fn over_no_proxy(mut self) -> Self {
        self.baseline = Some(Variant::direct().id);
        self
    }

    fn compare(
        mut self,
        subject: &'static str,
        reference: &'static str,
        goal: Option<Goal>,
    ) -> Self {
        self.comparisons.push(Comparison {
            subject,
            reference,
            goal,
            headline: false,
        });
        self
    }
}

/// The ratio of one trial's figure to another's.
pub(crate) struct Comparison {
    pub(crate) subject: &'static str,
    pub(crate) reference: &'static str,
    pub(crate) goal: Option<Goal>,
    /// Whether the finding rests on it.
    pub(crate) headline: bool,
}

/// Ratios to reach.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Goal {
    pub(crate) must: f64,
    pub(crate) aim: Option<f64>,
    /// A time that exceeds the reference's by no more than this many seconds meets the must too.
    pub(crate) slack: Option<f64>,
}

impl Goal {
    pub(crate) fn new(must: f64, aim: Option<f64>) -> Self {
        Self {
            must,
            aim,
            slack: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn studies_are_consistent() {
        for (name, source) in Source::built_in() {
            let study = Plan {
                source,
                ..Plan::default()
            }
            .study()
            .unwrap();
            assert_eq!(study.name, name);
            for (measure, figure) in study.figures() {
                assert!(
                    measure
                        .trials
                        .iter()
                        .all(|it| it.load.yields(figure.metric))
                );
                figure.baseline.map(|id| measure.trial(id));
                for comparison in &figure.comparisons {
                    let ids = [comparison.subject, comparison.reference];
                    let [subject, reference] = ids.map(|id| measure.trial(id));
                    assert_ne!(subject.label, reference.label);
                    let rising = comparison.goal.and_then(|goal| Some(goal.aim? > goal.must));
                    assert_ne!(rising, Some(!figure.metric.higher_is_better()));
                }
            }
            // Proofs and files go by a variant's id.
            for (_, one) in study.trials() {
                for (_, other) in study
                    .trials()
                    .filter(|(_, other)| other.variant.id == one.variant.id)
                {
                    assert_eq!(one.variant, other.variant);
                }
            }
        }
    }
}
