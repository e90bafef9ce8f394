//! What a study has found so far, and what follows from it.

use std::collections::{BTreeMap, BTreeSet};

use culvert_results::HistogramData;
use culvert_results::stats::Estimate;
use serde::{Deserialize, Serialize};

use crate::environment::Environment;
use crate::load::{Metric, RunFlag};
use crate::place::LinkSpec;
use crate::plane::Variant;
use crate::study::{Comparison, Figure, Goal, Measure, Study, Trial};

/// With fewer, the interval holds the true median no more often than not.
const ROUNDS_FOR_A_VERDICT: usize = 3;

pub(crate) struct Results<'a> {
    pub(crate) study: &'a Study,
    pub(crate) environment: Environment,
    pub(crate) proofs: Vec<(&'a Variant, Proof)>,
    pub(crate) link_proofs: Vec<(LinkSpec, Proof)>,
    /// The reason why each trial that cannot run cannot, by the ids of measure and trial.
    pub(crate) not_run: BTreeMap<(&'a str, &'a str), String>,
    pub(crate) runs: Vec<Run>,
    /// Why the study ended before its last run.
    pub(crate) stopped: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Proof {
    /// What was seen.
    Passed(Vec<String>),
    Failed(String),
    NotRun(String),
}

pub(crate) struct Run {
    /// From 1.
    pub(crate) round: u32,
    pub(crate) measure: &'static str,
    pub(crate) trial: &'static str,
    pub(crate) file: String,
    pub(crate) values: BTreeMap<Metric, f64>,
    /// The values that are only lower bounds.
    pub(crate) lower_bounds: BTreeSet<Metric>,
    pub(crate) flag: Option<RunFlag>,
    /// `None` if the file, which alone has it, could not be read.
    pub(crate) latency: Option<HistogramData>,
}

/// A comparison and how it came out.
pub(crate) struct Row<'a> {
    pub(crate) measure: &'a Measure,
    pub(crate) figure: &'a Figure,
    pub(crate) subject: &'a Trial,
    pub(crate) reference: &'a Trial,
    pub(crate) goal: Option<Goal>,
    headline: bool,
    /// The ratio, or why there is none.
    pub(crate) outcome: Result<(Estimate, Verdict), String>,
}

impl<'a> Results<'a> {
    pub(crate) fn new(study: &'a Study, environment: Environment) -> Self {
        Self {
            study,
            environment,
            proofs: Vec::new(),
            link_proofs: Vec::new(),
            not_run: BTreeMap::new(),
            runs: Vec::new(),
            stopped: None,
        }
    }

    /// The trial's runs that count. Every figure is drawn from here.
    pub(crate) fn clean_runs(&self, measure: &Measure, trial: &str) -> impl Iterator<Item = &Run> {
        let wanted = move |run: &&Run| (run.measure, run.trial) == (measure.id, trial);
        self.runs
            .iter()
            .filter(wanted)
            .filter(|run| run.flag.is_none())
    }

    pub(crate) fn flagged_runs(&self) -> impl Iterator<Item = (&Run, &RunFlag)> {
        self.runs
            .iter()
            .filter_map(|run| Some((run, run.flag.as_ref()?)))
    }

    /// The median over rounds, or why there is none. A baseline gives its own value.
    pub(crate) fn estimate(
        &self,
        measure: &Measure,
        figure: &Figure,
        trial: &str,
    ) -> Result<Estimate, String> {
        let values: Vec<_> = self
            .by_round(measure, figure, trial)?
            .into_values()
            .collect();
        Estimate::median(&values).ok_or_else(|| "no clean run".to_owned())
    }

    /// Every comparison of the study.
    pub(crate) fn rows(&self) -> Vec<Row<'a>> {
        let rows = self.study.figures().flat_map(|(measure, figure)| {
            figure.comparisons.iter().map(move |comparison| Row {
                measure,
                figure,
                subject: measure.trial(comparison.subject),
                reference: measure.trial(comparison.reference),
                goal: comparison.goal,
                headline: comparison.headline,
                outcome: self.judge(measure, figure, comparison),
            })
        });
        rows.collect()
    }

    /// The comparisons that the study marks as headlines, or all if it marks none.
    pub(crate) fn headlines(&self) -> Vec<Row<'a>> {
        let mut rows = self.rows();
        if rows.iter().any(|row| row.headline) {
            rows.retain(|row| row.headline);
        }
        rows
    }

    /// The variants' proofs and the links', each after what it is of.
    pub(crate) fn all_proofs(&self) -> impl Iterator<Item = (String, &Proof)> {
        let variants = (self.proofs.iter()).map(|(variant, proof)| (variant.label.clone(), proof));
        let links = self.link_proofs.iter();
        variants.chain(links.map(|(link, proof)| (format!("A link with {link}"), proof)))
    }

    /// Whether the true figure may be higher, because a run ended with requests unanswered.
    pub(crate) fn is_lower_bound(&self, measure: &Measure, figure: &Figure, trial: &str) -> bool {
        (self.clean_runs(measure, trial)).any(|run| run.lower_bounds.contains(&figure.metric))
    }

    /// What goes before the row's ratio if that is only a bound.
    pub(crate) fn ratio_sign(&self, row: &Row) -> &'static str {
        let is_bound = |trial: &Trial| self.is_lower_bound(row.measure, row.figure, trial.id);
        match [row.subject, row.reference].map(is_bound) {
            [true, _] => "≥",
            [_, true] => "≤",
            _ => "",
        }
    }

    /// What went wrong with the programs under test, if anything did.
    pub(crate) fn faults(&self) -> Vec<String> {
        let mut faults = Vec::new();
        for (subject, proof) in self.all_proofs() {
            if let Proof::Failed(reason) = proof {
                faults.push(format!("{subject} failed its proof: {reason}"));
            }
        }
        let with_errors = self
            .flagged_runs()
            .filter(|(_, flag)| matches!(flag, RunFlag::Errors(_)));
        if let count @ 1.. = with_errors.count() {
            faults.push(format!("{count} of {} runs had errors", self.runs.len()));
        }
        faults
    }

    pub(crate) fn ratio(
        &self,
        measure: &Measure,
        figure: &Figure,
        subject: &str,
        reference: &str,
    ) -> Result<Estimate, String> {
        self.ratio_to(measure, figure, [subject, reference], |reference| reference)
    }

    fn judge(
        &self,
        measure: &Measure,
        figure: &Figure,
        comparison: &Comparison,
    ) -> Result<(Estimate, Verdict), String> {
        let ids @ [subject, reference] = [comparison.subject, comparison.reference];
        let ratio = self.ratio(measure, figure, subject, reference)?;
        let mut verdict = Verdict::of(ratio, figure.metric, comparison.goal);
        if let Some(Goal {
            must,
            slack: Some(slack),
            ..
        }) = comparison.goal
            && matches!(verdict, Verdict::NearMust | Verdict::MustMissed)
        {
            let allowed = |reference: f64| (reference * must).max(reference + slack);
            let used = self.ratio_to(measure, figure, ids, allowed)?;
            verdict = Verdict::of(used, figure.metric, Some(Goal::new(1.0, None)));
        }
        // Only times have lower bounds, so one flatters the trial that has it.
        match (
            ids.map(|id| self.is_lower_bound(measure, figure, id)),
            verdict,
        ) {
            ([true, true], _) => Err("no ratio: both left requests unanswered".to_owned()),
            ([true, _], Verdict::AimMet | Verdict::MustMet) | ([_, true], Verdict::MustMissed) => {
                Ok((ratio, Verdict::NearMust))
            }
            _ => Ok((ratio, verdict)),
        }
    }

    /// The ratio of the subject's value to what `divisor` makes of the reference's.
    fn ratio_to(
        &self,
        measure: &Measure,
        figure: &Figure,
        [subject, reference]: [&str; 2],
        divisor: impl Fn(f64) -> f64,
    ) -> Result<Estimate, String> {
        let subject = self.by_round(measure, figure, subject)?;
        let reference = self.by_round(measure, figure, reference)?;
        let pairs =
            (subject.iter()).filter_map(|(round, value)| Some((*value, *reference.get(round)?)));
        // Noise can leave an added latency at zero or below. A ratio to that would look like a
        // large win, and leaving the round out would drop the reference's best result.
        const UNBOUNDED: f64 = f64::MAX;
        let ratios = Vec::from_iter(pairs.map(|(subject, reference)| match reference > 0.0 {
            true => subject / divisor(reference),
            false => UNBOUNDED,
        }));
        match Estimate::median(&ratios) {
            Some(ratio) if ratio.high < UNBOUNDED / 2.0 => Ok(ratio),
            Some(_) => Err("no ratio: the reference was too often lost in the noise".to_owned()),
            None => Err("no ratio: in no round can the two be compared".to_owned()),
        }
    }

    fn by_round(
        &self,
        measure: &Measure,
        figure: &Figure,
        trial: &str,
    ) -> Result<BTreeMap<u32, f64>, String> {
        let values = |trial| match self.not_run.get(&(measure.id, trial)) {
            Some(reason) => Err(format!("not run: {reason}")),
            None => Ok((self.clean_runs(measure, trial))
                .filter_map(|run| Some((run.round, *run.values.get(&figure.metric)?)))
                .collect::<BTreeMap<_, _>>()),
        };
        let own = values(trial)?;
        let Some(baseline) = figure.baseline.filter(|baseline| *baseline != trial) else {
            return Ok(own);
        };
        let baseline = values(baseline)?;
        let added = |(round, value)| Some((round, value - baseline.get(&round)?));
        Ok(own.into_iter().filter_map(added).collect())
    }
}

/// Whether there were enough rounds to tell `estimate` from `parity`, and they did not.
pub(crate) fn is_tie(estimate: Estimate, parity: f64) -> bool {
    estimate.runs >= ROUNDS_FOR_A_VERDICT && !estimate.excludes(parity)
}

/// What a ratio's whole interval says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Verdict {
    TooFewRounds,
    /// The interval includes 1.
    Tie,
    Better,
    Worse,
    AimMet,
    MustMet,
    /// The interval includes the must.
    NearMust,
    MustMissed,
}

impl Verdict {
    fn of(ratio: Estimate, metric: Metric, goal: Option<Goal>) -> Self {
        // With signs chosen so that higher is better.
        let (sign, worst, best) = match metric.higher_is_better() {
            true => (1.0, ratio.low, ratio.high),
            false => (-1.0, -ratio.high, -ratio.low),
        };
        match goal {
            _ if ratio.runs < ROUNDS_FOR_A_VERDICT => Self::TooFewRounds,
            Some(Goal { aim: Some(aim), .. }) if worst >= sign * aim => Self::AimMet,
            Some(goal) if worst >= sign * goal.must => Self::MustMet,
            Some(goal) if best < sign * goal.must => Self::MustMissed,
            Some(_) => Self::NearMust,
            None if worst > sign => Self::Better,
            None if best < sign => Self::Worse,
            None => Self::Tie,
        }
    }

    pub(crate) fn words(self) -> &'static str {
        match self {
            Self::TooFewRounds => "too few rounds",
            Self::Tie => "tie",
            Self::Better => "better",
            Self::Worse => "worse",
            Self::AimMet => "aim met",
            Self::MustMet => "must met",
            Self::NearMust => "too close to call",
            Self::MustMissed => "must missed",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::study::{Plan, Source};

    /// Runs of `efficiency`'s latency measure, as p50s of no proxy, Culvert and ztunnel. A negative
    /// one is flagged.
    fn added_p50(rounds: &[[f64; 3]]) -> Result<(Estimate, Verdict), String> {
        let mut study = Plan {
            source: Source::Efficiency,
            ..Plan::default()
        }
        .study()
        .unwrap();
        study.select(&["latency".to_owned()]).unwrap();
        let mut results = Results::new(&study, Environment::default());
        for (round, values) in (1..).zip(rounds) {
            for (trial, value) in ["none", "culvert", "ztunnel"].into_iter().zip(values) {
                results.runs.push(Run {
                    round,
                    measure: "latency",
                    trial,
                    file: String::new(),
                    values: [(Metric::P50, value.abs())].into(),
                    flag: (*value < 0.0).then(|| RunFlag::Errors("reset".to_owned())),
                    lower_bounds: BTreeSet::new(),
                    latency: None,
                });
            }
        }
        let errors = rounds.as_flattened().iter().any(|value| *value < 0.0);
        assert_eq!(results.faults().len(), usize::from(errors));
        results.rows().remove(0).outcome
    }

    #[test]
    fn ratios_are_taken_within_a_round_and_over_the_baseline() {
        let (ratio, verdict) = added_p50(&[[1., 2., 3.], [10., 20., 30.], [5., 7., 9.]]).unwrap();
        assert_eq!((ratio.low, ratio.high, ratio.runs), (0.5, 0.5, 3));
        assert_eq!(verdict, Verdict::AimMet);
    }

    #[test]
    fn a_flagged_run_takes_its_round_out() {
        let rounds = [[1., 2., 3.], [-1., 9., 3.], [1., -9., 3.], [1., 9., -3.]];
        let (ratio, verdict) = added_p50(&rounds).unwrap();
        assert_eq!((ratio.value, ratio.runs), (0.5, 1));
        assert_eq!(verdict, Verdict::TooFewRounds);
        assert!(added_p50(&rounds[1..]).is_err());
    }

    #[test]
    fn a_reference_under_its_baseline_gives_no_ratio() {
        assert!(added_p50(&[[5., 9., 4.]]).is_err());
        assert!(added_p50(&[[5., 4., 1.]]).is_err());
    }

    #[test]
    fn the_rounds_in_which_the_reference_did_best_still_count() {
        let (won, lost) = ([5., 6., 9.], [5., 9., 4.]);
        assert!(added_p50(&[won, won, won, lost]).is_err());
        let many = [[won; 30].as_slice(), &[lost; 2]].concat();
        let (ratio, _) = added_p50(&many).unwrap();
        assert_eq!((ratio.value, ratio.high, ratio.runs), (0.25, 0.25, 32));
    }

    /// The verdict on three rounds of `network`'s round trip, in which plain TCP and Culvert took
    /// these milliseconds. A negative time is a lower bound.
    fn round_trip(times: [f64; 2]) -> Result<Verdict, String> {
        let plan = Plan {
            source: Source::Network,
            ..Plan::default()
        };
        let study = plan.study().unwrap();
        let mut results = Results::new(&study, Environment::default());
        for (trial, time) in ["none", "culvert"].into_iter().zip(times) {
            results.runs.extend((1..=3).map(|round| Run {
                round,
                measure: study.measures[0].id,
                trial,
                file: String::new(),
                values: [(Metric::P50, time.abs() / 1e3)].into(),
                lower_bounds: (time < 0.0).then_some(Metric::P50).into_iter().collect(),
                flag: None,
                latency: None,
            }));
        }
        Ok(results.rows().remove(0).outcome?.1)
    }

    #[test]
    fn a_round_trip_may_be_twice_as_long_or_10_ms_longer() {
        assert_eq!(round_trip([1., 1.1]), Ok(Verdict::AimMet));
        assert_eq!(round_trip([1., 10.9]), Ok(Verdict::MustMet));
        assert_eq!(round_trip([1., 11.1]), Ok(Verdict::MustMissed));
        assert_eq!(round_trip([60., 119.]), Ok(Verdict::MustMet));
        assert_eq!(round_trip([60., 121.]), Ok(Verdict::MustMissed));
    }

    #[test]
    fn a_lower_bound_gives_only_the_verdicts_that_it_proves() {
        assert_eq!(round_trip([60., -70.]), Ok(Verdict::NearMust));
        assert_eq!(round_trip([60., -900.]), Ok(Verdict::MustMissed));
        assert_eq!(round_trip([-60., 70.]), Ok(Verdict::AimMet));
        assert_eq!(round_trip([-60., 900.]), Ok(Verdict::NearMust));
        assert!(round_trip([-60., -60.]).is_err());
    }

    #[test]
    fn a_verdict_needs_the_whole_interval() {
        use Metric::{ProxyCpuPerRequest as Cpu, RequestsPerSecond as Rate};
        let goal = |must, aim| Some(Goal::new(must, Some(aim)));
        for (metric, goal, (low, high), expected) in [
            (Rate, None, (0.99, 1.9), Verdict::Tie),
            (Rate, None, (1.01, 1.9), Verdict::Better),
            (Cpu, None, (1.01, 1.9), Verdict::Worse),
            (Cpu, None, (0.5, 1.0), Verdict::Tie),
            (Cpu, None, (0.5, 0.9), Verdict::Better),
            (Rate, goal(1.5, 2.0), (2.0, 2.4), Verdict::AimMet),
            (Rate, goal(1.5, 2.0), (1.5, 2.4), Verdict::MustMet),
            (Rate, goal(1.5, 2.0), (1.4, 2.4), Verdict::NearMust),
            (Rate, goal(1.5, 2.0), (1.2, 1.4), Verdict::MustMissed),
            (Cpu, goal(0.7, 0.5), (0.4, 0.6), Verdict::MustMet),
            (Cpu, goal(0.7, 0.5), (0.4, 0.8), Verdict::NearMust),
            (Cpu, goal(0.7, 0.5), (0.8, 0.9), Verdict::MustMissed),
        ] {
            let ratio = Estimate::median(&[low, low, high]).unwrap();
            assert_eq!(Verdict::of(ratio, metric, goal), expected, "{ratio:?}");
        }
    }
}
