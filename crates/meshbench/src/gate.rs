//! `--fail-on-miss`: a study's musts as an exit status.

use std::fmt;

use anyhow::{Result, ensure};

use crate::results::{Results, Row, Verdict};
use crate::study::Study;

#[derive(clap::Args)]
pub(crate) struct Gate {
    /// Exit with 3 if a comparison misses its must, or has no verdict
    #[arg(long)]
    fail_on_miss: bool,
    /// What --fail-on-miss makes of an interval that includes the must
    #[arg(long, value_enum, default_value_t, requires = "fail_on_miss")]
    too_close: TooClose,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum TooClose {
    /// The median decides
    #[default]
    Median,
    /// It is a miss
    Fail,
    /// It is no miss
    Pass,
}

/// A line for each comparison that fails the gate.
#[derive(Debug)]
pub(crate) struct Missed(Vec<String>);

impl Gate {
    /// A gate with nothing to judge would always pass.
    pub(crate) fn check(&self, study: &Study) -> Result<()> {
        let mut comparisons = study.figures().flat_map(|(_, it)| &it.comparisons);
        ensure!(
            !self.fail_on_miss || comparisons.any(|it| it.goal.is_some()),
            "--fail-on-miss: none of these comparisons has a `must`"
        );
        Ok(())
    }

    pub(crate) fn judge(&self, results: &Results) -> Result<(), Missed> {
        let rows = results.rows();
        let lines = Vec::from_iter(rows.iter().filter_map(|row| self.miss(results, row)));
        match self.fail_on_miss && !lines.is_empty() {
            true => Err(Missed(lines)),
            false => Ok(()),
        }
    }

    fn miss(&self, results: &Results, row: &Row) -> Option<String> {
        let must = row.goal?.must;
        let [own, others] = [row.subject, row.reference].map(|trial| {
            let flagged = results
                .flagged_runs()
                .map(|(run, _)| (run.measure, run.trial));
            flagged
                .filter(|ids| *ids == (row.measure.id, trial.id))
                .count()
        });
        let why = match &row.outcome {
            Err(why) => why.clone(),
            // The ratio lacks those rounds, which may well be the subject's worst.
            Ok(_) if own > others => format!("{own} of its runs were flagged, against {others}"),
            Ok((ratio, verdict)) => {
                let is_median_met = match row.figure.metric.higher_is_better() {
                    true => ratio.value >= must,
                    false => ratio.value <= must,
                };
                let is_bound = results.is_lower_bound(row.measure, row.figure, row.subject.id);
                if self.too_close.passes(*verdict, is_median_met && !is_bound) {
                    return None;
                }
                let (median, words) = (ratio.value, verdict.words());
                format!("{median:.3}× where the must is {must}×: {words}")
            }
        };
        Some(format!(
            "Missed: {} of {} against {} in `{}`: {why}",
            row.figure.title, row.subject.label, row.reference.label, row.measure.id
        ))
    }
}

impl TooClose {
    fn passes(self, verdict: Verdict, is_median_met: bool) -> bool {
        match (verdict, self) {
            (Verdict::AimMet | Verdict::MustMet, _) | (Verdict::NearMust, Self::Pass) => true,
            (Verdict::NearMust, Self::Median) => is_median_met,
            _ => false,
        }
    }
}

impl Missed {
    /// As for loadgen's thresholds.
    pub(crate) const EXIT_STATUS: u8 = 3;
}

impl fmt::Display for Missed {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0.join("\n"))
    }
}

impl std::error::Error for Missed {}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::environment::Environment;
    use crate::load::{Metric, RunFlag};
    use crate::results::Run;
    use crate::study::{Plan, Source};

    #[test]
    fn rounds_in_which_only_the_subject_fell_short_are_a_miss() {
        let text = include_str!("../studies/examples/two-builds.yaml").to_owned();
        let source = Source::File {
            name: String::new(),
            text,
        };
        let study = Plan {
            source,
            ..Plan::default()
        }
        .study()
        .unwrap();
        let gate = Gate {
            fail_on_miss: true,
            too_close: TooClose::Pass,
        };
        for (flagged, passes) in [(&[][..], true), (&["old", "new"], true), (&["new"], false)] {
            let mut results = Results::new(&study, Environment::default());
            for (round, trial) in (1..=4).flat_map(|round| [(round, "old"), (round, "new")]) {
                let is_flagged = round == 4 && flagged.contains(&trial);
                results.runs.push(Run {
                    round,
                    measure: "cost",
                    trial,
                    file: String::new(),
                    values: [(Metric::ProxyCpuPerRequest, 1.0)].into(),
                    lower_bounds: [].into(),
                    flag: is_flagged.then(|| RunFlag::Shortfall(String::new())),
                    latency: None,
                });
            }
            assert_eq!(gate.judge(&results).is_ok(), passes, "{flagged:?}");
        }
    }

    #[test]
    fn only_a_verdict_that_is_too_close_to_call_depends_on_the_flag() {
        for (verdict, is_median_met, expected) in [
            (Verdict::MustMet, true, [true; 3]),
            (Verdict::NearMust, true, [true, false, true]),
            (Verdict::NearMust, false, [false, false, true]),
            (Verdict::MustMissed, false, [false; 3]),
            (Verdict::TooFewRounds, true, [false; 3]),
        ] {
            let flags = [TooClose::Median, TooClose::Fail, TooClose::Pass];
            assert_eq!(flags.map(|it| it.passes(verdict, is_median_met)), expected);
        }
    }
}
