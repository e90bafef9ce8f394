//! Culvert or ztunnel as the one proxy of a node that has both pods.

use std::os::fd::AsFd;

use anyhow::{Context, Result, anyhow};
use culvert_istio_api::zds::{Add, Payload, WorkloadInfo};
use culvert_netns::cni::{Listener, Session};
use serde_json::json;

use super::adapter::Running;
use super::ztunnel::{self, Mesh};
use super::{HBONE_PORT, Pair, culvert};
use crate::place::{Side, Testbed};
use crate::process::TIMEOUT;

/// Starts the proxy, and gives it both pods as Istio's CNI agent would.
///
/// The process itself runs in the server's namespace, where only its own endpoints and its CA are.
pub(super) fn start(testbed: &Testbed, pair: Pair) -> Result<Running> {
    let socket = testbed.scratch().join("agent.sock");
    let agent = Listener::bind(&socket, TIMEOUT).context("cannot play the CNI agent")?;
    let mut command = testbed.proxy_command(pair.server.tool())?;
    command.arg("proxy");
    culvert::add_config(testbed, Side::Server, json!({}), &mut command)?;
    let mut mesh = Mesh::of(pair);
    mesh.policies = ztunnel::policies(testbed, pair)?;
    ztunnel::configure(testbed, Side::Server, &mesh, &mut command)?;
    ztunnel::use_ca(testbed, &mut command)?;
    command.env("PROXY_MODE", "shared");
    command.env_remove("PROXY_WORKLOAD_INFO");
    command.env("INPOD_UDS", socket);

    let ca = ztunnel::start_ca(testbed, Side::Server)?;
    let running = Running::start(testbed, Side::Server, &mut command, HBONE_PORT)?;
    let session = add_pods(testbed, &agent);
    running.process.check()?;
    Ok(Running {
        helpers: vec![ca],
        _session: Some(session.context("the node proxy did not take its pods")?),
        ..running
    })
}

fn add_pods(testbed: &Testbed, agent: &Listener) -> Result<Session> {
    let session = agent.accept()?;
    let request = |payload, namespace| {
        session.send(payload, namespace)?;
        session.ack()?.map_err(|error| anyhow!(error))
    };
    for side in [Side::Client, Side::Server] {
        let (pod, name) = (testbed.namespace(side)?, side.name());
        pod.capture()?;
        let add = Add {
            uid: name.to_owned(),
            workload_info: Some(WorkloadInfo {
                name: name.to_owned(),
                namespace: "default".to_owned(),
                service_account: name.to_owned(),
            }),
        };
        request(Payload::Add(add), Some(pod.as_fd()))?;
    }
    request(Payload::SnapshotSent(()), None)?;
    Ok(session)
}
