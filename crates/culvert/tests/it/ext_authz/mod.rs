//! CUSTOM policies ask their provider. What the provider is shown, and what becomes of its reply, was
//! compared with Envoy under Istio's configuration.

mod grpc;
mod http;

use std::net::{Ipv4Addr, SocketAddr};

use crate::harness::authorization;
use crate::harness::pair::{Pair, Server};

fn custom(provider: &str, path: &str) -> String {
    let rule = format!("{{to: [operation: {{paths: ['{path}*']}}]}}");
    let spec = format!("{{action: CUSTOM, provider: {{name: {provider}}}, rules: [{rule}]}}");
    authorization("external", &spec)
}

/// An entry of `extensionProviders`. `kind` is `Http` or `Grpc`.
fn entry(name: &str, kind: &str, address: SocketAddr, more: &str) -> String {
    let (ip, port) = (address.ip(), address.port());
    format!("{{name: {name}, envoyExtAuthz{kind}: {{service: '{ip}', port: {port}, {more}}}}}")
}

fn start(policies: &str, entries: &str) -> Pair {
    let settings = format!("extensionProviders: [{entries}]");
    Pair::around(Server::start_with(
        Ipv4Addr::LOCALHOST.into(),
        policies,
        &settings,
    ))
}

#[track_caller]
fn expect_checks(pair: &Pair, result: &str, count: u32) {
    let labels = [r#"provider="gate""#, &format!(r#"result="{result}""#)];
    (pair.server.proxy).wait_for_metric("culvert_ext_authz_checks_total", &labels, count.into());
}
