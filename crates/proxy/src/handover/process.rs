//! How a process finds its predecessor and its successor, and the threads that talk to them.

use std::io;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use culvert_handover::{Child, Error, Link, Parent, Rendezvous};
use culvert_net::Throttle;
use tokio::net::UnixListener;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::sleep;
use tracing::{debug, info, warn};

use super::receive::{PodRequest, receive};
use super::send::Departure;
use crate::proxy::ProxyHandle;

/// Channels that are answered at once, each by a thread. A predecessor has one open at a time.
const MAX_CHANNELS: usize = 16;
static CHANNELS: Semaphore = Semaphore::const_new(MAX_CHANNELS);

/// The most passes that are made before a child gets the listeners, and the drain's deadline starts.
const FIRST_PASSES: usize = 5;

/// A process's part in hand-overs. As it is made, it takes no connection and gives none.
pub struct Handover {
    handle: Arc<ProxyHandle>,
    rendezvous: Option<Arc<Rendezvous>>,
    child: Option<Arc<Child>>,
}

impl Handover {
    /// For the proxy of `handle`.
    pub fn new(handle: Arc<ProxyHandle>) -> Self {
        Self {
            handle,
            rendezvous: None,
            child: None,
        }
    }

    /// Meets the node's other proxies in `folder`, and asks `roster` about pods that only they serve.
    pub fn join(&mut self, folder: &Path, roster: mpsc::Sender<PodRequest>) -> io::Result<()> {
        let (rendezvous, listener) = Rendezvous::join(folder)?;
        let (listener, handle) = (UnixListener::from_std(listener)?, self.handle.clone());
        let rendezvous = self.rendezvous.insert(Arc::new(rendezvous)).clone();
        tokio::spawn(async move {
            let accept = async {
                loop {
                    match listener.accept().await.and_then(|(it, _)| it.into_std()) {
                        Ok(stream) => answer(&handle, rendezvous.link(stream), Some(&roster)),
                        // Out of descriptors, most likely.
                        Err(_) => sleep(Duration::from_millis(100)).await,
                    }
                }
            };
            handle.proxy.drain.run_until_cancelled(accept).await
        });
        Ok(())
    }

    /// Takes over from `parent` once the workload can be served. Resolves when that has gone.
    pub async fn replace(&self, parent: Parent) -> Result<()> {
        for local in self.handle.workloads() {
            let mut receivers = local.receivers.clone();
            receivers.credentials.wait_for(Option::is_some).await?;
            receivers
                .snapshot
                .wait_for(|it| it.awaited().is_none())
                .await?;
        }
        let handle = self.handle.clone();
        let follow = move || parent.follow(&handle.proxy.listeners, |it| answer(&handle, it, None));
        let end = on_thread(follow).await?;
        debug!(target: "handover", reason = %end, "the predecessor has gone");
        Ok(())
    }

    /// Runs `command`, and gives that process the open connections and then the listeners. Gives
    /// its pid. After an error, or if the future is dropped, it is stopped and we still accept.
    pub async fn start_successor(&mut self, command: Command) -> Result<u32> {
        struct StopOnDrop(Arc<Child>);
        impl Drop for StopOnDrop {
            fn drop(&mut self) {
                self.0.stop();
            }
        }

        let (handle, program) = (self.handle.clone(), command.get_program().to_owned());
        let started = Child::start(command, &handle.proxy.listeners);
        let child = Arc::new(started.with_context(|| format!("cannot run {}", program.display()))?);
        let guard = StopOnDrop(child.clone());
        info!(target: "handover", pid = child.pid(), "started a successor");
        on_thread(move || give_to_child(&handle, child)).await??;
        Ok(self.child.insert(guard.0.clone()).pid())
    }

    /// Hands connections over for as long as the proxy drains. With no way to find a successor,
    /// it has inspected connections wind down instead.
    pub fn send(self) {
        let Self {
            handle,
            rendezvous,
            child,
        } = self;
        let http_drain = handle.proxy.http_drain.clone().drop_guard();
        if rendezvous.is_none() && child.is_none() {
            return;
        }
        rendezvous.iter().for_each(|it| it.leave());
        let find = move || match &rendezvous {
            Some(rendezvous) => rendezvous.others(),
            None => Ok(child.iter().map(|it| it.clone() as _).collect()),
        };
        let busy = handle.proxy.handovers.token();
        let started = spawn(move || {
            Departure::new(&handle).run(find, busy);
            drop(http_drain);
        });
        if let Err(error) = started {
            warn!(target: "handover", %error, "cannot hand connections over");
        }
    }
}

fn give_to_child(handle: &ProxyHandle, child: Arc<Child>) -> Result<()> {
    (child.wait_until_ready()).context("the successor did not get ready; its log says why")?;
    let mut departure = Departure::new(handle);
    let (mut moved, mut problem) = (0, None);
    for _ in 0..FIRST_PASSES {
        let pass = departure.pass(vec![child.clone()]);
        (moved, problem) = (moved + pass.connections_moved, pass.problem);
        if problem.is_none() {
            break;
        }
    }
    if let (0, Some(problem)) = (moved, problem) {
        bail!("the successor took nothing: {problem}");
    }
    (child.give_listeners(&handle.proxy.listeners)).context("the successor did not start to accept")
}

/// Answers a channel on a thread of its own, or hangs up if there are too many.
fn answer(handle: &Arc<ProxyHandle>, link: Link, roster: Option<&mpsc::Sender<PodRequest>>) {
    static FAILURES: std::sync::LazyLock<Throttle> = std::sync::LazyLock::new(Throttle::default);
    let Ok(permit) = CHANNELS.try_acquire() else {
        return;
    };
    let (handle, roster) = (handle.clone(), roster.cloned());
    // If there is no thread, the link is dropped and its sender tries again.
    let _ = spawn(move || {
        match receive(&handle, link, roster.as_ref()) {
            Ok(()) | Err(Error::HungUp) => {}
            Err(_) if FAILURES.admit().is_none() => {}
            Err(error) => warn!(target: "handover", %error, "cannot take connections over"),
        }
        drop(permit);
    });
}

/// The runtime's own threads have a low priority, which would lengthen every pause.
fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let work: Box<dyn FnOnce() + Send> = Box::new(work);
    thread::Builder::new()
        .name("handover".into())
        .spawn(work)
        .map(drop)
}

async fn on_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    let (reply, result) = oneshot::channel();
    spawn(move || drop(reply.send(work())))?;
    Ok(result.await?)
}
