//! The data path: listeners, worker threads, and what happens to each connection.
//!
//! Each worker is a single-threaded runtime, and a connection stays on the one that it was given
//! to. The first worker also accepts, and [places](placement) each connection.

mod accept;
mod admissions;
mod inbound;
mod metered;
mod outbound;
mod placement;
mod sockets;
mod tunnels;
mod worker;

use std::rc::Rc;
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result};
use culvert_control::Receivers;
use culvert_hbone::Settings;
use tokio::runtime::{Builder, LocalOptions};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use self::accept::{Acceptor, HandOver};
use self::sockets::Dialler;
use self::worker::{Shared, Worker};
use crate::config::{self, Plan};
use crate::inspect;
use crate::telemetry::{self, Telemetry};

/// Accepted connections that may wait for a worker. Past that, the first worker keeps them.
const HAND_OVER_QUEUE: usize = 256;

/// The running data path.
pub(crate) struct Proxy {
    drain: CancellationToken,
    /// Each ends when its worker's thread does.
    workers: JoinSet<()>,
}

impl Proxy {
    /// Binds every listener, and then starts the workers.
    pub(crate) fn start(
        plan: &Plan,
        receivers: Receivers,
        telemetry: Arc<Telemetry>,
    ) -> Result<Self> {
        let dialler = Dialler::new(plan.sockets)?;
        let mut listeners = Vec::new();
        for listener in &plan.listeners {
            let (name, address) = (listener.role.name(), listener.address);
            let (socket, bound) = sockets::listen(listener, &plan.sockets)
                .map_err(|error| config::cannot_listen(name, address, &error))?;
            telemetry::listening(name, bound);
            listeners.push((socket, Arc::new(listener.role.clone())));
        }

        let shared = Arc::new(Shared {
            receivers,
            inspection: inspect::Metrics::new(&telemetry)?,
            telemetry,
            settings: Arc::new(tunnel_settings(&plan.tunnels)),
            dialler,
            admissions: Default::default(),
            shortages: Default::default(),
            response_baggage: plan.response_baggage,
            drain_deadline: plan.drain_deadline,
        });
        let mut proxy = Self {
            drain: CancellationToken::new(),
            workers: JoinSet::new(),
        };

        let mut others = Vec::new();
        for index in 1..plan.workers {
            let (sender, mut connections) = mpsc::channel::<HandOver>(HAND_OVER_QUEUE);
            others.push(sender);
            proxy.spawn(index, &shared, async move |worker| {
                while let Some(connection) = connections.recv().await {
                    connection.give_to(&worker);
                }
            })?;
        }
        proxy.spawn(0, &shared, async move |worker| {
            Acceptor::new(worker, others).run(listeners).await
        })?;
        Ok(proxy)
    }

    /// Resolves if a worker stops before it is asked to. The process must not go on without it.
    pub(crate) async fn failed(&mut self) {
        self.workers.join_next().await;
    }

    /// Stops accepting, and waits until the last connection ends or is cut by the drain deadline.
    pub(crate) async fn drain(mut self) {
        self.drain.cancel();
        while self.workers.join_next().await.is_some() {}
    }

    /// Starts a worker, which takes connections from `feed` until that returns.
    fn spawn(
        &mut self,
        index: usize,
        shared: &Arc<Shared>,
        feed: impl AsyncFnOnce(Rc<Worker>) + Send + 'static,
    ) -> Result<()> {
        let (shared, drain) = (shared.clone(), self.drain.child_token());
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
                    let _ = started.send(Ok(()));
                    runtime.block_on(Worker::run(shared, drain, feed));
                }
                Err(error) => drop(started.send(Err(error))),
            }
        };

        let failed = || format!("cannot start worker {index}; ask for fewer workers");
        thread::Builder::new()
            .name(format!("worker-{index}"))
            .spawn(run)
            .with_context(failed)?;
        start.recv()?.with_context(failed)?;
        self.workers.spawn(async { drop(gone.await) });
        Ok(())
    }
}

fn tunnel_settings(overrides: &config::Tunnels) -> Settings {
    let default = Settings::default();
    Settings {
        record_layer: match overrides.record_layer {
            config::RecordLayer::Culvert => culvert_hbone::RecordLayer::Native,
            config::RecordLayer::Rustls => culvert_hbone::RecordLayer::Rustls,
        },
        stream_window: overrides.stream_window.unwrap_or(default.stream_window),
        connection_window: overrides
            .connection_window
            .unwrap_or(default.connection_window),
        max_frame_size: overrides.max_frame_size.unwrap_or(default.max_frame_size),
        max_outbound_streams: overrides
            .max_outbound_streams
            .unwrap_or(default.max_outbound_streams),
        idle_timeout: overrides.idle_timeout.unwrap_or(default.idle_timeout),
        ..default
    }
}
