//! Real clients and servers must see the same through the proxy as without it.
//!
//! A client runs its cases and prints a line for each, with what it got and what its server saw. The
//! servers leave out the headers that the proxy is documented to add.

mod waypoint;

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::{fs, thread};

use culvert_testkit::netns::Pods;

use self::waypoint::Waypoint;
use crate::harness::pair::{Pair, Server};
use crate::harness::{authorization, pattern};

type Outcomes = BTreeMap<String, String>;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Direct,
    /// Through a tunnel, to a port that a rule has inspected.
    Tunnel,
    /// To such a port from outside the mesh.
    Plaintext,
    /// Through a tunnel, to a port that is only watched.
    Observed,
    /// Through a waypoint, which has connections of its own to the server.
    Waypoint,
}

#[test]
fn go() {
    compare(go_program, |address| run(go_program().arg(address)));
}

#[test]
fn python_http() {
    compare(go_program, |address| run(python("http").arg(address)));
}

#[test]
fn python_grpc() {
    compare(
        || python("grpc"),
        |address| run(python("grpc").arg(address)),
    );
}

#[test]
fn python_websocket() {
    compare(
        || python("websocket"),
        |address| run(python("websocket").arg(address)),
    );
}

#[test]
fn node_http1() {
    compare(|| node("http1"), |address| run(node("http1").arg(address)));
}

#[test]
fn node_http2() {
    compare(|| node("http2"), |address| run(node("http2").arg(address)));
}

#[test]
fn curl() {
    const CASES: [&str; 11] = [
        "/echo",
        "/bytes?n=1000 --head",
        "/trailers",
        "/hints",
        "/cookies?n=150&size=100",
        "/echo --data a=1 --cookie b=2;c=3",
        "/echo --upload-file large",
        "/echo --upload-file large --header Transfer-Encoding:chunked",
        "/echo --upload-file large --header Expect:100-continue",
        "/status?code=204 --request DELETE",
        r#"/echo?{"a":[1|2]} --globoff"#,
    ];
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("large"), pattern(3_000_000, 1)).unwrap();
    let versions = ["--http1.1", "--http2-prior-knowledge"];
    let cases = versions.map(|version| CASES.map(|case| format!("{case} {version}")));
    // The last offers an upgrade to HTTP/2, which the server ignores.
    let others = [
        "/echo --http1.0",
        "/trailers --http1.0",
        "/trailers --http2",
    ]
    .map(String::from);
    compare(go_program, |address| {
        let outcomes = cases.iter().flatten().chain(&others).map(|case| {
            let output = (Command::new("curl").current_dir(&dir))
                .args([
                    "--disable",
                    "--silent",
                    "--show-error",
                    "--include",
                    "--noproxy",
                    "*",
                ])
                .args([
                    "--max-time",
                    "20",
                    "--expect100-timeout",
                    "20",
                    "--header",
                    "Host: app.test",
                ])
                .args(format!("http://{address}{case}").split(' '))
                .output()
                .unwrap();
            let outcome = match output.status.success() {
                true => output.stdout.escape_ascii().to_string(),
                false => format!("FAILED: {}", output.stderr.escape_ascii()),
            };
            (case.clone(), outcome)
        });
        outcomes.collect()
    });
}

/// Runs `client` in every way at once, each against a server of its own.
fn compare(server: fn() -> Command, client: impl Fn(&str) -> Outcomes + Sync) {
    let client = &client;
    let [(_, direct), others @ ..] = thread::scope(|scope| {
        [
            Way::Direct,
            Way::Tunnel,
            Way::Plaintext,
            Way::Observed,
            Way::Waypoint,
        ]
        .map(|way| (way, scope.spawn(move || outcomes(way, server, client))))
        .map(|(way, thread)| (way, thread.join().unwrap()))
    });
    assert!(!direct.is_empty());
    for (case, outcome) in &direct {
        assert!(
            !outcome.contains("FAILED"),
            "{case}, with no proxy: {outcome}"
        );
    }
    let mut differences = String::new();
    for (way, outcomes) in &others {
        assert!(outcomes.keys().eq(direct.keys()), "{way:?}: {outcomes:?}");
        let differs = |(case, got): &(&String, &String)| match way {
            Way::Waypoint => waypoint::differs(case, got, &direct[*case]),
            _ => **got != direct[*case],
        };
        for (case, got) in outcomes.iter().filter(differs) {
            let (wanted, got) = (
                near_difference(&direct[case], got),
                near_difference(got, &direct[case]),
            );
            differences += &format!(
                "\n{case}\n  {:>9}: {wanted}\n  {:>9}: {got}",
                "Direct",
                format!("{way:?}")
            );
        }
    }
    assert!(differences.is_empty(), "{differences}");
}

fn outcomes(
    way: Way,
    server: fn() -> Command,
    client: impl Fn(&str) -> Outcomes + Sync,
) -> Outcomes {
    let action = match way {
        Way::Direct => {
            let (_application, address) = Application::start(server());
            return client(&address.to_string());
        }
        Way::Waypoint => {
            return Pods::new()
                .unwrap()
                .client
                .enter(|| routed(server, &client));
        }
        Way::Tunnel | Way::Plaintext => "DENY",
        Way::Observed => "AUDIT",
    };
    let (_application, address) = Application::start(server());
    let spec = format!("{{action: {action}, rules: [to: [operation: {{paths: [/admin]}}]]}}");
    let pair = Pair::around(Server::in_front_of(address, &authorization("admin", &spec)));
    let entrance = match way {
        Way::Plaintext => pair.server.proxy.listener("plaintext"),
        _ => pair.client.listener("forward"),
    };
    let outcomes = client(&entrance.to_string());
    let judged = (pair.server.proxy).metric("culvert_http_requests_total", &[]);
    assert_eq!(judged > 0.0, way != Way::Observed, "{way:?}");
    outcomes
}

fn routed(server: fn() -> Command, client: impl Fn(&str) -> Outcomes) -> Outcomes {
    let (_application, address) = Application::start(server());
    let waypoint = Waypoint::in_front_of(address);
    let outcomes = client(&waypoint.client.listener("forward").to_string());
    assert!(
        waypoint
            .proxy
            .metric("istio_requests_total", &[r#"reporter="waypoint""#])
            > 0.0
    );
    outcomes
}

/// The part of `text` in which it first differs from `other`.
fn near_difference(text: &str, other: &str) -> String {
    let same = text.chars().zip(other.chars()).take_while(|(a, b)| a == b);
    text.chars()
        .skip(same.count().saturating_sub(60))
        .take(240)
        .collect()
}

fn run(client: &mut Command) -> Outcomes {
    let output = client.stderr(Stdio::inherit()).output().unwrap();
    assert!(output.status.success(), "{client:?}: {}", output.status);
    let text = String::from_utf8_lossy(&output.stdout);
    let lines = text.lines().map(|line| line.split_once('\t').expect(line));
    (lines.map(|(case, outcome)| (case.to_owned(), outcome.to_owned()))).collect()
}

struct Application(Child);

impl Application {
    fn start(mut command: Command) -> (Self, SocketAddr) {
        let mut application = Self(command.stdout(Stdio::piped()).spawn().unwrap());
        let mut lines = BufReader::new(application.0.stdout.take().unwrap()).lines();
        let address = lines.next().expect("the server did not start").unwrap();
        (application, address.parse().unwrap())
    }
}

impl Drop for Application {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/e2e/clients")
        .join(name)
}

fn go_program() -> Command {
    static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
        let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("go-clients");
        let mut build = Command::new("go");
        build.args(["build", "-buildvcs=false", "-o"]).arg(&program);
        run(build.current_dir(source("go")).env("CGO_ENABLED", "0"));
        program
    });
    Command::new(&*BUILT)
}

fn python(suite: &str) -> Command {
    script("python3", "python.py", suite)
}

fn node(suite: &str) -> Command {
    script("node", "node.mjs", suite)
}

fn script(interpreter: &str, name: &str, suite: &str) -> Command {
    let mut command = Command::new(interpreter);
    command.arg(source(name)).arg(suite);
    command
}
