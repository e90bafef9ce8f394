//! Answers one channel: finds its workload, checks each offer, and passes what is committed to a
//! worker. Everything blocks.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use culvert_control::{Receivers, WorkloadInfo};
use culvert_handover::{Caller, Error, Link, Offered, Receiver};
use culvert_mesh::Awaited;
use tokio::sync::oneshot::error::TryRecvError;
use tokio::sync::{mpsc, oneshot};
use tracing::info;

use super::adopt::adopt;
use super::unit::SavedUnit;
use crate::config::StreamRole;
use crate::proxy::ProxyHandle;
use crate::workload::LocalWorkload;

/// How long a caller, and so every pod after its own, waits for the roster. It may call again.
const ROSTER_WAIT: Duration = Duration::from_millis(100);

const DRAINING: &str = "it is draining";

/// Refusals that are soon over, so that a sender stays for them.
pub(super) const NO_CERTIFICATE: &str = "it has no certificate for the workload yet";
pub(super) const ROSTER_BUSY: &str = "it has not heard from the CNI agent yet";

/// A question about a pod that a predecessor offers, and that this proxy does not serve.
pub struct PodRequest {
    /// The pod's uid.
    pub uid: String,
    /// Its names, as the predecessor gives them.
    pub info: WorkloadInfo,
    /// Its network namespace, once the predecessor has proved the identity that goes with the names.
    pub namespace: Option<OwnedFd>,
    /// Dropped when the pod is served, or will not be. If the CNI agent has lost the pod's
    /// namespace, it is first sent what the control plane has for those names.
    pub reply: oneshot::Sender<Receivers>,
}

/// Takes over whatever the process at `link` offers, until it hangs up.
pub(super) fn receive(
    handle: &ProxyHandle,
    link: Link,
    roster: Option<&mpsc::Sender<PodRequest>>,
) -> Result<(), Error> {
    let Some((receiver, local)) = admit(handle, Caller::greet(link)?, roster)? else {
        return Ok(());
    };
    let mut connections = 0;
    let Err(end) = take_offers(handle, receiver, &local, &mut connections);
    if connections > 0 {
        let workload = local.receivers.snapshot.borrow().local().clone();
        let (namespace, name) = (workload.identity.namespace(), &workload.name);
        info!(target: "handover", namespace, name, connections, "took connections over");
    }
    Err(end)
}

/// Has the caller prove the identity of the workload that it names. `None` if it was turned away.
fn admit(
    handle: &ProxyHandle,
    caller: Caller,
    roster: Option<&mpsc::Sender<PodRequest>>,
) -> Result<Option<(Receiver, Arc<LocalWorkload>)>, Error> {
    let pod = caller.pod.clone();
    let served = || handle.workloads().into_iter().find(|it| *it.uid == pod.uid);
    let ask_roster = |namespace| {
        let info = WorkloadInfo {
            namespace: pod.namespace.clone(),
            name: pod.name.clone(),
            service_account: pod.service_account.clone(),
        };
        let (uid, (reply, answer)) = (pod.uid.clone(), oneshot::channel());
        let request = PodRequest {
            uid,
            info,
            namespace,
            reply,
        };
        match roster.map(|it| it.try_send(request)) {
            None => Ok(None),
            Some(Ok(())) => wait_for_roster(answer),
            Some(Err(_)) => Err(ROSTER_BUSY),
        }
    };
    let certificate = |it: &Receivers| it.credentials.borrow().clone().ok_or(NO_CERTIFICATE);

    let receivers = || Some(served()?.receivers.clone());
    let credentials = match (handle.proxy.drain.is_cancelled(), receivers()) {
        (true, _) => Err(DRAINING),
        (false, Some(receivers)) => certificate(&receivers),
        (false, None) => ask_roster(None).and_then(|kept| {
            certificate(&kept.or_else(receivers).ok_or("it does not serve the pod")?)
        }),
    };
    let credentials = match credentials {
        Ok(credentials) => credentials,
        Err(reason) => {
            caller.refuse(reason);
            return Ok(None);
        }
    };
    let (proved, namespace) = caller.prove(&credentials)?;

    let asked = match (served(), &namespace) {
        (None, Some(namespace)) => ask_roster(Some(namespace.try_clone()?)),
        _ => Ok(None),
    };
    let local = asked.and_then(|_| {
        let other = "it does not serve the pod in that network namespace";
        let local = (served().filter(|it| it.netns.is(namespace.as_ref()))).ok_or(other)?;
        let is_same = certificate(&local.receivers)?.id() == credentials.id();
        is_same.then_some(local).ok_or(other)
    });
    match local {
        Ok(local) => Ok(Some((proved.accept()?, local))),
        Err(reason) => {
            proved.refuse(reason);
            Ok(None)
        }
    }
}

fn wait_for_roster<T>(mut answer: oneshot::Receiver<T>) -> Result<Option<T>, &'static str> {
    let give_up = Instant::now() + ROSTER_WAIT;
    loop {
        match answer.try_recv() {
            Err(TryRecvError::Empty) if Instant::now() >= give_up => return Err(ROSTER_BUSY),
            Err(TryRecvError::Empty) => sleep(Duration::from_millis(1)),
            outcome => return Ok(outcome.ok()),
        }
    }
}

fn take_offers(
    handle: &ProxyHandle,
    mut receiver: Receiver,
    local: &Arc<LocalWorkload>,
    connections: &mut usize,
) -> Result<std::convert::Infallible, Error> {
    static BATCHES: AtomicUsize = AtomicUsize::new(0);
    loop {
        let (offers, version) = (receiver.next_offer()?, receiver.version());
        // Taken before the check for a drain, so that a worker is there for whatever passes that.
        let _busy = handle.proxy.handovers.token();
        let (mut units, mut refusals) = (Vec::new(), Vec::new());
        for offered in offers {
            let checked = check(handle, local, offered, version);
            refusals.push(checked.map(|unit| units.push(unit)).err());
        }
        let offered = refusals.len();
        let secrets = receiver.prepare(refusals);
        let metrics = &handle.proxy.handover_metrics;
        metrics.count("receiver", offered, offered - units.len(), secrets.is_ok());
        let secrets = secrets?;

        *connections += (units.iter().map(|(unit, _)| unit.flows().len())).sum::<usize>();
        let worker = BATCHES.fetch_add(1, Ordering::Relaxed) % handle.workers.len();
        handle.run_on(worker, local, move |workload, reply| {
            for ((unit, sockets), secrets) in units.into_iter().zip(secrets) {
                adopt(workload, unit, sockets, &secrets);
            }
            let _ = reply.send(());
        });
        receiver.report_running()?;
    }
}

/// Reads a unit, or says why it is refused. It does nothing to the sockets.
fn check(
    handle: &ProxyHandle,
    local: &LocalWorkload,
    Offered { state, sockets }: Offered,
    version: u32,
) -> Result<(SavedUnit, Vec<OwnedFd>), String> {
    let proxy = &handle.proxy;
    let require =
        |condition: bool, reason: &str| condition.then_some(()).ok_or_else(|| reason.to_owned());
    require(!proxy.drain.is_cancelled(), DRAINING)?;
    require(!local.removed.is_cancelled(), "the pod has left")?;
    require(
        proxy.stream_role == StreamRole::Inbound,
        "it is a gateway or a waypoint",
    )?;
    let room = proxy.limits.process.settings.limits.memory.quota().room();
    require(room >= state.len() as i64, "its buffers are full")?;

    let unit = culvert_codec::decode_version::<SavedUnit>(&state, Instant::now(), version);
    let unit = unit.map_err(|error| error.to_string())?;
    require(
        unit.sockets() == sockets.len(),
        "the number of sockets is wrong",
    )?;
    for socket in &sockets {
        let is_ours = local.netns.has_socket(socket.as_fd());
        let is_ours = is_ours.map_err(|error| format!("it cannot check a socket: {error}"))?;
        require(is_ours, "a socket is not in the pod's network namespace")?;
    }
    // A connection is taken only if a new one like it could be judged now.
    let matters = |awaited: &&Awaited| match (&unit, awaited) {
        (_, Awaited::Workload) => true,
        (SavedUnit::Pair(flow), _) => flow.is_inbound(),
        (SavedUnit::Tunnel { .. }, Awaited::PeerAuthentication(_)) => false,
        (SavedUnit::Tunnel { client, .. }, _) => client.is_some(),
    };
    let view = local.receivers.view();
    let mut inspections = (unit.flows().into_iter()).filter_map(|it| it.relay.inspection.as_ref());
    require(
        !inspections.any(|it| it.needs_other_keys(view.policy())),
        "it has not fetched the JWT keys for an open request's token",
    )?;
    match view.awaited().filter(matters) {
        Some(awaited) => Err(format!("the control plane has not sent it {awaited}")),
        None => Ok((unit, sockets)),
    }
}
