//! TLS records: both of our layers beside rustls's ordinary connection, on the same bytes.

mod handshake;
mod script;

use std::io::Read;

use culvert_proto::Role;
use culvert_proto::buffer::Buffer;
use culvert_proto::tls::{MAX_PLAINTEXT, MAX_RECORD, RecordLayer, Records, TlsError};
use rustls::{Connection, Error, PeerMisbehaved};

use self::handshake::HANDSHAKES;
use self::script::Script;
use crate::scratch::with_scratch;
use crate::wire::pieces;

/// The data that was delivered, and the error that ended the connection.
type Reading = (Vec<u8>, Option<TlsError>);

/// TLS records. The first byte picks our role, the cipher and how often keys change.
pub fn check(input: &[u8]) {
    let Some((&mode, input)) = input.split_first() else {
        return;
    };
    let (role, peer) = match mode & 1 {
        0 => (Role::Server, Role::Client),
        _ => (Role::Client, Role::Server),
    };
    let handshake = &HANDSHAKES[usize::from(mode >> 1 & 1)];
    let script = Script::run(input, &handshake.inflow(role).secret);
    let start = |layer| handshake.ours(role, layer, (mode >> 2).into());

    let theirs = read_with_rustls(&mut handshake.rustls(role), &script.wire);
    let whole = open(&mut start(RecordLayer::Native), [&*script.wire]);
    assert!(script.data.starts_with(&whole.0), "data that nobody sealed");
    compare(&whole, &theirs, &script, role);

    for layer in [RecordLayer::Native, RecordLayer::Rustls] {
        let mut records = start(layer);
        let reading = open(&mut records, pieces(&script.wire));
        match layer {
            RecordLayer::Native => assert_eq!(reading, whole, "cuts change the reading"),
            RecordLayer::Rustls => assert_eq!(outline(&reading), outline(&theirs)),
        }
        // The answer comes from a layer that was saved and restored, where that can be done.
        records = (records.save()).map_or_else(|same| same, |it| Records::restore(it).unwrap());
        answer(&mut records, &reading, &mut handshake.rustls(peer));
    }
}

/// Only the listed reasons let one implementation stop where the other goes on.
fn compare(ours: &Reading, theirs: &Reading, script: &Script, role: Role) {
    let we_stop_early = match ours.1 {
        Some(TlsError::NoProgress) => true,
        Some(TlsError::Unexpected | TlsError::Forged) => script.has_tolerated_fault,
        _ => false,
    };
    // We judge a handshake message by its header, and rustls once all of it has come.
    let they_wait = script.has_handshake
        && matches!(ours.1, Some(TlsError::Malformed | TlsError::Unexpected))
        && outline(theirs) == (&ours.0, None);
    let they_stop_early = match &theirs.1 {
        Some(TlsError::Rustls(Error::PeerMisbehaved(
            PeerMisbehaved::TooManyWarningAlertsReceived | PeerMisbehaved::TooManyKeyUpdateRequests,
        ))) => true,
        // RFC 8446, section 6, lets an alert's level be ignored, and we do.
        Some(TlsError::Alert(
            rustls::AlertDescription::CloseNotify | rustls::AlertDescription::UserCanceled,
        )) => true,
        Some(TlsError::Rustls(Error::InvalidMessage(_))) => {
            role == Role::Client && script.has_handshake
        }
        _ => false,
    };
    assert!(
        outline(ours) == outline(theirs)
            || they_wait
            || (we_stop_early && theirs.0.starts_with(&ours.0))
            || (they_stop_early && ours.0.starts_with(&theirs.0)),
        "we read {ours:?}, and rustls {theirs:?}"
    );
}

/// The data, and whether the connection was closed cleanly if it has ended.
fn outline((data, error): &Reading) -> (&[u8], Option<bool>) {
    (data, error.as_ref().map(|it| *it == TlsError::Closed))
}

/// Opens records in place, as a tunnel does.
fn open<'a>(records: &mut Records, pieces: impl IntoIterator<Item = &'a [u8]>) -> Reading {
    let (mut data, mut unread) = (Vec::new(), Vec::new());
    let error = pieces.into_iter().find_map(|piece| {
        with_scratch(|scratch| {
            scratch.extend(&unread);
            scratch.extend(piece);
            let rest = scratch.convert(MAX_RECORD, |wire, plain| records.open(wire, plain));
            let error = rest.map(|rest| unread = rest.to_vec()).err();
            data.extend(scratch.filled());
            error
        })
    });
    assert!(error.is_some() || unread.is_empty(), "a record was left");
    (data, error)
}

/// Whatever was received, rustls can read the echo, and is told how the connection ended.
fn answer(records: &mut Records, (data, error): &Reading, peer: &mut Connection) {
    let echo = if error.is_none() { &data[..] } else { &[] };
    let sent = with_scratch(|scratch| {
        scratch.extend(echo);
        let seal =
            |plain: &[u8], wire: &mut Buffer| records.seal(plain, wire).map(|()| plain.len());
        scratch.convert(MAX_PLAINTEXT, seal)?;
        records.close(scratch);
        Ok(read_with_rustls(peer, scratch.filled()))
    });
    // rustls changes no key while the peer is inside a message, and that ends the tunnel.
    let pending = Error::from(PeerMisbehaved::KeyEpochWithPendingFragment);
    let (heard, end) = match sent {
        Ok(reading) => reading,
        Err(error) => return assert_eq!(TlsError::Rustls(pending), error),
    };
    assert_eq!(heard, echo);
    match (error, end) {
        (None, Some(TlsError::Closed)) => {}
        (Some(_), None | Some(TlsError::Closed | TlsError::Alert(_))) => {}
        (_, end) => panic!("we ended with {error:?}, and the peer with {end:?}"),
    }
}

fn read_with_rustls(connection: &mut Connection, mut wire: &[u8]) -> Reading {
    let mut data = Vec::new();
    while !wire.is_empty() {
        if connection.read_tls(&mut wire).is_err() {
            return (data, Some(TlsError::Oversized));
        }
        let state = connection.process_new_packets();
        // An error here says only that there is no more for now.
        let _ = connection.reader().read_to_end(&mut data);
        match state {
            Ok(state) if state.peer_has_closed() => return (data, Some(TlsError::Closed)),
            Ok(_) => {}
            Err(error) => return (data, Some(error.into())),
        }
    }
    (data, None)
}
