use super::*;
use crate::load::Load;

const STUDY: &str = "version: 1
name: mine
place: namespaces
rounds: 4
variants:
  - {id: none, plane: none}
  - {id: ours, plane: culvert}
  - {id: theirs, plane: envoy-http}
loads:
  - {id: paced, rate: 100, connections: 8}
  - {id: flat, connections: 64}
measures:
  - id: paths
    variants: [ours, theirs]
    policy: {rule: path, entries: [10, 1000]}
    loads: [paced, flat]
    figures: [p50, proxyCpu]
    compare:
      - {figure: p50, against: theirs, must: 0.8}
      - {figure: proxyCpu, variants: [ours]}
";

fn parse(text: &str) -> Checked<Study> {
    read(&File::new("mine.yaml", text), &Plan::default())
}

#[test]
fn loads_and_lists_multiply_out() {
    let study = parse(STUDY).unwrap();
    let [paced, flat] = &study.measures[..] else {
        panic!()
    };
    assert_eq!(
        (paced.id, flat.id, study.rounds),
        ("paths.paced", "paths.flat", 4)
    );
    let trial = paced.trial("theirs.1000");
    assert_eq!(trial.variant.label, "theirs, 1,000 path rules");
    assert!(
        matches!(trial.load, Load::Requests(it) if (it.rate, it.connections) == (Some(100), 8))
    );
    let pairs = (flat.figures.iter().flat_map(|figure| &figure.comparisons))
        .map(|it| (it.subject, it.reference));
    assert_eq!(
        Vec::from_iter(pairs),
        [
            ("ours.10", "theirs.10"),
            ("ours.1000", "theirs.1000"),
            ("ours.1000", "ours.10")
        ]
    );
}

#[test]
fn a_link_is_the_flags_then_the_measures_then_the_studys() {
    let text = STUDY
        .replace("rounds: 4", "link: {rate: 10Mbit, delay: 5ms, loss: 2%}")
        .replace(
            "- id: paths",
            "- id: paths\n    link: {delay: 25ms, loss: 3%}",
        );
    let name = String::new();
    let mut plan = Plan {
        source: crate::study::Source::File { name, text },
        ..Plan::default()
    };
    plan.link.loss_per_million = Some(5000);
    let description = plan.study().unwrap().measures[0].description;
    let expected = "The link has 10 Mbit/s, a round trip of 50 ms and 0.5% loss.";
    assert!(description.ends_with(expected), "{description}");
    assert_eq!(parse(STUDY).unwrap().measures[0].link, None);
}

#[test]
fn a_mistake_is_reported_at_its_line() {
    for (from, to, line, message) in [
        ("version: 1", "version: 2\nnew: 1", 1, "only `version: 1`"),
        ("rounds: 4", "link: {rate: 10}", 4, "such as 10Mbit"),
        ("rounds: 4", "link: {loss: 0.01}", 4, "percent sign"),
        ("rounds: 4", "link: {}", 4, "give the link a `rate`"),
        ("name: mine", "name: ../mine", 2, "lower-case"),
        ("rounds: 4", "rounds: 0", 4, "give 1 to 1000"),
        ("rounds: 4", "rounds: 4.5", 4, "a whole number such as"),
        ("rounds: 4", "rounds: 4294967297", 4, "give 1 to 1000"),
        ("[10, 1000]", "[10, 1k]", 15, "a whole number such as"),
        ("must: 0.8", "must: 80%", 19, "such as 1.15"),
        (
            "plane: culvert",
            "plane: culvert, metrics: false",
            7,
            "only Envoy",
        ),
        ("rounds: 4", "round: 4", 4, "`round`"),
        ("rounds: 4", "duration: 1ms", 4, "give 100ms to 1h"),
        ("id: theirs", "id: ours", 8, "listed twice"),
        ("plane: culvert", "plane: consul", 7, "consul"),
        (
            "plane: culvert",
            "plane: culvert, config: {workload: {}}",
            7,
            "sets `workload` itself",
        ),
        (
            "plane: culvert",
            "plane: culvert, env: {A: '{env:B}'}",
            7,
            "only in a load",
        ),
        (
            "plane: none",
            "plane: none, program: a",
            6,
            "`program` is for",
        ),
        (
            "plane: culvert",
            "plane: culvert, config: a",
            7,
            "as a mapping",
        ),
        (
            "plane: culvert",
            "plane: culvert, policy: {files: [a]}",
            7,
            "`place: loopback`",
        ),
        (
            "plane: none",
            "plane: command",
            6,
            "give the proxy's `command`",
        ),
        (
            "plane: none",
            "plane: command, command: 'a {listen}'",
            6,
            "put {backend}",
        ),
        (
            "plane: none",
            "plane: command, command: 'a \"{listen}'",
            6,
            "not closed",
        ),
        (
            "plane: none",
            "plane: command, command: 'A=b c'",
            6,
            "no shell",
        ),
        (
            "plane: none",
            "plane: command, command: 'a {listen} {backend}', config: b",
            6,
            "give both",
        ),
        (
            "plane: none",
            "plane: url, url: 'a.example:80'",
            6,
            "like https://",
        ),
        (
            "plane: none",
            "plane: url, url: 'http://a:b@c.example'",
            6,
            "password",
        ),
        (
            "plane: none",
            "plane: url, url: 'http://a.example'",
            6,
            "`place: loopback`",
        ),
        ("rate: 100", "path: a", 10, "start the path"),
        ("rate: 100", "path: /a", 14, "only the built-in request"),
        (
            "rate: 100",
            "headers: {Authorization: Bearer a}",
            10,
            "{env:NAME}",
        ),
        (
            "connections: 64",
            "kind: bulk, targets: a",
            11,
            "`kind: http`",
        ),
        (
            "plane: none",
            "plane: none, mtls: true",
            6,
            "has no `proxies`",
        ),
        (
            "plane: culvert",
            "plane: culvert, proxies: server, mtls: true",
            7,
            "needs both",
        ),
        (
            "place: namespaces",
            "place: loopback",
            8,
            "needs `place: namespaces`",
        ),
        ("envoy-http", "ztunnel", 14, "does not read HTTP"),
        (
            "plane: culvert",
            "plane: culvert, egress: sidecar",
            14,
            "`kind: tls`",
        ),
        ("rate: 100", "rate: fast", 10, "a whole number"),
        ("rate: 100", "pods: 9", 10, "a connection for each"),
        ("rate: 100", "rate: -1", 10, "a whole number"),
        ("rate: 100", "rate: []", 10, "give 1 to 32"),
        ("rate: 100", "rate: [1, 2]", 15, "only one of"),
        ("connections: 64", "kind: bulk", 14, "not of `kind: http`"),
        ("[10, 1000]", "[10, 70000]", 15, "give 1 to 10000"),
        ("[10, 1000]", "[10, 10]", 15, "rising order"),
        (
            "[paced, flat]",
            "[paced, flta]",
            16,
            "choose from paced, flat",
        ),
        (
            "[p50, proxyCpu]",
            "[p50, bitsPerSecond]",
            17,
            "does not give",
        ),
        (
            "against: theirs",
            "against: none",
            19,
            "choose from ours, theirs",
        ),
        ("must: 0.8", "must: 0", 19, "above 0"),
        ("figure: p50", "figure: p99", 19, "add this to"),
        ("[10, 1000]", "10", 20, "`against`"),
    ] {
        let printed = parse(&STUDY.replacen(from, to, 1))
            .err()
            .expect(to)
            .to_string();
        let place = format!("mine.yaml:{line}:");
        assert!(
            printed.contains(&place) && printed.contains(message),
            "{to}: {printed}"
        );
    }
}
