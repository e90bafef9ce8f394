//! `TLS12_ENABLED` and `COMPLIANCE_POLICY`, against rustls with other settings.

use std::net::TcpStream;

use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::{default_provider, kx_group};
use rustls::version::TLS12;

use crate::harness::CLIENT;
use crate::harness::pair::{Pair, Server};
use crate::harness::tunnel::{Certificate, Tunnel};
use crate::harness::wire::{converse, exchange_bulk};

fn admits(server: &Server, edit: impl FnOnce(&mut CryptoProvider)) -> bool {
    let mut provider = default_provider();
    edit(&mut provider);
    server.ca.write_dir(CLIENT, server.path("own"));
    let stream = TcpStream::connect(server.proxy.listener("inbound")).unwrap();
    let certificate = Certificate::read(&server.path("own"));
    let Ok(tunnel) = Tunnel::open_with(stream, Some(&certificate), None, provider) else {
        return false;
    };
    let mut near = tunnel.connect(server.authority(), b"").unwrap();
    let mut far = server.application.accept();
    // More than one key's worth of records.
    (0..40).for_each(|_| converse(&mut near, &mut far));
    true
}

#[test]
fn tls_12_is_taken_only_when_it_is_enabled() {
    let old = |it: &mut CryptoProvider| it.cipher_suites.retain(|suite| suite.version() == &TLS12);
    assert!(!admits(&Server::start(""), old));
    let variables = [("TLS12_ENABLED", "true"), ("CULVERT_RECORDS_PER_KEY", "16")];
    let server = Server::with_variables("", &variables);
    assert!(admits(&server, old) && admits(&server, |_| {}));
}

#[test]
fn under_pqc_only_the_hybrid_group_is_taken() {
    let variables = [("COMPLIANCE_POLICY", "pqc"), ("TLS12_ENABLED", "true")];
    let pair = Pair::with_variables("", &variables);
    let classical = vec![kx_group::X25519, kx_group::SECP256R1];
    assert!(!admits(&pair.server, |it| it.kx_groups = classical));
    assert!(admits(&pair.server, |it| it.kx_groups =
        vec![kx_group::X25519MLKEM768]));
    let (mut near, mut far) = pair.connect();
    exchange_bulk(&mut near, &mut far, 100_000);
}
