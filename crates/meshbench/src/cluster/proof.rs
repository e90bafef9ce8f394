//! The proofs of one machine, carried out by the agents in a variant's pods.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use super::agent::{Probe, Wire};
use super::api::words;
use super::deployment::{Deployment, proxy_port};
use super::error::ClusterError;
use super::kubectl::Kubectl;
use super::linkerd::Callers;
use super::manifests::Manifests;
use super::pods::HTTP_PORT;
use crate::place::Side;
use crate::plane::{Plane, Proxy};
use crate::process::{TIMEOUT, pause};
use crate::proof::{self, SMALL};

/// How long an installed mesh may take to learn of new pods and policies.
const PROPAGATION: Duration = Duration::from_secs(30);

/// Shows that the deployment carries a request, and encrypts it if it should. Says what was seen.
pub(super) fn carries(
    kubectl: &Kubectl,
    manifests: Manifests,
    deployment: &Deployment,
) -> Result<Vec<String>> {
    let plane = manifests.variant.plane;
    let mut seen = retry_until_settled(manifests, || {
        let (pod, toward) = &deployment.tap;
        let mut tap = pod.agent(kubectl, &["tap", toward])?;
        let device = tap.line(0)?;
        if let Probe::Refused(how) = probe(kubectl, plane, deployment)? {
            bail!("a request that should pass was refused ({how})");
        }
        tap.close_input();
        let printed = tap.finish(TIMEOUT)?;
        let Wire {
            bytes,
            readable,
            has_tunnel,
        } = serde_json::from_str(&printed[device.len()..])?;
        let owner = if manifests.is_tapped_at_node() {
            "node"
        } else {
            "pod"
        };
        let is_ambient = (manifests.installed()).is_some_and(|it| it.server == Proxy::Ztunnel);
        let shares_a_proxy = is_ambient && !manifests.variant.across_nodes;
        // That the tap saw no payload proves something only if it saw the tunnel.
        let expected = proof::Wire::of(plane.encrypts(), shares_a_proxy && has_tunnel);
        let wire = proof::check_encryption(bytes, readable, expected)?;
        Ok(vec![
            proof::carried(SMALL),
            format!("{wire} (the {owner}'s {device})"),
        ])
    })?;
    if (manifests.installed()).is_some_and(|it| it.server == Proxy::Linkerd) {
        let callers: Callers = deployment.server.ask(kubectl, &["linkerd-callers"])?;
        seen.push(callers.check(&deployment.namespace)?);
    }
    let images = BTreeSet::from_iter(deployment.proxies.iter().map(|proxy| proxy.image.as_str()));
    if !images.is_empty() {
        seen[0] += &format!(", through {}", Vec::from_iter(images).join(" and "));
    }
    Ok(seen)
}

/// Waits until the deployment carries a request.
pub(super) fn wait_until_admitted(
    kubectl: &Kubectl,
    manifests: Manifests,
    deployment: &Deployment,
) -> Result<()> {
    retry_until_settled(manifests, || {
        match probe(kubectl, manifests.variant.plane, deployment)? {
            Probe::Carried => Ok(()),
            Probe::Refused(how) => bail!("a request was refused before there was a policy ({how})"),
        }
    })
}

/// Shows that a deployment that should refuse the client does, in the `case` named.
pub(super) fn refuses(
    kubectl: &Kubectl,
    manifests: Manifests,
    deployment: &Deployment,
    case: &str,
) -> Result<String> {
    retry_until_settled(manifests, || {
        match probe(kubectl, manifests.variant.plane, deployment)? {
            Probe::Carried => bail!("{case} reached the application"),
            Probe::Refused(how)
                if manifests.installed().is_some() && how.starts_with("HTTP/1.1 5") =>
            {
                bail!("the mesh failed a request that it should have refused ({how})")
            }
            Probe::Refused(how) => Ok(format!("refused {case} ({how})")),
        }
    })
}

/// Sends one request, and checks the client's account of it against the server's.
fn probe(kubectl: &Kubectl, plane: Plane, deployment: &Deployment) -> Result<Probe> {
    let port = |side| proxy_port(plane, side).map(|port| format!("--after={port}"));
    let count = || {
        let arguments = ["count".to_owned()].into_iter().chain(port(Side::Server));
        deployment
            .server
            .ask::<u64>(kubectl, &words(&Vec::from_iter(arguments)))
    };
    let before = count()?;
    let mut arguments = vec![
        "probe".to_owned(),
        format!("{}:{HTTP_PORT}", deployment.entry),
    ];
    arguments.extend(port(Side::Client));
    arguments.extend(
        deployment
            .authorization
            .iter()
            .map(|value| format!("--authorization={value}")),
    );
    let outcome = deployment.clients[0].ask(kubectl, &words(&arguments))?;
    let arrived = count()? > before;
    match outcome {
        Probe::Carried => ensure!(arrived, "something other than the application answered"),
        Probe::Refused(_) => ensure!(!arrived, "the request arrived, but not its response"),
    }
    Ok(outcome)
}

fn retry_until_settled<T>(manifests: Manifests, attempt: impl Fn() -> Result<T>) -> Result<T> {
    let started = Instant::now();
    loop {
        match attempt() {
            Err(error)
                if manifests.installed().is_some()
                    && !error.is::<ClusterError>()
                    && started.elapsed() < PROPAGATION =>
            {
                pause(Duration::from_secs(1))?;
            }
            outcome => return outcome,
        }
    }
}
