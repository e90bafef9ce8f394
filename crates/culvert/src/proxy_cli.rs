//! `culvert proxy`: start-up, the main thread's work, and shutdown.

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use culvert_control::{Control, Health, KubeHealth, MeshSource, Receivers};
use culvert_dns::Resolver;
use culvert_handover::{PARENT_VARIABLE, Parent, SharedListeners};
use culvert_proxy::metrics::Telemetry;
use culvert_proxy::{Handover, NetworkNamespace, Proxy};
use tokio::signal::unix::{Signal, SignalKind};
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::timeout;
use tracing::{info, warn};

use crate::config::{self, Env, Flags, Plan};
use crate::process::{MainThread, Signals, grow_descriptor_table, raise_descriptor_limit};
use crate::readiness::{KUBE_WATCH, Readiness};
use crate::zds::{self, PodTable};
use crate::{admin, dump, heap, log, metrics, own_pod, upgrade};

/// How long the watch on the Kubernetes API has to sync, before pods that have no other proxy are
/// served outbound only.
const KUBE_WAIT: Duration = Duration::from_secs(2);

/// How long a waypoint stays unready for a namespace that it cannot read, before it serves the others.
const NAMESPACE_WAIT: Duration = Duration::from_secs(10);

/// How long callers may go on choosing a waypoint whose pod is being deleted.
const LEAVING_TIME: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  culvert proxy --config culvert.yaml
  PROXY_MODE=dedicated PROXY_WORKLOAD_INFO=default/web/web LOCAL_XDS_PATH=mesh.yaml PACKET_MARK=1337 \\
    culvert proxy --cert-dir certs --policies policies")]
pub(crate) struct Args {
    #[command(flatten)]
    flags: Flags,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let main_thread = MainThread::new()?;
    let hangups = main_thread.catch(SignalKind::hangup())?;
    let upgrades = main_thread.catch(SignalKind::user_defined2())?;
    let mut env = Env::new(std::env::vars_os());
    args.flags.waypoint.set_log_defaults(&mut env);
    let (log_filter, _flush) = log::init(&env)?;
    let plan = config::resolve(args.flags, &mut env)?;
    plan.tls.install();
    for (given, meant) in env.misspelt() {
        warn!(target: "startup", "{given} is not a setting, and is ignored; did you mean {meant}?");
    }
    let has_parent = env.text(PARENT_VARIABLE)?.is_some();
    drop(env);
    if plan.lets_in_any_identity() {
        warn!(target: "policy", "there are no policies, so every caller in the trust domain is let in; give --policies to choose");
    }
    raise_descriptor_limit();
    if plan.agent.is_some() {
        // A hand-over brings a whole node's at once. A child has its parent's table already.
        grow_descriptor_table();
    }
    let (parent, listeners) = match has_parent {
        true => (Parent::inherit().map(|(parent, listeners)| (Some(parent), listeners)))
            .with_context(|| {
                format!("{PARENT_VARIABLE} is set, but no proxy has started this one")
            })?,
        false => (
            None,
            SharedListeners::new(plan.hands_over && plan.agent.is_none()),
        ),
    };
    main_thread.run(serve(
        plan,
        log_filter,
        [hangups, upgrades],
        parent,
        listeners.into(),
    ))
}

async fn serve(
    plan: Plan,
    log_filter: log::Filter,
    [hangups, upgrades]: [Signal; 2],
    parent: Option<Parent>,
    listeners: Arc<SharedListeners>,
) -> Result<()> {
    let control = Control::load(plan.sources.clone())?;
    let mut signals = Signals::new()?;
    let (status, statuses) = (control.status(), watch::Sender::default());
    let sources = metrics::Sources {
        status: status.clone(),
        pods: plan.agent.as_ref().map(|_| statuses.subscribe()),
        resolver: resolver(&plan)?,
    };
    let resolver = sources.resolver.clone();
    let telemetry = Arc::new(Telemetry::new(plan.reporting)?);
    telemetry.registry().register(sources.into_collector()?)?;
    let mut proxy = Proxy::start(
        plan.proxy_config(),
        telemetry.clone(),
        control.revocations(),
        resolver,
        listeners.clone(),
    )?;
    let readiness = Readiness::new(plan.workers, status.health.clone());
    let state = admin::State {
        telemetry: telemetry.clone(),
        log_filter,
        readiness: readiness.clone(),
        dump: dump::Sources {
            status: status.clone(),
            single: control.receivers(),
            statuses: statuses.subscribe(),
            proxy: proxy.handle(),
            config: dump::config(&plan).into(),
        },
    };
    admin::start(plan.endpoints, state, &listeners).await?;

    // Workloads are served for as long as these two last, which is through the drain.
    let (roster, offered) = mpsc::channel(1);
    let mut pod_table = PodTable::new(
        proxy.handle(),
        control.workload_manager(),
        statuses,
        offered,
    );
    let mut single = None;
    if let Some(receivers) = control.receivers() {
        let served = single.insert(
            proxy
                .handle()
                .serve("", NetworkNamespace::Own, receivers)
                .await?,
        );
        for &(name, address) in &served.listeners {
            log::listening(name, address);
        }
    }
    let mut handover = Handover::new(proxy.handle());
    if let (Some(agent), true) = (&plan.agent, plan.hands_over) {
        let folder = agent.with_file_name("culvert");
        if let Err(error) = handover.join(&folder, roster) {
            warn!(target: "handover", folder = %folder.display(), %error, "cannot meet the node's other proxies, so an upgrade will cut connections");
        }
    }
    let (registry, workloads) = (status.registry.clone(), control.workload_manager());
    let own_pod = own_pod::serve(plan.own_pod.as_ref(), registry, workloads, proxy.handle());
    tokio::spawn(reload_on(hangups, control.reload_requests()));
    let receivers = control.receivers();
    let mut control = tokio::spawn(control.run());
    tokio::spawn(heap::release_free_memory());

    let outcome = tokio::select! {
        Err(error) = start_up(&plan, (status.health, receivers), &mut pod_table, &readiness) => Err(error),
        () = telemetry.expire_series(status.registry, plan.series_expiry) => Ok(()),
        never = own_pod => match never {},
        () = signals.next() => {
            if plan.sources.waypoint.is_some() && matches!(plan.sources.mesh, MeshSource::Xds(_)) {
                info!(target: "shutdown", time = ?LEAVING_TIME, "serving on until callers have learnt that this pod is leaving");
                drop(timeout(LEAVING_TIME, signals.next()).await);
            }
            Ok(())
        }
        () = readiness.draining() => Ok(()),
        ended = upgrade::follow(&plan, parent, &mut handover, upgrades, &readiness) => ended,
        () = proxy.failed() => Err(anyhow!("a worker thread stopped")),
        // Carrying on would enforce an old policy for ever.
        ended = &mut control => ended.context("stopped following the configuration"),
    };

    // A probe that is still answered here speaks for the successor too.
    if !listeners.is_given_away() {
        readiness.start_drain();
    }
    handover.send();
    info!(target: "shutdown", deadline = ?plan.drain_deadline, "draining");
    tokio::select! {
        () = proxy.drain() => info!(target: "shutdown", "stopped"),
        () = signals.next() => warn!(target: "shutdown", "signalled again; cutting open connections"),
    }
    outcome
}

async fn reload_on(mut hangups: Signal, requests: Arc<Notify>) {
    while hangups.recv().await.is_some() {
        info!(target: "reload", "SIGHUP; reading the certificates and policies again");
        requests.notify_one();
    }
}

/// Waits for what the proxy needs before it is ready, and then follows the CNI agent if there is one.
async fn start_up(
    plan: &Plan,
    (mut health, receivers): (watch::Receiver<Health>, Option<Receivers>),
    pod_table: &mut PodTable,
    readiness: &Readiness,
) -> Result<Infallible> {
    readiness.wait_for("the mesh, from istiod");
    drop(health.wait_for(|health| health.is_synced).await);
    // Ready before the first answer, the proxy would refuse good tokens during every rollout.
    readiness.wait_for("JWT keys");
    drop(health.wait_for(Health::keys_tried).await);
    readiness.wait_for(KUBE_WATCH);
    let synced = health.wait_for(|health| health.kube != Some(KubeHealth::Unsynced));
    drop(timeout(KUBE_WAIT, synced).await);
    // A rollout must not replace a working waypoint with one that can serve nobody.
    if let Some(mut own) = receivers.filter(|_| plan.sources.waypoint.is_some()) {
        readiness.wait_for("its workload, its policies and its certificate");
        drop(own.snapshot.wait_for(|it| it.awaited().is_none()).await);
        drop(own.credentials.wait_for(Option::is_some).await);
        readiness.wait_for("the namespaces of its services");
        let read = health.wait_for(|it| it.awaited_namespaces == 0 && it.keys_tried());
        drop(timeout(NAMESPACE_WAIT, read).await);
    }

    match &plan.agent {
        Some(path) => Box::pin(zds::follow(path, pod_table, readiness, health)).await,
        None => {
            readiness.set_ready();
            std::future::pending().await
        }
    }
}

fn resolver(plan: &Plan) -> Result<Option<Arc<Resolver>>> {
    let Some(dns) = &plan.dns else {
        return Ok(None);
    };
    let resolver = Resolver::new(&dns.domain, Path::new(config::RESOLV_CONF))
        .context("the DNS proxy cannot start; ISTIO_META_DNS_CAPTURE=false turns it off")?
        .preferring(dns.preferred_namespace.clone());
    Ok(Some(Arc::new(if dns.has_ipv6 {
        resolver
    } else {
        resolver.without_ipv6()
    })))
}
