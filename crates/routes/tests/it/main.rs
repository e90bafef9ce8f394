//! Resources as users write them, and what they then do to requests.

mod destination_rules;
mod filters;
mod matching;
mod outliers;
mod problems;

use std::sync::Arc;

use culvert_policy::Target;
use culvert_proto::h1::parse_request;
use culvert_proto::head::Head;
use culvert_routes::{BoundService, Resource, Routes, Waypoint};
use culvert_yaml::File;
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;

const PARENT: &str = "parentRefs: [{group: '', kind: Service, name: api}]";

fn api() -> Target {
    Target::new("Service", "shop", "api")
}

fn rng() -> Xoshiro256PlusPlus {
    Xoshiro256PlusPlus::seed_from_u64(1)
}

/// One resource. `metadata` and `spec` are the insides of maps in YAML's flow style.
fn resource(kind: &str, metadata: &str, spec: &str) -> String {
    let group = match kind {
        "DestinationRule" | "VirtualService" | "EnvoyFilter" => "networking.istio.io",
        "Telemetry" => "telemetry.istio.io",
        _ => "gateway.networking.k8s.io",
    };
    format!(
        "---\n{{apiVersion: {group}/v1, kind: {kind}, metadata: {{{metadata}}}, spec: {{{spec}}}}}\n"
    )
}

fn http_route(rules: &str) -> String {
    resource(
        "HTTPRoute",
        "name: api",
        &format!("{PARENT}, rules: {rules}"),
    )
}

/// For the waypoint `shop/waypoint`, which serves `shop/api`.
fn compile(text: &str) -> Routes {
    let resources = Resource::read(&File::new("routes.yaml", text), "shop").unwrap();
    let resources = Vec::from_iter(resources.into_iter().map(|(it, _)| Arc::new(it)));
    let service = BoundService {
        target: api(),
        hostname: "api.shop.svc.cluster.local".into(),
        has_endpoints: true,
        tcp_ports: [].into(),
    };
    let waypoint = Waypoint {
        namespace: "shop".into(),
        name: "waypoint".into(),
        root_namespace: "istio-system".into(),
        domain: "cluster.local".into(),
        services: vec![service],
    };
    Routes::compile(&resources, waypoint)
}

/// A method and a target, and then a header on each line.
fn request(text: &str) -> Head {
    let (line, headers) = text.split_once('\n').unwrap_or((text, "host: api"));
    let mut head = Head::default();
    let text = format!("{line} HTTP/1.1\n{headers}\n\n");
    parse_request(text.as_bytes(), &mut head).unwrap().unwrap();
    head
}

/// The name of the backend that a request to `port` goes to, or the status that it gets.
fn outcome(routes: &Routes, port: u16, text: &str) -> String {
    let Some(table) = routes.table(&api(), port) else {
        return "api".into();
    };
    match table
        .find(&request(text))
        .map(|it| it.rule.choose(&mut rng()))
    {
        None => "404".into(),
        Some(None) => "500".into(),
        Some(Some(backend)) => backend.service.hostname.split('.').next().unwrap().into(),
    }
}

/// Rules that each have one match, and a backend of this name.
fn rules(all: &[(&str, &str)]) -> String {
    let rule = |(name, matches): &(&str, &str)| {
        format!("{{matches: [{{{matches}}}], backendRefs: [{{name: {name}, port: 80}}]}}")
    };
    format!("[{}]", Vec::from_iter(all.iter().map(rule)).join(", "))
}
