//! Handshakes with unusual servers, and what is said when one fails.

use std::io::{BufRead, BufReader, Read, Write};
use std::sync::Arc;

use culvert_testkit::certs::TestCa;
use rustls::NamedGroup;
use rustls::pki_types::PrivateKeyDer;
use tempfile::TempDir;

use super::mock::{Mock, OK};
use super::{assert_contains, run, run_at};
use crate::harness::{FREE, Server};

#[test]
fn a_server_that_needs_p521_is_reached() {
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P521_SHA512).unwrap();
    let params = rcgen::CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
    let certificate = params.self_signed(&key).unwrap();
    let directory = TempDir::new().unwrap();
    std::fs::write(directory.path().join("root"), certificate.pem()).unwrap();
    for version in rustls::ALL_VERSIONS {
        let mut provider = culvert_identity::provider_with_p521();
        (provider.kx_groups).retain(|group| group.name() == NamedGroup::secp521r1);
        let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        let config = rustls::ServerConfig::builder_with_provider(provider.into())
            .with_protocol_versions(&[version])
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![certificate.der().clone()], key);
        let config = Arc::new(config.unwrap());
        let mock = Mock::start(move |peer| {
            let mut session = rustls::ServerConnection::new(config.clone()).unwrap();
            let mut tls = rustls::Stream::new(&mut session, peer.stream.get_mut());
            let mut lines = BufReader::new(&mut tls).lines();
            lines.find(|line| line.as_ref().unwrap().is_empty());
            tls.write_all(OK.as_bytes()).unwrap();
        });
        let line = format!("curl -timeout 60s -cacert root https://{}", mock.address);
        assert_eq!(run_at(directory.path(), &line, 0).0, "ok");
    }
}

#[test]
fn a_failed_handshake_names_its_likely_cause() {
    let (ca, directory) = (TestCa::new(), TempDir::new().unwrap());
    let own = ca.issue_for_names(&["127.0.0.1"]);
    let stranger = rcgen::generate_simple_self_signed(["stranger".to_owned()]).unwrap();
    let write = |name: &str, bytes: &[u8]| {
        let path = directory.path().join(name);
        std::fs::write(&path, bytes).unwrap();
        path.display().to_string()
    };
    // As PowerShell saves text.
    let utf16 = format!("\u{feff}{}", ca.root_pem().replace('\n', "\r\n"));
    let utf16 = Vec::from_iter(utf16.encode_utf16().flat_map(u16::to_le_bytes));
    let root = write("root", &utf16);
    let own = write("own", (own.certificate + &own.key).as_bytes());
    let stranger = stranger.cert.pem() + &stranger.signing_key.serialize_pem();
    write("stranger", stranger.as_bytes());
    let server = Server::start(&[
        "-cert",
        &own,
        "-key",
        &own,
        "-cacert",
        &root,
        "-mtls",
        "-grpc-port",
        FREE,
    ]);

    for (command, port) in [("curl", "http"), ("curl -h2", "http"), ("grpcping", "grpc")] {
        let port = server.address(port).port();
        let call = |flags, host, code| {
            let line = format!("{command} -timeout 60s {flags} https://{host}:{port}");
            run_at(directory.path(), &line, code).1
        };
        call("-cacert root -cert own -key own", "127.0.0.1", 0);
        for (flags, host, cause) in [
            ("-cacert stranger", "127.0.0.1", "root with -cacert"),
            ("-cacert root", "localhost", "the address in -resolve"),
            ("-cacert root", "127.0.0.1", "give -cert and -key"),
            (
                "-cacert root -cert stranger -key stranger",
                "127.0.0.1",
                "does not trust the issuer of -cert",
            ),
        ] {
            assert_contains(&call(flags, host, 1), cause);
        }
    }

    let curt = Mock::start(|peer| _ = peer.stream.read(&mut [0; 64]));
    let (_, printed) = run(&format!("curl -timeout 60s -k https://{}", curt.address), 1);
    assert_contains(&printed, "the server hung up");
}
