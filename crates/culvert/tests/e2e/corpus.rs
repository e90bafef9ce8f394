//! The policy engine's decision corpus, put to the real proxy over the wire.
//!
//! Every request comes from its stated address, over mTLS if it has a principal, and HTTP ones both
//! as HTTP/1.1 and as HTTP/2.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::io::{Read, Write};
use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};

use culvert_policy::cases::{self, Expected, Http, Request};
use culvert_policy::{Decision, Workload};
use culvert_testkit::certs::TestCa;
use culvert_testkit::netns::{Pod, Pods};
use culvert_yaml::File;
use serde::de::DeserializeOwned;

use crate::harness::frames::{Event, Frames, PREFACE};
use crate::harness::proxy::Proxy;
use crate::harness::tunnel::{Certificate, Tunnel, client_hello};
use crate::harness::wire::Wire;
use crate::pods::{capturing_proxy, connect, workload};

/// Marks an answer as the application's. It is no valid status line, frame or TLS record.
const ANSWER: &str = "from-the-application";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Protocol {
    Tcp,
    Http1,
    Http2,
}

struct Suite {
    folder: PathBuf,
    workload: Workload,
    cases: Vec<(Request, Decision)>,
}

#[test]
fn every_decision_holds_on_the_wire() {
    assert_eq!(replay("istio"), [""; 0]);
}

/// The engine's own corpus test holds these to their two causes.
#[test]
fn by_default_the_same_few_requests_are_refused_in_both_versions_of_http() {
    let differences = replay("");
    for form in ["Http1", "Http2"] {
        let refusal = format!("as {form}: deny, not allow");
        let refused = differences.iter().filter(|it| it.ends_with(&refusal));
        assert_eq!(refused.count(), 46, "{differences:#?}");
    }
    assert_eq!(differences.len(), 2 * 46, "{differences:#?}");
}

/// Describes each decision that is not Istio's, under this `CULVERT_STRICTNESS`.
fn replay(strictness: &str) -> Vec<String> {
    let suites = read_suites();
    let cases = suites.iter().flat_map(|suite| &suite.cases);
    let requests: Vec<_> = cases.map(|(request, _)| request).collect();
    let pods = Pods::new().unwrap();
    pods.server.capture().unwrap();
    // The proxy dials from the caller's address. If it drew the port of one of the caller's own
    // connections, connection tracking could not tell the two apart.
    for (pod, range) in [(&pods.client, "16384 39999"), (&pods.server, "40000 65000")] {
        pod.sysctl("net.ipv4.ip_local_port_range", range).unwrap();
    }
    let destinations = distinct(requests.iter().map(|request| request.destination.ip));
    let sources = distinct(requests.iter().map(|request| request.source.ip));
    settle(&sources, &pods.client, &pods.server);
    settle(&destinations, &pods.server, &pods.client);
    for port in distinct(requests.iter().map(|request| request.destination.port)) {
        pods.server.enter(|| start_application(port));
    }

    let (ca, dir) = (TestCa::new(), tempfile::tempdir().unwrap());
    let (mut asked, mut wrong) = (Vec::new(), Vec::new());
    for suite in &suites {
        let _proxy = pods
            .server
            .enter(|| start_proxy(suite, strictness, &destinations, &ca, dir.path()));
        let mut callers = Callers {
            ca: &ca,
            tunnels: HashMap::new(),
        };
        pods.client.enter(|| {
            for (request, decision) in &suite.cases {
                let expected = if has_mesh_identity(request) {
                    *decision
                } else {
                    Decision::Deny
                };
                for &form in forms(request) {
                    asked.push(form);
                    let got = callers.decide(request, form);
                    if got != expected {
                        let (suite, id) =
                            (suite.folder.file_name().unwrap().display(), &request.id);
                        wrong.push(format!("{suite} {id} as {form:?}: {got}, not {expected}"));
                    }
                }
            }
        });
    }
    let count = |form| asked.iter().filter(|&&asked| asked == form).count();
    assert_eq!(
        [Protocol::Tcp, Protocol::Http1, Protocol::Http2].map(count),
        [843, 4339, 4339]
    );
    assert_eq!(
        requests
            .iter()
            .filter(|request| !has_mesh_identity(request))
            .count(),
        8
    );
    wrong
}

/// HBONE knows only identities of the form `DOMAIN/ns/NAMESPACE/sa/ACCOUNT`. A sidecar accepts
/// others too, and a few cases use them; here they must fail the handshake.
fn has_mesh_identity(request: &Request) -> bool {
    request.source.principal.as_ref().is_none_or(|principal| {
        matches!(
            principal.split('/').collect::<Vec<_>>()[..],
            [_, "ns", _, "sa", _]
        )
    })
}

fn forms(request: &Request) -> &'static [Protocol] {
    match request.http {
        Some(_) => &[Protocol::Http1, Protocol::Http2],
        None => &[Protocol::Tcp],
    }
}

fn distinct<T: Ord>(items: impl Iterator<Item = T>) -> Vec<T> {
    Vec::from_iter(BTreeSet::from_iter(items))
}

/// Gives `ips` to the pod `home`, and tells the pod `away` how to reach them.
fn settle(ips: &[IpAddr], home: &Pod, away: &Pod) {
    for ip in ips {
        let gateway: IpAddr = match ip {
            IpAddr::V4(_) => home.ipv4().into(),
            IpAddr::V6(_) => home.ipv6().into(),
        };
        home.run("ip", &format!("address add {ip} dev eth0"))
            .unwrap();
        away.run("ip", &format!("route add {ip} via {gateway}"))
            .unwrap();
    }
}

fn start_application(port: u16) {
    let listener = TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)).unwrap();
    std::thread::spawn(move || {
        for stream in listener.incoming() {
            std::thread::spawn(|| answer(Wire::new(stream.unwrap())));
        }
    });
}

fn read_suites() -> Vec<Suite> {
    fn lines<T: DeserializeOwned>(path: PathBuf) -> impl Iterator<Item = T> {
        cases::read_lines(&File::read(&path).unwrap())
            .unwrap()
            .into_iter()
            .map(|(_, item)| item)
    }
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../policy/tests/cases");
    let folders: BTreeSet<_> = fs::read_dir(root)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    let suites = folders
        .into_iter()
        .filter(|folder| folder.join("requests.jsonl").exists());
    suites
        .map(|folder| Suite {
            workload: cases::read_workload(&File::read(&folder.join("workload.json")).unwrap())
                .unwrap(),
            cases: lines::<Request>(folder.join("requests.jsonl"))
                .zip(lines::<Expected>(folder.join("expected.jsonl")))
                .inspect(|(request, expected)| assert_eq!(request.id, expected.id))
                .map(|(request, expected)| (request, expected.decision))
                .collect(),
            folder,
        })
        .collect()
}

fn start_proxy(suite: &Suite, strictness: &str, ips: &[IpAddr], ca: &TestCa, dir: &Path) -> Proxy {
    let namespace = &suite.workload.namespace;
    ca.write_dir(&format!("cluster.local/ns/{namespace}/sa/app"), dir);
    let labels = serde_json::to_string(&suite.workload.labels).unwrap();
    fs::write(
        dir.join("proxy.yaml"),
        format!("version: 1\nworkload: {{labels: {labels}}}\n"),
    )
    .unwrap();
    let mesh = format!("workloads:\n{}", workload(namespace, "app", ips, ""));
    let mut command = capturing_proxy(&format!("{namespace}/app/app"), &mesh, dir);
    command.env("CULVERT_STRICTNESS", strictness);
    command.arg("--config").arg(dir.join("proxy.yaml"));
    Proxy::start(
        command
            .arg("--policies")
            .arg(suite.folder.join("policies.yaml")),
    )
}

/// Plays an application that speaks all three forms.
fn answer(mut wire: Wire) {
    if !wire.has_more() {
        return;
    }
    let start = wire.receive(3);
    if start == PREFACE[..3] {
        wire.expect(&PREFACE[3..]);
        let mut frames = Frames::server(wire);
        loop {
            match frames.next() {
                Event::Headers { stream, .. } => {
                    frames.headers(stream, &[(":status", "204"), (ANSWER, "1")], true)
                }
                Event::Closed => return,
                _ => {}
            }
        }
    }
    if start[0].is_ascii_uppercase() {
        wire.head();
        wire.offer(format!("HTTP/1.1 204 No Content\r\n{ANSWER}: 1\r\n\r\n"));
    } else {
        wire.offer(ANSWER);
    }
    wire.rest();
}

/// The callers of one suite. Requests that agree in addresses, identity and name share a tunnel.
struct Callers<'a> {
    ca: &'a TestCa,
    tunnels: HashMap<TunnelKey<'a>, Option<Tunnel>>,
}

type TunnelKey<'a> = (IpAddr, IpAddr, &'a str, Option<&'a str>);

impl<'a> Callers<'a> {
    fn decide(&mut self, request: &'a Request, form: Protocol) -> Decision {
        let (source, sni) = (request.source.ip, request.sni.as_deref());
        let destination = SocketAddr::new(request.destination.ip, request.destination.port);
        let Some(principal) = request.source.principal.as_deref() else {
            let opening = sni.map_or(b"\0opaque".to_vec(), client_hello);
            return ask(
                Wire::new(connect(source, destination, false)),
                request,
                form,
                &opening,
            );
        };
        let key = (source, destination.ip(), principal, sni);
        let tunnel = self.tunnels.entry(key).or_insert_with(|| {
            let issued = self.ca.issue_for_names(&[&format!("spiffe://{principal}")]);
            let certificate = Certificate {
                chain: issued.certificate,
                key: issued.key.to_string(),
            };
            let stream = connect(source, SocketAddr::new(destination.ip(), 15008), false);
            Tunnel::open(stream, Some(&certificate), sni).ok()
        });
        match tunnel
            .as_ref()
            .map(|tunnel| tunnel.connect(destination, b""))
        {
            Some(Ok(wire)) => ask(wire, request, form, b"\0opaque"),
            None | Some(Err(None | Some(401))) => Decision::Deny,
            Some(Err(Some(status))) => panic!("CONNECT got {status} for {request:?}"),
        }
    }
}

fn ask(
    mut wire: Wire<impl Read + Write>,
    request: &Request,
    form: Protocol,
    opening: &[u8],
) -> Decision {
    let Some(Http {
        method,
        host,
        path,
        headers,
    }) = &request.http
    else {
        wire.offer(opening);
        if !wire.has_more() {
            return Decision::Deny;
        }
        wire.expect(ANSWER);
        return Decision::Allow;
    };
    let (status, answered) = if form == Protocol::Http1 {
        let headers: String = headers
            .iter()
            .map(|(name, value)| format!("{name}: {value}\r\n"))
            .collect();
        wire.offer(format!(
            "{method} {path} HTTP/1.1\r\nHost: {host}\r\n{headers}\r\n"
        ));
        if !wire.has_more() {
            return Decision::Deny;
        }
        let response = wire.head();
        (response.status(), response.header(ANSWER).is_some())
    } else {
        let names: Vec<_> = headers
            .iter()
            .map(|(name, _)| name.to_lowercase())
            .collect();
        let mut fields = vec![
            (":method", &**method),
            (":scheme", "http"),
            (":authority", host),
            (":path", path),
        ];
        fields.extend(
            names
                .iter()
                .zip(headers)
                .map(|(name, (_, value))| (&**name, &**value)),
        );
        let mut frames = Frames::client(wire);
        frames.headers(1, &fields, true);
        let response = frames.next();
        if !matches!(response, Event::Headers { .. }) {
            return Decision::Deny;
        }
        (
            response.field(":status").unwrap().parse().unwrap(),
            response.field(ANSWER).is_some(),
        )
    };
    match (status, answered) {
        (204, true) => Decision::Allow,
        (403, false) => Decision::Deny,
        (401, false) => Decision::Unauthenticated,
        (400, false) => Decision::BadRequest,
        _ => panic!("{form:?} got {status} for {request:?}"),
    }
}
