//! `HTTP_PROXY`, `HTTPS_PROXY` and `NO_PROXY`.

use std::net::TcpStream;

use tempfile::TempDir;

use super::assert_contains;
use super::mock::{Mock, OK};
use crate::harness::{FREE, Server, call, connect, loadgen};

/// Runs `line` with only these variables, expecting the exit status `code`. Returns stderr.
#[track_caller]
fn run_with(variables: &[(&str, &str)], line: &str, code: i32) -> String {
    let mut command = loadgen(&Vec::from_iter(line.split(' ')));
    let command = command.env_clear().envs(variables.iter().copied());
    let output = command.output().unwrap();
    let printed = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(code), "{line}: {printed}");
    printed
}

const TWO_CALLS: &str = "load -timeout 60s -qps 0 -c 1 -n 2";

#[test]
fn the_standard_client_sends_whole_urls_to_the_proxy() {
    let proxy = Mock::answering(OK);
    let value = format!("http://me:secret@{}", proxy.address);
    let line = format!("{TWO_CALLS} -stdclient http://shop.invalid:81/a?b");
    let printed = run_with(&[("http_proxy", &value)], &line, 0);
    assert_contains(&printed, &format!("HTTP proxy {}", proxy.address));
    assert!(!printed.contains("secret"), "{printed}");
    assert_eq!(proxy.requests().len(), 2);
    for request in proxy.requests() {
        assert!(request.starts_with("GET http://shop.invalid:81/a?b HTTP/1.1\r\n"));
        assert_contains(&request, "Proxy-Authorization: Basic bWU6c2VjcmV0\r\n");
    }
}

#[test]
fn each_step_of_a_redirect_has_its_own_way() {
    let moved =
        |to: &str| format!("HTTP/1.1 302 Found\r\nLocation: {to}\r\nContent-Length: 0\r\n\r\n");
    let last = Mock::answering(OK);
    let proxy = Mock::answering(moved(&last.url()));
    let first = Mock::answering(moved("http://shop.invalid/"));
    let value = format!("http://me:secret@{}", proxy.address);
    let line = format!("curl -timeout 60s -L {}", first.url());
    run_with(&[("HTTP_PROXY", &value)], &line, 0);
    assert!(proxy.requests()[0].starts_with("GET http://shop.invalid/ "));
    for request in [&first.requests()[0], &last.requests()[0]] {
        assert!(request.starts_with("GET / ") && !request.contains("Proxy-"));
    }
}

#[test]
fn https_goes_through_a_tunnel() {
    let own = rcgen::generate_simple_self_signed(["shop.invalid".to_owned()]).unwrap();
    let directory = TempDir::new().unwrap();
    let pem = directory.path().join("own.pem").display().to_string();
    std::fs::write(&pem, own.cert.pem() + &own.signing_key.serialize_pem()).unwrap();
    let server = Server::start(&["-cert", &pem, "-key", &pem]);
    let target = server.http();
    let proxy = Mock::start(move |peer| {
        peer.receive();
        peer.send("HTTP/1.1 200 OK\r\n\r\n");
        let far = TcpStream::connect(target).unwrap();
        let near = peer.stream.get_ref();
        std::thread::scope(|scope| {
            scope.spawn(|| std::io::copy(&mut &far, &mut &*near));
            let _ = std::io::copy(&mut &*near, &mut &far);
        });
    });
    let refusing = Mock::answering("HTTP/1.1 407 Who\r\nContent-Length: 0\r\n\r\n");
    for client in ["-stdclient", "-h2"] {
        let line = format!("curl -timeout 60s {client} -cacert {pem} https://shop.invalid/");
        run_with(&[("HTTPS_PROXY", &proxy.url())], &line, 0);
        let printed = run_with(&[("HTTPS_PROXY", &refusing.url())], &line, 1);
        assert_contains(&printed, "answered CONNECT with 407");
    }
    assert!(proxy.requests()[1].starts_with("CONNECT shop.invalid:443 HTTP/1.1\r\n"));

    let url = proxy.url();
    let variables = [("HTTPS_PROXY", &*url), ("NO_PROXY", "other.invalid")];
    let fetcher = Server::with_variables("server", &["-cacert", &pem], &variables);
    let reply = fetcher.get("/fortio/fetch2/?url=https://shop.invalid/debug");
    assert_contains(reply.text(), "GET /debug HTTP/1.1");
}

#[test]
fn the_servers_fan_out_and_fetch2_go_through_the_proxy() {
    let proxy = Mock::answering(OK);
    let value = format!("http://me:secret@{}", proxy.address);
    let variables = [("HTTP_PROXY", &*value), ("NO_PROXY", "other.invalid")];
    let fanout = format!("{FREE} http://shop.invalid:81");
    let server = Server::with_variables("server", &["-M", &fanout], &variables);
    let replies = [
        server.get("/fortio/fetch2/?url=shop.invalid:81/a?b"),
        call(connect(server.address("multi")), "GET /a?b", &[], b""),
    ];
    assert_eq!(replies.map(|reply| reply.status), [200; 2]);
    assert_eq!(proxy.requests().len(), 2);
    for request in proxy.requests() {
        assert!(request.starts_with("GET http://shop.invalid:81/a?b HTTP/1.1\r\n"));
        assert_contains(&request, "Proxy-Authorization: Basic bWU6c2VjcmV0\r\n");
    }
}

#[test]
fn a_client_that_does_not_use_the_proxy_says_so() {
    let proxy = Mock::answering(OK);
    let url = proxy.url();
    let variables = [("HTTP_PROXY", &*url), ("HTTPS_PROXY", &*url)];
    // A label this long is refused without asking any name server.
    let host = format!("{}.invalid", "a".repeat(64));
    for (client, warning) in [
        (
            "-keepalive",
            "HTTP_PROXY is set but not used: add -stdclient",
        ),
        ("-h2", "HTTP_PROXY is set but not used: HTTP/2"),
        ("-grpc", "HTTPS_PROXY is set but not used: gRPC"),
    ] {
        let line = format!("{TWO_CALLS} -allow-initial-errors {client} {host}");
        assert_contains(&run_with(&variables, &line, 0), warning);
    }
    let exempt = [variables[0], ("NO_PROXY", ".invalid")];
    let printed = run_with(&exempt, &format!("curl -stdclient {host}"), 1);
    assert!(printed.contains("lookup") && !printed.contains("PROXY"));
    assert_eq!(proxy.requests(), [""; 0]);

    let socks = [("HTTP_PROXY", "socks5://127.0.0.1:1")];
    let printed = run_with(&socks, &format!("curl -stdclient {host}"), 1);
    assert_contains(&printed, "HTTP_PROXY must have the form");
}
