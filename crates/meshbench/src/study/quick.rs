//! `quick`: what mutual TLS and a large policy cost, on loopback.

use std::time::Duration;

use culvert_results::format::Unit;

use super::{Figure, Finding, Measure, Study, Trial};
use crate::load::{Generator, Load, Metric, Requests, Server};
use crate::place::Place;
use crate::plane::{Plane, Policy, Proxy, Rule, Variant};
use crate::results::{Results, Verdict};

const MTLS: &str = "mtls";
const WITH_RULES: [(&str, Rule); 3] = [
    ("principal-rules", Rule::Principal),
    ("path-rules", Rule::Path),
    ("source-ip-rules", Rule::SourceIp),
];

pub(super) fn study() -> Study {
    let pair = |id, label: String, policy| Variant::new(id, label, [Proxy::Culvert; 2], policy);
    let mut variants = vec![
        Variant::direct(),
        pair(MTLS, "mTLS pair".to_owned(), Policy::CLIENT_ONLY),
    ];
    variants.extend(WITH_RULES.map(|(id, rule)| {
        let policy = Policy::of(1000, rule);
        pair(id, policy.description(), policy)
    }));
    let trials = |requests| {
        let requests = Requests {
            generator: Generator::Loadgen,
            server: Server::Echo,
            ..requests
        };
        Trial::each(&variants, Load::Requests(requests))
    };
    let against_mtls = |figure: Figure| {
        (WITH_RULES.iter()).fold(figure, |figure, (id, _)| figure.compare(id, MTLS, None))
    };
    let latency = Measure::new(
        ("latency", "Latency"),
        "loadgen sends 1,000 requests/s, evenly spaced over 16 connections, to its own server, which answers with 1 KiB.",
        Duration::from_millis(500),
        trials(Requests::PACED),
        vec![
            against_mtls(Figure::new("Added p50", Metric::P50).over_no_proxy()),
            Figure::new("Added p99", Metric::P99).over_no_proxy(),
        ],
    );
    let requests = Measure::new(
        ("requests", "Flat out"),
        "loadgen sends requests as fast as they are answered, on 64 connections. CPU and resident memory are both proxies' together.",
        Duration::from_millis(250),
        trials(Requests::UNPACED),
        vec![
            against_mtls(Figure::new("Requests/s", Metric::RequestsPerSecond)),
            against_mtls(Figure::new(
                "Proxy CPU per request",
                Metric::ProxyCpuPerRequest,
            )),
            Figure::new("Proxy memory", Metric::ResidentMemory),
        ],
    );
    Study {
        name: "quick",
        title: "What mutual TLS and policy cost",
        introduction: "The mTLS pair is two Culvert proxies. The variants with rules are the same pair, under Istio policies of which only the last rule matches.",
        place: Place::Loopback,
        // The fewest in which one stray run does not set the interval.
        rounds: 9,
        measures: vec![latency, requests],
        finding: Finding::Quick,
        tables_by_measure: false,
        file: None,
    }
}

pub(super) fn finding(results: &Results) -> String {
    let mut costs = Vec::new();
    for (measure, figure) in results.study.figures() {
        let Ok(estimate) = results.estimate(measure, figure, MTLS) else {
            continue;
        };
        let value = figure.metric.unit().format(estimate.value);
        costs.extend(match figure.metric {
            Metric::P50 => Some(format!("added {value} to the median request")),
            Metric::RequestsPerSecond => {
                let rate = Unit::Count.format(estimate.value);
                Some(format!("carried {rate} requests/s flat out"))
            }
            Metric::ProxyCpuPerRequest => Some(format!("used {value} of CPU per request")),
            _ => None,
        });
    }
    if costs.is_empty() {
        return "The mTLS pair was not measured.".to_owned();
    }

    let (mut tied, mut differing, mut lacking) = (Vec::new(), Vec::new(), Vec::new());
    for row in results.rows() {
        let (Metric::ProxyCpuPerRequest, Plane::Proxies(pair)) =
            (row.figure.metric, row.subject.variant.plane)
        else {
            continue;
        };
        let rules = pair.policy.description();
        match row.outcome {
            Err(_) => lacking.push(rules),
            Ok((_, Verdict::Tie)) => tied.push(rules),
            Ok((ratio, Verdict::Better | Verdict::Worse)) => {
                let ratio = Unit::Ratio.format(ratio.value);
                differing.push(format!("{ratio} as much with {rules}"));
            }
            _ => {}
        }
    }
    let mut text = format!("The mTLS pair {}.", listed(&costs, "and"));
    if !tied.is_empty() {
        text += &format!(
            " Its CPU per request did not measurably change with {}.",
            listed(&tied, "or")
        );
    }
    if !differing.is_empty() {
        text += &format!(" CPU per request was {}.", listed(&differing, "and"));
    }
    if !lacking.is_empty() {
        text += &format!(
            " CPU per request had no ratio with {}.",
            listed(&lacking, "or")
        );
    }
    text
}

/// "a, b and c".
fn listed(items: &[String], conjunction: &str) -> String {
    match items {
        [most @ .., last] if !most.is_empty() => {
            format!("{} {conjunction} {last}", most.join(", "))
        }
        _ => items.concat(),
    }
}
