//! One thread of the data path.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use futures_util::future::join_all;
use tokio::sync::mpsc;
use tokio::task::{spawn_local, yield_now};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::error;

use crate::listener::{Acceptor, Command, Listeners};
use crate::state::ProxyState;
use crate::workload::{LocalWorkload, WorkloadState};

pub(crate) struct Worker {
    proxy: Arc<ProxyState>,
    drain: CancellationToken,
    index: usize,
    acceptor: Rc<Acceptor>,
    /// By the pod's serial number. Each is made when its pod first needs it.
    workloads: Rc<RefCell<HashMap<u64, Rc<WorkloadState>>>>,
}

impl Worker {
    /// It is the one at `index` of `workers`.
    pub(crate) fn new(
        proxy: Arc<ProxyState>,
        drain: CancellationToken,
        index: usize,
        workers: Vec<mpsc::Sender<Command>>,
    ) -> Self {
        Self {
            acceptor: Rc::new(Acceptor::new(index, workers, proxy.active_workers)),
            index,
            proxy,
            drain,
            workloads: Rc::default(),
        }
    }

    /// Handles `commands` until the proxy has drained, or its deadline has passed.
    pub(crate) async fn run(self, mut commands: mpsc::Receiver<Command>) {
        let serve = async {
            let drained = async || {
                self.drain.cancelled().await;
                self.finished().await;
                (self.workloads.borrow().values()).all(|it| it.tasks.is_empty())
            };
            handle_until(&mut commands, |it| self.handle(it), drained).await;
            self.finished().await;
        };
        let deadline = async {
            self.drain.cancelled().await;
            sleep(self.proxy.drain_deadline).await;
        };
        tokio::select! {
            () = serve => {}
            () = deadline => {}
        }
    }

    /// Waits until nothing is open here, and no hand-over could bring more.
    async fn finished(&self) {
        self.proxy.handovers.wait().await;
        let workloads = Vec::from_iter(self.workloads.borrow().values().cloned());
        let finished = join_all(workloads.iter().map(async |workload| {
            workload.tasks.close().await;
            workload.pool.close().await;
        }));
        finished.await;
        self.proxy.handovers.wait().await;
    }

    fn handle(&self, command: Command) {
        match command {
            Command::Listen(local, _) | Command::Take(local, _) | Command::Run(local, _)
                if local.removed.is_cancelled() => {}
            Command::Listen(..) if self.drain.is_cancelled() => {}
            Command::Listen(local, listeners) => self.listen(&self.workload(local), listeners),
            Command::Take(local, accepted) => accepted.dispatch_to(&self.workload(local)),
            Command::Run(local, job) => job(&self.workload(local)),
            Command::List(reply) => {
                let workloads = self.workloads.borrow();
                let list = |workload: &Rc<WorkloadState>| {
                    (workload.local.uid.clone(), workload.connections())
                };
                let _ = reply.send(workloads.values().map(list).collect());
            }
        }
    }

    /// Serves each listener until the proxy drains or the workload is removed.
    fn listen(&self, workload: &Rc<WorkloadState>, listeners: Listeners) {
        for (listener, kind) in listeners.tcp {
            let accept = (self.acceptor.clone()).accept(workload.clone(), listener, kind);
            spawn_listener(workload, accept);
        }
        let Some(resolver) = &self.proxy.resolver else {
            return;
        };
        for (udp, tcp) in listeners.dns {
            let stop = &workload.drain;
            let udp = culvert_dns::serve_udp(resolver.clone(), workload.clone(), udp, stop.clone());
            let tcp = culvert_dns::serve_tcp(resolver.clone(), workload.clone(), tcp, stop.clone());
            spawn_listener(workload, udp);
            spawn_listener(workload, tcp);
        }
    }

    fn workload(&self, local: Arc<LocalWorkload>) -> Rc<WorkloadState> {
        let mut workloads = self.workloads.borrow_mut();
        let workload = workloads.entry(local.serial).or_insert_with(|| {
            let workload = Rc::new(WorkloadState::new(
                self.proxy.clone(),
                local,
                self.index,
                self.drain.clone(),
            ));
            let (maintained, workloads) = (workload.clone(), self.workloads.clone());
            spawn_local(async move {
                maintained.maintain_pool().await;
                workloads.borrow_mut().remove(&maintained.local.serial);
            });
            workload
        });
        workload.clone()
    }
}

/// Handles `commands` until `drained` gives true with none waiting, and then closes them. A
/// connection that came after that could not be reached by a hand-over.
async fn handle_until<T>(
    commands: &mut mpsc::Receiver<T>,
    handle: impl Fn(T),
    drained: impl AsyncFn() -> bool,
) {
    let handle_all = async |commands: &mut mpsc::Receiver<T>| {
        while let Some(command) = commands.recv().await {
            handle(command);
        }
    };
    loop {
        let is_drained = tokio::select! {
            () = handle_all(commands) => true,
            is_drained = drained() => is_drained,
        };
        if is_drained && commands.is_empty() {
            break;
        }
        yield_now().await;
    }
    commands.close();
    handle_all(commands).await;
}

fn spawn_listener(
    workload: &WorkloadState,
    listener: impl Future<Output = io::Result<()>> + 'static,
) {
    let (listeners, drain) = (workload.proxy.listeners.clone(), workload.drain.clone());
    workload.tasks.spawn(async move {
        tokio::select! {
            biased;
            () = listeners.accepting() => {}
            () = drain.cancelled() => return,
        }
        if let Err(error) = listener.await {
            error!(target: "proxy", %error, "a listener failed");
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn commands_stay_open_until_those_that_wait_have_been_handled() {
        // More than a task may receive in one turn.
        let (sender, mut commands) = mpsc::channel(1000);
        (0..1000).for_each(|it| sender.try_send(it).unwrap());
        let closed = RefCell::new(Vec::new());
        let handle = |_: i32| closed.borrow_mut().push(sender.is_closed());
        handle_until(&mut commands, handle, async || true).await;
        assert_eq!(*closed.borrow(), [false; 1000]);
        assert!(sender.is_closed());
    }
}
