//! The connections of a proxy that has begun to hand over.
//!
//! A connection's parts are usually its task's own, which costs an idle one least. When its workload
//! [starts to leave](crate::workload::WorkloadState::start_leaving), the task puts them in its
//! worker's list, and goes on serving the connection from there.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::io;
use std::ops::Bound;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::task::{Poll, Waker};

use culvert_net::waker::{park, unpark};
use futures_util::FutureExt;

use super::downstream::PeerInfo;
use super::error::log_end;
use super::relay::Relay;
use super::role::Grant;
use super::saved::{SavedFlow, SavedGrant};
use crate::metrics::ConnectionLog;
use crate::workload::{ConnectionGuard, WorkloadState};

/// Names something that moves whole or not at all.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum UnitId {
    /// A tunnel, with all of its streams.
    Tunnel(u64),
    /// A connection that is in no tunnel.
    Pair(usize),
}

/// A workload's serial number, and one of its units.
type Key = (u64, UnitId);

thread_local! {
    static UNITS: RefCell<BTreeMap<Key, Vec<Rc<Movable>>>> = const { RefCell::new(BTreeMap::new()) };
}

/// The workload's first unit after `last`, and its connections.
pub(crate) fn next_unit(
    workload: &WorkloadState,
    last: Option<UnitId>,
) -> Option<(UnitId, Vec<Rc<Movable>>)> {
    let serial = workload.local.serial;
    let start = match last {
        Some(last) => Bound::Excluded((serial, last)),
        None => Bound::Included((serial, UnitId::Tunnel(0))),
    };
    UNITS.with_borrow(|units| {
        let (&(owner, id), flows) = units.range((start, Bound::Unbounded)).next()?;
        (owner == serial).then(|| (id, flows.clone()))
    })
}

/// An open connection that can be handed over.
pub(crate) struct Movable {
    pub(crate) peer: PeerInfo,
    /// `None` once it has been.
    pub(crate) relay: RefCell<Option<Relay>>,
    log: Rc<ConnectionLog>,
    grant: Option<SavedGrant>,
    task: RefCell<Option<Waker>>,
}

impl Movable {
    /// Gives its state and copies of its sockets, unless it is ending.
    pub(crate) fn save(&self) -> io::Result<Option<(SavedFlow, Vec<OwnedFd>)>> {
        let (Some(relay), Some(grant)) = (&*self.relay.borrow(), &self.grant) else {
            return Ok(None);
        };
        let flow = |relay| SavedFlow {
            source: self.peer.source.0,
            grant: grant.clone(),
            log: self.log.save(),
            relay,
        };
        Ok(relay.save()?.map(|(relay, sockets)| (flow(relay), sockets)))
    }

    /// Lets go of it, with no word to either side or to the log.
    pub(crate) fn release(&self) {
        self.log.release();
        if let Some(relay) = self.relay.take() {
            relay.release();
        }
        unpark(&mut self.task.borrow_mut());
    }
}

/// Serves a connection until it ends or is handed over. Without `saved`, it is not listed.
pub(super) async fn serve(
    peer: PeerInfo,
    guard: ConnectionGuard,
    (mut grant, saved): (impl Grant, Option<SavedGrant>),
    relay: Relay,
) {
    let unit = match relay.stream() {
        Some(stream) => UnitId::Tunnel(stream.tunnel().id()),
        None => UnitId::Pair(guard.key),
    };
    let flow = Rc::new(Movable {
        peer,
        relay: Some(relay).into(),
        log: guard.log.clone(),
        grant: saved,
        task: None.into(),
    });
    let key = (guard.workload.local.serial, unit);
    let _listed = flow.grant.is_some().then(|| Listed::new(key, &flow));
    let relayed = poll_fn(|cx| {
        park(&mut flow.task.borrow_mut(), cx);
        let relay = &mut *flow.relay.borrow_mut();
        relay
            .as_mut()
            .map_or(Poll::Ready(Ok(())), |it| it.poll_unpin(cx))
    });
    let result = tokio::select! {
        biased;
        error = grant.revoked(&guard.workload, &flow.peer) => Err(error),
        result = relayed => result,
    };
    log_end(&guard.log, result.as_ref().copied());
}

/// A connection's place in the list.
struct Listed<'a>(Key, &'a Rc<Movable>);

impl<'a> Listed<'a> {
    fn new(key: Key, flow: &'a Rc<Movable>) -> Self {
        UNITS.with_borrow_mut(|units| units.entry(key).or_default().push(flow.clone()));
        Self(key, flow)
    }
}

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        UNITS.with_borrow_mut(|units| {
            let flows = units.entry(self.0).or_default();
            flows.retain(|other| !Rc::ptr_eq(other, self.1));
            if flows.is_empty() {
                units.remove(&self.0);
            }
        });
    }
}
