//! `upgrade`: what becomes of open connections when their proxies are replaced.

use std::time::Duration;

use super::plan::Plan;
use super::{Figure, Finding, Goal, Measure, Study, Trial};
use crate::load::{Load, Metric};
use crate::place::Place;
use crate::plane::{Plane, Policy, Proxy, Rule, Variant};

const PLAIN: &str = "none";

pub(super) fn study(plan: &Plan) -> Study {
    let (connections, count) = if plan.full { (9000, 20) } else { (450, 4) };
    let between = plan.duration.unwrap_or(Duration::from_millis(250));
    let measure =
        |names, proxies, connections| measure(names, proxies, (connections, count), between);
    let pair = |id, label, proxies| Variant::new(id, label, proxies, Policy::CLIENT_ONLY);
    let tunnelled = vec![
        pair("culvert", "Culvert", [Proxy::Culvert; 2]),
        pair(
            "from-ztunnel",
            "Culvert, called by ztunnel",
            [Proxy::Ztunnel, Proxy::Culvert],
        ),
        pair(
            "to-ztunnel",
            "Culvert, calling ztunnel",
            [Proxy::Culvert, Proxy::Ztunnel],
        ),
        pair("ztunnel", "ztunnel", [Proxy::Ztunnel; 2]),
    ];
    let inspected = Variant::new(
        "culvert-rules",
        "Culvert, with path rules",
        [Proxy::Culvert; 2],
        Policy::of(10, Rule::Path),
    );
    let mut plaintext = Variant::new(
        "culvert-plaintext",
        "Culvert, in plaintext",
        [Proxy::Culvert; 2],
        Policy::of(1, Rule::SourceIp),
    );
    if let Plane::Proxies(pair) = &mut plaintext.plane {
        pair.mtls = false;
    }
    Study {
        name: "upgrade",
        title: "Upgrades under open connections",
        introduction: "A connection survives if every answer on it is right, the last one after the last upgrade. A connection's pause is its longest wait for an answer during one upgrade, from when the request was due. The p99 is over the busy connections that survived, and the longest over all that did. Culvert is upgraded with SIGUSR2. ztunnel gets SIGTERM, drains, and is started again.",
        place: Place::Namespaces,
        rounds: 3,
        measures: vec![
            measure(
                ("tunnelled", "Tunnelled connections"),
                [tunnelled, vec![inspected]].concat(),
                connections,
            ),
            // Each takes two of a proxy's descriptors.
            measure(
                ("plaintext", "Plaintext connections"),
                vec![plaintext],
                connections / 9 * 8,
            ),
        ],
        finding: Finding::Network,
        tables_by_measure: true,
        file: None,
    }
}

/// The first of `proxies` is held to the targets.
fn measure(
    names: (&'static str, &'static str),
    proxies: Vec<Variant>,
    (connections, count): (u16, u8),
    between: Duration,
) -> Measure {
    let plain = Variant {
        label: "Plain TCP".to_owned(),
        ..Variant::direct()
    };
    let description = format!(
        "Of {connections} connections, 20 are busy with a request every 10 ms, and the others take turns at about 1,000 a second. The proxies are upgraded one at a time, {count} times or until no connection is left."
    );
    let subject = proxies[0].id;
    let within_50_ms = Goal {
        slack: Some(0.050),
        ..Goal::new(1.0, None)
    };
    let figures = vec![
        Figure::new("Connections that survived", Metric::Survivors).compare(
            subject,
            PLAIN,
            Some(Goal::new(1.0, None)),
        ),
        Figure::new("Pause, p99", Metric::P99).compare(subject, PLAIN, Some(within_50_ms)),
        Figure::new(Metric::LongestPause.title(), Metric::LongestPause),
        Figure::new(Metric::UpgradeTime.title(), Metric::UpgradeTime),
    ];
    let variants = [vec![plain], proxies].concat();
    let trials = Trial::each(&variants, Load::Upgrades { connections, count });
    Measure::new(names, description.leak(), between, trials, figures)
}
