//! The finding of a study. That of a study file is drawn from its comparisons.

use culvert_results::format::Unit;

use super::{Finding, efficiency, quick};
use crate::results::{Results, Row, Verdict};

const MAX_SENTENCES: usize = 4;

impl Results<'_> {
    /// States the outcome in a sentence or two.
    pub(crate) fn finding(&self) -> String {
        match self.study.finding {
            Finding::Quick => quick::finding(self),
            Finding::Efficiency | Finding::Network => efficiency::finding(self),
            Finding::Comparisons => from_comparisons(self),
        }
    }
}

/// A sentence for each pair of variants that the headlines compare, if both could run.
fn from_comparisons(results: &Results) -> String {
    let rows = results.headlines();
    let key = |row: &Row| {
        (
            row.subject.series().0,
            row.reference.series().0,
            row.figure.metric,
        )
    };
    let was_run = |row: &&Row| {
        let ids = [row.subject, row.reference].map(|trial| (row.measure.id, trial.id));
        !ids.iter().any(|ids| results.not_run.contains_key(ids))
    };
    let mut groups = Vec::<Vec<&Row>>::new();
    for row in &rows {
        match groups.iter_mut().find(|it| key(it[0]) == key(row)) {
            Some(group) => group.push(row),
            None => groups.push(vec![row]),
        }
    }
    groups.retain(|group| group.iter().any(was_run));
    let sentences = groups.iter().take(MAX_SENTENCES).map(|it| sentence(it));
    match (rows.is_empty(), rows.iter().all(|row| row.outcome.is_err())) {
        (true, _) => {
            "The measures that were taken compare nothing; their figures follow.".to_owned()
        }
        (_, true) => "None of the study's comparisons could be made.".to_owned(),
        _ => Vec::from_iter(sentences).join(" "),
    }
}

/// Gives the range of the group's ratios, so that no single case is picked to speak for it, and
/// counts the cases without one, which may be those in which a variant collapsed.
fn sentence(group: &[&Row]) -> String {
    let measured = Vec::from_iter(group.iter().filter_map(|row| row.outcome.as_ref().ok()));
    let row = (group.iter().find(|row| row.outcome.is_ok())).unwrap_or(&group[0]);
    let (title, times) = (row.figure.title, |value| Unit::Ratio.format(value));
    let (subject, reference) = match measured.len() == 1 || row.subject.shares_series(row.reference)
    {
        true => (row.subject.label.as_str(), row.reference.label.as_str()),
        false => (row.subject.series().1, row.reference.series().1),
    };
    let lacking = match group.len() - measured.len() {
        1 => "1 case".to_owned(),
        count => format!("{count} cases"),
    };
    let outcome = match measured[..] {
        [] => {
            return format!(
                "{title} of “{subject}” had no ratio to that of “{reference}” in {lacking}."
            );
        }
        [(ratio, verdict)] => format!(
            "{} that of “{reference}” ({})",
            times(ratio.value),
            verdict.words()
        ),
        _ => {
            let ratios = || measured.iter().map(|(ratio, _)| ratio.value);
            format!(
                "{} to {} that of “{reference}” over {} cases ({})",
                times(ratios().fold(f64::MAX, f64::min)),
                times(ratios().fold(f64::MIN, f64::max)),
                measured.len(),
                tally(measured.iter().map(|(_, verdict)| *verdict))
            )
        }
    };
    match measured.len() == group.len() {
        true => format!("{title} of “{subject}” was {outcome}."),
        false => format!("{title} of “{subject}” was {outcome}; another {lacking} had no ratio."),
    }
}

fn tally(verdicts: impl Iterator<Item = Verdict>) -> String {
    let mut verdicts = Vec::from_iter(verdicts.map(Verdict::words));
    verdicts.sort_unstable();
    let counts = verdicts
        .chunk_by(PartialEq::eq)
        .map(|same| format!("{}: {}", same[0], same.len()));
    Vec::from_iter(counts).join(", ")
}

#[cfg(test)]
mod tests {
    use crate::environment::Environment;
    use crate::load::{Metric, RunFlag};
    use crate::results::{Results, Run};
    use crate::study::{Plan, Source};

    const STUDY: &str = "version: 1
name: mine
place: loopback
variants: [{id: none, plane: none}, {id: a, plane: culvert}, {id: b, plane: culvert}]
loads: [{id: paced, rate: [10, 20, 30], connections: 1}]
measures:
  - {id: m, loads: [paced], figures: [p50], compare: [{figure: p50, against: none}]}
";

    /// Of one round, in which every figure is 1.
    fn finding(source: Source, flagged: &[&str]) -> String {
        let plan = Plan {
            source,
            ..Plan::default()
        };
        let study = plan.study().unwrap();
        let mut results = Results::new(&study, Environment::default());
        results
            .runs
            .extend(study.trials().map(|(measure, trial)| Run {
                round: 1,
                measure: measure.id,
                trial: trial.id,
                file: String::new(),
                values: measure.figures.iter().map(|it| (it.metric, 1.0)).collect(),
                flag: (flagged.contains(&trial.id)).then(|| RunFlag::Shortfall(String::new())),
                lower_bounds: Default::default(),
                latency: None,
            }));
        results.finding()
    }

    #[test]
    fn quick_tells_parsing_from_more_rules() {
        let study = Plan::default().study().unwrap();
        let mut results = Results::new(&study, Environment::default());
        for (round, (measure, trial)) in
            (1..=3).flat_map(|round| study.trials().map(move |it| (round, it)))
        {
            let cpu = if trial.id.contains("path") { 1.5 } else { 1.0 };
            results.runs.push(Run {
                round,
                measure: measure.id,
                trial: trial.id,
                file: String::new(),
                values: [(Metric::ProxyCpuPerRequest, cpu)].into(),
                lower_bounds: Default::default(),
                flag: None,
                latency: None,
            });
        }
        let text = results.finding();
        let expected = "one path rule needs, took 1.50× as much CPU per request. More rules made no \
            measurable difference: 1,000 principal rules, 1,000 path rules in place of one or 1,000 source-IP rules.";
        assert!(text.ends_with(expected), "{text}");
    }

    #[test]
    fn cases_with_no_ratio_are_counted() {
        let file = Source::File {
            name: String::new(),
            text: STUDY.to_owned(),
        };
        assert!(!finding(file.clone(), &[]).contains("no ratio"));
        for (flagged, expected) in [
            (&["a.30"][..], "rounds: 2); another 1 case had no ratio."),
            (&["a.10", "a.30"], "rounds); another 2 cases had no ratio."),
            (
                &["a.10", "a.20", "a.30"],
                "“a” had no ratio to that of “none” in 3 cases.",
            ),
        ] {
            let text = finding(file.clone(), flagged);
            assert!(text.contains(expected), "{text}");
        }
        let text = finding(Source::Quick, &["path-rules"]);
        assert!(text.contains("no ratio with 1,000 path rules."), "{text}");
    }
}
