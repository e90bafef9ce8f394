//! Accepts a workload's connections on one worker, and hands them out.

use std::cell::RefCell;
use std::io;
use std::net::{self, SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use culvert_mesh::canonical;
use culvert_net::{ClientAddr, OrigDstAddr};
use rustix::net::{SocketFlags, acceptfrom_with};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::task::coop::consume_budget;
use tokio::time::sleep;

use super::balancer::Balancer;
use super::command::{Accepted, Command};
use crate::config::ListenerKind;
use crate::cpu::thread_cpu_time;
use crate::sockets::{BACKLOG, original_destination};
use crate::workload::WorkloadState;

/// The pause after running out of descriptors or memory. The listener stays readable meanwhile, so
/// trying again at once would spin.
const PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct Acceptor {
    /// Its own place in `workers`.
    index: usize,
    workers: Vec<mpsc::Sender<Command>>,
    balancer: RefCell<Balancer>,
}

impl Acceptor {
    pub(crate) fn new(index: usize, workers: Vec<mpsc::Sender<Command>>, active: usize) -> Self {
        Self {
            index,
            balancer: Balancer::new(workers.len(), active, Instant::now()).into(),
            workers,
        }
    }

    /// Accepts until the proxy drains.
    pub(crate) async fn accept(
        self: Rc<Self>,
        workload: Rc<WorkloadState>,
        listener: TcpListener,
        kind: Arc<ListenerKind>,
    ) -> io::Result<()> {
        // tokio's own listener would register each socket with this worker, whichever is to serve it.
        let listener = TcpStream::from_std(OwnedFd::from(listener).into())?;
        let accepting = async {
            // Each listener takes its own turns, so that a busy pair of pods gets every worker.
            let mut last = self.index;
            loop {
                match (listener.async_io(Interest::READABLE, || accept(&listener, &kind))).await {
                    Ok(accepted) => {
                        let worker = dialler(&workload, &accepted).unwrap_or_else(|| {
                            let balancer = &mut self.balancer.borrow_mut();
                            let in_use = balancer.in_use(Instant::now(), thread_cpu_time);
                            let all = self.workers.len();
                            last += 1;
                            last %= match in_use < all && may_be_tunnelled(&workload, &accepted) {
                                true => in_use,
                                false => all,
                            };
                            last
                        });
                        self.send(worker, &workload, accepted);
                    }
                    Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                    Err(error) => {
                        workload.proxy.accept_failed(&kind, &error);
                        sleep(PAUSE).await;
                    }
                }
                consume_budget().await;
            }
        };
        // The other workers stay for as long as they may be given a connection.
        let busy = workload.proxy.handovers.token();
        workload.drain.run_until_cancelled(accepting).await;
        drop(busy);

        // Closing a listener resets the connections that wait in its queue, so it closes the moment
        // that the queue is empty.
        let queued = (0..BACKLOG).map_while(|_| accept(&listener, &kind).ok());
        let queued = Vec::from_iter(queued);
        drop(listener);
        for accepted in queued {
            accepted.dispatch_to(&workload);
        }
        Ok(())
    }

    fn send(&self, worker: usize, workload: &Rc<WorkloadState>, accepted: Accepted) {
        match (worker != self.index).then(|| self.workers[worker].try_reserve()) {
            Some(Ok(place)) => place.send(Command::Take(workload.local.clone(), accepted)),
            _ => accepted.dispatch_to(workload),
        }
    }
}

fn accept(listener: &TcpStream, kind: &Arc<ListenerKind>) -> io::Result<Accepted> {
    let (socket, source) = acceptfrom_with(listener, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC)?;
    let source = SocketAddr::try_from(source.ok_or(io::ErrorKind::ConnectionAborted)?)?;
    let (socket, source) = (socket.into(), ClientAddr(canonical(source)));
    Ok(Accepted {
        destination: OrigDstAddr(destination(&socket, source, kind)?),
        socket,
        source,
        kind: kind.clone(),
    })
}

/// The address that a connection to this kind of listener counts as sent to.
fn destination(
    socket: &net::TcpStream,
    source: ClientAddr,
    kind: &ListenerKind,
) -> io::Result<SocketAddr> {
    match kind {
        ListenerKind::Forward(forward) => match forward.only_route() {
            Some(route) => Ok(route.next_hop),
            None => socket.local_addr().map(canonical),
        },
        ListenerKind::Outbound | ListenerKind::CapturedPlaintext => {
            original_destination(socket, source)
        }
        ListenerKind::Hbone | ListenerKind::Socks5 => socket.local_addr().map(canonical),
        ListenerKind::Plaintext(port) | ListenerKind::GatewayPlaintext(port) => {
            Ok(SocketAddr::new(canonical(socket.local_addr()?).ip(), *port))
        }
    }
}

/// A guess, which only places the connection. One in plaintext gains nothing from sharing a worker.
fn may_be_tunnelled(workload: &WorkloadState, accepted: &Accepted) -> bool {
    match &*accepted.kind {
        ListenerKind::Hbone | ListenerKind::Socks5 | ListenerKind::Forward(_) => true,
        ListenerKind::Outbound => {
            let view = workload.local.receivers.view();
            let mut gateways = view.egress().settings().gateways.values();
            view.knows(accepted.destination.0) || gateways.any(|it| it.tunnel.is_some())
        }
        ListenerKind::CapturedPlaintext
        | ListenerKind::Plaintext(_)
        | ListenerKind::GatewayPlaintext(_) => false,
    }
}

/// The worker that has dialled this tunnel, if it is one of our own.
fn dialler(workload: &WorkloadState, accepted: &Accepted) -> Option<usize> {
    let is_tunnel = matches!(*accepted.kind, ListenerKind::Hbone);
    let dials = workload.proxy.local_dials.as_ref().filter(|_| is_tunnel)?;
    dials.worker((accepted.source.0, accepted.destination.0))
}
