//! WebSocket round trips.

use std::net::TcpStream;

use aws_lc_rs::digest;
use base64::Engine;
use serde_json::json;
use tungstenite::protocol::Role;
use tungstenite::{Message, WebSocket};

use super::mock::{Mock, OK};
use super::{assert_contains, calls, directory_with, load, load_at, run};

/// Greets, pings, and then answers each message with those that `answer` gives.
fn serve(answer: fn(Message) -> Vec<Message>) -> Mock {
    Mock::start(move |peer| {
        let Some((_, request)) = peer.receive() else {
            return;
        };
        let key = request
            .lines()
            .find_map(|line| line.strip_prefix("Sec-WebSocket-Key: "));
        let key = format!("{}258EAFA5-E914-47DA-95CA-C5AB0DC85B11", key.unwrap());
        let proof = digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, key.as_bytes());
        let proof = base64::engine::general_purpose::STANDARD.encode(proof);
        let head = format!(
            "HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: {proof}\r\n\r\n"
        );
        peer.send([head.as_bytes(), b"\x81\x02hi\x89\x00"].concat());
        let stream: TcpStream = peer.stream.get_ref().try_clone().unwrap();
        stream.set_nodelay(true).unwrap();
        let mut socket = WebSocket::from_raw_socket(stream, Role::Server, None);
        while let Ok(message) = socket.read() {
            if message.is_text() || message.is_binary() {
                answer(message)
                    .into_iter()
                    .for_each(|reply| drop(socket.send(reply)));
            }
        }
    })
}

pub(super) fn echo() -> Mock {
    serve(|message| vec![message])
}

#[test]
fn an_echo_is_awaited_past_greetings_and_pings() {
    let mock = echo();
    let result = load(&format!(
        "-qps 0 -c 2 -t 200ms -H Origin:me -threshold handshake.max<60s ws://{}/chat",
        mock.address
    ));
    assert_eq!(
        (&result["ErrorCauses"], &result["SocketCount"]),
        (&json!({}), &json!(2))
    );
    assert_eq!(result["Times"]["handshake"]["Count"], 2);
    assert!(
        mock.requests()[0].starts_with("GET /chat ") && mock.requests()[0].contains("Origin: me")
    );

    let large = "-payload-size 8000000 -maxpayloadsizekb 8000 -connection-reuse 1";
    let result = calls(2, &format!("{large} ws://{}", mock.address));
    assert_eq!(
        (&result["RetCodes"], &result["SocketCount"]),
        (&json!({"OK": 2}), &json!(2))
    );
}

#[test]
fn checks_pick_the_answer_where_that_is_no_echo() {
    let mock = serve(|message| {
        vec![
            r#"{"news":1}"#.into(),
            format!(r#"{{"got":{message}}}"#).into(),
        ]
    });
    let directory = directory_with(&[("ids.csv", "id\n7")]);
    let flags = format!(
        "-qps 0 -c 1 -n 2 -data ids.csv -payload [{{id}}] ws://{}",
        mock.address
    );
    let (result, _) = load_at(&directory, &format!("-expect-json $.got[0]==7 {flags}"), 0);
    assert_eq!(result["RetCodes"], json!({"OK": 2}));
    let (result, _) = load_at(&directory, &format!("-timeout 1s {flags}"), 0);
    assert_eq!(result["ErrorCauses"], json!({"mismatch": 2}));
}

#[test]
fn a_refused_upgrade_and_a_close_are_failures() {
    let plain = Mock::answering(OK).address;
    assert_contains(
        &run(&format!("load -timeout 60s ws://{plain}"), 1).1,
        "with status 200",
    );
    let wrong = Mock::answering("HTTP/1.1 101 OK\r\nSec-WebSocket-Accept: x\r\n\r\n").address;
    assert_eq!(
        calls(1, &format!("ws://{wrong}"))["ErrorCauses"],
        json!({"upgrade": 1})
    );
    let closing = serve(|_| vec![Message::Close(None)]).address;
    assert_eq!(
        calls(2, &format!("ws://{closing}"))["ErrorCauses"],
        json!({"closed": 2})
    );
}
