//! Culvert and Envoy as sidecars, with the configuration that they have on one machine.

use std::collections::BTreeMap;
use std::fs;
use std::net::Ipv4Addr;
use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use super::StudyFlags;
use super::flags::Flags;
use super::pods::{self, SETUP_DIR, User};
use crate::bench::Bench;
use crate::place::Side;
use crate::plane::ztunnel::Mesh;
use crate::plane::{Pair, PolicyContext, Proxy, envoy, istio, spiffe_id};

pub(super) const PROXY: &str = "proxy";

/// Envoy listens on the same two ports as Culvert, so the same rules serve both.
pub(super) fn capture(flags: &Flags) -> Value {
    let command = [
        "culvert",
        "capture",
        "install",
        "--proxy-uid=1337",
        "--ipv4-only",
    ];
    let user = User::Root(&["NET_ADMIN", "NET_RAW"]);
    pods::container("capture", &flags.image("culvert-capture"), &command, user)
}

pub(super) fn container(flags: &StudyFlags, side: Side, pair: Pair) -> Value {
    if pair.server != Proxy::Culvert {
        let mut command = vec![
            "envoy".to_owned(),
            format!("--config-path {SETUP_DIR}/envoy.json"),
        ];
        command.extend(envoy::flags());
        let image = flags.envoy_image.as_deref().unwrap_or_default();
        return pods::container(
            PROXY,
            image,
            &Vec::from_iter(command.join(" ").split(' ')),
            User::Proxy,
        );
    }
    let mut command = vec![
        "culvert".to_owned(),
        "proxy".to_owned(),
        format!("--cert-dir={SETUP_DIR}"),
    ];
    if side == Side::Server {
        command.push(format!("--policies={SETUP_DIR}/policies.yaml"));
    }
    let mut container =
        pods::container(PROXY, &flags.common.image("culvert"), &command, User::Proxy);
    let environment = Mesh::of(pair).environment(side, &Path::new(SETUP_DIR).join("mesh.yaml"));
    container["env"] = environment
        .map(|(name, value)| json!({"name": name, "value": value}))
        .into();
    container
}

/// The sidecar's configuration files, by name.
pub(super) fn configuration(
    bench: &Bench,
    side: Side,
    pair: Pair,
    clients: &[Ipv4Addr],
    server: Ipv4Addr,
) -> Result<BTreeMap<String, String>> {
    let policy_context = PolicyContext::local(bench, clients[0]);
    if pair.server != Proxy::Culvert {
        let config = envoy::sidecar(
            policy_context,
            Path::new(SETUP_DIR),
            side,
            pair.server,
            pair,
        )?;
        return Ok([("envoy.json".to_owned(), format!("{config:#}\n"))].into());
    }
    let mesh = Mesh::of(pair).local_yaml(|side| match side {
        Side::Client => clients.to_vec(),
        _ => vec![server],
    });
    let mut files = BTreeMap::from([("mesh.yaml".to_owned(), mesh)]);
    if side == Side::Server {
        files.insert(
            "policies.yaml".to_owned(),
            istio::resources(policy_context, pair)?,
        );
    }
    Ok(files)
}

pub(super) fn certificates(bench: &Bench, side: Side) -> Result<BTreeMap<String, String>> {
    let dir = bench.cert_dir(side.name(), &spiffe_id(side))?;
    let read = |name: &str| Ok((name.to_owned(), fs::read_to_string(dir.join(name))?));
    ["cert-chain.pem", "key.pem", "root-cert.pem"]
        .into_iter()
        .map(read)
        .collect()
}
