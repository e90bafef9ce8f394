//! One thread of workers. It keeps its connections from one command to the next.

use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use culvert_results::Histogram;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::{JoinHandle, spawn_local};

use super::messages::{Event, ThreadCommand, ThreadUsage};
use super::open_loop::{Pool, Shard};
use super::recorder::Recorder;
use super::schedule::Schedule;
use super::worker::{Shared, Worker};
use super::{Plan, Stop};
use crate::client::{
    self, ConnectionStats, Dialer, Failure, Marks, Observer, Protocol, Reply, SharedDialState,
};
use crate::clock::{self, Clock, Nanos};

/// What calls in flight are given after a stop, and streams that may be endless after the run. Kubernetes allows 30 s before it kills.
const GRACE: Duration = Duration::from_secs(5);
/// How often a thread says how busy it is, for the verdict so far.
const USAGE_PERIOD: Nanos = clock::SECOND;
/// How long the stream of a warm-up call is read.
const WARM_UP_STREAM: Nanos = clock::SECOND;

/// What became of a thread's connections.
#[derive(Default)]
pub(super) struct Connections {
    /// With each connection's number.
    pub(super) usage: Vec<(usize, ConnectionStats)>,
    pub(super) times: Histogram,
}

pub(super) struct Thread<'a> {
    pub(super) plan: &'a Plan,
    pub(super) stop: Stop,
    pub(super) shard: Shard,
    pub(super) recorder: Arc<Recorder>,
    /// At most one command is outstanding.
    pub(super) commands: UnboundedReceiver<ThreadCommand>,
    pub(super) events: Sender<Event>,
}

impl Thread<'_> {
    /// Runs commands until the collector closes the channel.
    pub(super) fn main(self) -> io::Result<Connections> {
        client::block_on(self.serve())?
    }

    async fn serve(mut self) -> io::Result<Connections> {
        let plan = self.plan;
        let is_http = matches!(plan.target.protocol, Protocol::Http(_));
        let shared = Rc::new(Shared {
            clock: Clock::start()?,
            recorder: self.recorder.clone(),
            stop: self.stop.clone(),
            timeout: plan.target.timeout().unwrap_or(Duration::MAX),
            is_http,
            endpoints: Vec::from_iter(plan.target.endpoints().iter().map(|it| it.name.clone())),
            abort_on: Some(plan.flags.load.abort_on).filter(|&code| code != 0 && is_http),
            log_errors: plan.flags.output.log_errors,
            logged: Cell::default(),
        });
        let recorder = self.recorder.clone();
        let observer = Rc::new(Observer::new(move |observation| {
            recorder.observe(observation)
        }));
        spawn_local(drain_on_stop(shared.clone(), observer.clone()));

        let common = Rc::<SharedDialState>::default();
        let (mut dialers, mut workers) = (Vec::new(), Vec::new());
        let connections = plan.pacing.workers.div_ceil(plan.streams);
        for connection in (self.shard.index..connections).step_by(self.shard.of) {
            let dialer = Rc::new(Dialer::new(plan.target.routes[0].clone(), common.clone()));
            let first = connection * plan.streams;
            let ids = first..(first + plan.streams).min(plan.pacing.workers);
            let clients = ids
                .clone()
                .zip(plan.target.clients(&dialer, &observer, ids));
            workers.extend(clients.map(|(id, client)| Worker::new(id, shared.clone(), client)));
            dialers.push((connection, dialer));
        }

        while let Some(command) = self.commands.recv().await {
            let event = match command {
                ThreadCommand::WarmUp(which) => {
                    observer.close_from(clock::now() + WARM_UP_STREAM, true);
                    Event::WarmedUp(self.warm_up(&mut workers, which).await)
                }
                ThreadCommand::Run(schedule, start) => {
                    // What a timed warm-up delivered is not this run's.
                    for (_, dialer) in &dialers {
                        dialer.usage.borrow_mut().delivered = 0;
                    }
                    let end = start.saturating_add(schedule.time_limit().unwrap_or(Nanos::MAX));
                    observer.close_from(end.saturating_add(clock::nanos(GRACE)), false);
                    let (cpu, starved) = (clock::thread_cpu(), run_queue_time());
                    let usage = || ThreadUsage {
                        ended: clock::now(),
                        cpu: clock::thread_cpu() - cpu,
                        starved: run_queue_time().saturating_sub(starved),
                    };
                    // A timer of tokio's would add a clock read and a timeout to every wait for I/O.
                    let report = async {
                        while !shared.stop.is_stopped() {
                            shared.clock.sleep_until(clock::now() + USAGE_PERIOD).await;
                            self.recorder.set_usage(usage());
                        }
                        std::future::pending().await
                    };
                    tokio::select! {
                        () = self.run(&shared, &mut workers, schedule, start) => {}
                        () = report => {}
                    }
                    Event::Ran(usage())
                }
            };
            let _ = self.events.send(event);
        }
        let usage = dialers
            .iter()
            .map(|(number, dialer)| (*number, dialer.usage.take()));
        Ok(Connections {
            usage: usage.collect(),
            times: common.times.take(),
        })
    }

    async fn warm_up(
        &self,
        workers: &mut Vec<Worker>,
        which: Option<usize>,
    ) -> Vec<(Result<Reply, Failure>, Marks)> {
        let (streams, connections) = (self.plan.streams, self.plan.connections);
        let chosen = workers.extract_if(.., |worker| {
            let connection = worker.id / streams;
            worker.id % streams == 0 && which.map_or(connection < connections, |c| c == connection)
        });
        let tasks =
            chosen.map(|mut worker| spawn_local(async move { (worker.warm_up().await, worker) }));
        let (results, chosen): (_, Vec<_>) = join_all(tasks.collect()).await.into_iter().unzip();
        workers.extend(chosen);
        workers.sort_by_key(|worker| worker.id);
        results
    }

    async fn run(
        &self,
        shared: &Shared,
        workers: &mut Vec<Worker>,
        schedule: Schedule,
        start: Nanos,
    ) {
        let pool = schedule.is_open().then(Pool::new);
        let regular = self.plan.connections * self.plan.streams;
        let tasks = workers.drain(..).map(|mut worker| {
            let mailbox = pool
                .clone()
                .map(|pool| (pool.add_mailbox(worker.id >= regular), pool));
            spawn_local(async move {
                match (mailbox, schedule.rate) {
                    _ if worker.id >= schedule.workers => {}
                    (Some((mailbox, pool)), _) => pool.serve(mailbox, &mut worker).await,
                    (None, Some(_)) => worker.run_paced(&schedule, start).await,
                    (None, None) => worker.run_unpaced(&schedule, start).await,
                }
                worker
            })
        });
        let tasks = tasks.collect();
        if let Some(pool) = &pool {
            pool.dispatch(shared, &schedule, start, self.shard).await;
        }
        *workers = join_all(tasks).await;
    }
}

async fn join_all<T>(tasks: Vec<JoinHandle<T>>) -> Vec<T> {
    let mut outputs = Vec::with_capacity(tasks.len());
    for task in tasks {
        outputs.push(task.await.expect("a worker does not panic"));
    }
    outputs
}

async fn drain_on_stop(shared: Rc<Shared>, observer: Rc<Observer>) {
    shared.stop.stopped().await;
    shared.clock.cancel_sleep();
    observer.close_from(clock::now(), false);
    tokio::time::sleep(GRACE).await;
    shared.clock.expire();
}

/// This thread's time on the run queue, or 0 where the kernel does not keep it.
fn run_queue_time() -> Nanos {
    let text = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap_or_default();
    text.split(' ')
        .nth(1)
        .and_then(|field| field.parse().ok())
        .unwrap_or(0)
}
