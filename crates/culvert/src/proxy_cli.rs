//! `culvert proxy`: start-up, the main thread's work, and shutdown.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use culvert_control::Control;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;
use tracing::{info, warn};

use crate::admin::{self, Phase};
use crate::config::{self, Env, Flags, Plan};
use crate::proxy::Proxy;
use crate::telemetry::{Telemetry, log};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  culvert proxy --config culvert.yaml
  PROXY_MODE=dedicated PROXY_WORKLOAD_INFO=default/web/web LOCAL_XDS_PATH=mesh.yaml PACKET_MARK=1337 \\
    culvert proxy --cert-dir certs --policies policies")]
pub(crate) struct Args {
    /// Changes nothing; Istio's chart passes it
    #[arg(value_name = "ztunnel", value_parser = ["ztunnel"], hide_possible_values = true)]
    _role: Option<String>,
    #[command(flatten)]
    flags: Flags,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let env = Env::new(std::env::vars_os());
    let (log_filter, _flush) = log::init(&env)?;
    let plan = config::resolve(args.flags, &env)?;
    drop(env);
    raise_descriptor_limit();
    on_main_thread(serve(plan, log_filter))
}

/// Runs `future` on a runtime that has no threads but those it needs for a blocking call.
pub(crate) fn on_main_thread(future: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(16)
        .thread_keep_alive(Duration::from_secs(1))
        .build()
        .context("cannot start the runtime")?;
    let outcome = runtime.block_on(future);
    // A policy that is being compiled must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

async fn serve(plan: Plan, log_filter: log::Filter) -> Result<()> {
    let control = Control::load(plan.sources.clone())?;
    let mut signals = Signals::new()?;
    let mut health = control.health();
    let telemetry = Arc::new(Telemetry::new(plan.access_log, health.clone())?);
    let (phase, mut phases) = watch::channel(Phase::Starting);
    let state = admin::State {
        telemetry: telemetry.clone(),
        log_filter,
        phase: phase.clone(),
    };
    admin::start(plan.endpoints, state).await?;

    let mut proxy = Proxy::start(&plan, control.receivers(), telemetry)?;
    let mut control = tokio::spawn(control.run());

    let until_ready = async {
        // Ready before the first answer, the proxy would refuse good tokens during every rollout.
        let _ = health.wait_for(|health| health.keys_tried()).await;
        if *phase.borrow() == Phase::Starting {
            phase.send_replace(Phase::Ready);
            info!(target: "startup", version = env!("CARGO_PKG_VERSION"), workers = plan.workers, "ready");
        }
        std::future::pending().await
    };
    let outcome = tokio::select! {
        () = until_ready => Ok(()),
        () = signals.next() => Ok(()),
        _ = phases.wait_for(|phase| *phase == Phase::Draining) => Ok(()),
        () = proxy.failed() => Err(anyhow!("a worker thread stopped")),
        // Carrying on would enforce an old policy for ever.
        ended = &mut control => ended.context("stopped following the configuration"),
    };

    phase.send_replace(Phase::Draining);
    info!(target: "shutdown", deadline = ?plan.drain_deadline, "draining");
    tokio::select! {
        () = proxy.drain() => info!(target: "shutdown", "stopped"),
        () = signals.next() => warn!(target: "shutdown", "signalled again; cutting open connections"),
    }
    outcome
}

/// SIGTERM and SIGINT.
pub(crate) struct Signals(Signal, Signal);

impl Signals {
    pub(crate) fn new() -> Result<Self> {
        let listen = |kind| signal(kind).context("cannot handle signals");
        Ok(Self(
            listen(SignalKind::terminate())?,
            listen(SignalKind::interrupt())?,
        ))
    }

    pub(crate) async fn next(&mut self) {
        tokio::select! {
            _ = self.0.recv() => {}
            _ = self.1.recv() => {}
        }
    }
}

/// The usual soft limit of 1,024 would be reached at about as many connections.
fn raise_descriptor_limit() {
    let limit = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: limit.maximum,
            ..limit
        },
    ) {
        warn!(target: "startup", %error, limit = limit.current, "cannot raise the limit on open files");
    }
}
