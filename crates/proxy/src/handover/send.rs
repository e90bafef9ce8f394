//! Goes through the workloads, and gives each one's connections to a successor. Everything blocks.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use culvert_handover::{Error, Pod, Sender, Successor};
use tokio::task::spawn_local;
use tokio_util::task::task_tracker::TaskTrackerToken;
use tracing::{info, warn};

use super::offer::{Outcome, Terms, offer};
use super::receive::{NO_CERTIFICATE, ROSTER_BUSY};
use crate::connection::movable::next_unit;
use crate::proxy::ProxyHandle;
use crate::workload::LocalWorkload;

/// How long a worker first waits for the answer to an offer. It doubles after each timeout, since
/// the successor may only be short of CPU.
const FIRST_PATIENCE: Duration = Duration::from_millis(250);
const LAST_PATIENCE: Duration = Duration::from_secs(4);

/// The pause between two passes. It doubles while they move nothing.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LAST_PAUSE: Duration = Duration::from_millis(250);

/// How long a process with no connection left stays for a successor to get ready for a pod.
const STAY: Duration = Duration::from_secs(10);

pub(super) type Successors = Vec<Arc<dyn Successor>>;

/// The sender's side of one hand-over.
pub(super) struct Departure<'a> {
    handle: &'a ProxyHandle,
    terms: Terms,
    /// The problem that was logged last.
    logged: Option<String>,
    /// The serial numbers of the workloads for which a successor has accepted a channel.
    accepted: HashSet<u64>,
    /// That of the last one to time out. A pass starts after it, so that it starves no other.
    timed_out: Option<u64>,
}

/// What came of offering every unit once.
#[derive(Default)]
pub(super) struct Pass {
    pub(super) connections_moved: usize,
    /// The last reason why something that could move did not.
    pub(super) problem: Option<String>,
    longest_pause: Duration,
    /// Whether a successor may soon accept a workload that it has not.
    is_early: bool,
}

impl<'a> Departure<'a> {
    pub(super) fn new(handle: &'a ProxyHandle) -> Self {
        let terms = Terms {
            patience: FIRST_PATIENCE,
            is_urgent: false,
        };
        Self {
            handle,
            terms,
            logged: None,
            accepted: HashSet::new(),
            timed_out: None,
        }
    }

    /// Makes passes for as long as the drain lasts. A successor may appear at any time. `busy` keeps
    /// the workers running until it has had its chance to accept every workload.
    pub(super) fn run(mut self, find: impl Fn() -> io::Result<Successors>, busy: TaskTrackerToken) {
        let (proxy, start, mut pause) = (&self.handle.proxy, Instant::now(), FIRST_PAUSE);
        let (mut busy, mut has_warned) = (Some(busy), false);
        while !self.handle.workers.iter().all(|it| it.is_closed()) {
            let (successors, cause) = match find() {
                Ok(found) if found.is_empty() => (found, "no successor is running".to_owned()),
                Ok(found) => (found, "they are of a kind that cannot move".to_owned()),
                Err(error) => (Vec::new(), format!("cannot look for a successor: {error}")),
            };
            self.terms.is_urgent = start.elapsed() >= proxy.drain_deadline * 3 / 5;
            if successors.is_empty() || start.elapsed() >= proxy.drain_deadline / 2 {
                proxy.http_drain.cancel();
            }
            let pass = self.pass(successors);
            busy.take_if(|_| !pass.is_early || start.elapsed() >= STAY);
            pause = match pass.connections_moved {
                0 => LAST_PAUSE.min(pause * 2),
                _ => FIRST_PAUSE,
            };
            sleep(pause);
            if self.terms.is_urgent && !has_warned {
                has_warned = true;
                if let connections @ 1.. = connections_left(self.handle) {
                    let error = pass.problem.unwrap_or(cause);
                    warn!(target: "handover", connections, error, "connections are left, and will be reset at the drain deadline");
                }
            }
        }
    }

    pub(super) fn pass(&mut self, mut successors: Successors) -> Pass {
        let _busy = self.handle.proxy.handovers.token();
        let (start, mut pass) = (Instant::now(), Pass::default());
        let mut workloads = self.handle.workloads();
        workloads.sort_by_key(|it| (Some(it.serial) <= self.timed_out, it.serial));
        for local in workloads {
            let mut next = 0;
            while let Some(successor) = successors.get(next) {
                let sent = (self.send_workload(&local, &**successor, &mut pass))
                    .inspect_err(|error| pass.problem = Some(error.to_string()));
                let Err(error) = sent.and_then(|()| self.introduce(&local, &**successor)) else {
                    break;
                };
                match error {
                    // Every other workload might wait as long.
                    Error::Timeout => {
                        (self.timed_out, pass.is_early) = (Some(local.serial), true);
                        successors.remove(next);
                        continue;
                    }
                    Error::Refused(why) if [NO_CERTIFICATE, ROSTER_BUSY].contains(&&*why) => {
                        pass.is_early = true;
                    }
                    _ => {}
                }
                next += 1;
            }
        }
        if let connections @ 1.. = pass.connections_moved {
            let (elapsed, longest_pause) = (start.elapsed(), pass.longest_pause);
            info!(target: "handover", connections, ?elapsed, ?longest_pause, "handed connections over");
        }
        if let Some(error) = pass
            .problem
            .as_ref()
            .filter(|_| pass.problem != self.logged)
        {
            warn!(target: "handover", error, "some connections were not handed over, and are still served");
            self.logged = Some(error.clone());
        }
        pass
    }

    /// Opens one channel even for a pod with no connection. If the CNI agent has lost the pod's
    /// network namespace, that is the successor's only way to get it.
    fn introduce(&mut self, local: &LocalWorkload, successor: &dyn Successor) -> Result<(), Error> {
        if local.netns.descriptor().is_some() && !self.accepted.contains(&local.serial) {
            open(local, successor)?;
            self.accepted.insert(local.serial);
        }
        Ok(())
    }

    fn send_workload(
        &mut self,
        local: &Arc<LocalWorkload>,
        successor: &dyn Successor,
        pass: &mut Pass,
    ) -> Result<(), Error> {
        let mut channel = None;
        for worker in (0..self.handle.workers.len()).filter(|&it| has_units(self.handle, it, local))
        {
            let mut last = None;
            loop {
                let sender = channel.take().map_or_else(|| open(local, successor), Ok)?;
                self.accepted.insert(local.serial);
                let terms = self.terms;
                let outcome = self.handle.run_on(worker, local, move |workload, reply| {
                    let _ = reply.send(offer(workload, sender, last, terms));
                });
                match outcome {
                    None => break,
                    Some(Outcome::Empty(sender, problem)) => {
                        pass.problem = problem.or(pass.problem.take());
                        channel = Some(sender);
                        break;
                    }
                    Some(Outcome::Withdrawn(error)) => {
                        if matches!(error, Error::Timeout) {
                            self.terms.patience = LAST_PATIENCE.min(terms.patience * 2);
                        }
                        return Err(error);
                    }
                    Some(Outcome::Committed(committed, batch)) => {
                        pass.connections_moved += batch.connections_moved;
                        pass.problem = batch.problem.or(pass.problem.take());
                        (channel, last) = (Some(committed.wait()?), Some(batch.last));
                        pass.longest_pause = pass.longest_pause.max(batch.frozen_at.elapsed());
                    }
                }
            }
        }
        Ok(())
    }
}

fn connections_left(handle: &ProxyHandle) -> usize {
    let count = |worker, local| {
        handle.run_on(worker, local, |workload, reply| {
            let _ = reply.send(workload.connection_count());
        })
    };
    let workloads = handle.workloads();
    (workloads.iter())
        .flat_map(|local| (0..handle.workers.len()).filter_map(move |it| count(it, local)))
        .sum()
}

/// Has the workload's connections on `worker` get ready, and says whether there are any.
fn has_units(handle: &ProxyHandle, worker: usize, local: &Arc<LocalWorkload>) -> bool {
    let found = handle.run_on(worker, local, |workload, reply| {
        let workload = workload.clone();
        spawn_local(async move {
            workload.start_leaving().await;
            reply.send(next_unit(&workload, None).is_some())
        });
    });
    found.unwrap_or(false)
}

fn open(local: &LocalWorkload, successor: &dyn Successor) -> Result<Sender, Error> {
    let credentials = local.receivers.credentials.borrow().clone();
    let credentials = credentials.ok_or_else(|| Error::Proof("it has no certificate".into()))?;
    let workload = local.receivers.snapshot.borrow().local().clone();
    let pod = Pod {
        uid: local.uid.to_string(),
        namespace: credentials.id().namespace().to_owned(),
        name: workload.name.clone(),
        service_account: credentials.id().service_account().to_owned(),
    };
    Sender::open(
        successor.connect()?,
        pod,
        &credentials,
        local.netns.descriptor(),
    )
}
