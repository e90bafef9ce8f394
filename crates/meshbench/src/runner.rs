//! Carries out a study: proves its variants, then runs its rounds.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};
use culvert_results::{RunResult, StartTime};
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::SliceRandom;

use crate::cluster::ClusterError;
use crate::environment::Environment;
use crate::load::Sample;
use crate::output::{self, Output};
use crate::place::{LinkSpec, Replaced};
use crate::plane::Variant;
use crate::process::{Ended, interrupt};
use crate::progress::{Progress, say};
use crate::results::{Proof, Results, Run};
use crate::study::{Measure, Study, Trial};

/// Where a study's variants are deployed: this machine, or a cluster.
pub(crate) trait Backend {
    /// Adds the hardware and the programs that the study will use.
    fn describe(&self, study: &Study, environment: &mut Environment) -> Result<()>;
    /// Fails, saying what would enable it, unless the trial can run here.
    fn check(&self, trial: &Trial) -> Result<()>;
    /// Likewise, for a variant that is only proved.
    fn check_interoperation(&self, variant: &Variant) -> Result<()>;
    /// Proves `variant`, with a large transfer too if `with_large_transfer`, and says what was seen.
    fn prove(&self, variant: &Variant, with_large_transfer: bool) -> Result<Vec<String>>;
    /// Measures a link that is shaped as `link` asks, and says what was seen.
    fn prove_link(&self, _link: LinkSpec) -> Result<Vec<String>> {
        bail!("links cannot be shaped here")
    }
    /// `seed` chooses the packets that the measure's link loses.
    fn run(&self, measure: &Measure, trial: &Trial, seed: u64) -> Result<Sample>;
    /// Runs the trials at the same time, if it can.
    fn run_all(&self, measure: &Measure, trials: &[&Trial], seed: u64) -> Result<Vec<Sample>> {
        trials
            .iter()
            .map(|trial| self.run(measure, trial, seed))
            .collect()
    }
}

/// Does whatever `results` lack. It adds to them as it goes, and calls `save` after each addition.
pub(crate) fn run(
    backend: &dyn Backend,
    output: &Output,
    results: &mut Results,
    save: impl Fn(&Results) -> Result<()>,
) -> Result<()> {
    let study = results.study;
    // What stood in the way of an earlier attempt may be gone.
    results.not_run.clear();
    (results.proofs).retain(|(_, proof)| matches!(proof, Proof::Passed(_)));
    (results.link_proofs).retain(|(_, proof)| matches!(proof, Proof::Passed(_)));
    save(results)?;

    for variant in study
        .measures
        .iter()
        .flat_map(|measure| &measure.interoperation)
    {
        prove(backend, results, variant, true)?;
    }
    let checks = Vec::from_iter(study.trials().map(|(_, trial)| backend.check(trial)));
    Progress::not_running(study.trials().map(|(_, trial)| trial).zip(&checks));
    for ((measure, trial), check) in study.trials().zip(checks) {
        let obstacle = match check {
            Err(reason) => Some(reason.to_string()),
            Ok(()) if !prove_link(backend, results, measure.link)? => {
                Some(format!("the proof of the link of `{}` failed", measure.id))
            }
            Ok(()) => (!prove(backend, results, &trial.variant, false)?)
                .then(|| format!("the proof of `{}` failed", trial.variant.id)),
        };
        (results.not_run).extend(obstacle.map(|reason| ((measure.id, trial.id), reason)));
        save(results)?;
    }

    let schedule = remaining(results);
    let is_retaken = |run: &&Run| schedule.iter().any(|step| is_beside(run, step));
    let mut aside = None;
    if let count @ 1.. = results.runs.iter().filter(is_retaken).count() {
        let dir = aside.insert(output.keep_state()?).display();
        say(&format!(
            "Taking {count} runs again, as their rounds were not whole; the earlier ones go to {dir}"
        ));
    }
    let progress = Progress::new(schedule.len());
    for steps in schedule.chunk_by(|one, next| (one.0, one.1.id) == (next.0, next.1.id)) {
        if let Some(aside) = &aside {
            for run in results.runs.extract_if(.., |run| is_beside(run, &steps[0])) {
                output.move_aside(&run.file, aside)?;
            }
            save(results)?;
        }
        let (round, measure, _) = steps[0];
        let seed = u64::from(results.environment.seed) << 16 | u64::from(round);
        let label = |trials: &[&Trial]| {
            let ids = Vec::from_iter(trials.iter().map(|trial| trial.id)).join(",");
            format!("{} {ids} round {round}", measure.id)
        };
        let trials = Vec::from_iter(steps.iter().map(|(_, _, trial)| *trial));
        for trials in trials.chunk_by(|_, _| measure.side_by_side) {
            progress.starting(&label(trials));
            interrupt::check()?;
            let started = StartTime::now();
            let samples = match trials {
                [trial] => backend.run(measure, trial, seed).map(|sample| vec![sample]),
                _ => backend.run_all(measure, trials, seed),
            };
            let samples = samples.context(label(trials))?;
            interrupt::check()?;
            for (&trial, sample) in trials.iter().zip(samples) {
                let label = label(&[trial]);
                let run = store(output, (round, measure, trial), &label, started, sample)
                    .context(label.clone())?;
                progress.finished(&label, measure, &run);
                results.runs.push(run);
                save(results)?;
            }
        }
    }
    Ok(())
}

type Step<'a> = (u32, &'a Measure, &'a Trial);

/// The steps still to take. A measure's runs of one round are divided by each other, so they must
/// not straddle a resume: if one is missing, all are run again.
fn remaining<'a>(results: &Results<'a>) -> Vec<Step<'a>> {
    let mut steps = schedule(results.study, results.environment.seed);
    steps.retain(|(_, measure, trial)| !results.not_run.contains_key(&(measure.id, trial.id)));
    let done =
        BTreeSet::from_iter((results.runs.iter()).map(|run| (run.round, run.measure, run.trial)));
    let lacking = (steps.iter())
        .filter(|(round, measure, trial)| !done.contains(&(*round, measure.id, trial.id)));
    let lacking = BTreeSet::from_iter(lacking.map(|(round, measure, _)| (*round, measure.id)));
    steps.retain(|(round, measure, _)| lacking.contains(&(*round, measure.id)));
    steps
}

fn is_beside(run: &Run, (round, measure, _): &Step) -> bool {
    (run.round, run.measure) == (*round, measure.id)
}

/// Each round has the measures in a new order, and each measure's trials in a new order.
fn schedule(study: &Study, seed: u32) -> Vec<Step<'_>> {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed.into());
    let mut measures: Vec<_> = study.measures.iter().collect();
    let mut steps = Vec::new();
    for round in 1..=study.rounds {
        measures.shuffle(&mut rng);
        for &measure in &measures {
            let start = steps.len();
            steps.extend(measure.trials.iter().map(|trial| (round, measure, trial)));
            steps[start..].shuffle(&mut rng);
        }
    }
    steps
}

/// Writes a run's file.
fn store(
    output: &Output,
    step: Step,
    label: &str,
    started: StartTime,
    mut sample: Sample,
) -> Result<Run> {
    let (round, measure, trial) = step;
    let result = &mut sample.result;
    if result.start_time == StartTime::default() {
        result.start_time = started;
    }
    result.labels = label.to_owned();
    result.id = RunResult::make_id(result.start_time, 0, label);
    if let Some(flag) = &sample.flag {
        sample.result.labels += &format!(" (flagged: {})", flag.reason());
    }
    let file = output::run_file(measure.id, trial.id, round);
    output.save(&file, &sample.result.to_json())?;
    Ok(Run {
        round,
        measure: measure.id,
        trial: trial.id,
        file,
        values: sample.values.by_metric,
        lower_bounds: sample.values.lower_bounds,
        flag: sample.flag,
        latency: Some(sample.result.duration_histogram),
    })
}

/// Proves `variant` unless that has been tried, and says whether it passed. An extra one is in no trial.
fn prove<'a>(
    backend: &dyn Backend,
    results: &mut Results<'a>,
    variant: &'a Variant,
    is_extra: bool,
) -> Result<bool> {
    let earlier = results.proofs.iter().find(|(proved, _)| *proved == variant);
    if let Some((_, proof)) = earlier {
        return Ok(matches!(proof, Proof::Passed(_)));
    }
    let runs_here = match is_extra {
        true => backend.check_interoperation(variant),
        false => Ok(()),
    };
    let proof = match runs_here {
        Err(reason) => Proof::NotRun(reason.to_string()),
        Ok(()) => match backend.prove(variant, is_extra) {
            Ok(seen) => Proof::Passed(seen),
            Err(error) if stops_the_study(&error) => {
                return Err(error.context(variant.label.clone()));
            }
            Err(error) => Proof::Failed(format!("{error:#}")),
        },
    };
    interrupt::check()?;
    Progress::proved(&variant.label, &proof);
    let passed = matches!(proof, Proof::Passed(_));
    results.proofs.push((variant, proof));
    Ok(passed)
}

/// Proves `link`, if there is one, unless that has been tried, and says whether it passed.
fn prove_link(
    backend: &dyn Backend,
    results: &mut Results,
    link: Option<LinkSpec>,
) -> Result<bool> {
    let Some(link) = link else { return Ok(true) };
    if !results
        .link_proofs
        .iter()
        .any(|(proved, _)| *proved == link)
    {
        let outcome = backend.prove_link(link);
        interrupt::check()?;
        let proof = outcome.map_or_else(|error| Proof::Failed(format!("{error:#}")), Proof::Passed);
        Progress::proved(&format!("a link with {link}"), &proof);
        results.link_proofs.push((link, proof));
    }
    let mut proofs = results.link_proofs.iter();
    Ok(proofs.any(|(proved, proof)| *proved == link && matches!(proof, Proof::Passed(_))))
}

/// A program that exits has refused this variant; one that a signal ended stops the study, as
/// do a fault of the cluster and a program that is replaced.
fn stops_the_study(error: &anyhow::Error) -> bool {
    let ended = error.downcast_ref::<Ended>();
    error.is::<ClusterError>()
        || error.is::<Replaced>()
        || ended.is_some_and(|ended| ended.status.code().is_none())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::study::Plan;

    #[test]
    fn every_round_runs_every_trial_once_in_an_order_of_its_own() {
        let study = Plan::default().study().unwrap();
        let order = |seed| {
            let steps = schedule(&study, seed).into_iter();
            steps
                .map(|(_, measure, trial)| (measure.id, trial.id))
                .collect::<Vec<_>>()
        };
        let steps = order(1);
        let rounds: BTreeSet<_> = steps.chunks(12).collect();
        assert_eq!(rounds.len(), 9);
        for round in rounds {
            assert_eq!(round.iter().collect::<BTreeSet<_>>().len(), 12);
            assert_eq!(round.chunk_by(|one, next| one.0 == next.0).count(), 2);
        }
        assert_eq!(steps, order(1));
        assert_ne!(steps, order(2));
    }
}
