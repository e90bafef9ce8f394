//! `state.json`: what a study has done, from which it is resumed and its report is rebuilt.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use culvert_results::RunResult;
use serde::{Deserialize, Serialize};

use crate::environment::Environment;
use crate::load::{Metric, RunFlag};
use crate::output::{self, Output};
use crate::place::LinkSpec;
use crate::results::{Proof, Results, Run};
use crate::study::{Plan, Study};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct State {
    version: u32,
    pub(crate) plan: Plan,
    environment: Environment,
    /// By the variant's id.
    proofs: Vec<(String, Proof)>,
    #[serde(default)]
    link_proofs: Vec<(LinkSpec, Proof)>,
    /// The measure, the trial and the reason.
    not_run: Vec<[String; 3]>,
    runs: Vec<SavedRun>,
    stopped: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct SavedRun {
    round: u32,
    measure: String,
    trial: String,
    values: BTreeMap<Metric, f64>,
    #[serde(default)]
    lower_bounds: BTreeSet<Metric>,
    flag: Option<RunFlag>,
}

impl State {
    pub(crate) fn save(output: &Output, plan: &Plan, results: &Results) -> Result<()> {
        let run = |run: &Run| SavedRun {
            round: run.round,
            measure: run.measure.to_owned(),
            trial: run.trial.to_owned(),
            values: run.values.clone(),
            lower_bounds: run.lower_bounds.clone(),
            flag: run.flag.clone(),
        };
        let state = Self {
            version: VERSION,
            plan: plan.clone(),
            environment: results.environment.clone(),
            proofs: (results.proofs.iter())
                .map(|(variant, proof)| (variant.id.to_owned(), proof.clone()))
                .collect(),
            link_proofs: results.link_proofs.clone(),
            not_run: (results.not_run.iter())
                .map(|((measure, trial), why)| [*measure, trial, why].map(str::to_owned))
                .collect(),
            runs: results.runs.iter().map(run).collect(),
            stopped: results.stopped.clone(),
        };
        output
            .save(output::STATE, &serde_json::to_string(&state)?)
            .map(drop)
    }

    pub(crate) fn read(output: &Output) -> Result<Self> {
        let path = output.path(output::STATE);
        let read = || -> Result<Self> {
            let state: serde_json::Value = serde_json::from_slice(&std::fs::read(&path)?)?;
            ensure!(
                state["version"] == VERSION,
                "it is in format {}, and this meshbench reads format {VERSION}; use a newer one",
                state["version"]
            );
            Ok(serde_json::from_value(state)?)
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    /// Fails unless `plan` can go on from here on this machine. It may have more rounds.
    pub(crate) fn check_resumable(
        &self,
        plan: &Plan,
        study: &Study,
        now: &Environment,
    ) -> Result<()> {
        let earlier = &self.environment;
        ensure!(
            plan.cluster == self.plan.cluster,
            "cannot resume: the earlier runs had another cluster, other nodes or another mesh"
        );
        let same = Plan {
            rounds: self.plan.rounds,
            fleet: self.plan.fleet,
            ..plan.clone()
        };
        ensure!(
            same == self.plan && self.runs.iter().all(|run| run.round <= study.rounds),
            "--resume needs the study and the flags of the earlier command: {}",
            earlier.command
        );
        ensure!(
            (&earlier.kernel, &earlier.cpu, earlier.cores) == (&now.kernel, &now.cpu, now.cores),
            "cannot resume: the earlier runs had another kernel, CPU or number of cores"
        );
        for (name, program) in &earlier.programs {
            ensure!(
                now.programs.get(name) == Some(program),
                "cannot resume: {name} is not the program that the earlier runs had at {}",
                program.path
            );
        }
        Ok(())
    }

    /// `study` is the plan's.
    pub(crate) fn into_results<'a>(self, study: &'a Study, output: &Output) -> Result<Results<'a>> {
        let ids = |measure: &str, trial: &str| {
            let mut all = study
                .trials()
                .map(|(measure, trial)| (measure.id, trial.id));
            (all.find(|ids| *ids == (measure, trial)))
                .with_context(|| format!("the study has no trial {trial:?} in {measure:?}"))
        };
        let mut results = Results::new(study, self.environment);
        results.link_proofs = self.link_proofs;
        results.stopped = self.stopped;
        for (id, proof) in self.proofs {
            let variant = study.variants().find(|variant| variant.id == id);
            (results.proofs).push((
                variant.with_context(|| format!("the study has no variant {id:?}"))?,
                proof,
            ));
        }
        for [measure, trial, reason] in self.not_run {
            results.not_run.insert(ids(&measure, &trial)?, reason);
        }
        for saved in self.runs {
            let (measure, trial) = ids(&saved.measure, &saved.trial)?;
            let file = output::run_file(measure, trial, saved.round);
            let result = RunResult::read(output.path(&file)).ok();
            results.runs.push(Run {
                round: saved.round,
                measure,
                trial,
                latency: result.map(|result| result.duration_histogram),
                file,
                values: saved.values,
                lower_bounds: saved.lower_bounds,
                flag: saved.flag,
            });
        }
        Ok(results)
    }
}
