//! Accepts connections on the first worker, and hands them out.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use culvert_mesh::canonical;
use culvert_net::ClientAddr;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::time::sleep;

use super::balancer::Balancer;
use super::command::{Accepted, Command};
use super::dispatch::dispatch;
use crate::config::ListenerKind;
use crate::cpu::thread_cpu_time;
use crate::sockets::BACKLOG;
use crate::workload::WorkloadState;

/// The pause after running out of descriptors or memory. The listener stays readable meanwhile, so
/// trying again at once would spin.
const PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct Acceptor {
    others: Vec<mpsc::Sender<Command>>,
    balancer: RefCell<Balancer>,
}

impl Acceptor {
    pub(crate) fn new(others: Vec<mpsc::Sender<Command>>, stated_cores: Option<usize>) -> Self {
        // The machine's cores, not the container's share of them: the applications run there too.
        let cores =
            rustix::thread::sched_getaffinity(None).map_or(usize::MAX, |set| set.count() as usize);
        let cores = cores.max(stated_cores.unwrap_or(0));
        let balancer = Balancer::new(others.len() + 1, cores, Instant::now()).into();
        Self { others, balancer }
    }

    /// Accepts until the proxy drains.
    pub(crate) async fn accept(
        self: Rc<Self>,
        workload: Rc<WorkloadState>,
        listener: std::net::TcpListener,
        kind: Arc<ListenerKind>,
    ) -> io::Result<()> {
        let listener = TcpListener::from_std(listener)?;
        let accepting = async {
            loop {
                match listener.accept().await {
                    Ok((socket, source)) => {
                        self.place(&workload, socket, ClientAddr(canonical(source)), &kind)
                    }
                    Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                    Err(error) => {
                        workload.proxy.accept_failed(&kind, &error);
                        sleep(PAUSE).await;
                    }
                }
            }
        };
        // The other workers stay for as long as they may be given a connection.
        let busy = workload.proxy.handovers.token();
        workload.drain.run_until_cancelled(accepting).await;
        drop(busy);

        // Closing a listener resets the connections that wait in its queue, so it closes the moment
        // that the queue is empty.
        let listener = listener.into_std()?;
        let queued = Vec::from_iter((0..BACKLOG).map_while(|_| listener.accept().ok()));
        drop(listener);
        for (socket, source) in queued {
            if socket.set_nonblocking(true).is_ok() {
                let (source, kind) = (ClientAddr(canonical(source)), kind.clone());
                Accepted {
                    socket,
                    source,
                    kind,
                }
                .dispatch_to(&workload);
            }
        }
        Ok(())
    }

    fn place(
        &self,
        workload: &Rc<WorkloadState>,
        socket: TcpStream,
        source: ClientAddr,
        kind: &Arc<ListenerKind>,
    ) {
        let index = self
            .balancer
            .borrow_mut()
            .next(Instant::now(), thread_cpu_time);
        let Some(place) = index
            .checked_sub(1)
            .and_then(|other| self.others[other].try_reserve().ok())
        else {
            return dispatch(workload, socket, source, kind);
        };
        match socket.into_std() {
            Ok(socket) => {
                let kind = kind.clone();
                place.send(Command::Take(
                    workload.local.clone(),
                    Accepted {
                        socket,
                        source,
                        kind,
                    },
                ));
            }
            Err(error) => workload.proxy.accept_failed(kind, &error),
        }
    }
}
