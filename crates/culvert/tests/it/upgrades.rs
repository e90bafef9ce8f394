//! SIGUSR2, which replaces the process and cuts no connection.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::path::Path;

use culvert_policy::Signer;
use culvert_proto::tls::SavedRecords;
use serde_json::json;
use socket2::{Domain, Socket, Type};

use crate::harness::frames::{Event, Frames};
use crate::harness::pair::{Pair, Server, call};
use crate::harness::proxy::Proxy;
use crate::harness::wire::{End, Wire, converse, exchange_bulk, fill};
use crate::harness::{CLIENT, DEADLINE, SERVER, STRANGER, authorization, resource, under_load};
use crate::http1::{WEBSOCKET_REQUEST, WEBSOCKET_RESPONSE};
use crate::rules::{deny_path, deny_principal};

const UNITS: &str = "culvert_handover_units_total";

/// A connection through a tunnel, and one in plaintext.
fn both_ways(pair: &Pair) -> [(Wire, Wire); 2] {
    let Server { application, .. } = &pair.server;
    [
        pair.connect(),
        (pair.server.call_in_plaintext(), application.accept()),
    ]
}

fn upgrade_both(pair: &Pair) {
    pair.server.proxy.upgrade();
    pair.client.upgrade();
}

#[test]
fn connections_and_listeners_outlast_the_process_and_each_is_logged_once() {
    let mut pair = Pair::start("");
    let mut flows = both_ways(&pair);
    flows
        .iter_mut()
        .for_each(|(a, b)| exchange_bulk(a, b, 1000));
    let probe = pair.server.proxy.listener("readiness");
    under_load(
        || assert_eq!(Wire::connect(probe).get("/healthz/ready").status(), 200),
        |_| upgrade_both(&pair),
    );
    assert!(pair.server.proxy.wait_for_exit().success());

    let server = &pair.server.proxy;
    assert_eq!(server.metric(UNITS, &["receiver", "moved"]), 2.0);
    // A tunnel's socket, its stream's, and the two of the plaintext connection.
    server.wait_for_use("connections", 4);
    for (mut caller, mut application) in flows {
        exchange_bulk(&mut caller, &mut application, 1_000_000);
        caller.finish();
        application.expect_end(End::Fin);
        application.finish();
        caller.expect_end(End::Fin);
    }
    server.wait_for_use("connections", 0);
    server.wait_for_metric("istio_tcp_connections_closed_total", &[], 2.0);
    assert_eq!(
        server.metric("istio_tcp_connections_opened_total", &[]),
        2.0
    );
    assert_eq!(server.metric("istio_tcp_sent_bytes_total", &[]), 2e6);
    for (proxy, count) in [(server, 2), (&pair.client, 1)] {
        let logged = || Some(proxy.logged(&["connection complete"])).filter(|it| it.len() == count);
        for line in crate::harness::eventually("the access log", logged) {
            assert_eq!([&line["bytes_sent"], &line["bytes_recv"]], [1_001_000; 2]);
        }
    }
    both_ways(&pair)
        .iter_mut()
        .for_each(|(a, b)| converse(a, b));
}

#[test]
fn full_buffers_half_closes_and_resets_carry_over() {
    let pair = Pair::start("");
    let (stalled, half_closed, reset) = (both_ways(&pair), both_ways(&pair), both_ways(&pair));
    let sent = stalled.each_ref().map(|(caller, _)| fill(&[caller]));
    half_closed.iter().for_each(|(caller, _)| caller.finish());
    upgrade_both(&pair);
    for ((caller, mut application), sent) in stalled.into_iter().zip(sent) {
        caller.finish();
        let (received, end) = application.rest();
        assert_eq!((received.len(), end), (sent, End::Fin));
    }
    for (mut caller, mut application) in half_closed {
        application.expect_end(End::Fin);
        application.send("late");
        application.finish();
        assert_eq!(caller.rest(), ("late".into(), End::Fin));
    }
    for (caller, mut application) in reset {
        caller.reset();
        application.expect_end(End::Reset);
    }
}

#[test]
fn requests_go_on_from_the_middle_and_later_ones_are_judged() {
    let pair = Pair::start(&deny_path("/admin"));
    let (mut requests, mut sockets) = (both_ways(&pair), both_ways(&pair));
    for (caller, application) in &mut sockets {
        caller.send(WEBSOCKET_REQUEST);
        application.head();
        application.send(WEBSOCKET_RESPONSE);
        caller.head();
    }
    let mut streams = both_ways(&pair).map(|(a, b)| Frames::pair(a, b));
    for (caller, application) in &mut streams {
        let grpc = [("content-type", "application/grpc")];
        caller.request(1, "POST", "/a.Chat/Talk", &grpc, false);
        assert_eq!(application.next().field(":path"), Some("/a.Chat/Talk"));
        application.headers(1, &[(":status", "200")], false);
        assert_eq!(caller.next().field(":status"), Some("200"));
    }

    requests
        .iter_mut()
        .for_each(|(caller, _)| caller.send("POST /up HTTP/1.1\r\nHo"));
    upgrade_both(&pair);
    for (caller, application) in &mut requests {
        caller.send("st: app\r\nContent-Length: 4\r\n\r\nbo");
        application.head();
        application.expect("bo");
        application.send("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1");
        assert_eq!(caller.head().header("connection"), None);
    }
    upgrade_both(&pair);
    for (caller, application) in &mut requests {
        caller.send("dy");
        application.expect("dy");
        application.send("0\r\n0123456789abcdef\r\n0\r\n\r\n");
        assert_eq!(caller.chunk().unwrap(), b"0123456789abcdef");
        caller.expect("0\r\n\r\n");
        assert_eq!(caller.get("/admin").status(), 403);
    }
    sockets.iter_mut().for_each(|(a, b)| converse(a, b));
    for (caller, application) in &mut streams {
        caller.data(1, "ping", false);
        assert_eq!(application.next(), Event::data(1, "ping", false));
        application.headers(1, &[("grpc-status", "0")], true);
        assert_eq!(caller.next().field("grpc-status"), Some("0"));
        caller.request(3, "GET", "/admin", &[], true);
        assert_eq!(caller.next().field(":status"), Some("403"));
    }
    (pair.server.proxy).wait_for_metric("istio_requests_total", &[r#"response_code="200""#], 4.0);
}

#[test]
fn an_observer_reports_a_request_that_began_before() {
    let pair = Pair::with_variables("", &[("CULVERT_HTTP_METRICS", "true")]);
    let mut flows = both_ways(&pair);
    for (caller, application) in &mut flows {
        caller.send_get("/slow");
        application.head();
    }
    upgrade_both(&pair);
    for (caller, application) in &mut flows {
        application.send("HTTP/1.1 204 No Content\r\n\r\n");
        caller.head();
    }
    (pair.server.proxy).wait_for_metric("istio_requests_total", &[r#"response_code="204""#], 2.0);
}

/// Gives the next process other policies, which the running one does not follow.
fn set_successors_policies(server: &Server, policies: &str) {
    let (config, file) = (server.path("server.yaml"), server.path("next.yaml"));
    fs::write(file, policies).unwrap();
    let text = fs::read_to_string(&config).unwrap();
    fs::write(
        config,
        text.replace("policies: policies", "policies: next.yaml"),
    )
    .unwrap();
}

#[test]
fn the_successor_resets_what_its_policy_denies_before_a_byte_moves() {
    let pair = Pair::start("");
    let stranger = pair.server.client(STRANGER);
    let mut allowed = pair.connect();
    let plaintext = (
        pair.server.call_in_plaintext(),
        pair.server.application.accept(),
    );
    let denied = [pair.server.connect_through(&stranger), plaintext];
    let rules = format!("{{rules: [{{from: [{{source: {{principals: [{CLIENT}]}}}}]}}]}}");
    set_successors_policies(&pair.server, &authorization("only-web", &rules));
    pair.server.proxy.upgrade();
    for (mut caller, mut application) in denied {
        caller.offer("denied");
        assert_eq!(application.rest(), (String::new(), End::Reset));
        caller.expect_nothing();
    }
    converse(&mut allowed.0, &mut allowed.1);
    (pair.server.proxy).wait_for_metric("istio_tcp_connections_closed_total", &["DENY"], 2.0);
}

#[test]
fn the_successor_judges_open_requests_too() {
    let pair = Pair::start(&deny_path("/admin"));
    let [mut denied, mut allowed] = ["/private", "/public"].map(|path| {
        let (mut caller, mut application) = pair.connect();
        caller.send_get(path);
        application.head();
        (caller, application)
    });
    let policies = deny_path("/private") + &deny_principal(STRANGER);
    set_successors_policies(&pair.server, &policies);
    pair.server.proxy.upgrade();
    for (_, application) in [&mut denied, &mut allowed] {
        application.offer("HTTP/1.1 204 No Content\r\n\r\n");
    }
    denied.0.expect_nothing();
    assert_eq!(allowed.0.head().status(), 204);
}

#[test]
fn a_successor_that_fails_leaves_the_old_process_serving() {
    let server = Server::start("");
    server.ca.write_dir(CLIENT, server.path("client"));
    let mut command = server.client_command("client", SERVER, server.proxy.listener("inbound"), "");
    let (program, real) = (server.path("culvert"), command.get_program().to_owned());
    let client = Proxy::start(command.arg0(&program));
    let (mut caller, mut application) = server.connect_through(&client);
    let mut fails = |cause: &str| {
        let error = client.try_upgrade().unwrap_err();
        assert!(error.contains(cause), "{error}");
        converse(&mut caller, &mut application);
        converse(&mut call(&client), &mut server.application.accept());
    };

    fails("cannot run");
    symlink("/bin/false", &program).unwrap();
    fails("did not get ready");
    fs::remove_file(&program).unwrap();
    symlink(real, &program).unwrap();
    // The running process does not follow its configuration file.
    let config = server.path("client.yaml");
    let text = fs::read_to_string(&config).unwrap();
    server.ca.write_dir(STRANGER, server.path("stranger"));
    fs::write(
        &config,
        text.replace("certDir: client", "certDir: stranger"),
    )
    .unwrap();
    fails("identity was not proved");
    fs::write(&config, text).unwrap();

    client.upgrade();
    converse(&mut caller, &mut application);
}

#[test]
fn a_successor_without_an_issuers_keys_leaves_only_the_requests_that_need_them() {
    let (signer, token) = (Signer::generate().unwrap(), |issuer| json!({"iss": issuer}));
    let inline = format!("jwks: '{}'", signer.jwks());
    let rules = |shop: &str| {
        let rules = format!("{{jwtRules: [{{issuer: shop, {shop}}}, {{issuer: bank, {inline}}}]}}");
        resource("RequestAuthentication", "jwt", &rules)
    };
    let server = Server::start(&rules(&inline));
    // It holds the port, and does not listen.
    let issuer = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    (issuer.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())).unwrap();
    let address = issuer.local_addr().unwrap().as_socket().unwrap();
    set_successors_policies(&server, &rules(&format!("jwksUri: 'http://{address}/'")));

    let (mut caller, mut application) = (server.call_in_plaintext(), server.application.accept());
    for (issuer, is_refused) in [("shop", true), ("bank", false)] {
        let token = signer.sign(&token(issuer)).unwrap();
        caller.send(format!(
            "GET / HTTP/1.1\r\nHost: app\r\nAuthorization: Bearer {token}\r\n\r\n"
        ));
        application.head();
        let error = server.proxy.try_upgrade().err().unwrap_or_default();
        assert_eq!(error.contains("JWT keys"), is_refused, "{error}");
        assert_eq!(error.is_empty(), !is_refused, "{error}");
        application.send("HTTP/1.1 204 No Content\r\n\r\n");
        assert_eq!(caller.head().status(), 204);
        server.proxy.wait_for_log(&[r#""message":"stopped""#]);
    }
}

/// A connection that stays with the old process, whose successor has taken over.
fn left_behind(deadline: &str) -> (Pair, (Wire, Wire)) {
    let settings = format!("recordLayer: rustls\ndrainDeadline: {deadline}");
    let pair = Pair::around(Server::start_with(
        Ipv4Addr::LOCALHOST.into(),
        "",
        &settings,
    ));
    let (mut caller, mut application) = pair.connect();
    converse(&mut caller, &mut application);
    pair.server.proxy.request_upgrade();
    pair.server.proxy.wait_for_successor(0);
    (pair, (caller, application))
}

#[test]
fn connections_that_stay_behind_are_counted_in_the_log() {
    let (pair, _flow) = left_behind("15s");
    let line = (pair.server.proxy).wait_for_log(&["connections are left", "cannot move"]);
    assert_eq!(line["connections"], 1);
}

#[test]
fn a_second_upgrade_says_that_it_waits_for_the_first_process() {
    let (pair, (caller, application)) = left_behind("10m");
    let proxy = &pair.server.proxy;
    proxy.request_upgrade();
    proxy.wait_for_log(&["the upgrade waits"]);
    drop((caller, application));
    proxy.wait_for_successor(1);
    converse(
        &mut pair.server.call_in_plaintext(),
        &mut pair.server.application.accept(),
    );
}

#[test]
fn the_hand_over_can_be_turned_off() {
    let server = Server::with_variables("", &[("CULVERT_HANDOVER", "false")]);
    let error = server.proxy.try_upgrade().unwrap_err();
    assert!(error.contains("CULVERT_HANDOVER is false"), "{error}");
    converse(
        &mut server.call_in_plaintext(),
        &mut server.application.accept(),
    );
}

#[test]
fn systemd_is_told_of_readiness_and_of_the_new_main_process() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("notify");
    let systemd = UnixDatagram::bind(&path).unwrap();
    systemd.set_read_timeout(Some(DEADLINE)).unwrap();
    let next = || {
        let mut state = [0; 64];
        let len = rustix::io::retry_on_intr(|| rustix::io::read(&systemd, &mut state)).unwrap();
        String::from_utf8_lossy(&state[..len]).into_owned()
    };
    let server = Server::with_variables("", &[("NOTIFY_SOCKET", path.to_str().unwrap())]);
    assert_eq!(next(), "READY=1");
    for _ in 0..2 {
        server.proxy.upgrade();
        assert_eq!(next(), format!("MAINPID={}", server.proxy.pid()));
    }
}

/// If this fails, the state's layout has changed. `docs/upgrades.md` says what that takes.
#[test]
fn the_samples_of_each_version_are_read_and_written_unchanged() {
    for version in culvert_handover::VERSIONS {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join(format!("tests/samples/handover/v{version}"));
        let files = Vec::from_iter(fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()));
        assert!(files.len() > 1);
        for path in files {
            let (sample, now) = (fs::read(&path).unwrap(), std::time::Instant::now());
            let again = match path.ends_with("secrets") {
                true => (culvert_codec::decode::<SavedRecords>(&sample, now))
                    .map(|it| culvert_codec::encode(&it, now).to_vec()),
                false => culvert_proxy::recode_unit(&sample, version),
            };
            assert!(again.as_ref() == Ok(&sample), "{path:?}: {:?}", again.err());
        }
    }
}
