//! Servers that misbehave: every call ends, is counted under its cause, and is sent only once.

use std::io::Read;

use bytes::Bytes;
use h2::Reason;
use serde_json::{Value, json};

use super::mock::{H2, Mock, OK, Peer, closed_port};
use super::{assert_contains, calls, load, run};

#[track_caller]
fn assert_all_fail(result: &Value, cause: &str) {
    let count = &result["DurationHistogram"]["Count"];
    assert_eq!(result["ErrorCauses"], json!({cause: count}));
    assert_eq!(&result["ErrorsDurationHistogram"]["Count"], count);
}

/// Reads one request, then does `then`.
fn after_request(then: fn(&mut Peer)) -> Mock {
    Mock::start(move |peer| {
        if peer.receive().is_some() {
            then(peer);
        }
    })
}

#[test]
fn http1_failures_have_their_causes() {
    let scripts: [(_, fn(&mut Peer)); 6] = [
        ("closed", |_| {}),
        ("reset", |peer| peer.abort()),
        ("protocol", |peer| _ = peer.send(b"\x00\xffgarbage\r\n\r\n")),
        ("truncated", |peer| {
            _ = peer.send("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\ncut")
        }),
        ("truncated", |peer| {
            _ = peer.send("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n")
        }),
        ("protocol", |peer| {
            peer.send("HTTP/1.1 200 OK\r\nEndless: ");
            while peer.send([b'x'; 4096]) {}
        }),
    ];
    for (cause, script) in scripts {
        let mock = after_request(script);
        let result = calls(3, &format!("-payload once {}", mock.url()));
        assert_all_fail(&result, cause);
        assert_eq!(result["RetCodes"], json!({"-1": 3}));
        assert_eq!(result["Verdict"]["Valid"], false);
        assert_eq!(mock.requests().len(), 3, "{cause}");
    }
}

#[test]
fn a_post_is_not_resent_when_a_reused_connection_closes() {
    let mock = after_request(|peer| {
        peer.send(OK);
        peer.receive();
    });
    let result = calls(10, &format!("-payload once {}", mock.url()));
    assert_eq!(result["RetCodes"], json!({"200": 5, "-1": 5}));
    assert_eq!(mock.requests().len(), 10);
}

#[test]
fn silent_and_endless_servers_time_out() {
    let silent = Mock::start(Peer::ignore).address;
    let endless = after_request(|peer| {
        peer.send("HTTP/1.1 200 OK\r\n\r\n");
        while peer.send([0; 65536]) {}
    });
    let udp = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    for target in [
        endless.url(),
        format!("http://{silent}"),
        format!("-k https://{silent}"),
        format!("-h2 http://{silent}"),
        format!("-grpc {silent}"),
        format!("tcp://{silent}"),
        format!("udp://{}", udp.local_addr().unwrap()),
    ] {
        let result = calls(2, &format!("-timeout 50ms -udp-timeout 50ms {target}"));
        assert_all_fail(&result, "timeout");
        assert!(result["DurationHistogram"]["Min"].as_f64().unwrap() >= 0.05);
    }
}

#[test]
fn a_stream_that_outlasts_the_timeout_tells_how_much_had_come() {
    let stream = after_request(|peer| {
        peer.send("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n9\r\ndata: a\n\n\r\n");
        peer.ignore();
    });
    let (_, printed) = run(&format!("load -c 1 {}", stream.url()), 1);
    assert_contains(&printed, "(9 bytes): the call took longer than 3s");
    assert_contains(&printed, "raise -timeout");
}

#[test]
fn a_closed_port_is_a_failure_to_connect() {
    let (_socket, closed) = closed_port();
    for prefix in ["http://", "-h2 http://", "-grpc ", "tcp://", "-bulk tcp://"] {
        assert_all_fail(&calls(2, &format!("{prefix}{closed}")), "connect");
    }
    assert_contains(
        &run(&format!("load -grpc {closed}"), 1).1,
        "Aborting because of rpc error",
    );
    assert_contains(
        &run(&format!("curl http://{closed}"), 1).1,
        "Connection refused",
    );
    run(&format!("grpcping {closed}"), 1);
}

#[test]
fn a_name_without_addresses_aborts_unless_errors_are_allowed() {
    // A label this long is refused without asking any name server.
    let url = format!("http://{}.invalid/", "a".repeat(64));
    assert_contains(
        &run(&format!("load -n 1 -timeout 60s {url}"), 1).1,
        "Aborting because of lookup aaa",
    );
    assert_all_fail(&calls(2, &format!("-allow-initial-errors {url}")), "dns");
}

#[test]
fn other_protocols_take_garbage_for_an_error() {
    let garbage = Mock::start(|peer| {
        let _ = peer.stream.read(&mut [0; 64]);
        peer.send("this is not the protocol that you are looking for");
        peer.ignore();
    });
    for (prefix, cause) in [
        ("-k https://", "tls"),
        ("-h2 http://", "protocol"),
        ("-grpc ", "protocol"),
        ("tcp://", "mismatch"),
    ] {
        assert_all_fail(&calls(2, &format!("{prefix}{}", garbage.address)), cause);
    }
    let (_, printed) = run(&format!("curl -k https://{}", garbage.address), 1);
    assert_contains(&printed, "use http://");
}

async fn close(mut connection: H2) {
    while let Some(Ok(_)) = connection.accept().await {}
}

#[test]
fn http2_failures_have_their_causes() {
    let goaway = Mock::h2(async |mut connection: H2| {
        let _held = connection.accept().await;
        connection.abrupt_shutdown(Reason::ENHANCE_YOUR_CALM);
        close(connection).await;
    });
    let reset = Mock::h2(async |mut connection: H2| {
        while let Some(Ok((_, mut respond))) = connection.accept().await {
            respond.send_reset(Reason::CANCEL);
        }
    });
    let short = Mock::h2(async |mut connection: H2| {
        while let Some(Ok((_, mut respond))) = connection.accept().await {
            let head = http::Response::builder().header("content-length", 9);
            let mut body = respond
                .send_response(head.body(()).unwrap(), false)
                .unwrap();
            body.send_data(Bytes::from("cut"), true).unwrap();
        }
    });
    for (mock, cause) in [(goaway, "goaway"), (reset, "reset"), (short, "truncated")] {
        assert_all_fail(&calls(3, &format!("-h2 {}", mock.url())), cause);
    }
}

#[test]
fn a_proxys_http_status_becomes_a_grpc_status() {
    let mock = Mock::h2(async |mut connection: H2| {
        while let Some(Ok((_request, mut respond))) = connection.accept().await {
            let head = http::Response::builder().status(503).body(()).unwrap();
            respond.send_response(head, true).unwrap();
        }
    });
    let result = calls(2, &format!("-grpc {}", mock.address));
    assert_all_fail(&result, "grpc-unavailable");
    assert_eq!(result["RetCodes"], json!({"ERROR": 2}));
}

#[test]
fn abort_on_ends_the_run_with_a_result() {
    let mock = Mock::start(|peer| {
        while let Some((number, _)) = peer.receive() {
            peer.send(if number < 3 {
                OK
            } else {
                "HTTP/1.1 503 No\r\nContent-Length: 0\r\n\r\n"
            });
        }
    });
    let result = load(&format!("-qps 0 -c 1 -n 100 -abort-on 503 {}", mock.url()));
    assert_eq!(
        result["RequestedDuration"],
        "exactly 100 calls, interrupted after 4"
    );
    assert_eq!(result["ErrorCauses"], json!({"http-503": 1}));
    assert_eq!(mock.requests().len(), 4);
}
