//! `efficiency`: the project's speed and memory targets, each a ratio against a peer.

use std::time::Duration;

use culvert_results::format::Unit;

use super::plan::Revision;
use super::{Figure, Finding, Goal, Measure, Study, Trial};
use crate::load::{Generator, Load, Metric, Protocol, Requests, Sender, Server};
use crate::place::Place;
use crate::plane::{Plane, Policy, Proxy, Rule, Variant};
use crate::results::{Results, Verdict};

/// The missed targets that the finding names.
const MAX_NAMED: usize = 5;

pub(super) fn study(revision: Revision) -> Study {
    let measures = [
        against_ztunnel(),
        on_one_node(),
        of_http(),
        of_policy(),
        of_loadgen(),
    ];
    let mut measures = Vec::from_iter(measures.into_iter().flatten());
    if revision == Revision::First {
        to_first_revision(&mut measures);
    }
    Study {
        name: "efficiency",
        title: "Efficiency against the targets",
        introduction: "A target is met or missed only if its ratio's whole interval says so. Ratios are taken within each round, so they can differ from the quotient of the two medians beside them.",
        place: Place::Namespaces,
        rounds: 10,
        measures,
        finding: Finding::Efficiency,
        tables_by_measure: false,
        file: None,
    }
}

fn against_ztunnel() -> Vec<Measure> {
    use Proxy::{Culvert, Ztunnel};

    let pair = |id, label, proxies| Variant::new(id, label, proxies, Policy::CLIENT_ONLY);
    let all = [
        Variant::direct(),
        pair("culvert", "Culvert", [Culvert; 2]),
        pair("ztunnel", "ztunnel", [Ztunnel; 2]),
        Variant {
            id: "relay",
            label: "Plain TCP relay".to_owned(),
            plane: Plane::Relay,
            across_nodes: false,
            clients: 1,
        },
    ];
    let (both, with_relay) = (&all[1..3], &all[1..]);
    let target = |title, metric, must, aim| {
        Figure::new(title, metric).compare("culvert", "ztunnel", goal(must, aim))
    };
    let envoy = pair("envoy-tcp", "Envoy's TCP proxy", [Proxy::EnvoyTcp; 2]);
    let reconnecting = Requests {
        protocol: Protocol::Http1Close,
        connections: 16,
        ..Requests::UNPACED
    };
    let mut measures = vec![
        measure(
            ("bulk", "Bulk"),
            "One iperf3 stream. CPU is both proxies' together.",
            Trial::each(&[with_relay, &[envoy]].concat(), Load::Bulk(Sender::Iperf3)),
            vec![
                target("Bulk throughput", Metric::BitsPerSecond, 1.6, 2.0).compare(
                    "culvert",
                    "envoy-tcp",
                    goal(1.3, 1.6),
                ),
                target("Proxy CPU per GB", Metric::ProxyCpuPerGigabyte, 0.65, 0.5),
            ],
        ),
        measure(
            ("requests", "Flat out"),
            "wrk asks nginx for 1 KiB, flat out on 64 connections. CPU is both proxies' together.",
            Trial::each(with_relay, Load::Requests(Requests::UNPACED)),
            vec![
                target("Requests/s", Metric::RequestsPerSecond, 1.7, 2.2),
                target(
                    "Proxy CPU per request",
                    Metric::ProxyCpuPerRequest,
                    0.45,
                    0.33,
                ),
            ],
        ),
        measure(
            ("latency", "Latency"),
            "loadgen asks nginx for 1 KiB, at 1,000 requests/s evenly spaced over 16 connections.",
            Trial::each(&all, Load::Requests(Requests::PACED)),
            vec![
                target("Added p50", Metric::P50, 0.8, 0.6).over_no_proxy(),
                target("Added p99", Metric::P99, 0.8, 0.6).over_no_proxy(),
            ],
        ),
        measure(
            ("connections", "New connections"),
            "wrk opens a connection for each request, 16 at a time.",
            Trial::each(with_relay, Load::Requests(reconnecting)),
            vec![target(
                "New connections",
                Metric::RequestsPerSecond,
                1.4,
                2.0,
            )],
        ),
        measure(
            ("memory", "Memory"),
            "Both proxies' resident memory after one request, then the growth of their anonymous memory with 5,000 idle connections. The kernel's memory for sockets is not counted.",
            Trial::each(both, Load::Idle { connections: 5000 }),
            vec![
                target("Idle RSS", Metric::ResidentMemory, 0.75, 0.5),
                target(
                    "Memory per idle connection",
                    Metric::MemoryPerConnection,
                    0.35,
                    0.25,
                ),
            ],
        ),
    ];
    for measure in &mut measures {
        measure.interoperation = vec![
            pair(
                "culvert-to-ztunnel",
                "Culvert to ztunnel",
                [Culvert, Ztunnel],
            ),
            pair(
                "ztunnel-to-culvert",
                "ztunnel to Culvert",
                [Ztunnel, Culvert],
            ),
        ];
    }
    measures
}

/// Two pods that one node proxy serves.
fn on_one_node() -> Vec<Measure> {
    let variants = [
        ("node-culvert", "Culvert", Proxy::Culvert),
        ("node-ztunnel", "ztunnel", Proxy::Ztunnel),
    ]
    .map(|(id, name, proxy)| {
        let label = format!("{name}, as the node proxy");
        let variant = Variant::new(id, label, [proxy; 2], Policy::CLIENT_ONLY);
        let plane = variant.plane.with_node_proxy().unwrap_or(variant.plane);
        Variant { plane, ..variant }
    });
    let target = |title, metric, must, aim| {
        Figure::new(title, metric).compare("node-culvert", "node-ztunnel", goal(must, aim))
    };
    vec![
        measure(
            ("node-bulk", "Bulk within a node"),
            "One iperf3 stream between two pods of one node proxy.",
            Trial::each(&variants, Load::Bulk(Sender::Iperf3)),
            vec![
                target("Bulk throughput, one node", Metric::BitsPerSecond, 2.5, 3.5),
                target(
                    "Proxy CPU per GB, one node",
                    Metric::ProxyCpuPerGigabyte,
                    0.25,
                    0.15,
                ),
            ],
        ),
        measure(
            ("node-requests", "Flat out within a node"),
            "wrk asks nginx for 1 KiB, flat out on 64 connections between two pods of one node proxy.",
            Trial::each(&variants, Load::Requests(Requests::UNPACED)),
            vec![target(
                "Proxy CPU per request, one node",
                Metric::ProxyCpuPerRequest,
                0.4,
                0.3,
            )],
        ),
    ]
}

/// What it costs to parse requests at all.
fn of_http() -> Vec<Measure> {
    let pair = |id, label, proxy, policy| Variant::new(id, label, [proxy; 2], policy);
    let paths = Policy::of(10, Rule::Path);
    let mut observed = pair(
        "http-metrics",
        "HTTP metrics only",
        Proxy::Culvert,
        Policy::CLIENT_ONLY,
    );
    if let Plane::Proxies(pair) = &mut observed.plane {
        pair.http_metrics = true;
    }
    let http1 = [
        pair("paths-10", "10 path rules", Proxy::Culvert, paths),
        observed,
        pair(
            "uninspected",
            "an uninspected port",
            Proxy::Culvert,
            Policy::CLIENT_ONLY,
        ),
    ];
    let with_grpc = Policy {
        admits_grpc: true,
        ..paths
    };
    let grpc = [
        pair("grpc", "Culvert under rules", Proxy::Culvert, with_grpc),
        pair(
            "grpc-first",
            "Culvert 0.1.0",
            Proxy::FirstCulvert,
            with_grpc,
        ),
    ];
    let pings = Requests {
        generator: Generator::Loadgen,
        server: Server::Echo,
        protocol: Protocol::Grpc,
        ..Requests::UNPACED
    };
    vec![
        measure(
            ("http", "HTTP/1.1"),
            "wrk, flat out on 64 connections, through a Culvert pair. The server's proxy enforces rules on each request and counts it, or only counts it, or relays bytes.",
            Trial::each(&http1, Load::Requests(Requests::UNPACED)),
            vec![
                server_cpu("Server proxy CPU, HTTP/1.1")
                    .compare("paths-10", "uninspected", goal(1.35, 1.15))
                    .compare("http-metrics", "uninspected", goal(1.25, 1.1)),
            ],
        ),
        measure(
            ("grpc", "gRPC"),
            "loadgen sends its own server pings of 1 KiB, flat out on 64 connections, under 10 path rules.",
            Trial::each(&grpc, Load::Requests(pings)),
            vec![server_cpu("Server proxy CPU, gRPC").compare(
                "grpc",
                "grpc-first",
                goal(0.9, 0.6),
            )],
        ),
    ]
}

fn server_cpu(title: &'static str) -> Figure {
    Figure::new(title, Metric::ServerProxyCpuPerRequest)
}

fn of_policy() -> Vec<Measure> {
    let culvert = |id, count, rule| {
        let policy = Policy::of(count, rule);
        Variant::new(id, policy.description(), [Proxy::Culvert; 2], policy)
    };
    let rules = [
        culvert("paths-10000", 10_000, Rule::Path),
        culvert("paths-10", 10, Rule::Path),
        Variant::new(
            "envoy",
            "Envoy, no rules",
            [Proxy::EnvoyHttp; 2],
            Policy::CLIENT_ONLY,
        ),
    ];
    let issuers = [
        culvert("issuers-100", 100, Rule::JwtIssuer),
        culvert("issuers-1", 1, Rule::JwtIssuer),
    ];
    let cpu = || server_cpu("Server proxy CPU per request");
    vec![
        measure(
            ("rules", "Path rules"),
            "wrk, flat out on 64 connections, through a Culvert pair whose last rule matches, and through an Envoy pair that proxies HTTP with no policy.",
            Trial::each(&rules, Load::Requests(Requests::UNPACED)),
            vec![
                cpu()
                    .compare("paths-10000", "envoy", goal(0.25, 0.15))
                    .compare("paths-10000", "paths-10", goal(1.15, 1.02)),
            ],
        ),
        measure(
            ("jwt", "JWT issuers"),
            "wrk, flat out on 64 connections, through a Culvert pair. Every request carries the same RS256 token, from the last issuer.",
            Trial::each(&issuers, Load::Requests(Requests::UNPACED)),
            vec![cpu().compare("issuers-100", "issuers-1", goal(1.15, 1.02))],
        ),
        Measure::new(
            ("decision", "One decision"),
            "The policy engine that is built into meshbench judges a request that only the last path rule allows, with no network.",
            Duration::from_millis(100),
            Trial::each(&rules[..2], Load::Decision),
            vec![Figure::new("One decision", Metric::DecisionTime).compare(
                "paths-10000",
                "paths-10",
                goal(2.0, 1.2),
            )],
        ),
    ]
}

fn of_loadgen() -> Vec<Measure> {
    let with = |peer, requests: Requests| {
        let trial = |(id, label, generator): (_, &str, _)| Trial {
            id,
            label: label.to_owned(),
            variant: Variant::direct(),
            point: None,
            load: Load::Requests(Requests {
                generator,
                pinned: true,
                ..requests
            }),
        };
        vec![
            trial(("loadgen", "loadgen", Generator::Loadgen)),
            trial(peer),
        ]
    };
    let (wrk, fortio) = (
        ("wrk", "wrk", Generator::Wrk),
        ("fortio", "Fortio", Generator::Fortio),
    );
    let cpu = |title, peer, must, aim| {
        Figure::new(title, Metric::GeneratorCpuPerRequest).compare("loadgen", peer, goal(must, aim))
    };
    let h2c = Requests {
        protocol: Protocol::H2c,
        ..Requests::UNPACED
    };
    vec![
        measure(
            ("loadgen-http1", "loadgen on HTTP/1.1"),
            "Flat out on 64 connections, with no proxy. The generator and nginx have one core each. CPU is per request.",
            with(wrk, Requests::UNPACED),
            vec![cpu("Generator CPU, HTTP/1.1", "wrk", 1.0, 0.8)],
        ),
        measure(
            ("loadgen-h2c", "loadgen on h2c"),
            "Flat out on 64 connections of one stream, with no proxy. The generator and nginx have one core each. CPU is per request.",
            with(fortio, h2c),
            vec![cpu("Generator CPU, h2c", "fortio", 0.45, 0.3)],
        ),
        measure(
            ("loadgen-paced", "loadgen at a fixed rate"),
            "1,000 requests/s with -uniform on 16 connections, with no proxy. The generator and nginx have one core each. CPU is per request.",
            with(fortio, Requests::PACED),
            vec![
                cpu("Generator CPU, paced", "fortio", 0.5, 0.3),
                Figure::new("Reported p50, paced", Metric::P50).compare(
                    "loadgen",
                    "fortio",
                    goal(1.0, 0.8),
                ),
            ],
        ),
    ]
}

/// Takes out what was added later, and puts back the targets that have changed.
fn to_first_revision(measures: &mut Vec<Measure>) {
    use Metric::*;

    measures
        .retain(|measure| !["node-bulk", "node-requests", "http", "grpc"].contains(&measure.id));
    for measure in measures {
        measure.trials.retain(|trial| trial.id != "envoy-tcp");
        for figure in &mut measure.figures {
            figure.comparisons.retain(|it| it.reference != "envoy-tcp");
            figure.comparisons[0].goal = match (measure.id, figure.metric) {
                ("bulk", BitsPerSecond) => goal(1.5, 2.0),
                ("bulk", _) => goal(0.7, 0.5),
                ("requests", ProxyCpuPerRequest) => goal(0.5, 0.33),
                ("connections", _) => goal(1.25, 2.0),
                ("memory", MemoryPerConnection) => goal(0.5, 0.25),
                ("rules", _) => goal(0.4, 0.2),
                ("loadgen-http1", _) => goal(1.05, 0.8),
                ("loadgen-h2c", _) => goal(0.7, 0.45),
                ("loadgen-paced", GeneratorCpuPerRequest) => goal(0.6, 0.3),
                _ => continue,
            };
        }
    }
}

fn measure(
    names: (&'static str, &'static str),
    description: &'static str,
    trials: Vec<Trial>,
    figures: Vec<Figure>,
) -> Measure {
    Measure::new(names, description, Duration::from_secs(1), trials, figures)
}

fn goal(must: f64, aim: f64) -> Option<Goal> {
    Some(Goal::new(must, Some(aim)))
}

pub(super) fn finding(results: &Results) -> String {
    let rows = results.rows();
    if rows.is_empty() {
        return "The chosen variants leave no target to compare.".to_owned();
    }
    let verdicts = rows
        .iter()
        .map(|row| row.outcome.as_ref().ok().map(|(_, verdict)| *verdict));
    let kinds = [
        (Some(Verdict::AimMet), "met the aim"),
        (Some(Verdict::MustMet), "met the must"),
        (Some(Verdict::MustMissed), "missed the must"),
        (
            Some(Verdict::NearMust),
            "came too close to the must to call",
        ),
        (
            Some(Verdict::TooFewRounds),
            "had too few rounds for a verdict",
        ),
        (None, "had no ratio"),
    ];
    let tally = kinds.into_iter().filter_map(|(kind, words)| {
        let count = verdicts.clone().filter(|verdict| *verdict == kind).count();
        (count > 0).then(|| format!("{count} {words}"))
    });
    let plural = if rows.len() == 1 { "" } else { "s" };
    let tally = tally.collect::<Vec<_>>().join(", ");
    let mut text = format!("Of {} target{plural}, {tally}.", rows.len());
    let missed = rows.iter().filter_map(|row| match row.outcome {
        Ok((ratio, Verdict::MustMissed)) => {
            let ratio = results.ratio_sign(row).to_owned() + &Unit::Ratio.format(ratio.value);
            let (title, against) = (row.figure.title, &row.reference.label);
            Some(match results.study.tables_by_measure {
                true => format!("{}: {} ({ratio})", row.measure.title, title.to_lowercase()),
                false => format!("{title} ({ratio} against {against})"),
            })
        }
        _ => None,
    });
    if let missed @ [_, ..] = &missed.collect::<Vec<_>>()[..] {
        let (named, rest) = missed.split_at(missed.len().min(MAX_NAMED));
        let rest = (!rest.is_empty()).then(|| format!("and {} more", rest.len()));
        text += &format!(" Missed: {}.", [named, rest.as_slice()].concat().join("; "));
    }
    text
}
