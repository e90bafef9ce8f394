//! A measure's figures, with their baselines and comparisons.

use serde_saphyr::Spanned;

use super::schema::{self, Compare, Id};
use super::{Checked, Reader, error, keep};
use crate::load::Metric;
use crate::plane::Plane;
use crate::study::{Comparison, Figure, Goal, Trial};

impl Reader<'_> {
    pub(super) fn figures(
        &self,
        measure: &schema::Measure,
        trials: &[Trial],
    ) -> Checked<Vec<Figure>> {
        self.check_length(measure.figures.value.len(), &measure.figures)?;
        let mut figures = Vec::<Figure>::new();
        for at @ Spanned { value: metric, .. } in &measure.figures.value {
            let is_yielded = trials.iter().all(|trial| trial.load.yields(*metric));
            self.require(
                is_yielded,
                at,
                "the measure's load does not give this figure",
            )?;
            let is_new = figures.iter().all(|figure| figure.metric != *metric);
            self.require(is_new, at, "this figure is listed twice")?;
            figures.push(Figure::new(metric.title(), *metric));
        }
        if let Some(
            at @ Spanned {
                value: baseline, ..
            },
        ) = &measure.baseline
        {
            let [base] = self.series(&baseline.variant, trials)?[..] else {
                return Err(error(
                    self.file,
                    at,
                    "a measure that steps through a list has no `baseline`",
                ));
            };
            let message = "the baseline must be a variant with `plane: none`";
            self.require(
                base.variant.plane == Plane::None,
                &baseline.variant,
                message,
            )?;
            for metric in &baseline.figures {
                let can_add = !(metric.value.is_of_proxies() || metric.value.higher_is_better());
                self.require(
                    can_add,
                    metric,
                    "only latencies and the machine's CPU have a baseline",
                )?;
                let figure = self.listed(metric, &mut figures)?;
                figure.baseline = Some(base.id);
                let title = metric
                    .value
                    .title()
                    .replace("Mean", "mean")
                    .replace("Machine", "machine");
                figure.title = keep(&format!("Added {title}"));
            }
        }
        for compare in &measure.compare {
            let figure = self.listed(&compare.value.figure, &mut figures)?;
            let comparisons = self.comparisons(compare, figure, trials)?;
            figure.comparisons.extend(comparisons);
        }
        Ok(figures)
    }

    fn comparisons(
        &self,
        at: &Spanned<Compare>,
        figure: &Figure,
        trials: &[Trial],
    ) -> Checked<Vec<Comparison>> {
        let compare = &at.value;
        let against = compare
            .against
            .as_ref()
            .map(|id| self.series(id, trials))
            .transpose()?;
        let subjects: Vec<Vec<&Trial>> = match &compare.variants {
            Some(list) => {
                self.check_ids(list, |id| id)?;
                list.value
                    .iter()
                    .map(|id| self.series(id, trials))
                    .collect::<Checked<_>>()?
            }
            None => (trials.chunk_by(Trial::shares_series))
                .filter(|own| figure.applies_to(&own[0]))
                .filter(|own| against.as_ref().is_none_or(|it| it[0].id != own[0].id))
                .map(Vec::from_iter)
                .collect(),
        };
        let mut pairs = Vec::new();
        for own in &subjects {
            match (&against, &own[..]) {
                (Some(against), _) => pairs.extend(own.iter().zip(against)),
                (None, [first, .., last]) => pairs.push((last, first)),
                (None, _) => {
                    return Err(error(
                        self.file,
                        at,
                        "say which variant to compare `against`",
                    ));
                }
            }
        }
        let comparison = |(subject, reference): (&&Trial, &&Trial)| {
            self.require(
                subject.id != reference.id,
                at,
                "this compares a variant with itself",
            )?;
            let applies = figure.applies_to(subject) && figure.applies_to(reference);
            self.require(
                applies,
                at,
                "a variant with no proxy of its own does not have this figure",
            )?;
            Ok(Comparison {
                subject: subject.id,
                reference: reference.id,
                goal: (compare.must.as_ref()).map(|must| Goal::new(must.0, None)),
                headline: compare.headline,
            })
        };
        pairs.into_iter().map(comparison).collect()
    }

    /// The variant's trials, of which there is at least one.
    fn series<'a>(&self, id: &Id, trials: &'a [Trial]) -> Checked<Vec<&'a Trial>> {
        let all = || trials.chunk_by(Trial::shares_series);
        let own = all().find(|own| own[0].series().0 == id.value);
        (own.map(Vec::from_iter))
            .ok_or_else(|| self.unknown(id, all().map(|own| own[0].series().0)))
    }

    fn listed<'a>(
        &self,
        metric: &Spanned<Metric>,
        figures: &'a mut [Figure],
    ) -> Checked<&'a mut Figure> {
        let figure = figures
            .iter_mut()
            .find(|figure| figure.metric == metric.value);
        figure.ok_or_else(|| error(self.file, metric, "add this to the measure's `figures`"))
    }
}
