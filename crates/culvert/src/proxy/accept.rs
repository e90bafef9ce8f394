//! Accepts connections on the first worker, and hands them out.

use std::cell::RefCell;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use culvert_mesh::canonical;
use futures_util::future::try_join_all;
use rustix::time::{ClockId, clock_gettime};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::time::sleep;
use tracing::error;

use super::placement::Placement;
use super::sockets::BACKLOG;
use super::worker::Worker;
use crate::config::Role;

/// The pause after running out of descriptors or memory. The listener stays readable meanwhile, so
/// trying again at once would spin.
const PAUSE: Duration = Duration::from_millis(100);

/// A connection on its way to another worker.
pub(super) struct HandOver {
    socket: std::net::TcpStream,
    source: SocketAddr,
    role: Arc<Role>,
}

impl HandOver {
    pub(super) fn give_to(self, worker: &Rc<Worker>) {
        match TcpStream::from_std(self.socket) {
            Ok(socket) => worker.take(socket, self.source, self.role),
            Err(error) => worker.lost(&self.role, &error),
        }
    }
}

pub(super) struct Acceptor {
    worker: Rc<Worker>,
    others: Vec<mpsc::Sender<HandOver>>,
    placement: RefCell<Placement>,
}

impl Acceptor {
    pub(super) fn new(worker: Rc<Worker>, others: Vec<mpsc::Sender<HandOver>>) -> Self {
        // The machine's cores, not the container's share of them: the applications run there too.
        let cores =
            rustix::thread::sched_getaffinity(None).map_or(usize::MAX, |set| set.count() as usize);
        let placement = Placement::new(others.len() + 1, cores, Instant::now()).into();
        Self {
            worker,
            others,
            placement,
        }
    }

    /// Accepts until the proxy drains.
    pub(super) async fn run(self, listeners: Vec<(std::net::TcpListener, Arc<Role>)>) {
        let accepting = listeners
            .into_iter()
            .map(|(listener, role)| self.accept(listener, role));
        if let Err(error) = try_join_all(accepting).await {
            error!(target: "proxy", %error, "a listener failed");
        }
    }

    async fn accept(&self, listener: std::net::TcpListener, role: Arc<Role>) -> io::Result<()> {
        let listener = TcpListener::from_std(listener)?;
        let accepting = async {
            loop {
                match listener.accept().await {
                    Ok((socket, source)) => self.place(socket, canonical(source), &role),
                    Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                    Err(error) => {
                        self.worker.lost(&role, &error);
                        sleep(PAUSE).await;
                    }
                }
            }
        };
        self.worker.drain.run_until_cancelled(accepting).await;

        // Closing a listener resets the connections that wait in its queue.
        let listener = listener.into_std()?;
        for (socket, source) in (0..BACKLOG).map_while(|_| listener.accept().ok()) {
            if socket.set_nonblocking(true).is_ok() {
                HandOver {
                    socket,
                    source: canonical(source),
                    role: role.clone(),
                }
                .give_to(&self.worker);
            }
        }
        Ok(())
    }

    fn place(&self, socket: TcpStream, source: SocketAddr, role: &Arc<Role>) {
        let index = self
            .placement
            .borrow_mut()
            .next(Instant::now(), thread_cpu_time);
        let Some(place) = index
            .checked_sub(1)
            .and_then(|other| self.others[other].try_reserve().ok())
        else {
            return self.worker.take(socket, source, role.clone());
        };
        match socket.into_std() {
            Ok(socket) => place.send(HandOver {
                socket,
                source,
                role: role.clone(),
            }),
            Err(error) => self.worker.lost(role, &error),
        }
    }
}

fn thread_cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime)
        .try_into()
        .unwrap_or_default()
}
