//! Studies: what to measure and what to compare, as plain data.

mod efficiency;
mod quick;

use std::time::Duration;

use anyhow::{Result, ensure};

use crate::load::{Load, Metric};
use crate::place::Place;
use crate::plane::Variant;
use crate::results::Results;
use crate::tools::Tool;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub(crate) enum Name {
    /// What mutual TLS and 1,000 policy rules cost. Under a minute, with no root and no other program
    Quick,
    /// Culvert against ztunnel and Envoy, and loadgen against wrk and Fortio. Needs root
    Efficiency,
}

pub(crate) struct Study {
    pub(crate) name: &'static str,
    pub(crate) title: &'static str,
    /// Comes before the first table.
    pub(crate) introduction: &'static str,
    pub(crate) place: Place,
    pub(crate) rounds: u32,
    pub(crate) measures: Vec<Measure>,
    /// States the outcome in a sentence or two.
    pub(crate) finding: fn(&Results) -> String,
}

impl Study {
    pub(crate) fn named(name: Name) -> Self {
        match name {
            Name::Quick => quick::study(),
            Name::Efficiency => efficiency::study(),
        }
    }

    /// Keeps only the measures with these ids.
    pub(crate) fn select(&mut self, ids: &[String]) -> Result<()> {
        let known: Vec<_> = self.measures.iter().map(|measure| measure.id).collect();
        for id in ids {
            ensure!(
                known.contains(&id.as_str()),
                "`{}` has no measure {id:?}; choose from {}",
                self.name,
                known.join(", ")
            );
        }
        (self.measures).retain(|measure| ids.iter().any(|id| id == measure.id));
        Ok(())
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

/// Trials that run next to each other in every round, so that they share the machine's mood.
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
}

impl Measure {
    /// # Panics
    ///
    /// If the study names a trial that it does not have, which its tests rule out.
    pub(crate) fn trial(&self, id: &str) -> &Trial {
        let trial = self.trials.iter().find(|trial| trial.id == id);
        trial.unwrap_or_else(|| panic!("{} has no trial {id}", self.id))
    }
}

/// One load on one variant.
pub(crate) struct Trial {
    pub(crate) id: &'static str,
    pub(crate) label: String,
    pub(crate) variant: Variant,
    pub(crate) load: Load,
}

impl Trial {
    /// The same load on each variant.
    fn each(variants: &[Variant], load: Load) -> Vec<Self> {
        let trial = |variant: &Variant| Self {
            id: variant.id,
            label: variant.label.clone(),
            variant: variant.clone(),
            load,
        };
        variants.iter().map(trial).collect()
    }

    pub(crate) fn tools(&self) -> Vec<Tool> {
        [self.variant.tools(), self.load.tools()].concat()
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
        trial.variant.pair.is_some() || !(self.baseline.is_some() || self.metric.is_of_proxies())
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
        });
        self
    }
}

/// The ratio of one trial's figure to another's.
pub(crate) struct Comparison {
    pub(crate) subject: &'static str,
    pub(crate) reference: &'static str,
    pub(crate) goal: Option<Goal>,
}

/// Ratios to reach.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Goal {
    pub(crate) must: f64,
    pub(crate) aim: f64,
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;

    use super::*;

    #[test]
    fn studies_are_consistent() {
        for name in Name::value_variants() {
            let study = Study::named(*name);
            for (measure, figure) in study.figures() {
                figure.baseline.map(|id| measure.trial(id));
                for comparison in &figure.comparisons {
                    let ids = [comparison.subject, comparison.reference];
                    let [subject, reference] = ids.map(|id| measure.trial(id));
                    assert_ne!(subject.label, reference.label);
                    let rising = comparison.goal.map(|goal| goal.aim > goal.must);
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
