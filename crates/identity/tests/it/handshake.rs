use std::io;
use std::time::{Duration, SystemTime};

use culvert_identity::{Ca, Credentials, IdentityError, Validity, server_identity};
use rustls::{
    CertificateError, CipherSuite, ClientConnection, Connection, Error, HandshakeKind,
    ProtocolVersion, ServerConnection,
};

use crate::{CLIENT, SERVER, id, new_ca, today};

fn credentials(issuer: &Ca, trusted: &Ca, names: &[&str], validity: Validity) -> Credentials {
    let issued = issuer.issue_for_names(names, validity).unwrap();
    Credentials::from_pem(
        issued.certificate.as_bytes(),
        issued.key.as_bytes(),
        trusted.root_pem().as_bytes(),
    )
    .unwrap()
}

fn good(ca: &Ca, names: &[&str]) -> Credentials {
    credentials(ca, ca, names, today())
}

/// The client and the server after a handshake, or the first error that either raised.
fn handshake(
    client: &Credentials,
    server: &Credentials,
    expected: &str,
) -> Result<[Connection; 2], Error> {
    let name = "never.sent".try_into().unwrap();
    let mut ends: [Connection; 2] = [
        ClientConnection::new(client.client_config(&[id(expected)]), name)?.into(),
        ServerConnection::new(server.server_config())?.into(),
    ];
    for (from, to) in [(0, 1), (1, 0), (0, 1), (1, 0)] {
        let mut wire = Vec::new();
        while ends[from].wants_write() {
            ends[from].write_tls(&mut wire).unwrap();
        }
        let mut rest = wire.as_slice();
        while !rest.is_empty() {
            ends[to].read_tls(&mut rest).unwrap();
            ends[to].process_new_packets()?;
        }
    }
    assert!(ends.iter().all(|end| !end.is_handshaking()));
    Ok(ends)
}

#[test]
fn negotiates_what_hbone_requires_afresh_each_time() {
    let ca = new_ca();
    let (client, server) = (good(&ca, &[CLIENT]), good(&ca, &[SERVER]));
    for _ in 0..2 {
        let [Connection::Client(dialer), Connection::Server(acceptor)] =
            handshake(&client, &server, SERVER).unwrap()
        else {
            unreachable!()
        };
        assert_eq!(acceptor.protocol_version(), Some(ProtocolVersion::TLSv1_3));
        assert_eq!(
            acceptor.negotiated_cipher_suite().unwrap().suite(),
            CipherSuite::TLS13_AES_256_GCM_SHA384
        );
        assert_eq!(acceptor.alpn_protocol(), Some(&b"h2"[..]));
        assert_eq!(acceptor.server_name(), None);
        assert_eq!(acceptor.handshake_kind(), Some(HandshakeKind::Full));
        assert_eq!(dialer.tls13_tickets_received(), 0);
        assert_eq!(
            server.peer_identity(acceptor.peer_certificates().unwrap(), &[]),
            Ok(id(CLIENT))
        );
        assert!(dialer.dangerous_extract_secrets().is_ok());
        assert!(acceptor.dangerous_extract_secrets().is_ok());
    }
}

#[test]
fn a_wrong_server_is_recognisable_and_both_ids_are_named() {
    let ca = new_ca();
    let error = handshake(&good(&ca, &[CLIENT]), &good(&ca, &[CLIENT]), SERVER).unwrap_err();
    let wrapped = io::Error::other(error);
    let wanted = IdentityError::WrongServer {
        expected: vec![id(SERVER)],
        presented: id(CLIENT),
    };
    assert_eq!(IdentityError::find(&wrapped), Some(&wanted));
    let text = wrapped.to_string();
    assert!(text.contains(CLIENT) && text.contains(SERVER), "{text}");
}

#[test]
fn expired_and_foreign_certificates_fail_in_both_roles() {
    let ca = new_ca();
    let hour_ago = SystemTime::now() - Duration::from_secs(3600);
    let expired = Validity {
        not_before: hour_ago - Duration::from_secs(60),
        not_after: hour_ago,
    };
    let good = good(&ca, &[SERVER]);
    let both_roles = |bad: Credentials| {
        [
            handshake(&bad, &good, SERVER).unwrap_err(),
            handshake(&good, &bad, SERVER).unwrap_err(),
        ]
    };
    for error in both_roles(credentials(&ca, &ca, &[SERVER], expired)) {
        assert!(
            matches!(
                error,
                Error::InvalidCertificate(CertificateError::ExpiredContext { .. })
            ),
            "{error}"
        );
        assert_eq!(IdentityError::find(&error), None);
    }
    for error in both_roles(credentials(&new_ca(), &ca, &[SERVER], today())) {
        assert_eq!(error, CertificateError::UnknownIssuer.into());
    }
}

#[test]
fn a_client_from_another_trust_domain_is_refused_despite_a_common_root() {
    let ca = new_ca();
    let outsider = good(&ca, &["spiffe://other.example/ns/default/sa/client"]);
    let error = handshake(&outsider, &good(&ca, &[SERVER]), SERVER).unwrap_err();
    assert!(
        matches!(
            IdentityError::find(&error),
            Some(IdentityError::ForeignClient { .. })
        ),
        "{error}"
    );
}

#[test]
fn with_several_names_the_checked_one_is_reported() {
    let ca = new_ca();
    let decoy = "spiffe://other.example/ns/kube-system/sa/admin";
    let client = good(&ca, &["client.example", decoy, CLIENT]);
    let server = good(&ca, &[CLIENT, SERVER]);
    let [dialer, acceptor] = handshake(&client, &server, SERVER).unwrap();
    assert_eq!(
        server.peer_identity(acceptor.peer_certificates().unwrap(), &[]),
        Ok(id(CLIENT))
    );
    assert_eq!(
        server_identity(dialer.peer_certificates().unwrap(), &[id(SERVER)]),
        Ok(id(SERVER))
    );
}
