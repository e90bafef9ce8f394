//! What each variant is, whatever its study calls it.

use std::collections::BTreeMap;

use super::tables::{Cell, Table};
use crate::plane::{Action, EgressMode, Overrides, Pair, Plane, Proxy, Tunnel, Variant};
use crate::study::Study;
use crate::tools::Input;

/// A row for each variant, with every policy that the study gives it.
pub(super) fn table(study: &Study) -> Table {
    let (mut order, mut policies) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for (_, trial) in study.trials() {
        let (id, label) = trial.series();
        let row = [id.to_owned(), label.to_owned(), plane(&trial.variant)];
        if !order.contains(&row) {
            order.push(row.clone());
        }
        let own = policies.entry(row).or_default();
        if let Plane::Proxies(pair) = trial.variant.plane
            && !own.contains(&policy(pair))
        {
            own.push(policy(pair));
        }
    }
    let cells = |row: [String; 3]| {
        let policies = policies[&row].join("; ");
        row.into_iter().chain([policies]).map(Cell::text).collect()
    };
    Table {
        headings: ["Id", "Variant", "Data plane", "The server's policy"]
            .map(Into::into)
            .into(),
        rows: order.into_iter().map(cells).collect(),
    }
}

fn plane(variant: &Variant) -> String {
    match variant.plane {
        Plane::None => "No proxy".to_owned(),
        Plane::Relay => "A plain TCP relay on each side".to_owned(),
        Plane::Url(url) => format!("Whatever serves {url}"),
        Plane::Command(commands) => {
            let server = commands.server.name();
            match commands.client.as_ref().map(|it| it.name()) {
                None => format!("The command {server} at the server only"),
                Some(client) if client == server => format!("The command {server} on each side"),
                Some(client) => {
                    format!("The commands {client} at the client and {server} at the server")
                }
            }
        }
        Plane::Tunnel(Tunnel::Wireguard) => "The kernel's WireGuard".to_owned(),
        Plane::Tunnel(Tunnel::Ipsec) => "The kernel's IPsec".to_owned(),
        Plane::Tunnel(Tunnel::WireguardGo) => "WireGuard in user space".to_owned(),
        Plane::Tunnel(Tunnel::Cni) => "The CNI's own encryption".to_owned(),
        Plane::Egress(egress) => {
            let mode = match egress.mode {
                EgressMode::Bypass => "bypassing the sidecar",
                EgressMode::Sidecar => "through the sidecar",
                EgressMode::Gateway => "through a gateway",
                EgressMode::GatewayMtls => "through a gateway, with mutual TLS",
                EgressMode::Wildcard => "through a gateway for a wildcard host, with mutual TLS",
            };
            format!("{}: egress {mode}", name(egress.proxy))
        }
        Plane::Waypoint(waypoint) => format!(
            "{} as the waypoint of three endpoints",
            name(waypoint.proxy)
        ),
        Plane::Proxies(pair) => {
            let server = name(pair.server);
            let proxies = match pair.client.map(name) {
                None => format!("{server} at the server only"),
                Some(_) if pair.node_proxy => format!("{server} as the node proxy of both pods"),
                Some(client) if client == server => format!("{server} on each side"),
                Some(client) => format!("{client} at the client and {server} at the server"),
            };
            let switch = |is_on| if is_on { "on" } else { "off" };
            let http = if pair.http_metrics {
                ", HTTP metrics on"
            } else {
                ""
            };
            let ceiling = pair
                .max_buffered_mib
                .map(|mib| format!(", at most {mib} MiB buffered"));
            format!(
                "{proxies}: mutual TLS {}, metrics {}, access log {}{http}{}{}",
                switch(pair.mtls),
                switch(pair.metrics),
                switch(pair.access_log),
                ceiling.unwrap_or_default(),
                overrides(pair.overrides)
            )
        }
    }
}

fn name(proxy: Proxy) -> &'static str {
    match proxy {
        Proxy::Culvert => "Culvert",
        Proxy::FirstCulvert => "Culvert 0.1.0",
        Proxy::Ztunnel => "ztunnel",
        Proxy::EnvoyHttp => "Envoy's HTTP proxy",
        Proxy::EnvoyTcp => "Envoy's TCP proxy",
        Proxy::IstioSidecar => "Istio's sidecar",
        Proxy::Linkerd => "Linkerd",
    }
}

/// Values are left to the study's file.
fn overrides(overrides: &Overrides) -> String {
    let program = overrides.program.as_deref().map(Input::file_name);
    let keys = overrides.config.iter().filter_map(|it| it.as_object());
    let settings = overrides.env.keys().chain(keys.flat_map(|it| it.keys()));
    let settings = Vec::from_iter(settings.map(String::as_str)).join(", ");
    let parts = [
        program.map(|name| format!("; from the program {name}")),
        (!settings.is_empty()).then(|| format!("; with its own {settings}")),
    ];
    parts.into_iter().flatten().collect()
}

fn policy(pair: Pair) -> String {
    match (pair.policy_files, pair.policy.action) {
        (Some(files), _) => {
            Vec::from_iter(files.paths.iter().map(|it| Input::file_name(it))).join(", ")
        }
        (None, Action::Allow) => pair.policy.description(),
        (None, Action::Deny) => format!("{}, denying", pair.policy.description()),
    }
}
