//! Culvert: in ztunnel's place where there are pods, and with explicit forwards elsewhere.

use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use super::adapter::{Route, Running};
use super::ztunnel::{self, Mesh};
use super::{Pair, PolicyFiles, Proxy, WORKERS, cert_dir, istio, spiffe_id};
use crate::http::Connection;
use crate::place::{Side, Testbed};

const METRICS_PORT: u16 = 15020;

pub(super) fn start(
    testbed: &Testbed,
    side: Side,
    proxy: Proxy,
    pair: Pair,
    route: &Route,
) -> Result<Running> {
    let certs = match pair.policy_files.filter(|_| side == Side::Client) {
        Some(PolicyFiles { principal, .. }) => {
            let folder = principal.replace('/', "+");
            (testbed.bench).cert_dir(&folder, &format!("spiffe://{principal}"))?
        }
        None => cert_dir(testbed, side)?,
    };
    let mut command = with_certs(testbed, proxy, &certs)?;
    if let Some(mib) = pair.max_buffered_mib {
        command.env("CULVERT_MAX_BUFFERED_BYTES", format!("{mib}Mi"));
    }
    if side == Side::Server {
        command.envs(
            pair.http_metrics
                .then_some(("CULVERT_HTTP_METRICS", "true")),
        );
        let policies = match pair.policy_files {
            Some(files) => files.join()?,
            None => istio::resources(testbed.policy_context(), pair)?,
        };
        command.arg("--policies");
        command.arg(testbed.configure("policies.yaml", &policies)?);
    }
    let port = if testbed.pod(side).is_some() {
        add_config(testbed, side, json!({}), &mut command)?;
        ztunnel::capture(testbed, side, &Mesh::of(pair), &mut command)?
    } else {
        add_config(
            testbed,
            side,
            forwarding(testbed, side, route, pair)?,
            &mut command,
        )?;
        match side {
            Side::Client => route.entry.port(),
            _ => route.tunnel.port(),
        }
    };
    Running::start(testbed, side, &mut command, port)
}

pub(super) fn command(testbed: &Testbed, side: Side, proxy: Proxy) -> Result<Command> {
    with_certs(testbed, proxy, &cert_dir(testbed, side)?)
}

fn with_certs(testbed: &Testbed, proxy: Proxy, certs: &Path) -> Result<Command> {
    let mut command = testbed.proxy_command(proxy.tool())?;
    command.args(["proxy", "--cert-dir"]).arg(certs);
    Ok(command)
}

/// Gives `command` a file with the `generated` keys and the study's own, if there are any.
pub(super) fn add_config(
    testbed: &Testbed,
    side: Side,
    generated: Value,
    command: &mut Command,
) -> Result<()> {
    let parts = [&generated].into_iter().chain(&testbed.overrides.config);
    let mut config = Map::from_iter(parts.filter_map(Value::as_object).flat_map(Map::clone));
    if !config.is_empty() {
        config.insert("version".to_owned(), 1.into());
        let text = format!("{:#}\n", Value::Object(config));
        let file = testbed.configure(&format!("{}-config.yaml", side.name()), &text)?;
        command.arg("--config").arg(file);
    }
    Ok(())
}

/// Whether the proxy in the server's pod has Istio's count of requests.
pub(super) fn has_counted_requests(testbed: &Testbed) -> Result<bool> {
    let scrape = || {
        let connection = Connection::new(TcpStream::connect((Ipv4Addr::LOCALHOST, METRICS_PORT))?)?;
        (&connection).write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
        io::read_to_string(&connection)
    };
    let metrics = testbed.namespace(Side::Server)?.enter(scrape);
    let metrics = metrics.context("cannot read the proxy's metrics")?;
    Ok(metrics.contains("\nistio_requests_total{"))
}

fn forwarding(testbed: &Testbed, side: Side, route: &Route, pair: Pair) -> Result<Value> {
    let port = (pair.policy_files).map_or(route.application.port(), |it| it.port);
    let mut config = json!({
        "accessLog": pair.access_log,
        "metrics": testbed.address(side, METRICS_PORT)?,
    });
    // The file would override the study's variable.
    if !pair.overrides.env.contains_key("ZTUNNEL_WORKER_THREADS") {
        config["workers"] = WORKERS.into();
    }
    if side == Side::Client {
        config["forwards"] = json!([{
            "listen": route.entry,
            "to": SocketAddr::new(route.application.ip(), port),
            "hbone": testbed.path_to(route.tunnel)?,
            "identity": spiffe_id(Side::Server),
        }]);
        return Ok(config);
    }
    let ports = json!([{"port": port, "to": route.application}]);
    config["inbound"] = json!({"listen": route.tunnel, "ports": ports});
    if let Some(files) = pair.policy_files {
        config["workload"] = json!({"namespace": files.namespace, "labels": files.labels});
    }
    Ok(config)
}
