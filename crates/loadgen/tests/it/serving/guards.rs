//! Who may run load, fetch URLs and read the environment.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process_group};

use crate::harness::{FREE, Server, call, connect, connect_as_stranger, eventually, run_in};

/// A request line for each guarded route. All aim at the server itself.
fn guarded(server: &Server) -> Vec<String> {
    let own = server.http();
    [
        format!("/fortio/rest/run?n=1&url={own}"),
        format!("/fortio/?load=Start&n=1&url={own}"),
        format!("/fortio/fetch/{own}/debug"),
        format!("/fortio/fetch2/?url={own}"),
        "/fortio/rest/stop".to_owned(),
        "/fortio/rest/status".to_owned(),
        "/fortio/rest/dns?name=127.0.0.1".to_owned(),
        "/debug?env=dump".to_owned(),
    ]
    .map(|target| format!("GET {target}"))
    .to_vec()
}

#[test]
fn only_a_local_caller_is_served() {
    let server = Server::start(&[]);
    for line in guarded(&server) {
        let stranger = call(connect_as_stranger(server.http()), &line, &[], b"");
        assert!(
            stranger.status == 403 && stranger.text().contains("-allow-remote"),
            "{line}"
        );
        for header in [
            "Host: rebound.example",
            "Origin: http://other.example",
            "Sec-Fetch-Site: cross-site",
            "X-Forwarded-For: 192.0.2.1",
        ] {
            assert_eq!(
                call(connect(server.http()), &line, &[header], b"").status,
                403,
                "{line} {header}"
            );
        }
    }
    assert!(
        server
            .get("/debug/metrics")
            .text()
            .contains("\nfortio_runs_total 0\n")
    );
    for line in guarded(&server) {
        assert_eq!(
            call(connect(server.http()), &line, &[], b"").status,
            200,
            "{line}"
        );
    }
    assert!(
        server
            .get("/debug?env=dump")
            .text()
            .contains("\nCANARY=in the coal mine\n")
    );
    for open in ["GET /echo", "GET /debug", "GET /fortio/browse"] {
        assert_eq!(
            call(connect_as_stranger(server.http()), open, &[], b"").status,
            200
        );
    }
}

#[test]
fn allow_remote_admits_other_machines_but_not_other_sites() {
    let server = Server::start(&["-allow-remote"]);
    for line in guarded(&server) {
        let status =
            |header| call(connect_as_stranger(server.http()), &line, &[header], b"").status;
        assert_eq!(
            [
                status("Host: fortio.default"),
                status("Origin: http://other.example")
            ],
            [200, 403],
            "{line}"
        );
    }
}

#[test]
fn the_servers_own_proxies_do_not_make_a_stranger_local() {
    // Proxies must name the server's port before it starts, so it takes one that was just free.
    // On 127.0.0.7 nobody else takes it in between.
    let own = std::net::TcpListener::bind("127.0.0.7:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .to_string();
    let via = format!("{FREE} {own}");
    let server = Server::start(&["-http-port", &own, "-P", &via, "-M", &via]);
    for proxy in ["proxy", "multi"] {
        let reply = call(
            connect_as_stranger(server.address(proxy)),
            "GET /debug?env=dump",
            &[],
            b"",
        );
        assert_eq!(reply.status, 403, "{proxy}");
    }
}

#[test]
fn a_caller_behind_a_relay_on_loopback_needs_the_token() {
    let server = Server::start(&[]);
    let relay = Server::command("proxies", &["-P", &format!("{FREE} {}", server.http())]);
    let relayed = |line: &str, headers: &[&str]| call(connect(relay.http()), line, headers, b"");
    let bearer = format!("Authorization: Bearer {}", server.token());
    for line in guarded(&server) {
        let refused = relayed(&line, &[]);
        assert!(
            refused.status == 403 && refused.text().contains("token"),
            "{line}"
        );
        assert_eq!(
            relayed(&line, &["Authorization: Bearer 0"]).status,
            403,
            "{line}"
        );
        assert_eq!(
            relayed(&line, &[&bearer, "Origin: http://other.example"]).status,
            403,
            "{line}"
        );
        assert_eq!(relayed(&line, &[&bearer]).status, 200, "{line}");
    }
    let passed_on = relayed(
        &format!("GET /fortio/fetch2/?url={}", server.url("/debug")),
        &[&bearer, "A: b"],
    );
    assert!(passed_on.text().contains("A: b") && !passed_on.text().contains(server.token()));

    // As through a port-forward: the pages open, and the browser is made to ask for the token.
    let browser = ["User-Agent: Mozilla/5.0", "Sec-Fetch-Site: none"];
    assert_eq!(relayed("GET /fortio/browse", &browser).status, 200);
    assert!(relayed("GET /fortio/", &browser).text().contains("?signin"));
    let asked = relayed("GET /fortio/?signin=on", &browser);
    assert!(
        asked.status == 401
            && asked
                .header("Www-Authenticate")
                .unwrap()
                .starts_with("Basic")
    );

    let (token, port) = (server.token(), server.http().port());
    let link = format!("http://me:{token}@localhost:{port}/fortio/?signin=on");
    assert_eq!(server.link(), link);

    let curl = |flag: &str, address: std::net::SocketAddr, code| {
        let url = format!("http://{address}/debug?env=dump");
        run_in(
            server.directory(),
            &["curl", "-timeout=60s", flag, &url],
            code,
        )
        .0
        .contains("CANARY")
    };
    assert!(curl("-quiet", server.http(), 0));
    assert!(!curl("-quiet", relay.http(), 1));
    assert!(curl(
        &format!("-user=me:{}", server.token()),
        relay.http(),
        0
    ));
}

#[test]
fn a_relay_that_is_the_servers_parent_needs_the_chosen_token() {
    const TOKEN: &str = "sixteen-letters!";
    let directory = tempfile::tempdir().unwrap();
    let log = directory.path().join("log");
    // The server's port is known only from its log, which the shell reads before it becomes the relay.
    let script = r#"
        "$0" server -http-port 127.0.0.1:0 -grpc-port disabled -tcp-port disabled -udp-port disabled -redirect-port disabled &
        for _ in $(seq 600); do grep -q 'started!' log && break; sleep 0.1; done
        exec "$0" proxies -P "127.0.0.1:0 $(grep -o '127.0.0.1:[0-9]*' log)""#;
    let mut shell = Command::new("sh");
    shell
        .args(["-c", script, env!("CARGO_BIN_EXE_loadgen")])
        .current_dir(&directory);
    shell
        .env("LOADGEN_TOKEN", TOKEN)
        .stderr(fs::File::create(&log).unwrap());
    let mut shell = shell.process_group(0).spawn().unwrap();
    let printed = || fs::read_to_string(&log).unwrap();
    eventually(|| printed().matches("started!").count() == 2);
    let port = printed()
        .rsplit_once("127.0.0.1:")
        .unwrap()
        .1
        .split('"')
        .next()
        .unwrap()
        .parse()
        .unwrap();
    let statuses = ["A: b", &format!("Authorization: Bearer {TOKEN}")].map(|header| {
        call(
            connect(([127, 0, 0, 1], port).into()),
            "GET /debug?env=dump",
            &[header],
            b"",
        )
        .status
    });
    kill_process_group(Pid::from_child(&shell), Signal::KILL).unwrap();
    shell.wait().unwrap();
    assert_eq!(statuses, [403, 200]);
    assert!(!printed().contains(TOKEN));
}
