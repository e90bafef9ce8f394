//! What each side's log says when a handshake fails, and readiness under a bad certificate.

use std::net::SocketAddr;

use rcgen::{CertificateParams, ExtendedKeyUsagePurpose, date_time_ymd};
use tempfile::TempDir;

use crate::harness::pair::call;
use crate::harness::proxy::Proxy;
use crate::harness::tunnel::Certificate;
use crate::harness::wire::{Application, Wire};
use crate::harness::{CLIENT, SERVER, STRANGER, eventually};
use crate::pki::{Authority, leaf_alone, name, pem, write_dir};

/// A certificate, and the roots that its holder trusts.
type Folder = (Certificate, String);

fn proxy(dir: &TempDir, role: &str, (certificate, roots): &Folder, config: &str) -> Proxy {
    write_dir(&dir.path().join(role), certificate, roots);
    let config = format!("version: 1\ncertDir: {role}\n{config}\n");
    Proxy::with_config(&dir.path().join(format!("{role}.yaml")), &config)
}

fn server(dir: &TempDir, folder: &Folder, settings: &str) -> Proxy {
    let application = Application::bind("127.0.0.1:0").address();
    let ports = format!("[{{port: 80, to: '{application}'}}]");
    let config = format!("inbound: {{listen: '127.0.0.1:0', ports: {ports}}}\n{settings}");
    proxy(dir, "server", folder, &config)
}

fn client(dir: &TempDir, folder: &Folder, hbone: SocketAddr, settings: &str) -> Proxy {
    let config = format!(
        "forwards: [{{listen: '127.0.0.1:0', to: '127.0.0.1:80', hbone: '{hbone}', \
         identity: 'spiffe://{SERVER}'}}]\n{settings}"
    );
    proxy(dir, "client", folder, &config)
}

/// Makes some connections, and expects each side to log its words for every one of them.
#[track_caller]
fn fails(of_client: &Folder, of_server: &Folder, words: [&[&str]; 2]) {
    const CALLS: usize = 4;
    for layer in ["recordLayer: culvert", "recordLayer: rustls"] {
        let dir = tempfile::tempdir().unwrap();
        let server = server(&dir, of_server, layer);
        let client = client(&dir, of_client, server.listener("inbound"), layer);
        (0..CALLS).for_each(|_| call(&client).expect_nothing());
        for (proxy, words) in [&client, &server].into_iter().zip(words) {
            let words = [words, &[r#""scope":"access""#]].concat();
            eventually(&format!("{CALLS} lines with {words:?}"), || {
                (proxy.logged(&words).len() == CALLS).then_some(())
            });
        }
    }
}

/// Gives each side in turn a `bad` folder. Its holder must log `alert` and `own`; the other, `seen`.
#[track_caller]
fn fails_at_either_end(
    root: &Authority,
    bad: impl Fn(&str) -> Folder,
    [alert, own, seen]: [&str; 3],
) {
    let good = |identity| (root.issue(identity, |_| {}), root.root_pem());
    let holder = [alert, "refusing our certificate", own];
    let claim = |identity| format!("claims spiffe://{identity} (unverified)");
    fails(
        &bad(CLIENT),
        &good(SERVER),
        [&holder, &[&claim(CLIENT), seen]],
    );
    fails(
        &good(CLIENT),
        &bad(SERVER),
        [&[&claim(SERVER), seen], &holder],
    );
}

fn expired(params: &mut CertificateParams) {
    params.not_after = date_time_ymd(2001, 2, 3);
}

fn premature(params: &mut CertificateParams) {
    params.not_before = date_time_ymd(3001, 2, 3);
}

#[test]
fn an_expired_certificate() {
    let (root, cause) = (
        Authority::root(|_| {}),
        "it expired at 2001-02-03T00:00:00Z",
    );
    let bad = |identity: &str| (root.issue(identity, expired), root.root_pem());
    fails_at_either_end(&root, bad, ["CertificateExpired", cause, cause]);
}

#[test]
fn an_expired_intermediate() {
    let root = Authority::root(|_| {});
    let issuer = root.intermediate(expired);
    let cause = "an intermediate in its chain expired at 2001-02-03T00:00:00Z";
    let bad = |identity: &str| (issuer.issue(identity, |_| {}), root.root_pem());
    fails_at_either_end(&root, bad, ["CertificateExpired", cause, cause]);
}

#[test]
fn a_certificate_that_is_not_valid_yet() {
    let (root, cause) = (
        Authority::root(|_| {}),
        "not valid until 3001-02-03T00:00:00Z",
    );
    let bad = |identity: &str| (root.issue(identity, premature), root.root_pem());
    fails_at_either_end(
        &root,
        bad,
        ["CertificateExpired", cause, "check the clocks"],
    );
}

#[test]
fn a_missing_intermediate() {
    let root = Authority::root(|_| {});
    let issuer = root.intermediate(|it| it.distinguished_name = name("issuing"));
    let cause = "'CN=issuing', which is not among our roots; if that is an intermediate CA, add it";
    let bad = |identity: &str| (leaf_alone(issuer.issue(identity, |_| {})), root.root_pem());
    fails_at_either_end(&root, bad, ["UnknownCA", cause, cause]);
}

#[test]
fn a_root_that_only_one_side_has() {
    let root = Authority::root(|_| {});
    let other = Authority::root(|it| it.distinguished_name = name("other"));
    let roots = root.root_pem() + &other.root_pem();
    let bad = |identity: &str| (other.issue(identity, |_| {}), roots.clone());
    fails_at_either_end(&root, bad, ["UnknownCA", "add our root", "'CN=other'"]);
}

#[test]
fn a_root_that_was_made_anew_under_its_old_name() {
    let [root, anew] = [(); 2].map(|()| Authority::root(|it| it.distinguished_name = name("mesh")));
    let roots = root.root_pem() + &anew.root_pem();
    let bad = |identity: &str| (anew.issue(identity, |_| {}), roots.clone());
    fails_at_either_end(&root, bad, ["DecryptError", "another key", "same name"]);
}

#[test]
fn a_certificate_for_another_purpose() {
    let (root, cause) = (Authority::root(|_| {}), "extended key usage");
    let bad = |identity: &str| {
        let usages = vec![ExtendedKeyUsagePurpose::CodeSigning];
        let certificate = root.issue(identity, |it| it.extended_key_usages = usages);
        (certificate, root.root_pem())
    };
    fails_at_either_end(&root, bad, ["UnsupportedCertificate", cause, cause]);
}

#[test]
fn a_sound_certificate_of_somebody_else() {
    let root = Authority::root(|_| {});
    let folder = |identity| (root.issue(identity, |_| {}), root.root_pem());
    let partner = "partner.test/ns/shop/sa/web";
    let of_client = ["CertificateUnknown", "not in the trust domain partner.test"];
    let of_server = [partner, "not in the trust domain cluster.local"];
    fails(&folder(partner), &folder(SERVER), [&of_client, &of_server]);

    let of_client = ["wrong server identity", SERVER, STRANGER];
    let of_server = ["CertificateUnknown", "expected another identity", STRANGER];
    fails(&folder(CLIENT), &folder(STRANGER), [&of_client, &of_server]);
}

#[test]
fn a_chain_in_the_wrong_order_stops_start_up() {
    let (dir, root) = (tempfile::tempdir().unwrap(), Authority::root(|_| {}));
    let issuer = root.intermediate(|_| {});
    let mut certificate = leaf_alone(issuer.issue(SERVER, |_| {}));
    certificate.chain.insert_str(0, &pem(&issuer.chain[0]));
    write_dir(&dir.path().join("certs"), &certificate, &root.root_pem());
    let config = "version: 1\ncertDir: certs\n\
        inbound: {listen: '127.0.0.1:0', ports: [{port: 80, to: '127.0.0.1:80'}]}\n";
    let mut proxy = Proxy::spawn(&mut Proxy::configured(&dir.path().join("c.yaml"), config));
    assert!(!proxy.wait_for_exit().success());
    proxy.wait_for_log(&["cert-chain.pem", "put the workload's certificate first"]);
}

#[test]
fn a_peer_that_is_not_an_hbone_proxy() {
    let (dir, root) = (tempfile::tempdir().unwrap(), Authority::root(|_| {}));
    let folder = |identity| (root.issue(identity, |_| {}), root.root_pem());
    let web = Application::bind("127.0.0.1:0");
    let client = client(&dir, &folder(CLIENT), web.address(), "");

    let (mut caller, mut dialled) = (call(&client), web.accept());
    dialled.send("HTTP/1.1 400 Bad Request\r\n\r\n");
    caller.expect_nothing();
    client.wait_for_log(&["does not speak TLS", "HBONE port"]);

    let mut caller = call(&client);
    drop(web.accept());
    caller.expect_nothing();
    client.wait_for_log(&["hung up during the TLS handshake", "HBONE proxy"]);

    let server = server(&dir, &folder(SERVER), "");
    let mut caller = Wire::connect(server.listener("inbound"));
    caller.send_get("/");
    server.wait_for_log(&["does not speak TLS", "needs a proxy of its own"]);
}

#[test]
fn a_proxy_is_not_ready_while_its_certificate_is_out_of_date() {
    let (dir, root) = (tempfile::tempdir().unwrap(), Authority::root(|_| {}));
    for (certificate, cause) in [
        (root.issue(SERVER, expired), "it expired"),
        (root.issue(SERVER, premature), "not valid until"),
        (
            root.intermediate(expired).issue(SERVER, |_| {}),
            "intermediate",
        ),
    ] {
        let server = server(
            &dir,
            &(certificate, root.root_pem()),
            "readiness: '127.0.0.1:0'",
        );
        let probe = || Wire::connect(server.listener("readiness")).get("/healthz/ready");
        let answer = probe();
        assert_eq!(answer.status(), 500);
        assert!(answer.body.contains(cause), "{}", answer.body);

        let renewed = root.issue(SERVER, |_| {});
        write_dir(&dir.path().join("server"), &renewed, &root.root_pem());
        eventually("readiness", || (probe().status() == 200).then_some(()));
    }
}

#[test]
fn the_expiry_metric_is_that_of_the_first_needed_certificate_to_expire() {
    const Y2101: f64 = 4_133_980_800.0;
    const Y2102: f64 = 4_165_516_800.0;
    let (dir, root) = (tempfile::tempdir().unwrap(), Authority::root(|_| {}));
    let issuer = root.intermediate(|it| it.not_after = date_time_ymd(2101, 1, 1));
    let issue = |by: &Authority| by.issue(SERVER, |it| it.not_after = date_time_ymd(2102, 1, 1));
    let mut with_spare = issue(&root);
    with_spare.chain += &pem(&issuer.chain[0]);
    for (certificate, expiry) in [(issue(&issuer), Y2101), (with_spare, Y2102)] {
        let folder = (certificate, root.root_pem());
        let server = server(&dir, &folder, "metrics: '127.0.0.1:0'");
        let shown = server.metric("culvert_certificate_expiry_timestamp_seconds", &[]);
        assert_eq!(shown, expiry);
    }
}
