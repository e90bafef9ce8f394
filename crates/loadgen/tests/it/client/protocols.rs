//! gRPC, TCP, UDP and bulk.

use std::io::{Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use prost_types::field_descriptor_proto::{Label, Type};
use prost_types::{
    DescriptorProto, FieldDescriptorProto, FileDescriptorProto, MethodDescriptorProto,
    ServiceDescriptorProto,
};
use serde_json::json;

use super::mock::{H2, Mock};
use super::{assert_contains, calls, every_server, load, run};
use crate::harness::{FREE, Server};

#[test]
fn any_unary_method_is_found_by_reflection() {
    let server = every_server();
    let grpc = server.address("grpc");
    let check = "-grpc -grpc-method grpc.health.v1.Health/Check -payload";
    let result = calls(2, &format!(r#"{check} {{"service":"ping"}} {grpc}"#));
    assert_eq!(result["RetCodes"], json!({"SERVING": 2}));
    let result = calls(2, &format!(r#"{check} {{"service":"nobody"}} {grpc}"#));
    assert_eq!(result["RetCodes"], json!({"ERROR": 2}));
    assert_eq!(result["ErrorCauses"], json!({"grpc-not-found": 2}));

    for (flags, complaint) in [
        (
            r#"grpc.health.v1.Health/Check -payload {"servise":""}"#,
            "servise",
        ),
        ("grpc.health.v1.Health/Chek", "\"Check\""),
        ("grpc.health.v1.Health/Check -stream-call-count 2", "unary"),
        ("no.Such/Method", "no.Such"),
        ("Check", "package.Service/Method"),
    ] {
        assert_contains(
            &run(&format!("load -grpc -grpc-method {flags} {grpc}"), 1).1,
            complaint,
        );
    }
}

/// A reflection answer in Node.js's shape: two files that use each other's types by relative names,
/// and list no imports.
fn files_without_imports() -> Vec<u8> {
    let message = |name: &str, field: &str, kind: Option<&str>| DescriptorProto {
        name: Some(name.into()),
        field: vec![FieldDescriptorProto {
            name: Some(field.into()),
            number: Some(1),
            label: Some(Label::Optional.into()),
            r#type: Some(kind.map_or(Type::Int32, |_| Type::Message).into()),
            type_name: kind.map(Into::into),
            ..Default::default()
        }],
        ..Default::default()
    };
    let file = |package: &str, message_type| FileDescriptorProto {
        name: Some(format!("books_{package}.proto")),
        package: Some(format!("books.{package}")),
        message_type,
        ..Default::default()
    };
    let mut shelf = file("shelf", vec![message("Query", "page", Some("common.Page"))]);
    shelf.service.push(ServiceDescriptorProto {
        name: Some("Shelf".into()),
        method: vec![MethodDescriptorProto {
            name: Some("Find".into()),
            input_type: Some("Query".into()),
            output_type: Some("common.Found".into()),
            ..Default::default()
        }],
        options: None,
    });
    let found = message("Found", "query", Some("shelf.Query"));
    let common = file("common", vec![message("Page", "size", None), found]);
    let (mut files, mut answer) = (Vec::new(), Vec::new());
    for file in [shelf, common] {
        prost::encoding::message::encode(1, &file, &mut files);
    }
    prost::encoding::bytes::encode(4, &files, &mut answer);
    answer
}

#[test]
fn reflection_needs_no_list_of_imports_and_the_payload_may_be_utf16() {
    let server = Mock::h2(async |mut connection: H2| {
        while let Some(Ok((request, mut respond))) = connection.accept().await {
            tokio::spawn(async move {
                let (head, mut body) = request.into_parts();
                let message = body.data().await.unwrap().unwrap();
                let (answer, is_right) = match head.uri.path() {
                    "/books.shelf.Shelf/Find" => (Vec::new(), message[5..] == [10, 2, 8, 7]),
                    _ => (files_without_imports(), true),
                };
                let framed = [&[0][..], &(answer.len() as u32).to_be_bytes(), &answer].concat();
                let mut reply = respond
                    .send_response(http::Response::new(()), false)
                    .unwrap();
                reply.send_data(framed.into(), false).unwrap();
                let mut trailers = http::HeaderMap::new();
                trailers.insert("grpc-status", if is_right { 0 } else { 3 }.into());
                reply.send_trailers(trailers).unwrap();
            });
        }
    });
    let payload = tempfile::NamedTempFile::new().unwrap();
    let json = "\u{feff}{\"page\": {\"size\": 7}}\r\n".encode_utf16();
    std::fs::write(&payload, Vec::from_iter(json.flat_map(u16::to_le_bytes))).unwrap();
    let flags = format!(
        "-grpc -grpc-method books.shelf.Shelf/Find -payload-file {} {}",
        payload.path().display(),
        server.address
    );
    assert_eq!(calls(2, &flags)["RetCodes"], json!({"SERVING": 2}));
}

#[test]
fn compression_covers_every_grpc_call() {
    let only_zipped = Mock::h2(async |mut connection: H2| {
        while let Some(Ok((request, mut respond))) = connection.accept().await {
            tokio::spawn(async move {
                let (head, mut body) = request.into_parts();
                let message = body.data().await.unwrap().unwrap();
                let zipped = head.headers["grpc-encoding"] == "gzip" && message[0] == 1;
                let mut reply = respond
                    .send_response(http::Response::new(()), false)
                    .unwrap();
                reply.send_data(message, false).unwrap();
                let mut trailers = http::HeaderMap::new();
                trailers.insert("grpc-status", if zipped { 0 } else { 3 }.into());
                reply.send_trailers(trailers).unwrap();
            });
        }
    });
    let result = calls(
        3,
        &format!("-grpc -ping -grpc-compression {}", only_zipped.address),
    );
    assert_eq!(result["RetCodes"], json!({"SERVING": 3}));
}

#[test]
fn tcp_sends_fortios_numbered_message() {
    let checking = Mock::start(|peer| {
        let mut message = [0; 24];
        for number in 1.. {
            let expected = format!("Fortio\n0000\n{number:012}");
            if peer.stream.read_exact(&mut message).is_err() || message != expected.as_bytes() {
                return;
            }
            peer.stream.get_mut().write_all(&message).unwrap();
        }
    });
    let result = calls(3, &format!("tcp://{}", checking.address));
    assert_eq!(result["RetCodes"], json!({"OK": 3}));
    let result = calls(
        1,
        &format!(
            "-payload 123456789012345678901234 tcp://{}",
            checking.address
        ),
    );
    assert_eq!(result["RetCodes"], json!({"short read": 1}));
}

#[test]
fn an_echo_larger_than_the_sockets_buffers_does_not_stall() {
    let server = every_server();
    let flags = "-maxpayloadsizekb 30000 -payload-size 30000000";
    let result = calls(1, &format!("{flags} tcp://{}", server.address("tcp-echo")));
    assert_eq!(result["RetCodes"], json!({"OK": 1}));
    assert_eq!(result["BytesReceived"], 30_000_000);
}

#[test]
fn bulk_leaves_the_warm_up_out() {
    let server = Server::start(&["-discard-port", FREE]);
    let result = calls(
        10,
        &format!("-bulk -warmup 100ms tcp://{}", server.address("discard")),
    );
    assert_eq!(result["Bulk"]["Bytes"], 10 << 17);
    assert!(result["BytesSent"].as_u64() > Some(10 << 17));
    assert_eq!(result["BytesReceived"], 0);
}

#[test]
fn bulk_counts_only_what_the_target_has_read() {
    let read = Arc::new(AtomicU64::new(0));
    let counter = read.clone();
    let sink = Mock::start(move |peer| {
        let bytes = std::io::copy(&mut peer.stream, &mut std::io::sink()).unwrap();
        counter.fetch_add(bytes, Ordering::Relaxed);
    });
    let result = load(&format!("-bulk -c 2 -n 100 tcp://{}", sink.address));
    assert_eq!(result["Bulk"]["Bytes"], 100 << 17);
    assert_eq!(read.load(Ordering::Relaxed), 100 << 17);
    let bits = result["Bulk"]["GbitPerSecond"].as_f64().unwrap()
        * result["ActualDuration"].as_f64().unwrap();
    assert_eq!(bits.round(), f64::from(800 << 17));

    let deaf = Mock::start(|_| {
        loop {
            std::thread::park()
        }
    });
    let result = calls(2, &format!("-bulk -timeout 50ms tcp://{}", deaf.address));
    assert_eq!(result["Bulk"]["Bytes"], 0);
    assert_eq!(result["Verdict"]["Valid"], false);
    assert!(result["ErrorCauses"]["timeout"].as_u64() >= Some(1));
}
