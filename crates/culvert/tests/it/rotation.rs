//! New certificate files that would break traffic, and those that only look as if they might.

use std::fs;
use std::net::TcpStream;
use std::time::{Duration, SystemTime};

use rcgen::{CertificateParams, ExtendedKeyUsagePurpose, date_time_ymd};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::harness::pair::Server;
use crate::harness::tunnel::{Certificate, Tunnel};
use crate::harness::{CLIENT, SERVER, eventually};
use crate::pki::{Authority, leaf_alone, write_dir};

struct Fixture {
    server: Server,
    root: Authority,
}

impl Fixture {
    /// Also gives the certificate that the server starts with.
    fn new() -> (Self, Certificate) {
        let (server, root) = (Server::start(""), Authority::root(|_| {}));
        let fixture = Self { server, root };
        let first = fixture.root.issue(SERVER, |_| {});
        fixture.server.proxy.reload(|| fixture.install(&first));
        (fixture, first)
    }

    fn install(&self, certificate: &Certificate) {
        let dir = self.server.path("server");
        write_dir(&dir, certificate, &self.root.root_pem());
    }

    fn set_roots(&self, roots: &[&Authority]) {
        let roots = String::from_iter(roots.iter().map(|it| it.root_pem()));
        let write = || fs::write(self.server.path("server/root-cert.pem"), roots).unwrap();
        self.server.proxy.reload(write);
    }

    fn tunnel(&self) -> Option<Tunnel> {
        let stream = TcpStream::connect(self.server.proxy.listener("inbound")).unwrap();
        Tunnel::open(stream, Some(&self.root.issue(CLIENT, |_| {})), None).ok()
    }

    fn presents(&self, certificate: &Certificate) -> bool {
        let leaf = CertificateDer::from_pem_slice(certificate.chain.as_bytes()).unwrap();
        self.tunnel().unwrap().server_certificate == leaf
    }

    fn wait_for(&self, certificate: &Certificate) {
        let presented = || self.presents(certificate).then_some(());
        eventually("the new certificate", presented);
        (self.server.proxy).wait_for_metric("culvert_reload_failing", &[], 0.0);
    }
}

fn since_epoch(seconds_from_now: u64) -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap() + Duration::from_secs(seconds_from_now)
}

#[test]
fn a_certificate_that_peers_would_refuse_does_not_replace_one_that_works() {
    let (fixture, first) = Fixture::new();
    let (root, other) = (&fixture.root, Authority::root(|_| {}));
    let premature = |it: &mut CertificateParams| it.not_before = date_time_ymd(2101, 1, 1);
    let one_usage = |it: &mut CertificateParams| {
        it.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth]
    };
    let cut_short = leaf_alone(root.intermediate(|_| {}).issue(SERVER, |_| {}));
    let early = other.issue(SERVER, |_| {});
    for (certificate, cause) in [
        (&root.issue(SERVER, premature), "once it is"),
        (&cut_short, "UnknownIssuer"),
        (
            &root.intermediate(premature).issue(SERVER, |_| {}),
            "an intermediate of",
        ),
        (&root.issue(SERVER, one_usage), "lacks clientAuth"),
    ] {
        fixture.install(certificate);
        (fixture.server.proxy).wait_for_log(&["reload failed", "cert-chain.pem", cause]);
        assert!(fixture.presents(&first), "{cause}");
    }

    // A certificate that has come before its root is taken with it.
    fixture.install(&early);
    eventually("a second unknown issuer", || {
        (fixture.server.proxy.logged(&["UnknownIssuer"]).len() == 2).then_some(())
    });
    assert!(fixture.presents(&first));
    fixture.set_roots(&[root, &other]);
    fixture.wait_for(&early);
}

#[test]
fn one_from_a_clock_that_is_ahead_is_taken_once_it_is_valid() {
    let (fixture, _) = Fixture::new();
    let start = since_epoch(3);
    let next = (fixture.root).issue(SERVER, |it| {
        it.not_before = date_time_ymd(1970, 1, 1) + start
    });
    fixture.install(&next);
    fixture.wait_for(&next);
    assert!(since_epoch(0).as_secs() >= start.as_secs());
    assert!(fixture.server.proxy.logged(&["not valid"]).is_empty());
}

#[test]
fn a_root_can_be_withdrawn_although_it_signed_our_own_certificate() {
    let (fixture, _) = Fixture::new();
    let admits =
        || (fixture.tunnel()).is_some_and(|it| it.connect(fixture.server.authority(), b"").is_ok());
    assert!(admits());
    fixture.set_roots(&[&Authority::root(|_| {})]);
    assert!(!admits());

    // Only the peers list our root from here on, and renewals go on.
    let renewed = fixture.root.issue(SERVER, |_| {});
    fixture.server.proxy.reload(|| {
        fs::write(fixture.server.path("server/key.pem"), &renewed.key).unwrap();
        fs::write(fixture.server.path("server/cert-chain.pem"), &renewed.chain).unwrap();
    });
}

#[test]
fn a_certificate_that_is_about_to_expire_is_announced_once() {
    let (fixture, first) = Fixture::new();
    let (proxy, warning) = (&fixture.server.proxy, ["expires soon", "cert-chain.pem"]);
    assert!(proxy.logged(&warning).is_empty());
    let tomorrow = date_time_ymd(1970, 1, 1) + since_epoch(24 * 60 * 60);
    let old = fixture.root.issue(SERVER, |it| it.not_after = tomorrow);
    proxy.reload(|| fixture.install(&old));
    let line = proxy.wait_for_log(&warning);
    let expiry = line["expiry"].as_str().unwrap();
    assert!(expiry.starts_with(&tomorrow.date().to_string()), "{line}");

    proxy.reload(|| fixture.install(&first));
    assert_eq!(proxy.logged(&warning).len(), 1);
}
