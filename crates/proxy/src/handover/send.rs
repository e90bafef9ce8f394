//! Goes through the workloads, and gives each one's connections to a successor. Everything blocks.

use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use culvert_handover::{Error, Pod, Sender, Successor};
use tokio::task::spawn_local;
use tracing::{info, warn};

use super::offer::{Outcome, Terms, offer};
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

pub(super) type Successors = Vec<Arc<dyn Successor>>;

/// The sender's side of one hand-over.
pub(super) struct Departure<'a> {
    handle: &'a ProxyHandle,
    terms: Terms,
    /// The problem that was logged last.
    logged: Option<String>,
}

/// What came of offering every unit once.
#[derive(Default)]
pub(super) struct Pass {
    pub(super) connections_moved: usize,
    /// The last reason why something that could move did not.
    pub(super) problem: Option<String>,
    longest_pause: Duration,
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
        }
    }

    /// Makes passes for as long as the drain lasts. A successor may appear at any time.
    pub(super) fn run(mut self, find: impl Fn() -> Successors) {
        let (proxy, start, mut pause) = (&self.handle.proxy, Instant::now(), FIRST_PAUSE);
        while !self.handle.workers.iter().all(|it| it.is_closed()) {
            let successors = find();
            self.terms.is_urgent = start.elapsed() >= proxy.drain_deadline * 3 / 5;
            if successors.is_empty() || start.elapsed() >= proxy.drain_deadline / 2 {
                proxy.http_drain.cancel();
            }
            pause = match self.pass(successors).connections_moved {
                0 => LAST_PAUSE.min(pause * 2),
                _ => FIRST_PAUSE,
            };
            sleep(pause);
        }
    }

    pub(super) fn pass(&mut self, mut successors: Successors) -> Pass {
        let _busy = self.handle.proxy.handovers.token();
        let (start, mut pass) = (Instant::now(), Pass::default());
        for local in self.handle.workloads() {
            let mut next = 0;
            while let Some(successor) = successors.get(next) {
                let Err(error) = self.send_workload(&local, &**successor, &mut pass) else {
                    break;
                };
                match error {
                    // Every other workload would wait as long.
                    Error::Timeout => drop(successors.remove(next)),
                    _ => next += 1,
                }
                pass.problem = Some(error.to_string());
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
                let terms = self.terms;
                let outcome = self.handle.run_on(worker, local, move |workload, reply| {
                    let _ = reply.send(offer(workload, sender, last, terms));
                });
                match outcome {
                    None => break,
                    Some(Outcome::Empty(sender)) => {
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
                        if let Some(reason) = batch.refusal {
                            pass.problem = Some(Error::Refused(reason).to_string());
                        }
                        (channel, last) = (Some(committed.wait()?), Some(batch.last));
                        pass.longest_pause = pass.longest_pause.max(batch.frozen_at.elapsed());
                    }
                }
            }
        }
        Ok(())
    }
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
