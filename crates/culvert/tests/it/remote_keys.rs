//! What an operator sees of a `jwksUri`.

use std::io::{Read, Write};
use std::sync::Arc;

use culvert_policy::Signer;
use culvert_testkit::certs::TestCa;
use serde_json::json;
use tokio_rustls::rustls::crypto::aws_lc_rs::default_provider;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::harness::pair::Server;
use crate::harness::proxy::Proxy;
use crate::harness::wire::{Application, Message, Wire};
use crate::harness::{authorization, eventually, resource};

/// Gives the issuer `shop` its keys at `uri`. No request reaches the application: one with a good
/// token gets 403, and one with a bad token 401.
fn use_keys_at(server: &Server, uri: &str) {
    let spec = format!("{{jwtRules: [{{issuer: shop, jwksUri: '{uri}', timeout: 30s}}]}}");
    let nobody = "{rules: [{from: [{source: {requestPrincipals: [shop/nobody]}}]}]}";
    server.set_policies(&format!(
        "{}---\n{}",
        resource("RequestAuthentication", "jwt", &spec),
        authorization("nobody", nobody)
    ));
}

fn accepts(server: &Server, signer: &Signer) -> bool {
    let token = signer.sign(&json!({"iss": "shop", "sub": "ann"})).unwrap();
    let mut caller = server.call_in_plaintext();
    caller.send(format!(
        "GET / HTTP/1.1\r\nHost: app\r\nAuthorization: Bearer {token}\r\n\r\n"
    ));
    let _application = server.application.accept();
    match caller.message().status() {
        403 => true,
        401 => false,
        other => panic!("status {other}"),
    }
}

/// Answers a request with `signer`'s keys, and returns it.
fn publish(mut wire: Wire<impl Read + Write>, signer: &Signer) -> Message {
    let (request, keys) = (wire.head(), signer.jwks());
    let length = keys.len();
    wire.send(format!(
        "HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n\r\n{keys}"
    ));
    request
}

#[test]
fn a_token_under_a_new_key_waits_for_one_fetch() {
    let (server, issuer) = (Server::start(""), Application::bind("127.0.0.1:0"));
    let [old, new] = [(); 2].map(|()| Signer::generate().unwrap());
    use_keys_at(&server, &format!("http://{}/keys", issuer.address()));
    publish(issuer.accept(), &old);
    eventually("the old key", || accepts(&server, &old).then_some(()));

    std::thread::scope(|scope| {
        scope.spawn(|| publish(issuer.accept(), &new));
        assert!(accepts(&server, &new));
    });
    assert!(!accepts(&server, &old));
    issuer.expect_no_connection();
}

#[test]
fn the_wait_for_an_issuer_that_does_not_answer_ends_in_401() {
    let (server, issuer) = (Server::start(""), Application::bind("127.0.0.1:0"));
    let [old, new] = [(); 2].map(|()| Signer::generate().unwrap());
    use_keys_at(&server, &format!("http://{}/keys", issuer.address()));
    publish(issuer.accept(), &old);
    eventually("the old key", || accepts(&server, &old).then_some(()));

    assert!(!accepts(&server, &new));
    publish(issuer.accept(), &new);
    eventually("the new key", || accepts(&server, &new).then_some(()));
}

#[test]
fn a_blocked_address_is_dialled_neither_at_once_nor_after_a_redirect() {
    let server = Server::with_variables("", &[("BLOCKED_CIDRS_IN_JWKS_URIS", "127.0.0.2/31")]);
    let [issuer, first, second] = [1, 2, 3].map(|n| Application::bind(format!("127.0.0.{n}:0")));
    use_keys_at(&server, &format!("http://{}/", first.address()));
    server.proxy.wait_for_log(&["127.0.0.2 is in 127.0.0.2/31"]);

    use_keys_at(&server, &format!("http://{}/", issuer.address()));
    let mut wire = issuer.accept();
    wire.head();
    wire.send(format!(
        "HTTP/1.0 302 Found\r\nLocation: http://{}/\r\n\r\n",
        second.address()
    ));
    server.proxy.wait_for_log(&["127.0.0.3 is in 127.0.0.2/31"]);
    first.expect_no_connection();
    second.expect_no_connection();
}

#[test]
fn keys_come_through_the_proxy_that_http_proxy_names() {
    let (proxy, signer) = (
        Application::bind("127.0.0.1:0"),
        Signer::generate().unwrap(),
    );
    let url = format!("http://me:secret@{}", proxy.address());
    let server = Server::with_variables("", &[("HTTP_PROXY", &url)]);
    use_keys_at(&server, "http://login.invalid:81/keys");
    let request = publish(proxy.accept(), &signer);
    assert_eq!(
        request.start_line(),
        "GET http://login.invalid:81/keys HTTP/1.1"
    );
    assert_eq!(
        request.header("proxy-authorization"),
        Some("Basic bWU6c2VjcmV0")
    );
    eventually("the keys", || accepts(&server, &signer).then_some(()));
}

#[test]
fn keys_come_through_a_tunnel_from_the_proxy_that_https_proxy_names() {
    let (proxy, signer) = (
        Application::bind("127.0.0.1:0"),
        Signer::generate().unwrap(),
    );
    let (ca, roots) = (TestCa::new(), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&roots, ca.root_pem()).unwrap();
    let url = format!("http://me:secret@{}", proxy.address());
    let variables = [
        ("HTTPS_PROXY", &*url),
        ("SSL_CERT_FILE", roots.path().to_str().unwrap()),
    ];
    let server = Server::with_variables("", &variables);
    use_keys_at(&server, "https://login.invalid/keys");
    let answer = |status| {
        let mut wire = proxy.accept();
        let request = wire.head();
        assert_eq!(request.start_line(), "CONNECT login.invalid:443 HTTP/1.1");
        assert!(request.header("proxy-authorization").is_some());
        wire.send(format!("HTTP/1.1 {status}\r\n\r\n"));
        wire.stream().try_clone().unwrap()
    };

    answer("407 Who");
    let warning = server.proxy.wait_for_log(&["HTTPS_PROXY", "407"]);
    assert!(!warning.to_string().contains("secret"));

    let issued = ca.issue_for_names(&["login.invalid"]);
    let chain = vec![CertificateDer::from_pem_slice(issued.certificate.as_bytes()).unwrap()];
    let key = PrivateKeyDer::from_pem_slice(issued.key.as_bytes()).unwrap();
    let config = ServerConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .unwrap();
    let tls = ServerConnection::new(Arc::new(config)).unwrap();
    let request = publish(Wire::over(StreamOwned::new(tls, answer("200 OK"))), &signer);
    assert_eq!(request.start_line(), "GET /keys HTTP/1.1");
    assert_eq!(request.header("proxy-authorization"), None);
    eventually("the keys", || accepts(&server, &signer).then_some(()));
}

#[test]
fn fetches_show_in_the_log_and_the_metrics_without_their_secrets() {
    let (server, issuer) = (Server::start(""), Application::bind("127.0.0.1:0"));
    let uri = format!("http://{}/keys", issuer.address());
    let given = uri.replace("//", "//me:password@");
    let spec =
        format!("{{jwtRules: [{{issuer: shop, jwksUri: '{given}?secret=1', timeout: 60s}}]}}");
    server.set_policies(&resource("RequestAuthentication", "jwt", &spec));
    let answer = |response: &str| {
        let mut wire = issuer.accept();
        assert_eq!(wire.head().start_line(), "GET /keys?secret=1 HTTP/1.1");
        wire.send(response);
    };
    let source = format!("source=\"{uri}\"");
    let last_success = || {
        server
            .proxy
            .metric("culvert_jwks_last_success_timestamp_seconds", &[&source])
    };

    answer("HTTP/1.0 503 Busy\r\n\r\n");
    server
        .proxy
        .wait_for_metric("culvert_jwks_fetches_total", &[&source, "failure"], 1.0);
    assert_eq!(
        server.proxy.wait_for_log(&["tokens are refused", "503"])["source"],
        uri
    );
    assert_eq!(last_success(), 0.0);

    let key = format!(r#"{{"kty":"oct","k":"{}"}}"#, "A".repeat(44));
    answer(&format!("HTTP/1.0 200 OK\r\n\r\n{{\"keys\":[{key}]}}"));
    server
        .proxy
        .wait_for_metric("culvert_jwks_fetches_total", &[&source, "success"], 1.0);
    assert!(last_success() > 0.0);
}

#[test]
fn an_unreadable_list_of_blocked_ranges_stops_the_proxy() {
    let server = Server::start("");
    let mut command = Proxy::command();
    command.arg("--config").arg(server.path("server.yaml"));
    command.env("BLOCKED_CIDRS_IN_JWKS_URIS", "10.0.0.0/8,10.0.0.0/33");
    assert_eq!(Proxy::spawn(&mut command).wait_for_exit().code(), Some(1));
}
