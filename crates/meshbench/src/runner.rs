//! Carries out a study: finds its programs, proves its variants, then runs its rounds.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::SliceRandom;

use crate::bench::Bench;
use crate::environment::Program;
use crate::place::Site;
use crate::plane::Variant;
use crate::process::{Ended, interrupt};
use crate::progress::Progress;
use crate::proof;
use crate::results::{Proof, Results, Run};
use crate::study::{Measure, Study, Trial};
use crate::tools::Tool;

/// Adds to `results` as it goes, so that they hold all that was done even if this fails.
pub(crate) fn run(bench: &Bench, results: &mut Results) -> Result<()> {
    let study = results.study;
    let tools: BTreeSet<_> = study
        .trials()
        .flat_map(|(_, trial)| trial.tools())
        .collect();
    for tool in tools {
        if let Ok(path) = bench.tools.find(tool) {
            let (path, version) = (path.display().to_string(), bench.version(tool)?);
            (results.environment.programs).insert(tool.name(), Program { path, version });
        }
    }

    for variant in study
        .measures
        .iter()
        .flat_map(|measure| &measure.interoperation)
    {
        prove(bench, results, variant, true)?;
    }
    for (measure, trial) in study.trials() {
        let obstacle = match missing(bench, &trial.tools()) {
            Some(reason) => Some(reason),
            None => (!prove(bench, results, &trial.variant, false)?)
                .then(|| format!("the proof of `{}` failed", trial.variant.id)),
        };
        (results.not_run).extend(obstacle.map(|reason| ((measure.id, trial.id), reason)));
    }

    let mut schedule = schedule(study, results.environment.seed);
    schedule.retain(|(_, measure, trial)| !results.not_run.contains_key(&(measure.id, trial.id)));
    let progress = Progress::new(schedule.len());
    for (round, measure, trial) in schedule {
        let label = format!("{} {} round {round}", measure.id, trial.id);
        progress.starting(&label);
        let run = run_once(bench, study, (round, measure, trial), &label).context(label.clone())?;
        progress.finished(&label, measure, &run);
        results.runs.push(run);
    }
    Ok(())
}

type Step<'a> = (u32, &'a Measure, &'a Trial);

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

fn run_once(bench: &Bench, study: &Study, step: Step, label: &str) -> Result<Run> {
    let (round, measure, trial) = step;
    interrupt::check()?;
    let site = Site::open(bench, study.place, trial.variant.id)?;
    let mut sample = trial
        .load
        .run(&site, &trial.variant, measure.length, label)?;
    interrupt::check()?;
    if let Some(flag) = &sample.flag {
        sample.result.labels += &format!(" (flagged: {})", flag.reason());
    }
    let name = format!("{}_{}_{round:02}", measure.id, trial.id);
    Ok(Run {
        round,
        measure: measure.id,
        trial: trial.id,
        file: bench.output.save_run(&name, &sample.result.to_json())?,
        values: sample.values,
        flag: sample.flag,
        latency: sample.result.duration_histogram,
    })
}

/// Proves `variant` unless that has been tried, and says whether it passed.
fn prove<'a>(
    bench: &Bench,
    results: &mut Results<'a>,
    variant: &'a Variant,
    at_length: bool,
) -> Result<bool> {
    let earlier = results.proofs.iter().find(|(proved, _)| *proved == variant);
    if let Some((_, proof)) = earlier {
        return Ok(matches!(proof, Proof::Passed(_)));
    }
    let proof = match missing(bench, &variant.tools()) {
        Some(reason) => Proof::NotRun(reason),
        None => match proof::prove(bench, results.study.place, variant, at_length) {
            Ok(seen) => Proof::Passed(seen),
            Err(error) if is_crash(&error) => return Err(error.context(variant.label.clone())),
            Err(error) => Proof::Failed(format!("{error:#}")),
        },
    };
    interrupt::check()?;
    Progress::proved(variant, &proof);
    let passed = matches!(proof, Proof::Passed(_));
    results.proofs.push((variant, proof));
    Ok(passed)
}

/// A program that exits has refused this variant; one that a signal ended stops the study.
fn is_crash(error: &anyhow::Error) -> bool {
    let ended = error.downcast_ref::<Ended>();
    ended.is_some_and(|ended| ended.status.code().is_none())
}

fn missing(bench: &Bench, tools: &[Tool]) -> Option<String> {
    let error = tools.iter().find_map(|tool| bench.tools.find(*tool).err());
    error.map(|error| error.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::study::Name;

    #[test]
    fn every_round_runs_every_trial_once_in_an_order_of_its_own() {
        let study = Study::named(Name::Quick);
        let order = |seed| {
            let steps = schedule(&study, seed).into_iter();
            steps
                .map(|(_, measure, trial)| (measure.id, trial.id))
                .collect::<Vec<_>>()
        };
        let steps = order(1);
        let rounds: BTreeSet<_> = steps.chunks(10).collect();
        assert_eq!(rounds.len(), 9);
        for round in rounds {
            assert_eq!(round.iter().collect::<BTreeSet<_>>().len(), 10);
            assert_eq!(round.chunk_by(|one, next| one.0 == next.0).count(), 2);
        }
        assert_eq!(steps, order(1));
        assert_ne!(steps, order(2));
    }
}
