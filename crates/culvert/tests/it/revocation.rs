//! Certificate revocation lists.

use std::fs;
use std::path::PathBuf;

use tempfile::TempDir;

use crate::harness::pair::{Server, call};
use crate::harness::proxy::Proxy;
use crate::harness::wire::converse;
use crate::harness::{CLIENT, SERVER};
use crate::pki::{Authority, write_dir};
use crate::rules::deny_path;

const REJECTIONS: &str = "istio_crl_policy_rejections_total";
const FLAG: &str = r#"response_flags="CERT_REVOKED""#;

// Serial numbers. The first has its high bit set, and so is padded in DER.
const INTERMEDIATE: u64 = 0x80;
const CALLER: u64 = 2;
const OTHER_CALLER: u64 = 3;
const CALLEE: u64 = 4;

/// A server and its callers under one intermediate. Each proxy follows a file of its own.
struct Fixture {
    server: Server,
    root: Authority,
    issuer: Authority,
    lists: TempDir,
}

impl Fixture {
    fn new() -> Self {
        Self::under("")
    }

    fn under(policies: &str) -> Self {
        let (root, lists) = (Authority::root(|_| {}), tempfile::tempdir().unwrap());
        let issuer = root.intermediate(|it| it.serial_number = Some(INTERMEDIATE.into()));
        let path = lists.path().join("server");
        let server = Server::with_variables(policies, &[("CRL_PATH", path.to_str().unwrap())]);
        let this = Self {
            server,
            root,
            issuer,
            lists,
        };
        (this.server.proxy).reload(|| this.issue("server", SERVER, CALLEE));
        this
    }

    fn issue(&self, name: &str, identity: &str, serial: u64) {
        let certificate =
            (self.issuer).issue(identity, |it| it.serial_number = Some(serial.into()));
        write_dir(&self.server.path(name), &certificate, &self.root.root_pem());
    }

    fn list(&self, name: &str) -> PathBuf {
        self.lists.path().join(name)
    }

    fn caller(&self, name: &str, serial: u64) -> Proxy {
        self.issue(name, CLIENT, serial);
        let hbone = self.server.proxy.listener("inbound");
        let mut command = self.server.client_command(name, SERVER, hbone, "");
        Proxy::start(command.env("CRL_PATH", self.list(name)))
    }

    fn publish(&self, proxy: &Proxy, name: &str, bytes: impl AsRef<[u8]>) {
        proxy.reload(|| fs::write(self.list(name), bytes).unwrap());
    }

    fn expect_refusal(&self, caller: &Proxy) {
        call(caller).expect_nothing();
        self.server.application.expect_no_connection();
    }
}

#[test]
fn a_server_cuts_and_refuses_a_revoked_caller_and_no_other_even_after_an_upgrade() {
    let fixture = Fixture::new();
    let (server, proxy) = (&fixture.server, &fixture.server.proxy);
    let (bad, good) = (
        fixture.caller("bad", CALLER),
        fixture.caller("good", OTHER_CALLER),
    );
    let (mut cut, mut kept) = (server.connect_through(&bad), server.connect_through(&good));
    converse(&mut cut.0, &mut cut.1);
    converse(&mut kept.0, &mut kept.1);
    proxy.upgrade();

    // The root has never issued a certificate with the other caller's number.
    let lists = [
        fixture.root.revoke(&[OTHER_CALLER]),
        fixture.issuer.revoke(&[CALLER]),
    ];
    let text = String::from_iter(lists.map(|it| it.pem().unwrap()));
    fixture.publish(
        proxy,
        "server",
        format!("\u{feff}{}", text.replace('\n', "\r\n")),
    );
    cut.0.expect_nothing();
    cut.1.expect_nothing();
    proxy.wait_for_metric("istio_tcp_connections_closed_total", &[FLAG], 1.0);
    fixture.expect_refusal(&bad);
    proxy.wait_for_metric(REJECTIONS, &["destination"], 2.0);
    converse(&mut kept.0, &mut kept.1);

    // Neither damage nor the file's loss lets it back in.
    fs::write(fixture.list("server"), &text[..text.len() - 40]).unwrap();
    proxy.wait_for_log(&["keeping the last good version", "cut short"]);
    fs::remove_file(fixture.list("server")).unwrap();
    proxy.wait_for_log(&["keeping the last good version", "has gone"]);
    fixture.expect_refusal(&bad);
    fixture.publish(proxy, "server", "");
    server.connect_through(&bad);
}

#[test]
fn a_caller_leaves_a_server_whose_intermediate_is_revoked() {
    let fixture = Fixture::new();
    let caller = fixture.caller("caller", CALLER);
    let (mut near, mut far) = fixture.server.connect_through(&caller);
    converse(&mut near, &mut far);
    fixture.publish(
        &caller,
        "caller",
        fixture.root.revoke(&[INTERMEDIATE]).der(),
    );
    near.expect_nothing();
    far.expect_nothing();
    fixture.expect_refusal(&caller);
    caller.wait_for_metric("istio_tcp_connections_closed_total", &[FLAG], 2.0);
    caller.wait_for_log(&["CertRevoked", "CRL_PATH"]);
}

#[test]
fn a_file_that_holds_no_list_stops_the_start() {
    let fixture = Fixture::new();
    fs::write(fixture.list("wrong"), fixture.root.root_pem()).unwrap();
    let hbone = fixture.server.proxy.listener("inbound");
    let mut command = fixture.server.client_command("server", SERVER, hbone, "");
    let mut proxy = Proxy::spawn(command.env("CRL_PATH", fixture.list("wrong")));
    assert!(!proxy.wait_for_exit().success());
    proxy.wait_for_log(&["wrong: no revocation list found"]);

    let (text, der) = (
        fixture.root.revoke(&[]).pem().unwrap(),
        fixture.issuer.revoke(&[CALLER]),
    );
    fs::write(fixture.list("wrong"), [text.as_bytes(), der.der()].concat()).unwrap();
    let mut proxy = Proxy::spawn(&mut command);
    assert!(!proxy.wait_for_exit().success());
    proxy.wait_for_log(&["wrong: ", "damaged"]);
}

#[test]
fn an_inspected_connection_that_is_cut_has_the_flag_too() {
    let fixture = Fixture::under(&deny_path("/admin"));
    let (caller, proxy) = (fixture.caller("caller", CALLER), &fixture.server.proxy);
    let (mut near, mut far) = fixture.server.connect_through(&caller);
    near.send_get("/");
    far.head();
    fixture.publish(proxy, "server", fixture.issuer.revoke(&[CALLER]).der());
    proxy.wait_for_metric("istio_tcp_connections_closed_total", &[FLAG], 1.0);
}
