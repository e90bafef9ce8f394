//! Listening, TLS, the echoes below HTTP, the redirector, the proxies and `nc`.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Stdio;

use culvert_testkit::certs::TestCa;
use tempfile::TempDir;

use crate::harness::{FREE, Server, call, connect, loadgen, run_in};

#[test]
fn a_taken_http_port_is_fatal_and_another_is_only_logged() {
    let holder = TcpListener::bind(FREE).unwrap();
    let taken = holder.local_addr().unwrap().to_string();
    let server = Server::start(&["-grpc-port", &taken]);
    assert!(
        server
            .log
            .iter()
            .any(|line| line.contains(&taken) && line.contains("-grpc-port"))
    );
    for (command, flag) in [
        ("server", "-http-port"),
        ("report", "-http-port"),
        ("tcp-echo", "-tcp-port"),
    ] {
        let (_, error) = run_in(server.directory(), &[command, flag, &taken], 1);
        assert!(error.contains(&taken) && error.contains(flag), "{error}");
    }
}

#[test]
fn bad_flags_are_named() {
    let directory = TempDir::new().unwrap();
    for (flag, value) in [
        ("-http-port", "99999"),
        ("-P", "8888"),
        ("-P", "8888 nowhere"),
        ("-M", "8888"),
        ("-M", "8888 ftp://a"),
    ] {
        let (_, error) = run_in(directory.path(), &["server", flag, value], 2);
        assert!(error.contains(flag) && error.contains(value), "{error}");
    }
    assert!(
        run_in(directory.path(), &["proxies"], 1)
            .1
            .contains("-P or -M")
    );
}

#[test]
fn a_unix_socket_replaces_an_abandoned_one_and_is_removed_at_exit() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("http");
    drop(UnixListener::bind(&path).unwrap());
    // Another test's fork can hold the socket open for a moment.
    crate::harness::eventually(|| UnixStream::connect(&path).is_err());
    let mut server = Server::start(&["-http-port", path.to_str().unwrap()]);
    assert_eq!(
        call(UnixStream::connect(&path).unwrap(), "POST /", &[], b"hi").text(),
        "hi"
    );
    assert!(server.terminate().success());
    assert!(!path.exists());
}

#[test]
fn mutual_tls_admits_only_clients_of_the_authority() {
    let (directory, ca) = (TempDir::new().unwrap(), TestCa::new());
    let write = |name: &str, pem: &str| {
        let path = directory.path().join(name);
        std::fs::write(&path, pem).unwrap();
        format!("-{}={}", name.split('.').next().unwrap(), path.display())
    };
    let [own, foreign] = [("own", &ca), ("foreign", &TestCa::new())].map(|(name, ca)| {
        let issued = ca.issue_for_names(&["127.0.0.1"]);
        [
            write(&format!("cert.{name}"), &issued.certificate),
            write(&format!("key.{name}"), &issued.key),
        ]
    });
    let root = write("cacert", ca.root_pem());
    let server = Server::start(&["-grpc-port", FREE, "-mtls", &root, &own[0], &own[1]]);
    let (https, grpc) = (
        format!("https://{}/debug", server.http()),
        server.address("grpc").to_string(),
    );
    for (command, target) in [
        (&["curl"][..], &https),
        (&["curl", "-h2"], &https),
        (&["grpcping"], &grpc),
    ] {
        for (identity, code) in [(&own[..], 0), (&foreign[..], 1), (&[][..], 1)] {
            let identity = identity.iter().map(String::as_str);
            let args: Vec<&str> = command
                .iter()
                .copied()
                .chain(identity)
                .chain([&*root, target])
                .collect();
            let (reply, _) = run_in(directory.path(), &args, code);
            let names_the_client =
                reply.contains(" https TLS_") && reply.contains("\"\n\nGET /debug");
            assert_eq!(names_the_client, code == 0 && target == &https, "{reply}");
        }
    }
}

#[test]
fn the_tcp_proxy_relays_an_echo_and_its_half_close() {
    let echo = Server::command("tcp-echo", &["-tcp-port", FREE]);
    let proxy = Server::command(
        "proxies",
        &["-P", &format!("{FREE} {}", echo.address("tcp-echo"))],
    );
    let sent: Vec<u8> = (0..2_000_000_u32)
        .map(|index| (index % 251) as u8)
        .collect();
    let (stream, mut received) = (connect(proxy.address("proxy")), Vec::new());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (&stream)
                .write_all(&sent)
                .and_then(|()| stream.shutdown(Shutdown::Write))
                .unwrap()
        });
        (&stream).read_to_end(&mut received).unwrap();
    });
    assert!(received == sent);
}

#[test]
fn nc_talks_to_both_echoes() {
    let server = Server::start(&["-tcp-port", FREE, "-udp-port", FREE]);
    for target in [
        server.address("tcp-echo").to_string(),
        format!("udp://{}/", server.address("udp-echo")),
    ] {
        let mut nc = loadgen(&["nc", &target])
            .stdin(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        nc.stdin.as_ref().unwrap().write_all(b"hello").unwrap();
        let mut reply = [0; 5];
        nc.stderr.as_mut().unwrap().read_exact(&mut reply).unwrap();
        assert_eq!(&reply, b"hello");
        assert!(nc.wait().unwrap().success());
    }
}

#[test]
fn the_redirector_keeps_the_host_and_the_target() {
    let server = Server::command("redirect", &["-redirect-port", FREE]);
    let reply = server.get("/a?b=c");
    assert_eq!(
        (reply.status, reply.header("Location")),
        (303, Some("https://localhost/a?b=c"))
    );
}

#[test]
fn the_fan_out_joins_bodies_and_reports_the_first_failure() {
    let (good, bad) = (
        Server::start(&[]),
        Server::start(&["-echo-server-default-params=status=502"]),
    );
    let fanout = Server::command(
        "proxies",
        &["-M", &format!("{FREE} {} {}/", good.http(), bad.url(""))],
    );
    let reply = fanout.post("/", &[], b"ab");
    assert_eq!((reply.status, reply.text()), (502, "abab"));
    let seen = fanout.post("/debug?x", &["X-B3-Traceid: 7"], b"");
    for text in [
        "POST /debug?x",
        "X-B3-Traceid: 7",
        "X-Fortio-Multi-Id: 2",
        "X-On-Behalf-Of: 127.0.0.1:",
    ] {
        assert!(seen.text().contains(text), "{text} in {}", seen.text());
    }

    let closing = TcpListener::bind(FREE).unwrap();
    let targets = format!(
        "{FREE} {} {}",
        closing.local_addr().unwrap(),
        good.url("/debug")
    );
    std::thread::spawn(move || drop(closing.accept()));
    let reply = Server::command(
        "proxies",
        &[
            "-M",
            &targets,
            "-multi-mirror-origin=false",
            "-multi-serial-mode",
        ],
    )
    .post("/x", &[], b"");
    assert_eq!(reply.status, 503);
    assert!(
        reply.text().starts_with("Error for http://127.0.0.1:")
            && reply.text().contains("GET /debug ")
    );
}
