//! Starting and configuring a variant's pods.

use std::fs;

use anyhow::{Context, Result};
use serde_json::Value;

use super::agent::Setup;
use super::api::{items, text, yaml};
use super::deployment::{Deployment, ProxyContainer};
use super::kubectl::Kubectl;
use super::manifests::{Manifests, SETUP};
use super::namespaces::Namespaces;
use super::pods::{self, Pod};
use super::usage::Container;
use super::{discovery, proof, sidecar};
use crate::bench::Bench;
use crate::place::Side;
use crate::plane::tunnel_end::End;
use crate::plane::{Pair, Plane, Proxy, tunnel};
use crate::process::TIMEOUT;

impl Deployment {
    /// `name` is that of its folder under `config/`.
    pub(super) fn start(
        bench: &Bench,
        namespaces: &Namespaces,
        mtu: u32,
        manifests: Manifests,
        name: &str,
    ) -> Result<Self> {
        let variant = manifests.variant;
        let keep = |file: &str, text: &str| -> Result<()> {
            Ok(fs::write(bench.output.config_dir(name)?.join(file), text)?)
        };
        let namespace = namespaces.open(manifests.mesh_labels(), |namespace| {
            let objects = manifests.objects(namespace);
            keep("manifests.yaml", &yaml(&objects)?)?;
            Ok(objects)
        })?;
        let count = variant.clients as usize + 1 + usize::from(manifests.is_tapped_at_node());
        let mut all = namespaces.wait(&namespace, count, |pod| {
            pods::is_running(pod) || pods::is_in(pod, SETUP) && pod["status"]["podIP"].is_string()
        })?;
        let (clients, server) = (Pod::all(&all, "client")?, Pod::named(&all, "server")?);
        if !all.iter().all(pods::is_running) {
            configure(
                bench,
                &namespaces.kubectl,
                mtu,
                manifests,
                &clients,
                &server,
                keep,
            )?;
            all = namespaces.wait(&namespace, count, pods::is_running)?;
        }
        let policies = manifests.policies(&bench.issuer, &namespace, clients[0].ip)?;

        let mut entry = server.ip;
        if manifests.has_service() {
            let services = namespaces
                .kubectl
                .list(&["services", "--namespace", &namespace])?;
            let address = services
                .first()
                .and_then(|it| text(&it["spec"]["clusterIP"]).parse().ok());
            entry = address.context("the Service has no IPv4 address")?;
        }
        let node_proxies = match manifests.installed() {
            Some(Pair {
                server: Proxy::Ztunnel,
                ..
            }) => {
                let nodes = &manifests.cluster_info.nodes[..=usize::from(variant.across_nodes)];
                discovery::node_proxies(&namespaces.kubectl, nodes)?
                    .context("a node proxy has gone")?
            }
            _ => Vec::new(),
        };
        let deployment = Self {
            tap: match manifests.is_tapped_at_node() {
                true => (
                    Pod::named(&all, "tap")?,
                    manifests.node(Side::Server).address.clone(),
                ),
                false => (clients[0].clone(), server.ip.to_string()),
            },
            authorization: variant.plane.authorization(&bench.issuer)?,
            proxies: proxies(manifests, &all, &node_proxies)?,
            namespace,
            clients,
            server,
            entry,
        };
        if !policies.is_empty() {
            // A mesh refuses pods that it does not know yet, which must not pass for the policy's doing.
            proof::wait_until_admitted(&namespaces.kubectl, manifests, &deployment)?;
            keep("policies.yaml", &yaml(&policies)?)?;
            namespaces.kubectl.create(&policies)?;
        }
        Ok(deployment)
    }
}

/// Hands each waiting pod its files, or its end of the tunnel.
fn configure(
    bench: &Bench,
    kubectl: &Kubectl,
    mtu: u32,
    manifests: Manifests,
    clients: &[Pod],
    server: &Pod,
    keep: impl Fn(&str, &str) -> Result<()>,
) -> Result<()> {
    let addresses = Vec::from_iter(clients.iter().map(|pod| pod.ip));
    let [near, far] = [addresses[0], server.ip].map(End::new);
    for (side, pods, own, peer) in [
        (Side::Server, std::slice::from_ref(server), &far, &near),
        (Side::Client, clients, &near, &far),
    ] {
        let mut setup = Setup::default();
        if let Some(kind) = manifests.tunnel() {
            setup.steps = kind.steps(own, peer, mtu)?;
            keep(
                &format!("{}-tunnel.txt", side.name()),
                &tunnel::describe(&setup.steps, own, peer),
            )?;
        } else if let Some(pair) = manifests.sidecar(side) {
            setup.files = sidecar::configuration(bench, side, pair, &addresses, server.ip)?;
            for (file, text) in &setup.files {
                keep(&format!("{}-{file}", side.name()), text)?;
            }
            setup.files.extend(sidecar::certificates(bench, side)?);
        } else {
            continue;
        }
        let line = serde_json::to_string(&setup)? + "\n";
        for Pod {
            namespace, name, ..
        } in pods
        {
            let attach = [
                "attach",
                "--stdin",
                "--quiet",
                "--namespace",
                namespace,
                name,
                "--container",
                SETUP,
            ];
            kubectl.feed(&attach, &line, TIMEOUT)?;
        }
    }
    Ok(())
}

/// The containers that carry the variant's traffic. Fails if a pod is not in the variant's mesh.
pub(super) fn proxies(
    manifests: Manifests,
    pods: &[Value],
    node_proxies: &[Value],
) -> Result<Vec<ProxyContainer>> {
    let Plane::Proxies(pair) = manifests.variant.plane else {
        return Ok(Vec::new());
    };
    let name = match pair.server {
        Proxy::Ztunnel | Proxy::IstioSidecar => "istio-proxy",
        Proxy::Linkerd => "linkerd-proxy",
        _ => sidecar::PROXY,
    };
    let find = |pod: &Value, side| {
        // A native sidecar is an init container.
        let mut all =
            items(&pod["spec"]["containers"]).chain(items(&pod["spec"]["initContainers"]));
        let pod_name = text(&pod["metadata"]["name"]);
        let found = all.find(|it| it["name"] == name);
        let found = found.with_context(|| {
            format!("the pod {pod_name} has no container {name}, so it is not in the mesh")
        })?;
        Ok(ProxyContainer {
            container: Container {
                node: text(&pod["spec"]["nodeName"]).to_owned(),
                namespace: text(&pod["metadata"]["namespace"]).to_owned(),
                pod: pod_name.to_owned(),
                name,
            },
            side,
            image: text(&found["image"]).to_owned(),
        })
    };
    let side = |pod: &Value| match pod["metadata"]["labels"]["app"] == "server" {
        true => Side::Server,
        false => Side::Client,
    };
    match node_proxies {
        [only] => Ok(vec![find(only, None)?]),
        [near, far] => Ok(vec![
            find(near, Some(Side::Client))?,
            find(far, Some(Side::Server))?,
        ]),
        _ => (pods.iter())
            .filter(|pod| side(pod) == Side::Server || pair.client.is_some())
            .map(|pod| find(pod, Some(side(pod))))
            .collect(),
    }
}
