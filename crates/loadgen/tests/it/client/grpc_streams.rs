//! gRPC methods from files, and all three kinds of stream.

use std::sync::{Arc, Mutex};

use culvert_loadgen::{Deframer, frame};
use prost::Message;
use serde_json::json;
use tempfile::TempDir;

use super::mock::Mock;
use super::{assert_contains, calls, directory_with, every_server, load_at, run_at};

const SHOP: &str = r#"syntax = "proto3"; package shop;
import "item.proto"; import "google/protobuf/empty.proto";
service Cart {
  rpc Get(Item) returns (google.protobuf.Empty);
  rpc List(Item) returns (stream Item);
  rpc Fill(stream Item) returns (Item);
  rpc Chat(stream Item) returns (stream Item);
}"#;

const ITEM: &str = "syntax = \"proto3\";\r\npackage shop; message Item { uint32 id = 1; }";

fn files() -> TempDir {
    directory_with(&[
        ("shop.proto", SHOP),
        ("item.proto", &format!("\u{feff}{ITEM}")),
        ("bad.proto", "syntax = \"proto3\";\nmessage {"),
        ("ids.csv", "id,word\n4,4\n5,five"),
    ])
}

/// `List` answers three times, `Chat` each message, and the others once. An id of 9 is NOT_FOUND.
/// The ids that it gets are noted.
fn serve() -> (Mock, Arc<Mutex<Vec<u8>>>) {
    let ids = Arc::<Mutex<Vec<u8>>>::default();
    let noted = ids.clone();
    let mock = Mock::h2(async move |mut connection| {
        while let Some(Ok((request, mut respond))) = connection.accept().await {
            let ids = noted.clone();
            tokio::spawn(async move {
                let (head, mut body) = request.into_parts();
                let mut reply = respond
                    .send_response(http::Response::new(()), false)
                    .unwrap();
                let (mut deframer, mut status) = (Deframer::default(), 0);
                let (each, last) = match head.uri.path() {
                    "/shop.Cart/List" => (3, 0),
                    "/shop.Cart/Chat" => (1, 0),
                    _ => (0, 1),
                };
                let mut send = |count| {
                    (0..count).for_each(|_| drop(reply.send_data(frame(b"", false), false)))
                };
                while let Some(Ok(piece)) = body.data().await {
                    body.flow_control().release_capacity(piece.len()).unwrap();
                    deframer.push(&piece);
                    while let Some(message) = deframer.next_message().unwrap() {
                        ids.lock().unwrap().push(message[1]);
                        status = if message[1] == 9 { 5 } else { status };
                        send(each);
                    }
                }
                send(last);
                let _ = reply.send_trailers(http::HeaderMap::from_iter([(
                    "grpc-status".parse().unwrap(),
                    status.into(),
                )]));
            });
        }
    });
    (mock, ids)
}

#[test]
fn each_kind_of_method_gets_its_messages() {
    let (directory, (mock, ids)) = (files(), serve());
    let plain = directory_with(&[("shop.proto", SHOP), ("item.proto", ITEM)]);
    let set = protox::compile(["shop.proto"], [plain.path()]).unwrap();
    std::fs::write(directory.path().join("shop.pb"), set.encode_to_vec()).unwrap();
    let two = r#"-payload [{"id":1},{"id":2}]"#;
    for (flags, sent, events) in [
        (
            format!("-protoset shop.pb -call shop.Cart.Get {two}"),
            &[1, 2][..],
            json!(null),
        ),
        (
            r#"-proto shop.proto -call shop.Cart/Get -data ids.csv -payload {"id":{id}}"#.into(),
            &[4, 5],
            json!(null),
        ),
        (
            format!("-proto shop.proto -call shop.Cart.List {two}"),
            &[1, 2],
            json!(6),
        ),
        (
            format!("-proto shop.proto -call shop.Cart.List -stream-call-count 2 {two}"),
            &[1, 2],
            json!(4),
        ),
        (
            format!("-proto ./shop.proto -call shop.Cart.Fill {two}"),
            &[1, 2, 1, 2],
            json!(2),
        ),
        (
            format!("-proto shop.proto -call shop.Cart.Chat -stream-call-count 3 {two}"),
            &[1, 2, 1, 1, 2, 1],
            json!(6),
        ),
    ] {
        let (result, _) = load_at(
            &directory,
            &format!("-qps 0 -c 1 -n 2 {flags} {}", mock.address),
            0,
        );
        assert_eq!(
            (&result["ErrorCauses"], &result["Streaming"]["Events"]),
            (&json!({}), &events),
            "{flags}"
        );
        assert_eq!(std::mem::take(&mut *ids.lock().unwrap()), sent, "{flags}");
    }
}

#[test]
fn a_stream_keeps_its_interval_and_fails_by_its_status() {
    let (directory, (mock, _)) = (files(), serve());
    let flags = "-qps 0 -c 1 -n 1 -proto shop.proto -call shop.Cart.Chat -stream-interval 100ms";
    let payload = r#"-stream-call-count 3 -payload {"id":9}"#;
    let (result, _) = load_at(
        &directory,
        &format!("{flags} {payload} {}", mock.address),
        0,
    );
    assert_eq!(result["ErrorCauses"], json!({"grpc-not-found": 1}));
    assert!(result["DurationHistogram"]["Min"].as_f64() >= Some(0.2));
    let payload = r#"-stream-call-duration 1050ms -payload {"id":1}"#;
    let (result, _) = load_at(
        &directory,
        &format!("{flags} {payload} {}", mock.address),
        0,
    );
    assert!(result["DurationHistogram"]["Min"].as_f64() >= Some(1.05));
    assert!((1..=11).contains(&result["Streaming"]["Events"].as_u64().unwrap()));
}

#[test]
fn a_stream_is_found_by_reflection_too() {
    let server = every_server();
    let flags = "-grpc -grpc-method grpc.health.v1.Health/Watch -stream-call-count 1 -threshold ttft.p99<60s";
    let result = calls(3, &format!("{flags} {}", server.address("grpc")));
    assert_eq!(
        [
            &result["Times"]["ttft"]["Count"],
            &result["Streaming"]["Events"]
        ],
        [3, 3]
    );
}

#[test]
fn a_mistake_is_named_before_anything_is_sent() {
    let directory = files();
    for (flags, expected) in [
        ("-proto bad.proto -call a.B.C", "bad.proto:2:"),
        ("-proto none.proto -call a.B.C", "cannot find"),
        (
            "-protoset shop.proto -call a.B.C",
            "not a whole descriptor set",
        ),
        ("-proto shop.proto -call Cart.Get", "shop.Cart"),
        (
            "-proto shop.proto -call shop.Cart.List -stream-interval 1s",
            "takes one message",
        ),
        (
            r#"-proto shop.proto -call shop.Cart.Get -data {"id":1}"#,
            "-payload",
        ),
        (
            r#"-proto shop.proto -call shop.Cart.Get -data ids.csv -payload {"id":"{word}"}"#,
            "row 2",
        ),
    ] {
        assert_contains(
            &run_at(directory.path(), &format!("load {flags} 127.0.0.1:1"), 1).1,
            expected,
        );
    }
}
