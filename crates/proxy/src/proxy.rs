//! Starts the workers, gives them workloads, and drains them.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use culvert_control::Receivers;
use culvert_dns::{Hosts, Resolver};
use culvert_handover::SharedListeners;
use culvert_identity::Revocations;
use culvert_mesh::View;
use tokio::runtime::{Builder, LocalOptions, RuntimeMetrics};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use crate::accounts::ProcessLimits;
use crate::config::{Config, Listener, ListenerKind};
use crate::listener::{Command, Listeners, active_workers};
use crate::metrics::{HandoverMetrics, LimitMetrics, OpenConnection, RuntimeCollector, Telemetry};
use crate::netns::NetworkNamespace;
use crate::sockets::Dialer;
use crate::state::ProxyState;
use crate::worker::Worker;
use crate::workload::{LocalWorkload, WorkloadState};

/// Accepted connections that may wait for a worker. Past that, the one that accepts keeps them.
const COMMAND_QUEUE: usize = 256;

/// The running data path.
pub struct Proxy {
    handle: Arc<ProxyHandle>,
    /// Each ends when its worker's thread does.
    workers: JoinSet<()>,
}

/// Gives the data path its workloads.
pub struct ProxyHandle {
    pub(crate) proxy: Arc<ProxyState>,
    pub(crate) workers: Vec<mpsc::Sender<Command>>,
    listeners: Vec<Listener>,
    dns_addresses: Vec<SocketAddr>,
    workload_wait: Duration,
    serial: AtomicU64,
    served: Mutex<Vec<Weak<LocalWorkload>>>,
}

/// A workload that is being served. Dropping this cuts its connections and closes its sockets.
pub struct WorkloadGuard {
    /// The name and address of each listener.
    pub listeners: Vec<(&'static str, SocketAddr)>,
    _removal: DropGuard,
}

impl Proxy {
    /// Starts the workers, which serve nobody yet.
    ///
    /// With a `resolver`, each workload gets a DNS proxy too.
    pub fn start(
        config: Config,
        telemetry: Arc<Telemetry>,
        revocations: Option<watch::Receiver<Arc<Revocations>>>,
        resolver: Option<Arc<Resolver>>,
        listeners: Arc<SharedListeners>,
    ) -> Result<Self> {
        let local_dials = config.tunnels.shortcut.then(Default::default);
        let limits = ProcessLimits::new(config.limits, config.tunnels);
        let metrics = LimitMetrics::new(
            limits.process.settings.limits.hits.clone(),
            limits.process.gauges(),
        )?;
        telemetry.registry().register(Box::new(metrics))?;
        let hosts = |servers| Hosts::new(servers, "/etc/hosts");
        let proxy = Arc::new(ProxyState {
            dialer: Dialer::new(config.sockets)?,
            local_dials,
            resolver,
            hosts: hosts(config.name_servers),
            workload_hosts: (hosts(config.workload_name_servers), config.search_list),
            revocations,
            localhost_app_tunnel: config.localhost_app_tunnel,
            logs_verdicts: config.logs_verdicts,
            stream_role: config.stream_role,
            http_metrics: culvert_http::Metrics::new(telemetry.registry())?,
            check_metrics: culvert_ext_authz::Metrics::new(telemetry.registry())?,
            handover_metrics: HandoverMetrics::new(telemetry.registry())?,
            failed_open_lines: Default::default(),
            forward_health: Default::default(),
            forwards: Vec::from_iter(config.listeners.iter().filter_map(|it| match &it.kind {
                ListenerKind::Forward(forward) => Some(forward.clone()),
                _ => None,
            })),
            telemetry,
            limits,
            active_workers: active_workers(config.workers, config.stated_cores),
            shortages: Default::default(),
            response_baggage: config.response_baggage,
            follows_xds: config.follows_xds,
            drain_deadline: config.drain_deadline,
            drain: CancellationToken::new(),
            http_drain: CancellationToken::new(),
            listeners,
            handovers: TaskTracker::new(),
        });

        let channels = (0..config.workers).map(|_| mpsc::channel(COMMAND_QUEUE));
        let (senders, receivers): (Vec<_>, Vec<_>) = channels.unzip();
        let mut proxy = Self {
            handle: Arc::new(ProxyHandle {
                proxy,
                workers: senders,
                listeners: config.listeners,
                dns_addresses: config.dns_addresses,
                workload_wait: config.workload_wait,
                serial: AtomicU64::new(0),
                served: Mutex::default(),
            }),
            workers: JoinSet::new(),
        };
        let spawn = |(index, commands)| proxy.spawn(index, commands);
        let runtimes = receivers
            .into_iter()
            .enumerate()
            .map(spawn)
            .collect::<Result<_>>()?;
        let registry = proxy.handle.proxy.telemetry.registry();
        registry.register(Box::new(RuntimeCollector::new(runtimes)?))?;
        Ok(proxy)
    }

    /// The handle through which workloads are added.
    pub fn handle(&self) -> Arc<ProxyHandle> {
        self.handle.clone()
    }

    /// Resolves if a worker stops before it is asked to. The process must not go on without it.
    pub async fn failed(&mut self) {
        self.workers.join_next().await;
    }

    /// Stops accepting, and waits until the last connection has ended, has been handed over, or is
    /// cut by the drain deadline. [`Handover::send`](crate::Handover::send) must have been called.
    pub async fn drain(mut self) {
        let proxy = &self.handle.proxy;
        proxy.listeners.stop_sharing();
        proxy.drain.cancel();
        proxy.handovers.close();
        while self.workers.join_next().await.is_some() {}
    }

    fn spawn(&mut self, index: usize, commands: mpsc::Receiver<Command>) -> Result<RuntimeMetrics> {
        let (proxy, drain) = (
            self.handle.proxy.clone(),
            self.handle.proxy.drain.child_token(),
        );
        let workers = self.handle.workers.clone();
        let (started, start) = std::sync::mpsc::sync_channel(1);
        let (alive, gone) = oneshot::channel::<()>();
        let run = move || {
            let _alive = alive;
            match Builder::new_current_thread()
                .enable_all()
                .build_local(LocalOptions::default())
            {
                // Dropping the runtime resets the connections that are left.
                Ok(runtime) => {
                    let _ = started.send(Ok(runtime.metrics()));
                    runtime.block_on(Worker::new(proxy, drain, index, workers).run(commands));
                }
                Err(error) => drop(started.send(Err(error))),
            }
        };

        let failed = || format!("cannot start worker {index}; ask for fewer workers");
        thread::Builder::new()
            .name(format!("worker-{index}"))
            .spawn(run)
            .with_context(failed)?;
        let metrics = start.recv()?.with_context(failed)?;
        self.workers.spawn(async { drop(gone.await) });
        Ok(metrics)
    }
}

impl ProxyHandle {
    /// Binds every listener in `netns`, and serves the workload that `receivers` describe.
    pub async fn serve(
        &self,
        uid: &str,
        netns: NetworkNamespace,
        receivers: Receivers,
    ) -> Result<WorkloadGuard> {
        let wanted = (&self.listeners[..], &self.dns_addresses[..]);
        self.serve_on(wanted, uid, netns, receivers).await
    }

    /// Takes only tunnels, on `address`, for a node proxy's own pod.
    pub async fn serve_own_pod(
        &self,
        address: SocketAddr,
        receivers: Receivers,
    ) -> Result<WorkloadGuard> {
        let kind = ListenerKind::Hbone;
        let wanted = (&[Listener { address, kind }][..], &[][..]);
        self.serve_on(wanted, "", NetworkNamespace::Own, receivers)
            .await
    }

    async fn serve_on(
        &self,
        (tcp, dns): (&[Listener], &[SocketAddr]),
        uid: &str,
        netns: NetworkNamespace,
        receivers: Receivers,
    ) -> Result<WorkloadGuard> {
        let ProxyState {
            dialer,
            listeners: shared,
            drain,
            ..
        } = &*self.proxy;
        ensure!(!drain.is_cancelled(), "the proxy is draining");
        let mut listeners = Listeners::bind(tcp, dns, dialer, &netns, shared)?;
        let serial = self.serial.fetch_add(1, Ordering::Relaxed);
        let accounts = self.proxy.limits.open_workload();
        let local = Arc::new(LocalWorkload::new(
            serial,
            uid,
            netns,
            receivers,
            accounts,
            self.workload_wait,
        ));
        self.served().push(Arc::downgrade(&local));
        let guard = WorkloadGuard {
            listeners: std::mem::take(&mut listeners.bound),
            _removal: local.removed.clone().drop_guard(),
        };
        let sent = self.workers[serial as usize % self.proxy.active_workers]
            .send(Command::Listen(local, listeners))
            .await;
        sent.ok().context("the proxy is draining")?;
        Ok(guard)
    }

    /// The mesh and the policy of each workload that is served, as its next connection would find them.
    pub fn views(&self) -> Vec<View> {
        self.workloads()
            .iter()
            .map(|it| it.receivers.view())
            .collect()
    }

    pub(crate) fn workloads(&self) -> Vec<Arc<LocalWorkload>> {
        self.served().iter().filter_map(Weak::upgrade).collect()
    }

    /// Runs `job` on a worker, and blocks until it sends a result. `None` if the worker has stopped
    /// or the workload has left.
    pub(crate) fn run_on<T: Send + 'static>(
        &self,
        worker: usize,
        local: &Arc<LocalWorkload>,
        job: impl FnOnce(&Rc<WorkloadState>, oneshot::Sender<T>) + Send + 'static,
    ) -> Option<T> {
        let (reply, result) = oneshot::channel();
        let command = Command::Run(local.clone(), Box::new(|workload| job(workload, reply)));
        self.workers[worker].blocking_send(command).ok()?;
        result.blocking_recv().ok()
    }

    fn served(&self) -> MutexGuard<'_, Vec<Weak<LocalWorkload>>> {
        let mut served = self.served.lock().unwrap_or_else(PoisonError::into_inner);
        served.retain(|it| it.upgrade().is_some_and(|it| !it.removed.is_cancelled()));
        served
    }

    /// Every open connection, by its pod's uid.
    pub async fn connections(&self) -> BTreeMap<Arc<str>, Vec<OpenConnection>> {
        let mut all = BTreeMap::<_, Vec<_>>::new();
        for worker in &self.workers {
            let (reply, list) = oneshot::channel();
            let _ = worker.send(Command::List(reply)).await;
            for (uid, connections) in list.await.unwrap_or_default() {
                all.entry(uid).or_default().extend(connections);
            }
        }
        all
    }
}
