//! The runs that were started over HTTP: those in progress, and the latest that have ended.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Instant;

use anyhow::{anyhow, ensure};
use culvert_results::RunResult;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::form::in_form_words;
use super::params::Params;
use crate::cli::{self, Flags};
use crate::load::{self, Live, Outputs, Plan, Stop};
use crate::server::data_dir::DataDir;

/// Each run has threads and connections of its own.
const MAX_RUNS: usize = 64;
/// Fortio's numbers for a run's state.
const RUNNING: u8 = 2;
const STOPPING: u8 = 3;

#[derive(Default)]
pub(in crate::server) struct Runs(Mutex<State>);

#[derive(Default)]
struct State {
    last_id: u64,
    started: u64,
    active: BTreeMap<u64, Run>,
    /// The latest first, and no more than can be in progress.
    ended: VecDeque<Run>,
}

#[derive(Clone)]
pub(super) struct Run {
    pub(super) result_id: String,
    /// Names its page. Unlike its number, it is not used again after a restart.
    pub(super) key: String,
    /// Without its secrets.
    pub(super) target: String,
    pub(super) form: Option<Arc<Submitted>>,
    pub(super) started: Instant,
    pub(super) is_to_be_saved: bool,
    pub(super) live: Arc<Live>,
    /// Fortio's `RunnerOptions`.
    options: Value,
    state: u8,
    stop: Stop,
    /// Cancelled once the result is saved and the run is off the list.
    pub(super) ended: CancellationToken,
    /// Set before `ended`: what the run gave, or why it gave nothing.
    pub(super) outcome: Arc<OnceLock<Result<Ended, String>>>,
}

/// The form that started a run.
pub(super) struct Submitted {
    /// A second name for the run's page, which only the form's sender is told.
    pub(super) key: String,
    pub(super) values: Params,
}

impl Submitted {
    pub(super) fn new(values: Params) -> Arc<Self> {
        Arc::new(Self {
            key: new_key(),
            values,
        })
    }
}

fn new_key() -> String {
    format!("{:032x}", rand::random::<u128>())
}

/// What a run gave.
#[derive(Clone)]
pub(super) struct Ended {
    pub(super) result: Arc<RunResult>,
    /// Why it was not saved as asked, if it was not.
    pub(super) saving: Result<(), String>,
}

/// A run that is under way. Dropping this does not stop it.
pub(super) struct Started {
    pub(super) id: u64,
    pub(super) result_id: String,
    run: Run,
}

impl Started {
    pub(super) async fn ended(self) -> anyhow::Result<Ended> {
        self.run.ended.cancelled().await;
        let outcome = self.run.outcome.get().cloned();
        outcome
            .expect("it is set before the run leaves the list")
            .map_err(anyhow::Error::msg)
    }
}

/// Takes a run off the list however its thread ends.
struct Listed(Arc<Runs>, u64);

impl Drop for Listed {
    fn drop(&mut self) {
        let mut state = self.0.state();
        if let Some(run) = state.active.remove(&self.1) {
            run.outcome.get_or_init(|| Err("its thread failed".into()));
            run.ended.cancel();
            state.ended.truncate(MAX_RUNS - 1);
            state.ended.push_front(run);
        }
    }
}

impl Runs {
    pub(super) fn next_id(&self) -> u64 {
        let mut state = self.state();
        state.last_id += 1;
        state.last_id
    }

    /// Checks the flags and starts the run on a thread. It blocks while files are read.
    pub(super) fn start(
        self: &Arc<Self>,
        id: u64,
        flags: &Flags,
        target: &str,
        saved: Arc<DataDir>,
        form: Option<Arc<Submitted>>,
    ) -> anyhow::Result<Started> {
        let plan = Plan::new(flags, target).map_err(|fatal| anyhow!(fatal.message))?;
        let outputs = Outputs::check(&plan).map_err(|fatal| anyhow!(fatal.message))?;
        let result_id = plan.id().to_owned();
        let run = Run {
            options: options(flags, &result_id),
            result_id: result_id.clone(),
            key: new_key(),
            target: plan.shown().to_owned(),
            form,
            started: Instant::now(),
            is_to_be_saved: flags.output.auto_save,
            live: Arc::default(),
            state: RUNNING,
            stop: Stop::new(),
            ended: CancellationToken::new(),
            outcome: Arc::default(),
        };
        let (listed, own) = (self.list(id, run.clone())?, run.clone());
        std::thread::Builder::new()
            .name(format!("run-{id}"))
            .spawn(move || {
                let outcome =
                    execute(&plan, outputs, &own, &saved).map_err(|error| format!("{error:#}"));
                match &outcome {
                    Ok(ended) => {
                        let (calls, errors) = (ended.result.calls(), ended.result.errors());
                        log!(
                            Info,
                            "Run {id} ended after {calls} calls, {errors} of them failed"
                        );
                    }
                    Err(error) => log!(Error, "Run {id} failed: {error}"),
                }
                own.outcome.get_or_init(|| outcome);
                drop(listed);
            })?;
        Ok(Started { id, result_id, run })
    }

    fn list(self: &Arc<Self>, id: u64, run: Run) -> anyhow::Result<Listed> {
        let mut state = self.state();
        ensure!(
            state.active.len() < MAX_RUNS,
            "{MAX_RUNS} runs are in progress; stop one first"
        );
        state.active.insert(id, run);
        state.started += 1;
        Ok(Listed(Arc::clone(self), id))
    }

    /// Tells run `id`, or with `None` every run, to stop. Returns those that had not been told.
    pub(super) fn stop(&self, id: Option<u64>) -> Vec<Run> {
        let mut state = self.state();
        let chosen = state
            .active
            .iter_mut()
            .filter(|(key, run)| id.is_none_or(|id| id == **key) && run.state == RUNNING);
        let stop = |run: &mut Run| {
            run.state = STOPPING;
            run.stop.stop();
            run.clone()
        };
        chosen.map(|(_, run)| stop(run)).collect()
    }

    /// Stops every run, and waits until their results are saved.
    pub(in crate::server) async fn finish(&self) {
        self.stop(None);
        for run in self.active(None).into_values() {
            run.ended.cancelled().await;
        }
    }

    /// Run `id`, or with `None` every run.
    pub(super) fn active(&self, id: Option<u64>) -> BTreeMap<u64, Run> {
        let mut runs = self.state().active.clone();
        runs.retain(|key, _| id.is_none_or(|id| id == *key));
        runs
    }

    /// The latest run that passes `test`, of those in progress or remembered.
    pub(super) fn find(&self, test: impl Fn(&Run) -> bool) -> Option<Run> {
        let state = self.state();
        state
            .active
            .values()
            .rev()
            .chain(&state.ended)
            .find(|run| test(run))
            .cloned()
    }

    /// How many runs are in progress, and how many have been started.
    pub(in crate::server) fn counts(&self) -> (usize, u64) {
        let state = self.state();
        (state.active.len(), state.started)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Run {
    pub(super) fn has_key(&self, key: &str) -> bool {
        self.key == key || self.form.as_ref().is_some_and(|form| form.key == key)
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.state == STOPPING
    }

    /// If it has a result: whether that was saved as asked, or why not.
    pub(super) fn saving(&self) -> Option<&Result<(), String>> {
        Some(&self.outcome.get()?.as_ref().ok()?.saving)
    }

    pub(super) fn status(&self, id: u64) -> Value {
        json!({"RunID": id, "State": self.state, "RunnerOptions": self.options})
    }
}

fn execute(plan: &Plan, outputs: Outputs, run: &Run, saved: &DataDir) -> anyhow::Result<Ended> {
    let mut result = load::run(plan, &run.stop, &outputs, Some(&run.live))?;
    ensure!(
        result.calls() > 0 || !run.stop.is_stopped(),
        "it was stopped before its first measured call"
    );
    if let (Some(verdict), Some(_)) = (&mut result.verdict, &run.form) {
        verdict.explanation = in_form_words(&verdict.explanation);
    }
    let saving = outputs.write(&mut result).map_err(|fatal| fatal.message);
    if let Err(why) = &saving {
        let (id, json) = (plan.id(), result.to_json());
        log!(
            Error,
            "{id} was not saved, and follows on standard output: {why}"
        );
        saved.keep(id, json.clone());
        // The copy in memory goes with the server.
        let _ = cli::print(&json);
    }
    Ok(Ended {
        result: Arc::new(result),
        saving,
    })
}

fn options(flags: &Flags, result_id: &str) -> Value {
    let Flags { load, output, .. } = flags;
    // Go writes a whole float without a point, and typed readers of ours may count on that.
    let number = |value: f64| {
        if value.fract() == 0.0 {
            json!(value as i64)
        } else {
            json!(value)
        }
    };
    let percentiles: Vec<Value> = output
        .percentiles
        .split(',')
        .filter_map(|text| text.trim().parse().ok())
        .map(number)
        .collect();
    json!({
        "RunType": if flags.grpc.grpc { "GRPC" } else { "HTTP" },
        "QPS": number(load.qps),
        "Duration": if load.duration.is_zero() { -1 } else { load.duration.as_nanos() as i64 },
        "NumThreads": load.connections,
        "Percentiles": percentiles,
        "Resolution": number(output.resolution),
        "Labels": output.labels,
        "Exactly": load.exactly,
        "Jitter": load.jitter,
        "Uniform": load.uniform,
        "RunID": output.runid,
        "Offset": output.offset,
        "NoCatchUp": load.nocatchup,
        "ID": result_id,
    })
}
