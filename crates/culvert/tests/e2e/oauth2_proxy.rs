//! A real provider, with the settings that `docs/external-authorization.md` gives for it.

use std::fs;
use std::net::{Ipv4Addr, TcpStream};
use std::process::{Command, Stdio};

use culvert_testkit::netns::Pods;

use crate::harness::pair::{Pair, Server};
use crate::harness::{Peer, authorization, eventually};

const POLICY: &str =
    "{action: CUSTOM, provider: {name: sign-in}, rules: [to: [operation: {paths: ['/account*']}]]}";
const SETTINGS: &str = "
extensionProviders:
- name: sign-in
  envoyExtAuthzHttp:
    service: 127.0.0.1
    port: 4180
    includeRequestHeadersInCheck: [cookie]
    headersToUpstreamOnAllow: [authorization, 'x-auth-request-*']
    headersToDownstreamOnAllow: [set-cookie]
    headersToDownstreamOnDeny: [content-type, set-cookie]
";

/// The user `ada`, whose password is `sesame`.
const USERS: &str = "ada:{SHA}CEo1Ae3vaEXy8eQZjsOiuBz1xrw=\n";
const RIGHT: &str = "Authorization: Basic YWRhOnNlc2FtZQ==\r\n";
const WRONG: &str = "Authorization: Basic YWRhOmd1ZXNz\r\n";

/// It runs in a network namespace of its own, where its usual port is free.
#[test]
fn a_stranger_is_sent_to_sign_in_and_a_user_is_named_to_the_application() {
    Pods::new().unwrap().server.enter(|| {
        let policy = authorization("sign-in", POLICY);
        let pair = Pair::around(Server::start_with(Ipv4Addr::LOCALHOST.into(), &policy, SETTINGS));
        let users = pair.server.path("users");
        fs::write(&users, USERS).unwrap();
        let mut command = Command::new("oauth2-proxy");
        command.arg("--htpasswd-file").arg(users).args([
            "--provider=github",
            "--login-url=https://login.test/authorize",
            "--client-id=shop",
            "--client-secret=unused",
            "--cookie-secret=0123456789abcdef",
            "--email-domain=*",
            "--upstream=static://200",
            "--set-xauthrequest",
            "--skip-provider-button",
        ]);
        let provider = Peer(command.stdout(Stdio::null()).spawn().unwrap());
        eventually("oauth2-proxy to listen", || TcpStream::connect("127.0.0.1:4180").ok());

        let (mut caller, mut application) = pair.connect();
        let request = |path: &str, credentials: &str| {
            format!("GET {path} HTTP/1.1\r\nHost: shop\r\nX-Auth-Request-User: root\r\n{credentials}\r\n")
        };
        for credentials in ["", WRONG] {
            caller.send(request("/account", credentials));
            let denial = caller.message();
            assert_eq!(denial.status(), 302);
            assert!(denial.header("location").unwrap().starts_with("https://login.test/"));
            assert!(denial.header("set-cookie").is_some());
        }
        for (path, credentials, user) in [("/account", RIGHT, Some("ada")), ("/", "", None)] {
            caller.send(request(path, credentials));
            assert_eq!(application.serve().header("x-auth-request-user"), user);
            assert_eq!(caller.message().status(), 200);
        }

        drop(provider);
        caller.send(request("/account", RIGHT));
        assert_eq!(caller.message().status(), 403);
    });
}
