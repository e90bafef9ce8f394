//! The h2c echo and the gRPC server. Messages are written out as bytes, so that a wrong field
//! number cannot hide on both sides.

use std::net::SocketAddr;

use bytes::Bytes;
use h2::client::ResponseFuture;
use h2::{RecvStream, SendStream};
use http::Request;
use prost::Message;

use crate::harness::{FREE, Server};

async fn open(address: SocketAddr, path: &str) -> (ResponseFuture, SendStream<Bytes>) {
    let stream = tokio::net::TcpStream::connect(address).await.unwrap();
    let (sender, connection) = h2::client::handshake(stream).await.unwrap();
    tokio::spawn(connection);
    let request =
        Request::post(format!("http://localhost{path}")).header("content-type", "application/grpc");
    sender
        .ready()
        .await
        .unwrap()
        .send_request(request.body(()).unwrap(), false)
        .unwrap()
}

fn framed(message: &[u8]) -> Bytes {
    [&[0][..], &(message.len() as u32).to_be_bytes(), message]
        .concat()
        .into()
}

/// A length-delimited field of fewer than 128 bytes.
fn field(number: u8, text: &str) -> Vec<u8> {
    [&[number << 3 | 2, text.len() as u8], text.as_bytes()].concat()
}

async fn next_message(body: &mut RecvStream) -> Vec<u8> {
    body.data().await.unwrap().unwrap()[5..].to_vec()
}

/// The reply's message, or its status if that is not 0.
async fn unary(address: SocketAddr, path: &str, body: Bytes) -> Result<Vec<u8>, String> {
    let (response, mut send) = open(address, path).await;
    // The server may refuse the call before it has the body.
    let _ = send.send_data(body, true);
    let (head, mut body) = response.await.unwrap().into_parts();
    if let Some(status) = head.headers.get("grpc-status") {
        return Err(status.to_str().unwrap().to_owned());
    }
    let message = next_message(&mut body).await;
    assert_eq!(body.trailers().await.unwrap().unwrap()["grpc-status"], "0");
    Ok(message)
}

#[tokio::test]
async fn h2c_echoes_while_the_request_is_still_open() {
    let server = Server::start(&[]);
    let (response, mut send) = open(server.http(), "/echo?status=201").await;
    let (head, mut body) = response.await.unwrap().into_parts();
    assert_eq!(head.status, 201);
    for word in ["one", "two"] {
        send.send_data(word.into(), word == "two").unwrap();
        assert_eq!(body.data().await.unwrap().unwrap(), word);
    }
}

#[tokio::test]
async fn ping_returns_the_request_with_the_time() {
    let server = Server::start(&["-grpc-port", FREE]);
    let ping = |body| unary(server.address("grpc"), "/fgrpc.PingServer/Ping", body);
    let reply = ping(framed(b"\x08\x07\x1a\x02hi\x20\x01")).await.unwrap();
    let mut time = reply
        .strip_prefix(b"\x08\x07\x10")
        .unwrap()
        .strip_suffix(b"\x1a\x02hi\x20\x01")
        .unwrap();
    assert!(prost::encoding::decode_varint(&mut time).unwrap() > 1_700_000_000_000_000_000);

    assert_eq!(ping(Bytes::new()).await, Err("13".into()));
    assert_eq!(ping(framed(b"\x1a\x01\xff")).await, Err("13".into()));
    assert_eq!(
        ping([framed(b""), framed(b"")].concat().into()).await,
        Err("13".into())
    );
    assert_eq!(
        ping(Bytes::from_static(b"\0\xff\xff\xff\xff")).await,
        Err("8".into())
    );
    assert_eq!(
        unary(server.address("grpc"), "/no.Such/Method", framed(b"")).await,
        Err("12".into())
    );
}

#[tokio::test]
async fn health_knows_its_service_by_the_given_name() {
    let server = Server::start(&["-grpc-port", FREE, "-healthservice=db"]);
    for (service, expected) in [
        ("", Ok(vec![8, 1])),
        ("db", Ok(vec![8, 1])),
        ("db_down", Ok(vec![8, 2])),
        ("ping", Err("5".into())),
    ] {
        let reply = unary(
            server.address("grpc"),
            "/grpc.health.v1.Health/Check",
            framed(&field(1, service)),
        );
        assert_eq!(reply.await, expected, "{service}");
    }
}

#[tokio::test]
async fn both_versions_of_reflection_answer_question_by_question() {
    let server = Server::start(&["-grpc-port", FREE]);
    for version in ["v1", "v1alpha"] {
        let path = format!("/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo");
        let (response, mut send) = open(server.address("grpc"), &path).await;
        let mut body = response.await.unwrap().into_body();

        send.send_data(framed(&field(7, "*")), false).unwrap();
        assert!(
            String::from_utf8_lossy(&next_message(&mut body).await).contains("fgrpc.PingServer")
        );

        send.send_data(framed(&field(4, "fgrpc.PingServer")), true)
            .unwrap();
        let reply = next_message(&mut body).await;
        let start = reply
            .windows(12)
            .position(|window| window == field(1, "ping.proto"))
            .unwrap();
        let file = prost_types::FileDescriptorProto::decode(&reply[start..]).unwrap();
        let last = file.message_type[0].field.last().unwrap();
        assert_eq!((last.name(), last.number()), ("delayNanos", 4));
        assert_eq!(body.trailers().await.unwrap().unwrap()["grpc-status"], "0");
    }
}
