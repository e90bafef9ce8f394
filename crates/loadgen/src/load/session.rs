//! The phases of a run: warm-up, then one rate, several, or a search.

use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use culvert_results::RunResult;

use super::access_log::AccessLog;
use super::checkpoint::{Checkpoints, Earlier};
use super::measurement::{Finished, Measured, RunHistory};
use super::messages::{Event, ThreadCommand};
use super::plan::Rates;
use super::progress::Progress;
use super::recording::Recording;
use super::schedule::{Pacing, Schedule};
use super::search::{self, Searcher};
use super::stop::Reason;
use super::threads::Threads;
use super::watch::Watch;
use super::{Live, Outputs, Plan, Stop, result, text, threshold};
use crate::client::{self, Failure, Marks, Outcome, Protocol, Reply};

/// For the command, the start of each rate and a progress bar go to standard error, and a stop
/// before the measured part is an error, so that an empty result never replaces an earlier one. The
/// REST API has told its caller the result's name by then, and replaces no file.
pub(super) fn run(
    plan: &Plan,
    stop: &Stop,
    outputs: &Outputs,
    live: Option<&Live>,
    access_log: Option<AccessLog>,
    is_command: bool,
) -> anyhow::Result<Finished> {
    client::block_on(preflight(plan, stop)).context("cannot start a runtime")??;
    // Only now is it known whether a method found by reflection streams.
    threshold::check_measurable(&plan.rules, &plan.target)?;
    std::thread::scope(|scope| {
        let checkpoints =
            Checkpoints::start(scope, plan, outputs).context("cannot start a thread")?;
        let mut session = Session {
            watch: Watch::new(plan, stop, live, checkpoints),
            plan,
            stop,
            threads: Threads::start(scope, plan, stop)?,
            access_log,
            narrate: is_command,
        };
        let warm_up_calls = session.warm_up()?;
        if let Some(time) = plan.flags.extra.start_at {
            wait_until(time, stop);
        }
        if is_command && let Some(reason) = stop.reason() {
            bail!("{} before the run began", reason.name());
        }
        let (mut steps, mut search) = (Vec::new(), None);
        let measured = match &plan.rates {
            Rates::One(rate) => session.measure(plan.pacing, *rate, None, Earlier::default())?,
            Rates::Steps(rates) => session.steps(rates, &mut steps)?,
            Rates::Search(range) => {
                session.search(search.insert(Searcher::new(*range)), &mut steps)?
            }
        };
        if is_command
            && measured.counters.calls() == 0
            && let Some(reason) = stop.reason()
        {
            bail!("{} before the run began", reason.name());
        }
        let mut connections = session.threads.finish()?;
        // Connections that were only warmed up, or only held in reserve, are not the run's.
        let used = measured.schedule.workers.div_ceil(plan.streams);
        let kept = |(number, usage): &(usize, client::ConnectionStats)| {
            *number < used && (*number < plan.connections || usage.sockets.count() > 0)
        };
        connections.usage.retain(kept);
        let counters = measured.counters.clone();
        let result = RunResult {
            access_logger_info: session
                .access_log
                .map(AccessLog::finish)
                .unwrap_or_default(),
            search: search.map(|searcher| searcher.found),
            ..result::build(plan, measured, steps, &connections)
        };
        Ok(Finished {
            result,
            counters,
            connections,
            warm_up_calls,
        })
    })
}

/// What must be asked of the network before any worker can start.
async fn preflight(plan: &Plan, stop: &Stop) -> anyhow::Result<()> {
    let target = &plan.target;
    let ask = async {
        match &target.protocol {
            Protocol::Grpc(setup) => setup.reflect(target).await,
            _ if plan.flags.load.allow_initial_errors => Ok(()),
            _ => {
                for route in &target.routes {
                    target.timed(route.check_name()).await?;
                }
                Ok(())
            }
        }
    };
    tokio::select! {
        biased;
        answer = ask => answer,
        () = stop.stopped() => bail!("a stop before the run began"),
    }
}

/// Goes by the wall clock, which is all that several machines have in common.
fn wait_until(time: jiff::Timestamp, stop: &Stop) {
    if time < jiff::Timestamp::now() {
        log!(
            Warning,
            "-start-at {time} has passed, so the run starts late"
        );
    }
    while !stop.is_stopped()
        && let Ok(left) = Duration::try_from(time.duration_since(jiff::Timestamp::now()))
    {
        std::thread::sleep(left.min(Duration::from_millis(50)));
    }
}

struct Session<'a> {
    plan: &'a Plan,
    stop: &'a Stop,
    threads: Threads<'a>,
    watch: Watch<'a>,
    access_log: Option<AccessLog>,
    narrate: bool,
}

impl Session<'_> {
    /// Makes Fortio's one call on each connection, then the timed warm-up. Returns the calls made.
    fn warm_up(&mut self) -> anyhow::Result<u64> {
        let plan = self.plan;
        let rounds: Vec<_> = match plan.flags.load.sequential_warmup {
            _ if plan.pacing.exactly.is_some() || plan.flags.extra.bulk => Vec::new(),
            _ if plan.flags.extra.start_at.is_some() => Vec::new(),
            true => (0..plan.connections).map(Some).collect(),
            false => vec![None],
        };
        let mut calls = 0;
        for which in rounds.into_iter().take_while(|_| !self.stop.is_stopped()) {
            for event in self
                .threads
                .broadcast(ThreadCommand::WarmUp(which), |_| {})?
            {
                let Event::WarmedUp(results) = event else {
                    continue;
                };
                calls += results.len() as u64;
                if !plan.flags.load.allow_initial_errors && !self.stop.is_stopped() {
                    results
                        .iter()
                        .try_for_each(|(result, marks)| check_first_call(plan, result, marks))?;
                }
            }
        }
        if !plan.flags.extra.warmup.is_zero() {
            let pacing = Pacing {
                duration: Some(plan.flags.extra.warmup),
                exactly: None,
                ..plan.pacing
            };
            let schedule = Schedule::new(pacing, plan.rates.first());
            let start = schedule.start_soon();
            let mut progress = self
                .narrate
                .then(|| Progress::new("warm-up", &schedule, start))
                .flatten();
            self.threads
                .broadcast(ThreadCommand::Run(schedule, start), |batch| {
                    calls += batch.samples.len() as u64;
                    progress
                        .iter_mut()
                        .for_each(|progress| progress.update(batch));
                })?;
        }
        Ok(calls)
    }

    /// Runs at `rate`, as the continuation of `history` if there is one.
    fn measure(
        &mut self,
        pacing: Pacing,
        rate: Option<f64>,
        history: Option<RunHistory>,
        earlier: Earlier<'_>,
    ) -> anyhow::Result<Measured> {
        let schedule = Schedule::new(pacing, rate);
        if self.narrate {
            text::starting(self.plan, &schedule, self.access_log.as_ref());
        }
        let mut recording = Recording::new(self.plan, schedule, history);
        let start = recording.start;
        recording
            .counters
            .whole
            .set_handshakes(&self.threads.handshakes);
        self.watch.begin(&recording);
        let mut progress = self
            .narrate
            .then(|| Progress::new("load", &schedule, start))
            .flatten();
        let events = self
            .threads
            .broadcast(ThreadCommand::Run(schedule, start), |batch| {
                recording.record(batch);
                self.access_log
                    .iter_mut()
                    .for_each(|log| log.write(&batch.samples));
                progress
                    .iter_mut()
                    .for_each(|progress| progress.update(batch));
                self.watch.observe(batch, &mut recording, earlier);
            })?;
        let usages = Vec::from_iter(events.into_iter().filter_map(|event| match event {
            Event::Ran(usage) => Some(usage),
            _ => None,
        }));
        let end = usages.iter().map(|usage| usage.ended).max();
        recording.set_usage(end.unwrap_or(start), &usages, true);
        recording
            .counters
            .whole
            .set_handshakes(&self.threads.handshakes);
        Ok(recording.finish(self.stop.reason()))
    }

    /// Runs each rate in turn, and joins them into one measurement. The first step that fails a
    /// threshold or the verdict speaks for the whole, where good steps would hide it.
    fn steps(
        &mut self,
        rates: &[f64],
        steps: &mut Vec<culvert_results::Step>,
    ) -> anyhow::Result<Measured> {
        let mut all = self.measure(
            self.plan.pacing,
            rates.first().copied(),
            None,
            Earlier::default(),
        )?;
        steps.push(result::step(self.plan, &all));
        for &rate in rates.iter().skip(1) {
            if all.cut.is_some() {
                break;
            }
            let earlier = Earlier {
                steps,
                counters: Some(&all.counters),
                search: None,
            };
            let step = self.measure(self.plan.pacing, Some(rate), Some(all.history), earlier)?;
            steps.push(result::step(self.plan, &step));
            all.counters.merge(&step.counters);
            all.schedule.workers = all.schedule.workers.max(step.schedule.workers);
            all.history = step.history;
            all.cut = step.cut;
            for (so_far, latest) in all.thresholds.iter_mut().zip(step.thresholds) {
                if so_far.passed {
                    *so_far = latest;
                }
            }
        }
        if let Some(step) = steps.iter().find(|step| !step.verdict.valid) {
            all.verdict = step.verdict.clone();
            all.verdict.explanation += &format!(" That was at {} calls a second.", step.rate);
        }
        let overall = self.plan.judge().check_all(&all.counters, &all.verdict);
        for (by_step, overall) in all.thresholds.iter_mut().zip(overall) {
            if by_step.passed {
                *by_step = overall;
            }
        }
        all.schedule.rate = Some(rates.iter().sum::<f64>() / rates.len() as f64);
        let duration = &mut all.schedule.pacing.duration;
        *duration = duration.map(|each| each.saturating_mul(rates.len() as u32));
        Ok(all)
    }

    /// Returns the fastest long trial that passed. Failing that, it is the slowest that failed, or
    /// in a search that was cut short, the last that passed.
    fn search(
        &mut self,
        searcher: &mut Searcher,
        steps: &mut Vec<culvert_results::Step>,
    ) -> anyhow::Result<Measured> {
        let (mut best, mut cut) = (None, None);
        while let Some(trial) = searcher.next().filter(|_| cut.is_none()) {
            let mut pacing = self.plan.pacing;
            if trial.is_long {
                pacing.duration = pacing.duration.map(|t| t.saturating_mul(search::LONG));
            }
            let earlier = Earlier {
                steps,
                counters: None,
                search: Some(&searcher.found),
            };
            let measured = self.measure(pacing, Some(trial.rate), None, earlier)?;
            let step = result::step(self.plan, &measured);
            cut = measured.cut;
            // A stop says nothing about the rate.
            if cut != Some(Reason::Asked) {
                searcher.record(trial, step.passed);
                for earlier in steps.iter_mut().filter(|it| it.rate == trial.rate) {
                    earlier.passed &= step.passed;
                }
            }
            let none_holds = searcher.found.highest_rate.is_none() && searcher.next().is_none();
            if step.passed || none_holds || best.is_none() {
                best = Some(measured);
            }
            steps.push(step);
        }
        let best = best.expect("a search makes at least one trial");
        Ok(Measured { cut, ..best })
    }
}

/// Whether a run may follow this warm-up call. As in Fortio, TCP and UDP always may, and so may
/// a health check that finds the service not serving. In a mix, any reply will do, since
/// chance decides which targets come first. A missed check is left for the run to count.
fn check_first_call(
    plan: &Plan,
    result: &Result<Reply, Failure>,
    marks: &Marks,
) -> anyhow::Result<()> {
    let endpoint = plan.target.endpoints().get(usize::from(marks.endpoint));
    let shown = endpoint.map_or(&plan.shown, |it| &it.name);
    let error = match (&plan.target.protocol, result) {
        (
            _,
            Ok(
                reply @ Reply {
                    outcome: Outcome::Http(_),
                    ..
                },
            ),
        ) if !reply.outcome.is_success() && endpoint.is_none() => {
            anyhow!(
                "error {} for {shown} ({} bytes)",
                reply.outcome.http_code(),
                reply.size
            )
        }
        (Protocol::Http(_), Err(failure)) => {
            let code = Outcome::Failed(failure.cause).http_code();
            let size = marks.received;
            anyhow!("error {code} for {shown} ({size} bytes): {failure}")
        }
        (Protocol::WebSocket(_), Err(failure)) => anyhow!("error for {shown}: {failure}"),
        (Protocol::Grpc(_), Err(failure)) => anyhow!("rpc error for {shown}: {failure}"),
        _ => return Ok(()),
    };
    log!(
        Info,
        "A warm-up call failed; -allow-initial-errors would run regardless"
    );
    Err(error)
}
