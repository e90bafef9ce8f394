//! Both record layers against rustls's ordinary connection, and against records made by hand.

use std::io::{Read, Write};
use std::sync::Arc;

use ::aws_lc_rs::aead::{AES_128_GCM, AES_256_GCM};
use culvert_testkit::certs::{TestCa, id};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, RngExt, SeedableRng};
use rustls::crypto::aws_lc_rs::cipher_suite::{TLS13_AES_128_GCM_SHA256, TLS13_AES_256_GCM_SHA384};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::ServerName;
use rustls::{
    AlertDescription, ClientConnection, Connection, ConnectionTrafficSecrets, ServerConnection,
};

use super::key::Key;
use super::record::{HEADER_LEN, MAX_CIPHERTEXT, first_record};
use super::*;
use crate::Role;
use crate::buffer::Buffer;

const ALERT: u8 = 21;
const HANDSHAKE: u8 = 22;
const DATA: u8 = 23;

/// Our record layer, and rustls as its peer, after a handshake.
struct Pair {
    ours: Records,
    theirs: Connection,
    /// What rustls sent that we have not read.
    unread: Vec<u8>,
}

impl Pair {
    fn new(role: Role, record_layer: RecordLayer, records_per_key: u64) -> Self {
        let identity = "cluster.local/ns/a/sa/a";
        let credentials = TestCa::new().credentials(identity);
        let client = credentials.client_config(&[id(identity)]);
        let mut server = Arc::unwrap_or_clone(credentials.server_config());
        server.send_tls13_tickets = 3;
        server.session_storage = rustls::server::ServerSessionMemoryCache::new(4);
        let server = Arc::new(server);

        let name = ServerName::try_from("a.test").unwrap();
        let (ours, theirs) = match role {
            Role::Client => (
                Handshake::client(client),
                ServerConnection::new(server).unwrap().into(),
            ),
            Role::Server => (
                Handshake::server(server),
                ClientConnection::new(client, name).unwrap().into(),
            ),
        };
        Self::shake_hands(ours.unwrap(), theirs, record_layer, records_per_key)
    }

    fn shake_hands(
        mut ours: Handshake,
        mut theirs: Connection,
        record_layer: RecordLayer,
        records_per_key: u64,
    ) -> Self {
        theirs.set_buffer_limit(None);
        let mut unread = Vec::new();
        while ours.state().is_handshaking() || theirs.is_handshaking() {
            unread.extend(flush(&mut theirs));
            unread.drain(..ours.read(&unread).unwrap());
            feed(&mut theirs, &ours.take_outgoing()).unwrap();
        }
        Self {
            ours: ours.finish(record_layer, records_per_key).unwrap(),
            theirs,
            unread,
        }
    }

    /// Sends from us to rustls. Returns the records on the wire, and what rustls read.
    fn send(&mut self, plain: &[u8]) -> (usize, Vec<u8>) {
        let mut wire = Buffer::new();
        self.ours.seal(plain, &mut wire).unwrap();
        (
            count_records(wire.filled()),
            feed(&mut self.theirs, wire.filled()).unwrap(),
        )
    }

    /// Gives us what rustls has written, `step` bytes at a time.
    fn receive(&mut self, step: usize) -> Result<Vec<u8>, TlsError> {
        let mut wire = std::mem::take(&mut self.unread);
        wire.extend(flush(&mut self.theirs));
        let (mut plain, mut used) = (Buffer::new(), 0);
        for end in (0..wire.len()).step_by(step).chain([wire.len()]) {
            used += self.ours.open(&wire[used..end], &mut plain)?;
        }
        assert_eq!(used, wire.len());
        Ok(plain.filled().to_vec())
    }

    /// Takes rustls's sending key, to write what rustls never would.
    fn into_forger(mut self) -> Forger {
        self.receive(usize::MAX).unwrap();
        let (sequence, secrets) = self.theirs.dangerous_extract_secrets().unwrap().tx;
        let (algorithm, key, iv) = match secrets {
            ConnectionTrafficSecrets::Aes128Gcm { key, iv } => (&AES_128_GCM, key, iv),
            ConnectionTrafficSecrets::Aes256Gcm { key, iv } => (&AES_256_GCM, key, iv),
            _ => unreachable!("only AES-GCM is offered"),
        };
        let iv = iv.as_ref().try_into().unwrap();
        let key = Key::new(algorithm, key.as_ref(), iv, sequence).unwrap();
        Forger {
            ours: self.ours,
            key,
        }
    }
}

struct Forger {
    ours: Records,
    key: Key,
}

impl Forger {
    /// A record whose plaintext is `content`, its type, and `padding` zeros.
    fn record(&mut self, kind: u8, content: &[u8], padding: usize) -> Vec<u8> {
        let inner = [content, &[kind], &vec![0; padding]].concat();
        let (last, rest) = inner.split_last().unwrap();
        let mut wire = Buffer::new();
        self.key.seal(*last, rest, &mut wire).unwrap();
        wire.filled().to_vec()
    }

    fn open(&mut self, wire: &[u8]) -> (Vec<u8>, Option<TlsError>) {
        let mut plain = Buffer::new();
        let error = self.ours.open(wire, &mut plain).err();
        (plain.filled().to_vec(), error)
    }

    fn send(&mut self, records: &[(u8, &[u8])]) -> (Vec<u8>, Option<TlsError>) {
        let wire: Vec<u8> = records
            .iter()
            .flat_map(|(kind, content)| self.record(*kind, content, 0))
            .collect();
        self.open(&wire)
    }
}

fn flush(connection: &mut Connection) -> Vec<u8> {
    let mut wire = Vec::new();
    while connection.wants_write() {
        connection.write_tls(&mut wire).unwrap();
    }
    wire
}

fn feed(connection: &mut Connection, mut wire: &[u8]) -> Result<Vec<u8>, rustls::Error> {
    let mut plain = Vec::new();
    while !wire.is_empty() {
        connection.read_tls(&mut wire).unwrap();
        let start = plain.len();
        plain.resize(
            start + connection.process_new_packets()?.plaintext_bytes_to_read(),
            0,
        );
        connection.reader().read_exact(&mut plain[start..]).unwrap();
    }
    Ok(plain)
}

fn count_records(mut wire: &[u8]) -> usize {
    let next = || wire.split_off(..first_record(wire).unwrap()?.len());
    std::iter::from_fn(next).count()
}

fn pairs(records_per_key: u64) -> impl Iterator<Item = Pair> {
    let layers = move |role| {
        [RecordLayer::Native, RecordLayer::Rustls]
            .map(|layer| Pair::new(role, layer, records_per_key))
    };
    [Role::Client, Role::Server].into_iter().flat_map(layers)
}

fn forger(role: Role) -> Forger {
    Pair::new(role, RecordLayer::Native, u64::MAX).into_forger()
}

#[test]
fn random_traffic_survives_key_updates_from_both_sides() {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(8446);
    for mut pair in pairs(5) {
        for _ in 0..100 {
            let most = 1 << rng.random_range(0..17);
            let mut bytes = vec![0; rng.random_range(1..=most)];
            // Data may end in zeros, which must not be taken for padding.
            let zeros = rng.random_range(0..3).min(bytes.len());
            let len = bytes.len() - zeros;
            rng.fill_bytes(&mut bytes[..len]);

            if rng.random_ratio(1, 4) {
                pair.theirs.refresh_traffic_keys().unwrap();
            }
            pair.theirs.writer().write_all(&bytes).unwrap();
            assert_eq!(pair.receive(rng.random_range(1..=most)).unwrap(), bytes);
            assert_eq!(pair.send(&bytes).1, bytes);
        }
    }
}

#[test]
fn both_cipher_suites_derive_the_keys_that_rustls_does() {
    let identity = "cluster.local/ns/a/sa/a";
    let credentials = TestCa::new().credentials(identity);
    for suite in [TLS13_AES_128_GCM_SHA256, TLS13_AES_256_GCM_SHA384] {
        let provider = CryptoProvider {
            cipher_suites: vec![suite],
            ..aws_lc_rs::default_provider()
        };
        let mut server = rustls::ServerConfig::builder_with_provider(provider.into())
            .with_protocol_versions(&[&rustls::version::TLS13])
            .unwrap()
            .with_no_client_auth()
            .with_cert_resolver(credentials.server_config().cert_resolver.clone());
        server.alpn_protocols = vec![b"h2".to_vec()];

        let ours = Handshake::client(credentials.client_config(&[id(identity)])).unwrap();
        let theirs = ServerConnection::new(server.into()).unwrap().into();
        let mut pair = Pair::shake_hands(ours, theirs, RecordLayer::Native, u64::MAX);
        assert_eq!(pair.theirs.negotiated_cipher_suite(), Some(suite));
        pair.theirs.writer().write_all(b"hello").unwrap();
        assert_eq!(pair.receive(1).unwrap(), b"hello");
        assert_eq!(pair.send(b"world").1, b"world");

        // Each round updates both keys.
        for _ in 0..10 {
            pair.theirs.refresh_traffic_keys().unwrap();
            pair.theirs.writer().write_all(b"hello").unwrap();
            assert_eq!(pair.receive(1).unwrap(), b"hello");
            assert_eq!(pair.send(b"world"), (2, b"world".to_vec()));
        }
    }
}

#[test]
fn a_saved_record_layer_goes_on_where_it_stopped() {
    let reload = |records: Records| Records::restore(records.save().ok().unwrap()).unwrap();
    for role in [Role::Client, Role::Server] {
        let mut pair = Pair::new(role, RecordLayer::Native, 3);
        for round in 0..50 {
            let is_requested = round % 7 == 0;
            if is_requested {
                pair.theirs.refresh_traffic_keys().unwrap();
            }
            pair.theirs.writer().write_all(&[round]).unwrap();
            assert_eq!(pair.receive(1).unwrap(), [round]);
            pair.ours = reload(pair.ours);
            let (records, read) = pair.send(&[round]);
            assert_eq!(read, [round]);
            assert!(records == 2 || !is_requested, "a request was forgotten");
            pair.ours = reload(pair.ours);
        }
    }

    let mut forger = forger(Role::Server);
    assert_eq!(forger.send(&[(HANDSHAKE, &[24, 0])]), (vec![], None));
    forger.ours = reload(forger.ours);
    let inside_a_message = forger.send(&[(DATA, b"a")]);
    assert_eq!(inside_a_message, (vec![], Some(TlsError::Unexpected)));
}

#[test]
fn the_rustls_record_layer_cannot_be_saved_and_still_works() {
    let mut pair = Pair::new(Role::Client, RecordLayer::Rustls, u64::MAX);
    pair.ours = pair.ours.save().err().unwrap();
    assert_eq!(pair.send(b"x").1, b"x");
}

#[test]
fn keys_are_updated_when_they_have_sealed_their_share() {
    for mut pair in pairs(10) {
        let records: usize = (0..100).map(|_| pair.send(b"x").0).sum();
        assert!((109..=110).contains(&records), "{records}");
    }
}

#[test]
fn requests_for_a_key_update_get_one_answer_before_the_next_data() {
    let mut pair = Pair::new(Role::Server, RecordLayer::Native, u64::MAX);
    pair.theirs.refresh_traffic_keys().unwrap();
    pair.receive(1).unwrap();
    assert_eq!(pair.send(b"x"), (2, b"x".to_vec()));
    assert_eq!(pair.send(b"y"), (1, b"y".to_vec()));
}

#[test]
fn closing_is_told_apart_from_failing_in_both_directions() {
    for mut pair in pairs(u64::MAX) {
        let mut wire = Buffer::new();
        pair.ours.close(&mut wire);
        feed(&mut pair.theirs, wire.filled()).unwrap();
        assert!(pair.theirs.process_new_packets().unwrap().peer_has_closed());
        pair.theirs.send_close_notify();
        assert_eq!(pair.receive(1), Err(TlsError::Closed));
    }

    for mut pair in pairs(u64::MAX) {
        pair.receive(1).unwrap();
        pair.theirs.writer().write_all(b"hello").unwrap();
        pair.unread = flush(&mut pair.theirs);
        pair.unread[7] ^= 1;
        assert_eq!(pair.receive(1), Err(TlsError::Forged));

        let mut wire = Buffer::new();
        pair.ours.close(&mut wire);
        let alert = rustls::Error::AlertReceived(AlertDescription::BadRecordMac);
        assert_eq!(feed(&mut pair.theirs, wire.filled()), Err(alert));
    }
}

#[test]
fn no_bit_of_a_record_can_be_changed() {
    for bit in (0..8 * (HEADER_LEN + 2 + 16)).step_by(3) {
        let mut forger = forger(Role::Server);
        let mut wire = [forger.record(DATA, b"a", 0), vec![0; MAX_CIPHERTEXT]].concat();
        wire[bit / 8] ^= 1 << (bit % 8);
        let (plain, error) = forger.open(&wire);
        assert!(plain.is_empty() && error.is_some(), "bit {bit}");
    }
}

#[test]
fn records_cannot_be_replayed_dropped_or_reordered() {
    for order in [[0, 0], [0, 2]] {
        let mut forger = forger(Role::Client);
        let records = [b"a", b"b", b"c"].map(|content| forger.record(DATA, content, 0));
        let wire = order.map(|index| records[index].clone()).concat();
        assert_eq!(forger.open(&wire), (b"a".to_vec(), Some(TlsError::Forged)));
    }
}

#[test]
fn padding_is_removed_and_counts_toward_the_size_limit() {
    let mut forger = forger(Role::Server);
    let wire = [
        forger.record(DATA, b"a\0", MAX_PLAINTEXT - 2),
        forger.record(DATA, b"b", 1),
    ]
    .concat();
    assert_eq!(forger.open(&wire), (b"a\0b".to_vec(), None));

    let wire = forger.record(DATA, b"a", MAX_PLAINTEXT);
    assert_eq!(forger.open(&wire), (vec![], Some(TlsError::Oversized)));
}

#[test]
fn lengths_are_checked_before_anything_is_buffered_or_opened() {
    assert_eq!(
        forger(Role::Server).open(&[DATA, 3, 3, 0x41, 0x01]).1,
        Some(TlsError::Oversized)
    );
    assert_eq!(
        forger(Role::Server).open(&[DATA, 3, 3, 0, 1, 0]).1,
        Some(TlsError::Forged)
    );
    assert_eq!(
        forger(Role::Server).open(&[DATA, 3, 3, 0, 17, 0]),
        (vec![], None)
    );
}

#[test]
fn nothing_in_the_clear_is_believed() {
    let close_notify = [ALERT, 3, 3, 0, 2, 1, 0];
    let change_cipher_spec = [20, 3, 3, 0, 1, 1];
    for wire in [&close_notify[..], &change_cipher_spec] {
        assert_eq!(
            forger(Role::Client).open(wire).1,
            Some(TlsError::Unexpected)
        );
    }
}

#[test]
fn tickets_are_passed_over_however_they_are_cut() {
    let tickets = [4, 0, 0, 2, 9, 9, 4, 0, 0, 1, 9];
    for cut in 1..tickets.len() {
        let records = [
            (HANDSHAKE, &tickets[..cut]),
            (HANDSHAKE, &tickets[cut..]),
            (DATA, b"a"),
        ];
        assert_eq!(forger(Role::Client).send(&records), (b"a".to_vec(), None));
    }
}

#[test]
fn messages_that_break_the_rules_end_the_connection() {
    use TlsError::*;
    type Case<'a> = (&'a str, &'a [(u8, &'a [u8])], TlsError);
    let cases: &[Case<'_>] = &[
        ("only padding", &[(0, b"")], Unexpected),
        ("an unknown type", &[(24, b"a")], Unexpected),
        ("a protected change_cipher_spec", &[(20, &[1])], Unexpected),
        ("an empty alert", &[(ALERT, b"")], Unexpected),
        ("half an alert", &[(ALERT, &[2])], Malformed),
        ("two alerts", &[(ALERT, &[1, 90, 1, 0])], Malformed),
        (
            "a fatal alert called a warning",
            &[(ALERT, &[1, 40])],
            Alert(AlertDescription::HandshakeFailure),
        ),
        (
            "data after close_notify",
            &[(ALERT, &[1, 0]), (DATA, b"a")],
            Closed,
        ),
        (
            "a ticket sent to a server",
            &[(HANDSHAKE, &[4, 0, 0, 1, 9])],
            Unexpected,
        ),
        ("a new hello", &[(HANDSHAKE, &[1, 0, 0, 1, 9])], Unexpected),
        (
            "a long key update",
            &[(HANDSHAKE, &[24, 0, 0, 2, 0, 0])],
            Malformed,
        ),
        (
            "an unknown kind of key update",
            &[(HANDSHAKE, &[24, 0, 0, 1, 2])],
            IllegalParameter,
        ),
        (
            "more after a key update",
            &[(HANDSHAKE, &[24, 0, 0, 1, 0, 24])],
            Unexpected,
        ),
        (
            "the old key after a key update",
            &[(HANDSHAKE, &[24, 0]), (HANDSHAKE, &[0, 1, 0]), (DATA, b"a")],
            Forged,
        ),
        (
            "data inside a message",
            &[(HANDSHAKE, &[24, 0]), (DATA, b"a")],
            Unexpected,
        ),
        ("endless empty records", &[(DATA, &b""[..]); 33], NoProgress),
        (
            "endless warnings",
            &[(ALERT, &[1u8, 90][..]); 33],
            NoProgress,
        ),
    ];
    for (what, records, expected) in cases {
        let records = &[records, &[(DATA, &b"later"[..])][..]].concat();
        assert_eq!(
            forger(Role::Server).send(records),
            (vec![], Some(expected.clone())),
            "{what}"
        );
        let (plain, error) = Pair::new(Role::Server, RecordLayer::Rustls, u64::MAX)
            .into_forger()
            .send(records);
        assert!(plain.is_empty() && error.is_some(), "rustls takes {what}");
    }

    // RFC 8446 forbids this in section 5.1, though rustls lets it pass.
    assert_eq!(
        forger(Role::Server).send(&[(HANDSHAKE, b"")]).1,
        Some(Unexpected)
    );
}

#[test]
fn answers_to_key_updates_do_not_pile_up_while_we_are_silent() {
    for mut pair in pairs(u64::MAX) {
        for _ in 0..1000 {
            pair.theirs.refresh_traffic_keys().unwrap();
            pair.theirs.writer().write_all(b"a").unwrap();
        }
        assert_eq!(pair.receive(usize::MAX).unwrap().len(), 1000);
        assert_eq!(pair.send(b"x"), (2, b"x".to_vec()));
    }
}
