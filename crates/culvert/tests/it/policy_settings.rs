//! The settings that change verdicts, in the proxy and in `policy check`.

use std::fs;
use std::net::Ipv4Addr;

use crate::harness::pair::{PORT, Pair, Server};
use crate::harness::proxy::Proxy;
use crate::harness::wire::Wire;
use crate::harness::{CLIENT, STRANGER, authorization};
use crate::rules::{check_tokens, deny_path};

const ISTIO: (&str, &str) = ("CULVERT_STRICTNESS", "istio");
const FORWARDED: &str = "x-forwarded-for: 198.51.100.7";

fn office_only() -> String {
    let rule = "{from: [{source: {remoteIpBlocks: [198.51.100.0/24]}}]}";
    authorization("office", &format!("{{rules: [{rule}]}}"))
}

fn with_settings(policies: &str, settings: &str) -> Server {
    Server::start_with(Ipv4Addr::LOCALHOST.into(), policies, settings)
}

/// Whether a request reaches the application. Otherwise it must get 403.
#[track_caller]
fn is_served(server: &Server, mut caller: Wire, path: &str) -> bool {
    let mut application = server.application.accept();
    caller.send(format!(
        "GET {path} HTTP/1.1\r\nHost: app\r\n{FORWARDED}\r\nConnection: close\r\n\r\n"
    ));
    let is_served = application.has_more();
    if is_served {
        assert_eq!(
            application.serve().start_line(),
            format!("GET {path} HTTP/1.1")
        );
    }
    assert_eq!(caller.message().status(), if is_served { 200 } else { 403 });
    is_served
}

/// The exit status and the output of `policy check`.
fn check(policies: &str, variables: &[(&str, &str)], arguments: &[&str]) -> (i32, String) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("p.yaml"), policies).unwrap();
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_culvert"));
    command.args("policy check --policies p.yaml -n foo --port 8080 --expect allow".split(' '));
    let command = command.args(arguments).envs(variables.iter().copied());
    let output = command.current_dir(&folder).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code().unwrap(), text)
}

#[test]
fn a_path_is_judged_under_each_reading_unless_istios_verdicts_are_asked_for() {
    let policies = deny_path("/api/admin");
    for (variables, passes) in [(&[][..], false), (&[ISTIO], true)] {
        let server = Server::with_variables(&policies, variables);
        for path in ["//api/admin", "/api;x/admin", "/api%2Fadmin"] {
            assert_eq!(
                is_served(&server, server.call_in_plaintext(), path),
                passes,
                "{path}"
            );
            let (status, text) = check(&policies, variables, &["--path", path]);
            assert_eq!(
                (status == 0, text.contains("for the path with")),
                (passes, !passes),
                "{text}"
            );
        }
        assert!(is_served(
            &server,
            server.call_in_plaintext(),
            "//api;x/a%2Fb"
        ));
    }
}

#[test]
fn a_plaintext_caller_is_believed_only_if_it_is_a_trusted_proxy() {
    let policies = office_only();
    let listed = ("CULVERT_TRUSTED_PROXIES", "192.0.2.1, 127.0.0.0/8");
    for (server, passes) in [
        (Server::start(&policies), false),
        (
            with_settings(&policies, "policy: {trustedProxies: [10.0.0.0/8]}"),
            false,
        ),
        (
            with_settings(&policies, "policy: {trustedProxies: [127.0.0.1]}"),
            true,
        ),
        (Server::with_variables(&policies, &[listed]), true),
        (Server::with_variables(&policies, &[ISTIO]), true),
    ] {
        assert_eq!(is_served(&server, server.call_in_plaintext(), "/"), passes);
    }
    let (status, text) = check(&policies, &[], &["-H", FORWARDED]);
    assert!(status == 1 && text.contains("trusted proxy"), "{text}");
    assert_eq!(check(&policies, &[listed], &["-H", FORWARDED]).0, 0);
    assert_eq!(
        check(
            &policies,
            &[],
            &["-H", FORWARDED, "--trusted-proxy=192.0.2.0/24"]
        )
        .0,
        0
    );
}

#[test]
fn mesh_callers_are_believed_unless_some_are_listed() {
    let policies = office_only();
    let listing = format!("policy: {{trustedProxyPrincipals: [{CLIENT}]}}");
    for (settings, expected) in [("", [true, true]), (&listing, [true, false])] {
        let server = with_settings(&policies, settings);
        let served = [CLIENT, STRANGER].map(|identity| {
            let client = server.client(identity);
            is_served(&server, Wire::connect(client.listener("forward")), "/")
        });
        assert_eq!(served, expected);
    }
    let statuses = [CLIENT, STRANGER].map(|identity| {
        let arguments = [
            "-H",
            FORWARDED,
            "--principal",
            identity,
            "--trusted-proxy-principal",
            CLIENT,
        ];
        check(&policies, &[], &arguments).0
    });
    assert_eq!(statuses, [0, 1]);
}

#[test]
fn a_setting_that_cannot_work_is_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    let config = "version: 1\ncertDir: certs\ninbound: {listen: '127.0.0.1:0', ports: [80]}";
    for variables in [
        &[("CULVERT_STRICTNESS", "lax")][..],
        &[("CULVERT_TRUSTED_PROXIES", "10.0.0.0/33")],
        &[("CULVERT_TRUSTED_PROXY_PRINCIPALS", "ingress")],
        &[ISTIO, ("CULVERT_TRUSTED_PROXY_PRINCIPALS", CLIENT)],
    ] {
        let (status, text) = check(&office_only(), variables, &[]);
        assert!(status == 2 && text.contains(variables[0].0), "{text}");
        let mut command = Proxy::configured(&folder.path().join("proxy.yaml"), config);
        let output = command.envs(variables.iter().copied()).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(
            !output.status.success() && text.contains(variables[0].0),
            "{text}"
        );
    }
}

#[test]
fn token_rules_leave_a_port_that_is_declared_tcp_untouched() {
    let server = Server::start(&check_tokens());
    let config = fs::read_to_string(server.path("server.yaml")).unwrap();
    let config = config.replace("workload: {", &format!("workload: {{tcpPorts: [{PORT}], "));
    let proxy = Proxy::with_config(&server.path("tcp.yaml"), &config);
    let mut caller = Wire::connect(proxy.listener("plaintext"));
    let sip = "OPTIONS sip:a@example.com SIP/2.0\r\n\r\nGET /a HTTP/1.1\r\n";
    caller.send(sip);
    server.application.accept().expect(sip);

    assert_eq!(check(&check_tokens(), &[], &["--token=bad"]).0, 1);
    assert_eq!(
        check(&check_tokens(), &[], &["--token=bad", "--tcp-port=8080"]).0,
        0
    );
}

#[test]
fn a_peer_in_an_alias_of_the_trust_domain_gets_the_same_verdicts() {
    let in_domain = |domain: &str| CLIENT.replace("cluster.local", domain);
    let (aliased, foreign) = (in_domain("old.test"), in_domain("other.test"));
    let denied = format!(
        "{{from: [{{source: {{principals: [{CLIENT}]}}}}], to: [{{operation: {{paths: [/admin]}}}}]}}"
    );
    let policies = authorization("closed", &format!("{{action: DENY, rules: [{denied}]}}"));
    let server = with_settings(&policies, "policy: {trustDomainAliases: [old.test]}");
    let pair = Pair {
        client: server.client(&aliased),
        server,
    };
    let call = |client: &Proxy| Wire::connect(client.listener("forward"));
    assert!(is_served(&pair.server, call(&pair.client), "/"));
    assert!(!is_served(&pair.server, call(&pair.client), "/admin"));
    let outsider = pair.server.client(&foreign);
    call(&outsider).expect_nothing();
    pair.server
        .proxy
        .wait_for_log(&[&foreign, "is not in the trust domain"]);

    let statuses =
        [(&aliased, "/"), (&aliased, "/admin"), (&foreign, "/")].map(|(identity, path)| {
            let arguments = [
                "--trust-domain-alias=old.test",
                "--principal",
                identity,
                "--path",
                path,
            ];
            check(&policies, &[], &arguments).0
        });
    assert_eq!(statuses, [0, 1, 1]);
}

#[test]
fn check_gives_the_verdicts_of_the_proxy_whose_configuration_it_is_given() {
    let rule = "{from: [{source: {remoteIpBlocks: [198.51.100.0/24]}}], to: [{operation: {paths: [/a/b]}}]}";
    let spec = format!("{{selector: {{matchLabels: {{app: httpbin}}}}, rules: [{rule}]}}");
    let check = |server: &Server, flags: &[&str]| {
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_culvert"));
        command.args(["policy", "check", "--expect", "allow", "--config"]);
        command.arg(server.path("server.yaml")).args(flags);
        command.args(["--header", FORWARDED, "--source-ip", "127.0.0.1"]);
        let output = command.output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        (output.status.code().unwrap(), text)
    };
    let trusting = "policy: {trustedProxies: [127.0.0.1], pathNormalization: merge-slashes}";
    for (settings, allows) in [("", false), (trusting, true)] {
        let server = with_settings(&authorization("office", &spec), settings);
        for (path, is_listed) in [("/a/b", true), ("/a//b", true), ("/c", false)] {
            let mut caller = server.call_in_plaintext();
            let mut application = server.application.accept();
            caller.send(format!(
                "GET {path} HTTP/1.1\r\nHost: app\r\n{FORWARDED}\r\nConnection: close\r\n\r\n"
            ));
            let passes = allows && is_listed;
            assert_eq!(application.has_more(), passes, "{path}");
            let (status, text) = check(&server, &["--port", "8080", "--path", path]);
            assert_eq!(status, i32::from(!passes), "{path}: {text}");
        }

        let (status, text) = check(&server, &["--port", "81"]);
        assert!(status == 2 && text.contains("inbound.ports"), "{text}");
        let (status, text) = check(&server, &["--port", "8080", "-n", "other"]);
        assert!(
            status == 2 && text.contains("leave out --namespace"),
            "{text}"
        );
        fs::remove_dir_all(server.path("server")).unwrap();
        let (status, text) = check(&server, &["--port", "8080"]);
        assert!(status == 2 && text.contains("give --namespace"), "{text}");
    }
}
