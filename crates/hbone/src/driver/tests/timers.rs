//! Every timer of a tunnel, at its default length.

use culvert_net::{Io, Limit, MemoryBudget, RelayLimits};

use super::*;
use crate::ErrorCode;

fn started() -> Pair {
    let mut pair = Pair::new(Settings::default);
    pair.exchange();
    pair
}

#[test]
fn a_client_has_ten_seconds_for_its_preface() {
    let mut pair = Pair::new(Settings::default);
    pair.turn(Role::Server);
    pair.wait(9, &[Role::Server]);
    assert!(error(&pair.server).is_none());
    pair.wait(1, &[Role::Server]);
    assert!(matches!(
        error(&pair.server),
        Some(TunnelError::PrefaceTimeout)
    ));
    assert_eq!(pair.server.settings.limits.hits.count(Limit::Deadline), 1);

    assert!(pair.server.transport.is_some());
    pair.wait(1, &[Role::Server]);
    assert!(pair.turn(Role::Server) == Turn::Finished);
}

#[test]
fn a_quiet_stream_lasts_while_pings_are_answered() {
    let mut pair = started();
    let mut apps = pair.open();
    pair.wait(2 * 3600, BOTH);
    assert!(outcome(&mut pair.client, apps.id).is_pending());

    pair.wait(609, &[Role::Client]);
    assert!(error(&pair.client).is_none());
    pair.wait(1, &[Role::Client]);
    assert!(matches!(
        error(&pair.client),
        Some(TunnelError::PingTimeout)
    ));
    assert!(apps.client.take_error().is_some());
}

#[test]
fn an_outbound_tunnel_closes_five_minutes_after_its_last_stream() {
    let mut pair = started();
    pair.wait(200, BOTH);
    let id = pair.open().id;
    pair.client.remove(id, ErrorCode::CANCEL);
    pair.server.remove(id, ErrorCode::CANCEL);
    pair.exchange();

    pair.wait(299, BOTH);
    assert!(pair.client.can_open());
    pair.wait(1, BOTH);
    assert!(matches!(error(&pair.client), Some(TunnelError::Closed)));
    assert!(BOTH.iter().all(|&role| pair.turn(role) == Turn::Finished));
}

#[test]
fn a_tunnel_past_its_lifetime_keeps_its_streams_and_takes_no_more() {
    let mut pair = started();
    pair.server.retire_after(Duration::from_secs(65), pair.now);
    let mut apps = pair.open();
    pair.wait(64, BOTH);
    assert!(pair.client.can_open() && !pair.server.is_retiring(pair.now));
    pair.wait(1, BOTH);
    assert!(matches!(pair.request(), Err(StreamError::Refused)));

    write(&mut apps.client, b"still here");
    pair.exchange();
    let mut got = Vec::new();
    read(&mut apps.server, 100, &mut got);
    assert_eq!(got, b"still here");
}

#[test]
fn a_half_closed_stream_is_reset_after_an_hour_of_silence() {
    let mut pair = started();
    let mut apps = pair.open();
    shut_down(&mut apps.client);
    pair.exchange();
    pair.wait(3000, BOTH);
    write(&mut apps.server, b"late");
    pair.exchange();

    pair.wait(3600, BOTH);
    assert!(outcome(&mut pair.client, apps.id).is_pending());
    pair.wait(1, BOTH);
    let outcome = outcome(&mut pair.client, apps.id);
    assert!(matches!(
        outcome,
        Poll::Ready(Err(StreamError::HalfClosedTimeout))
    ));
}

#[test]
fn a_stalled_stream_is_reset_only_when_memory_is_tight() {
    let mut pair = Pair::new(|| Settings {
        limits: Arc::new(RelayLimits {
            memory: MemoryBudget::new(10 << 20),
            ..RelayLimits::default()
        }),
        ..Settings::default()
    });
    let memory = pair.server.settings.limits.memory.clone();
    let mut apps = pair.open();
    while write(&mut apps.client, &[0; 1 << 16]) > 0 {
        pair.exchange();
    }
    pair.wait(60, BOTH);
    assert!(memory.held() > 0 && outcome(&mut pair.server, apps.id).is_pending());

    memory.hold(9 << 20);
    pair.wait(1, BOTH);
    let outcome = outcome(&mut pair.server, apps.id);
    assert!(matches!(outcome, Poll::Ready(Err(StreamError::Shed))));
    assert_eq!(memory.held(), 9 << 20);
}
