//! Who may run load, fetch URLs and read the environment.

use crate::harness::{FREE, Server, call, connect, connect_as_stranger};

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
    assert_eq!(
        call(
            connect(server.address("proxy")),
            "GET /debug?env=dump",
            &[],
            b""
        )
        .status,
        200
    );
}
