//! Calls that an HTTP/2 server says it did not process are sent again, and no others are.

use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use bytes::Bytes;
use h2::Reason;
use serde_json::json;

use super::mock::{H2, Mock, Peer};
use super::{assert_contains, calls, load, run};

const HEADERS: u8 = 1;
const SETTINGS: u8 = 4;
const GOAWAY: u8 = 7;

fn send_frame(peer: &mut Peer, kind: u8, flags: u8, stream: [u8; 4], payload: &[u8]) {
    let head = [0, 0, payload.len() as u8, kind, flags];
    peer.send([&head[..], &stream, payload].concat());
}

/// The id of the next stream that the client opens.
fn next_stream(peer: &mut Peer) -> Option<[u8; 4]> {
    loop {
        let mut head = [0; 9];
        peer.stream.read_exact(&mut head).ok()?;
        let [_, high, low, kind, _, stream @ ..] = head;
        let mut payload = vec![0; u16::from_be_bytes([high, low]).into()];
        peer.stream.read_exact(&mut payload).ok()?;
        if kind == HEADERS {
            return Some(stream);
        }
    }
}

/// Serves `limit` calls on each connection, and meets the next with a GOAWAY that leaves it out.
fn retiring(limit: usize) -> (Mock, Arc<AtomicUsize>) {
    let served = Arc::new(AtomicUsize::new(0));
    let counter = served.clone();
    let mock = Mock::start(move |peer| {
        peer.stream.read_exact(&mut [0; 24]).unwrap();
        send_frame(peer, SETTINGS, 0, [0; 4], &[]);
        let mut last = [0; 4];
        for number in 0.. {
            let Some(stream) = next_stream(peer) else {
                return;
            };
            if number < limit {
                counter.fetch_add(1, SeqCst);
                // END_STREAM and END_HEADERS, and `:status: 200` from the static table.
                send_frame(peer, HEADERS, 5, stream, &[0x88]);
                last = stream;
            } else if number == limit {
                send_frame(peer, GOAWAY, 0, [0; 4], &[last, [0; 4]].concat());
            }
        }
    });
    (mock, served)
}

/// Resets each stream with `reason` after `delay`, but for every `period`th, whose body it echoes as
/// gRPC does. Counts the streams.
fn resetting(reason: Reason, period: usize, delay: Duration) -> (Mock, Arc<AtomicUsize>) {
    let seen = Arc::new(AtomicUsize::new(0));
    let counter = seen.clone();
    let mock = Mock::h2(async move |mut connection: H2| {
        while let Some(Ok((request, mut respond))) = connection.accept().await {
            if !(counter.fetch_add(1, SeqCst) + 1).is_multiple_of(period) {
                tokio::time::sleep(delay).await;
                respond.send_reset(reason);
                continue;
            }
            tokio::spawn(async move {
                let message = request.into_body().data().await;
                let message = message.map_or_else(Bytes::new, Result::unwrap);
                let mut reply = respond
                    .send_response(http::Response::new(()), false)
                    .unwrap();
                reply.send_data(message, false).unwrap();
                let mut trailers = http::HeaderMap::new();
                trailers.insert("grpc-status", 0.into());
                reply.send_trailers(trailers).unwrap();
            });
        }
    });
    (mock, seen)
}

#[test]
fn calls_past_a_goaway_are_served_once_on_a_new_connection() {
    let (mock, served) = retiring(5);
    let result = load(&format!("-h2 -c 1 -s 4 -n 40 -qps 0 {}", mock.url()));
    assert_eq!(result["RetCodes"], json!({"200": 40}));
    assert_eq!(served.load(SeqCst), 40);
    assert_eq!(result["SocketCount"], 8);
}

#[test]
fn every_command_sends_a_refused_stream_again() {
    let (mock, _) = resetting(Reason::REFUSED_STREAM, 2, Duration::ZERO);
    let address = mock.address;
    for protocol in ["-h2 -payload once", "-grpc -ping"] {
        // Without `-n` there is a warm-up call, whose failure would abort the run.
        let result = load(&format!("{protocol} -c 1 -qps 20 -t 100ms {address}"));
        assert_eq!(result["ErrorCauses"], json!({}), "{protocol}");
    }
    let (body, log) = run(&format!("curl -timeout 60s -h2 -payload once {address}"), 0);
    assert_eq!(body, "once");
    assert_contains(&log, "sent again");
    run(&format!("grpcping -timeout 60s {address}"), 0);
}

#[test]
fn a_calls_time_covers_all_of_its_attempts() {
    let (mock, _) = resetting(Reason::REFUSED_STREAM, 3, Duration::from_millis(25));
    let result = calls(2, &format!("-h2 {}", mock.url()));
    assert_eq!(result["RetCodes"], json!({"200": 2}));
    assert!(result["DurationHistogram"]["Min"].as_f64().unwrap() >= 0.05);
}

#[test]
fn a_call_is_sent_again_ten_times_at_most_and_only_if_it_was_not_processed() {
    for protocol in ["-h2", "-grpc"] {
        for (reason, attempts) in [(Reason::REFUSED_STREAM, 11), (Reason::INTERNAL_ERROR, 1)] {
            let (mock, seen) = resetting(reason, usize::MAX, Duration::ZERO);
            let result = calls(1, &format!("{protocol} {}", mock.address));
            assert_eq!(result["ErrorCauses"], json!({"reset": 1}));
            assert_eq!(seen.load(SeqCst), attempts, "{protocol} {reason}");
        }
    }
    let result = calls(1, &format!("-h2 {}", retiring(0).0.url()));
    assert_eq!(result["ErrorCauses"], json!({"goaway": 1}));
    assert_eq!(result["SocketCount"], 11);
}
