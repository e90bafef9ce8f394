//! `quick`: what mutual TLS and a large policy cost, on loopback.

use std::time::Duration;

use culvert_results::format::Unit;

use super::plan::Revision;
use super::{Figure, Finding, Measure, Study, Trial};
use crate::load::{Generator, Load, Metric, Requests, Server};
use crate::place::Place;
use crate::plane::{Policy, Proxy, Rule, Variant};
use crate::results::{Results, Verdict};

const MTLS: &str = "mtls";
const ONE_PATH: &str = "one-path-rule";
const MANY_PATHS: &str = "path-rules";
const WITH_RULES: [(&str, u16, Rule); 4] = [
    ("principal-rules", 1000, Rule::Principal),
    (ONE_PATH, 1, Rule::Path),
    (MANY_PATHS, 1000, Rule::Path),
    ("source-ip-rules", 1000, Rule::SourceIp),
];

pub(super) fn study(revision: Revision) -> Study {
    let pair = |id, label: String, policy| Variant::new(id, label, [Proxy::Culvert; 2], policy);
    let mut variants = vec![
        Variant::direct(),
        pair(MTLS, "mTLS pair".to_owned(), Policy::CLIENT_ONLY),
    ];
    variants.extend(WITH_RULES.map(|(id, count, rule)| {
        let policy = Policy::of(count, rule);
        pair(id, policy.description(), policy)
    }));
    variants.retain(|variant| revision != Revision::First || variant.id != ONE_PATH);
    let trials = |requests| {
        let requests = Requests {
            generator: Generator::Loadgen,
            server: Server::Echo,
            ..requests
        };
        Trial::each(&variants, Load::Requests(requests))
    };
    // Each variant is set against the one from which it differs in a single way.
    let compared = |figure: Figure| {
        variants[2..]
            .iter()
            .fold(figure, |figure, Variant { id, .. }| {
                let is_second_step = *id == MANY_PATHS && revision != Revision::First;
                figure.compare(id, if is_second_step { ONE_PATH } else { MTLS }, None)
            })
    };
    let latency = Measure::new(
        ("latency", "Latency"),
        "loadgen sends 1,000 requests/s, evenly spaced over 16 connections, to its own server, which answers with 1 KiB.",
        Duration::from_millis(500),
        trials(Requests::PACED),
        vec![
            compared(Figure::new("Added p50", Metric::P50).over_no_proxy()),
            Figure::new("Added p99", Metric::P99).over_no_proxy(),
        ],
    );
    let requests = Measure::new(
        ("requests", "Flat out"),
        "loadgen sends requests as fast as they are answered, on 64 connections. CPU and resident memory are both proxies' together.",
        Duration::from_millis(250),
        trials(Requests::UNPACED),
        vec![
            compared(Figure::new("Requests/s", Metric::RequestsPerSecond)),
            compared(Figure::new(
                "Proxy CPU per request",
                Metric::ProxyCpuPerRequest,
            )),
            Figure::new("Proxy memory", Metric::ResidentMemory),
        ],
    );
    Study {
        name: "quick",
        title: "What mutual TLS and policy cost",
        introduction: "The mTLS pair is two Culvert proxies. The variants with rules are the same pair, under Istio policies of which only the last rule matches. A path rule makes the server's proxy parse HTTP, which the other kinds do not.",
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

    let mut text = format!("The mTLS pair {}.", listed(&costs, "and"));
    let (mut tied, mut differing, mut lacking) = (Vec::new(), Vec::new(), Vec::new());
    let mut rows = results.rows();
    rows.retain(|row| row.figure.metric == Metric::ProxyCpuPerRequest);
    for row in rows {
        let rules = &row.subject.label;
        let step = match row.reference.id {
            ONE_PATH => format!("{rules} in place of one"),
            _ => rules.clone(),
        };
        match (row.subject.id, row.outcome) {
            (_, Err(_)) => lacking.push(rules.clone()),
            (ONE_PATH, Ok((_, Verdict::Tie))) => {
                text += " Parsing HTTP, which even one path rule needs, did not measurably change its CPU per request.";
            }
            (ONE_PATH, Ok((ratio, Verdict::Better | Verdict::Worse))) => {
                let ratio = Unit::Ratio.format(ratio.value);
                text += &format!(
                    " Parsing HTTP, which even one path rule needs, took {ratio} as much CPU per request."
                );
            }
            (_, Ok((_, Verdict::Tie))) => tied.push(step),
            (_, Ok((ratio, Verdict::Better | Verdict::Worse))) => {
                let ratio = Unit::Ratio.format(ratio.value);
                differing.push(format!("{ratio} as much with {step}"));
            }
            _ => {}
        }
    }
    if !tied.is_empty() {
        text += &format!(
            " More rules made no measurable difference: {}.",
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
