//! Offers one batch of a worker's units, and commits or withdraws it.

use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use culvert_codec::Wiped;
use culvert_handover::{Committed, Error, Offered, Sender};
use culvert_hbone::FrozenTunnel;

use super::unit::{SavedUnit, TunnelClient};
use crate::connection::movable::{Movable, UnitId, next_unit};
use crate::workload::WorkloadState;

/// A batch ends with the unit that reaches either of these. They bound the worker's pause.
const BATCH_SOCKETS: usize = 100;
const BATCH_BYTES: usize = 512 * 1024;

/// How a worker is to offer its units.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    /// How long it may stand still for the answer.
    pub(super) patience: Duration,
    /// Whether a tunnel's streams that cannot move are reset, so that the others can.
    pub(super) is_urgent: bool,
}

/// What came of a batch.
pub(super) enum Outcome {
    /// There was no unit that could be offered. The text says why one's sockets were not copied.
    Empty(Sender, Option<String>),
    Committed(Committed, Batch),
    /// Every unit is still ours.
    Withdrawn(Error),
}

pub(super) struct Batch {
    /// Where the next one starts.
    pub(super) last: UnitId,
    pub(super) frozen_at: Instant,
    pub(super) connections_moved: usize,
    /// The reason, if any unit was refused or could not be copied.
    pub(super) problem: Option<String>,
}

/// Offers the units after `last`. It blocks the worker throughout.
pub(super) fn offer(
    workload: &WorkloadState,
    sender: Sender,
    mut last: Option<UnitId>,
    terms: Terms,
) -> Outcome {
    let (frozen_at, mut problem) = (Instant::now(), None);
    let (mut units, mut offers, mut sockets, mut bytes) = (Vec::new(), Vec::new(), 0, 0);
    while sockets < BATCH_SOCKETS
        && bytes < BATCH_BYTES
        && let Some((id, flows)) = next_unit(workload, last)
    {
        last = Some(id);
        match Frozen::new(flows, terms.is_urgent, sender.version()) {
            Ok(Some((unit, offered))) => {
                (sockets, bytes) = (
                    sockets + offered.sockets.len().max(1),
                    bytes + offered.state.len(),
                );
                units.push(unit);
                offers.push(offered);
            }
            Ok(None) => {}
            // Sending this batch frees the descriptors that it took.
            Err(_) if !units.is_empty() => break,
            Err(error) => problem = Some(format!("cannot copy a socket: {error}")),
        }
    }
    let Some(last) = last.filter(|_| !units.is_empty()) else {
        return Outcome::Empty(sender, problem);
    };

    let exchange = sender
        .offer(offers, terms.patience)
        .and_then(|(prepared, refusals)| {
            let accepted = units.iter().zip(&refusals).filter(|(_, it)| it.is_none());
            let secrets = accepted.map(|(unit, _)| unit.secrets()).collect();
            Ok((prepared.commit(secrets)?, refusals))
        });
    let metrics = &workload.proxy.handover_metrics;
    let (committed, refusals) = match exchange {
        Ok(committed) => committed,
        Err(error) => {
            metrics.count("sender", units.len(), 0, false);
            units.into_iter().for_each(Frozen::thaw);
            return Outcome::Withdrawn(error);
        }
    };
    let mut connections_moved = 0;
    for (unit, refusal) in units.into_iter().zip(&refusals) {
        match refusal {
            Some(_) => unit.thaw(),
            None => connections_moved += unit.release(),
        }
    }
    metrics.count(
        "sender",
        refusals.len(),
        refusals.iter().flatten().count(),
        true,
    );
    let refusal = refusals.into_iter().flatten().next();
    let problem = (refusal.map(|it| Error::Refused(it).to_string())).or(problem);
    Outcome::Committed(
        committed,
        Batch {
            last,
            frozen_at,
            connections_moved,
            problem,
        },
    )
}

/// A unit that has been saved. The worker must run nothing else until it is thawed or released.
struct Frozen {
    flows: Vec<Rc<Movable>>,
    tunnel: Option<FrozenTunnel>,
}

impl Frozen {
    /// `None` if the unit cannot move yet, or is ending.
    fn new(
        all: Vec<Rc<Movable>>,
        is_urgent: bool,
        version: u32,
    ) -> io::Result<Option<(Self, Offered)>> {
        let (mut tunnel, mut saved) = (None, Vec::new());
        for flow in all {
            let id = flow
                .relay
                .borrow()
                .as_ref()
                .and_then(|it| it.stream())
                .map_or(0, |stream| {
                    tunnel.get_or_insert_with(|| stream.tunnel());
                    stream.id()
                });
            saved.extend(flow.save()?.map(|state| (id, flow, state)));
        }
        saved.sort_unstable_by_key(|(id, ..)| *id);
        let (mut flows, mut states, mut sockets) = (Vec::new(), Vec::new(), Vec::new());
        for (id, flow, (state, its_sockets)) in saved {
            flows.push(flow);
            states.push((id, state));
            sockets.extend(its_sockets);
        }
        let Some(peer) = flows.first().map(|flow| &flow.peer) else {
            return Ok(None);
        };

        let (unit, tunnel) = match tunnel {
            None => (SavedUnit::Pair(states.swap_remove(0).1.into()), None),
            Some(tunnel) => {
                let (own, ids) = (tunnel.copy_socket()?, states.iter().map(|(id, _)| *id));
                let Some((frozen, saved)) = tunnel.freeze(&Vec::from_iter(ids), is_urgent) else {
                    return Ok(None);
                };
                sockets.splice(..0, own);
                let client = peer.tunnel.as_ref().map(|it| TunnelClient {
                    source: peer.source.0,
                    accepted: it.accepted.0,
                    identity: it.identity.clone(),
                    server_name: it.server_name.clone(),
                });
                let unit = SavedUnit::Tunnel {
                    tunnel: saved.into(),
                    client,
                    flows: states,
                };
                (unit, Some(frozen))
            }
        };
        let state = culvert_codec::encode_version(&unit, Instant::now(), version);
        Ok(Some((Self { flows, tunnel }, Offered { state, sockets })))
    }

    fn secrets(&self) -> Wiped {
        self.tunnel
            .as_ref()
            .map(FrozenTunnel::secrets)
            .unwrap_or_default()
    }

    fn thaw(self) {
        self.tunnel.into_iter().for_each(FrozenTunnel::thaw);
    }

    /// Gives the number of its connections.
    fn release(self) -> usize {
        self.flows.iter().for_each(|flow| flow.release());
        // That wipes the keys, and resets whatever stream has not been released.
        drop(self.tunnel);
        self.flows.len()
    }
}
