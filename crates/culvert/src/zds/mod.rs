//! ZDS: Istio's CNI agent hands over the network namespace of each pod on the node.

mod roster;
mod socket;

use std::collections::HashSet;
use std::convert::Infallible;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use culvert_control::WorkloadInfo;
use culvert_istio_api::zds::{Ack, Add, Hello, Payload, Response, VERSION};
use tokio::time::{MissedTickBehavior, interval, sleep};
use tracing::{info, warn};

pub(crate) use self::roster::{Listing, Roster};
use self::socket::{Agent, MAX_REPLY, Packet};
use crate::proxy::Network;
use crate::readiness::Readiness;

const FIRST_REDIAL: Duration = Duration::from_millis(10);
/// A dial costs nothing, and no pod can start on the node until one succeeds.
const LAST_REDIAL: Duration = Duration::from_secs(1);
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

/// Follows the agent at `path`. Pods go on being served while it is away.
pub(crate) async fn follow(
    path: &Path,
    roster: &mut Roster,
    readiness: &Readiness,
) -> Result<Infallible> {
    let home = Network::home().context("cannot open the proxy's own network namespace in /proc")?;
    let (mut pause, mut last_error) = (FIRST_REDIAL, None);
    loop {
        readiness.wait_for("the CNI agent's list of pods");
        let mut session = Session {
            roster,
            home: &home,
            named: Some(HashSet::new()),
        };
        let Err(error) = session.run(path, readiness).await;
        if session.named.is_none() {
            (pause, last_error) = (FIRST_REDIAL, None);
        }
        if last_error.replace(error.kind()) != Some(error.kind()) {
            warn!(target: "zds", path = %path.display(), %error, "no connection to the CNI agent; will try again");
        }
        readiness.wait_for("the CNI agent's list of pods");
        sleep(pause).await;
        pause = LAST_REDIAL.min(pause * 2);
    }
}

/// One connection to the agent.
struct Session<'a> {
    roster: &'a mut Roster,
    home: &'a Arc<File>,
    /// The pods that the agent has named, until it has named them all.
    named: Option<HashSet<String>>,
}

impl Session<'_> {
    async fn run(&mut self, path: &Path, readiness: &Readiness) -> io::Result<Infallible> {
        let agent = Agent::connect(path)?;
        agent.send(&Hello { version: VERSION }).await?;
        let mut retries = interval(RETRY_INTERVAL);
        retries.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                packet = agent.receive() => {
                    let mut error = self.obey(packet?).await.err().unwrap_or_default();
                    error.truncate(error.floor_char_boundary(MAX_REPLY - 16));
                    agent.send(&Response { ack: Some(Ack { error }) }).await?;
                }
                _ = retries.tick() => self.roster.retry().await,
            }
            match &self.named {
                Some(_) => {}
                None if self.roster.is_failing() => {
                    readiness.wait_for("pods, of which none can be served")
                }
                None => readiness.set_ready(),
            }
        }
    }

    async fn obey(&mut self, packet: Packet) -> Result<(), String> {
        let (request, descriptors) = packet.or_else(|problem| refuse(&problem))?;
        match (request.payload, <[OwnedFd; 1]>::try_from(descriptors)) {
            (Some(Payload::Add(add)), Ok([namespace])) => self.add(add, namespace).await,
            (Some(Payload::Add(add)), _) => {
                // If the pod is being served, it goes on so.
                if let (Some(named), true) = (&mut self.named, self.roster.contains(&add.uid)) {
                    named.insert(add.uid);
                }
                refuse("an add must carry one descriptor; the proxy may be out of descriptors")
            }
            (Some(Payload::Del(del)), _) => {
                self.roster.remove(&del.uid);
                Ok(())
            }
            (Some(Payload::Keep(keep)), _) => {
                let Some(named) = &mut self.named else {
                    return refuse("a keep came after the snapshot");
                };
                if self.roster.contains(&keep.uid) {
                    named.insert(keep.uid);
                }
                Ok(())
            }
            (Some(Payload::SnapshotSent(())), _) => {
                let Some(named) = self.named.take() else {
                    return refuse("a second snapshot came");
                };
                self.roster.retain(&named);
                info!(target: "zds", pods = named.len(), "received the node's pods");
                Ok(())
            }
            (None, _) => refuse("the request is of an unknown kind"),
        }
    }

    async fn add(&mut self, add: Add, namespace: OwnedFd) -> Result<(), String> {
        let Some(info) = add.workload_info else {
            return refuse("an add has no workload_info");
        };
        let info = WorkloadInfo {
            namespace: info.namespace,
            name: info.name,
            service_account: match info.service_account {
                account if account.is_empty() => "default".to_owned(),
                account => account,
            },
        };
        if let Some(named) = &mut self.named {
            named.insert(add.uid.clone());
        }
        let network = Network::Pod {
            inside: Arc::new(namespace),
            home: self.home.clone(),
        };
        self.roster.add(add.uid, info, network).await
    }
}

/// Exiting, as ztunnel does, would take every pod on the node along.
fn refuse<T>(problem: &str) -> Result<T, String> {
    warn!(target: "zds", error = problem, "refused a request of the CNI agent");
    Err(problem.to_owned())
}
