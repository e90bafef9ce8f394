//! TLS, mutual TLS and HBONE.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::sync::Arc;

use culvert_hbone::{Request, Responder, ServerTunnel};
use culvert_identity::Credentials;
use culvert_testkit::certs::TestCa;
use rustls::pki_types::PrivateKeyDer;
use serde_json::json;
use tempfile::TempDir;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::spawn_local;

use super::mock::{Mock, OK};
use super::{calls, every_server, load, run};
use crate::harness::{FREE, Server};

#[test]
fn certificates_are_checked_both_ways() {
    let (ca, directory) = (TestCa::new(), TempDir::new().unwrap());
    let issued = ca.issue_for_names(&["svc.invalid", "127.0.0.1"]);
    let write = |name: &str, pem: &str| {
        let path = directory.path().join(name);
        fs::write(&path, pem).unwrap();
        path.display().to_string()
    };
    let (root, foreign) = (
        write("root", ca.root_pem()),
        write("foreign", TestCa::new().root_pem()),
    );
    let (cert, key) = (
        write("cert", &issued.certificate),
        write("key", &issued.key),
    );
    let server = Server::start(&[
        "-cert",
        &cert,
        "-key",
        &key,
        "-cacert",
        &root,
        "-mtls",
        "-grpc-port",
        FREE,
    ]);
    let own = format!("-cert {cert} -key {key} -resolve 127.0.0.1");
    let url = format!("https://svc.invalid:{}", server.address("http").port());
    let (_, printed) = run(&format!("curl {own} {url}"), 1);
    assert!(printed.contains("root with -cacert"), "{printed}");

    for (protocol, port) in [("-stdclient", "http"), ("-h2", "http"), ("-grpc", "grpc")] {
        let port = server.address(port).port();
        for (flags, host, accepted) in [
            (format!("{own} -cacert {root}"), "svc.invalid", true),
            (
                format!("{own} -cacert {root} -H Host:other.invalid"),
                "127.0.0.1",
                true,
            ),
            (format!("{own} -k"), "other.invalid", true),
            (format!("{own} -cacert {root}"), "other.invalid", false),
            (format!("{own} -cacert {foreign}"), "svc.invalid", false),
            (own.clone(), "svc.invalid", false),
        ] {
            let result = calls(2, &format!("{protocol} {flags} https://{host}:{port}"));
            let causes = if accepted {
                json!({})
            } else {
                json!({"tls": 2})
            };
            assert_eq!(result["ErrorCauses"], causes, "{protocol} {flags} {host}");
        }
        // The server's alert races with its reset, so the cause may be either.
        let anonymous = calls(
            2,
            &format!("{protocol} -cacert {root} https://127.0.0.1:{port}"),
        );
        assert_eq!(anonymous["ErrorsDurationHistogram"]["Count"], 2);
    }
}

/// A proxy that relays to `allowed` addresses, and answers 401 for any other.
fn hbone_proxy(credentials: Arc<Credentials>, allowed: [SocketAddr; 5]) -> SocketAddr {
    let listener = std::net::TcpListener::bind(FREE).unwrap();
    let address = listener.local_addr().unwrap();
    listener.set_nonblocking(true).unwrap();
    let answer = move |request: Request, responder: Responder| {
        let target = request.authority.parse().unwrap();
        spawn_local(async move {
            if !allowed.contains(&target) {
                return responder.reject(http::StatusCode::UNAUTHORIZED);
            }
            let upstream = TcpStream::connect(target).await.unwrap();
            let _ = responder
                .accept(http::HeaderMap::new())
                .relay(upstream)
                .await;
        });
    };
    std::thread::spawn(move || {
        tokio::runtime::LocalRuntime::new()
            .unwrap()
            .block_on(async {
                let listener = TcpListener::from_std(listener).unwrap();
                while let Ok((socket, _)) = listener.accept().await {
                    let accepted =
                        ServerTunnel::accept(socket, credentials.server_config(), Arc::default());
                    spawn_local(async move {
                        if let Ok(tunnel) = accepted.await {
                            tunnel.serve(answer, std::future::pending()).await;
                        }
                    });
                }
            });
    });
    address
}

#[test]
fn load_goes_through_an_hbone_port_under_a_checked_identity() {
    const PROXY: &str = "spiffe://cluster.local/ns/shop/sa/cart";
    let (ca, directory, server) = (TestCa::new(), TempDir::new().unwrap(), every_server());
    ca.write_dir("cluster.local/ns/shop/sa/load", &directory);
    let [http, grpc, tcp] = ["http-echo", "grpc", "tcp-echo"].map(|name| server.address(name));
    let websocket = super::websocket::echo().address;
    let events = super::events::serve(&[(0, "data: a\n\n")]).address;
    let mix = directory.path().join("mix");
    fs::write(&mix, format!("http://{http}/\nhttp://{events}/")).unwrap();
    let proxy = hbone_proxy(ca.credentials(PROXY), [http, grpc, tcp, websocket, events]);
    let through = format!(
        "-hbone {proxy} -cert-dir {} -hbone-identity {PROXY}",
        directory.path().display()
    );

    for target in [
        format!("http://{http}/?size=200000"),
        format!("-keepalive=false http://{http}/"),
        format!("-h2 http://{http}/"),
        format!("-grpc {grpc}"),
        format!("-call grpc.health.v1.Health.Watch -stream-call-count 1 {grpc}"),
        format!("-targets {}", mix.display()),
        format!("-sse http://{events}/"),
        format!("ws://{websocket}/"),
        format!("tcp://{tcp}"),
        format!("-bulk tcp://{tcp}"),
    ] {
        let result = load(&format!("-qps 0 -c 4 -n 12 {through} {target}"));
        assert_eq!(result["ErrorCauses"], json!({}), "{target}");
        assert_eq!(result["DurationHistogram"]["Count"], 12);
    }
    let impostor = calls(2, &format!("{through}-impostor http://{http}/"));
    assert_eq!(impostor["ErrorCauses"], json!({"tls": 2}));
    let denied = calls(2, &format!("{through} http://{proxy}/"));
    assert_eq!(denied["ErrorCauses"], json!({"tunnel": 2}));
}

#[test]
fn a_self_signed_certificate_is_trusted_only_as_itself_and_in_date() {
    let directory = TempDir::new().unwrap();
    let make = |name: &str, last_year: i32| {
        let key = rcgen::KeyPair::generate().unwrap();
        let mut params = rcgen::CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
        params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        params.not_after = rcgen::date_time_ymd(last_year, 1, 1);
        let path = directory.path().join(name);
        fs::write(
            &path,
            params.self_signed(&key).unwrap().pem() + &key.serialize_pem(),
        )
        .unwrap();
        path.display().to_string()
    };
    let (current, other, expired) = (
        make("current", 3000),
        make("other", 3000),
        make("expired", 2001),
    );
    for (served, trusted, host, errors) in [
        (&current, &current, "127.0.0.1", 0),
        (&current, &current, "localhost", 1),
        (&current, &other, "127.0.0.1", 1),
        (&expired, &expired, "127.0.0.1", 1),
    ] {
        let server = Server::start(&["-cert", served, "-key", served]);
        let result = calls(
            1,
            &format!("-cacert {trusted} https://{host}:{}", server.http().port()),
        );
        assert_eq!(result["ErrorCauses"]["tls"].as_u64().unwrap_or(0), errors);
    }
}

#[test]
fn a_reply_that_ends_with_its_connection_needs_close_notify() {
    const UNFRAMED: &str = "HTTP/1.1 200 OK\r\n\r\nok";
    let own = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let key = PrivateKeyDer::Pkcs8(own.signing_key.serialize_der().into());
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let config = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![own.cert.der().clone()], key);
    let config = Arc::new(config.unwrap());
    for (reply, notify, causes) in [
        (UNFRAMED, false, json!({"truncated": 1})),
        (UNFRAMED, true, json!({})),
        (OK, false, json!({})),
        ("", false, json!({"closed": 1})),
    ] {
        let config = config.clone();
        let mock = Mock::start(move |peer| {
            let mut session = rustls::ServerConnection::new(config.clone()).unwrap();
            let mut tls = rustls::Stream::new(&mut session, peer.stream.get_mut());
            let mut lines = BufReader::new(&mut tls).lines();
            lines.find(|line| line.as_ref().unwrap().is_empty());
            tls.write_all(reply.as_bytes()).unwrap();
            if notify {
                tls.conn.send_close_notify();
            }
            tls.flush().unwrap();
        });
        let result = calls(1, &format!("-k https://{}/", mock.address));
        assert_eq!(result["ErrorCauses"], causes, "{reply:?} {notify}");
    }
}
