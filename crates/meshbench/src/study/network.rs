//! `network`: whether connections fare as they do over plain TCP, on links that are slow, long, lossy
//! or down, and behind slow readers.

use std::time::Duration;

use culvert_results::format::{Unit, elapsed};

use super::plan::Plan;
use super::{Figure, Finding, Goal, Measure, Study, Trial};
use crate::load::{Direction, Flows, Load, Metric};
use crate::place::{LinkSpec, Place};
use crate::plane::{Plane, Policy, Proxy, Variant};
use Direction::{Download, Upload};

const PLAIN: &str = "none";
const CULVERT: &str = "culvert";
const GIGABIT: u64 = 1_000_000_000;

/// Rates in Mbit/s, numbers of busy flows, and directions: every combination is a measure.
const RATES: [u64; 4] = [1, 10, 100, 1000];
const COUNTS: [u16; 3] = [1, 16, 90];
/// The combinations of a short study. They have every rate, every count and both directions.
const SHORT: [(u64, u16, Direction); 6] = [
    (1, 16, Download),
    (10, 16, Download),
    (10, 90, Upload),
    (100, 1, Download),
    (1000, 90, Download),
    (1000, 16, Upload),
];

pub(super) fn study(plan: &Plan) -> Study {
    let length = |short, full| {
        let own = Duration::from_secs_f64(if plan.full { full } else { short });
        plan.duration.unwrap_or(own)
    };
    let cases = RATES.into_iter().flat_map(|rate| {
        let both = move |count| [Download, Upload].map(|direction| (rate, count, direction));
        COUNTS.into_iter().flat_map(both)
    });
    let takes_any = plan.full || !plan.measures.is_empty();
    let cases = cases.filter(|case| takes_any || SHORT.contains(case));
    let mut measures = Vec::from_iter(cases.map(|case| sharing(case, length(1.5, 10.0))));
    measures.extend(long_links(length(2.5, 10.0)));
    measures.extend([outage(length(30.0, 300.0)), slow_readers(length(5.0, 30.0))]);
    Study {
        name: "network",
        title: "Real networks, beside plain TCP",
        introduction: "Each target compares Culvert with plain TCP on the same emulated link. A figure after ≥ rests on requests that had no answer when the run ended, so the true one is higher, and it meets no target.",
        place: Place::Namespaces,
        rounds: if plan.full { 6 } else { 3 },
        measures,
        finding: Finding::Network,
        tables_by_measure: true,
        file: None,
    }
}

fn variants() -> [Variant; 4] {
    let pair = |id, label, proxy| Variant::new(id, label, [proxy; 2], Policy::CLIENT_ONLY);
    [
        Variant {
            label: "Plain TCP".to_owned(),
            ..Variant::direct()
        },
        pair(CULVERT, "Culvert", Proxy::Culvert),
        pair("ztunnel", "ztunnel", Proxy::Ztunnel),
        pair("envoy", "Envoy", Proxy::EnvoyTcp),
    ]
}

/// Small requests beside busy flows.
fn sharing((megabits, count, direction): (u64, u16, Direction), length: Duration) -> Measure {
    let (noun, plural) = match direction {
        Download => ("download", "downloads"),
        Upload => ("upload", "uploads"),
    };
    let noun = if count == 1 { noun } else { plural };
    let (rate, flows) = (megabits * 1_000_000, format!("{count} {noun}"));
    let rate_id = match rate {
        GIGABIT => "1gbit".to_owned(),
        _ => format!("{megabits}mbit"),
    };
    let goal = Goal {
        slack: Some(0.010),
        ..Goal::new(2.0, Some(1.2))
    };
    let mut figures = vec![
        target("Round trip, p50", Metric::P50, goal),
        Figure::new("Round trip, p90", Metric::P90),
        target("On a new connection, p50", Metric::NewConnectionP50, goal),
        plain(Metric::Unanswered),
        plain(Metric::BitsPerSecond),
    ];
    figures.extend((count > 1).then(|| plain(Metric::Fairness)));
    let load = Load::Flows(Flows {
        count,
        direction,
        probed: true,
    });
    let id = format!("{rate_id}-{count}-{noun}");
    let title = format!("{flows} at {}", Unit::BitsPerSecond.brief(rate as f64));
    let description = format!(
        "Beside {flows} without end, 64 bytes are echoed 20 times a second on connections that were open before, and 10 times a second on a new one."
    );
    Measure {
        aliases: vec!["sharing", rate_id.leak(), plural],
        link: Some(LinkSpec {
            rate: Some(rate),
            ..LinkSpec::default()
        }),
        ..Measure::new(
            (id.leak(), title.leak()),
            description.leak(),
            length,
            Trial::each(&variants(), load),
            figures,
        )
    }
}

fn long_links(length: Duration) -> [Measure; 2] {
    let measure = |names, description, count, loss_per_million| {
        let load = Load::Flows(Flows {
            count,
            direction: Download,
            probed: false,
        });
        let mut figures = vec![target(
            "Throughput",
            Metric::BitsPerSecond,
            Goal::new(0.8, None),
        )];
        figures.extend((count > 1).then(|| plain(Metric::Fairness)));
        let trials = Trial::each(&variants(), load);
        Measure {
            link: Some(LinkSpec {
                rate: Some(GIGABIT),
                delay: Some(Duration::from_millis(25)),
                loss_per_million,
            }),
            ..Measure::new(names, description, length, trials, figures)
        }
    };
    [
        measure(
            ("long", "One stream over 50 ms"),
            "One download, once its window has had time to grow.",
            1,
            None,
        ),
        measure(
            ("lossy", "16 streams under 1% loss"),
            "16 downloads together, once their windows have had time to grow.",
            16,
            Some(10_000),
        ),
    ]
}

fn outage(length: Duration) -> Measure {
    let title = format!("An outage of {}", elapsed(length.as_secs_f64()));
    let within_seconds = Goal {
        slack: Some(5.0),
        ..Goal::new(2.0, None)
    };
    let figures = vec![
        target(
            "Connections that survived",
            Metric::Survivors,
            Goal::new(1.0, None),
        ),
        target(Metric::Recovery.title(), Metric::Recovery, within_seconds),
    ];
    Measure {
        link: Some(LinkSpec::default()),
        side_by_side: true,
        ..Measure::new(
            ("outage", title.leak()),
            "The link loses every packet, under 8 connections that have just sent a request and 8 that are idle. One survives if it gets its answer afterwards. A new connection is tried every 250 ms, from 5 s before the link is back. The variants run at the same time, each on its own link.",
            length,
            Trial::each(&variants(), Load::Outage),
            figures,
        )
    }
}

fn slow_readers(length: Duration) -> Measure {
    let mut trials = Trial::each(&variants(), Load::SlowReaders { count: 500 });
    for Trial { variant, .. } in trials.iter_mut().filter(|trial| trial.id == CULVERT) {
        variant.id = "culvert-ceiling";
        variant.label += ", with a ceiling on buffers";
        if let Plane::Proxies(pair) = &mut variant.plane {
            pair.max_buffered_mib = Some(128);
        }
    }
    Measure::new(
        ("slow-readers", "500 slow readers"),
        "Each reads 32 KiB/s of an endless download, with socket buffers of at most 256 KiB. One survives if it is not cut, and still gets data in the second half of the run. Each Culvert may buffer 128 MiB; the other proxies have no such ceiling. Memory is the most that both proxies had.",
        length,
        trials,
        vec![
            target(
                "Readers that survived",
                Metric::Survivors,
                Goal::new(1.0, None),
            ),
            plain(Metric::BitsPerSecond),
            plain(Metric::ResidentMemory),
        ],
    )
}

fn plain(metric: Metric) -> Figure {
    Figure::new(metric.title(), metric)
}

fn target(title: &'static str, metric: Metric, goal: Goal) -> Figure {
    Figure::new(title, metric).compare(CULVERT, PLAIN, Some(goal))
}
