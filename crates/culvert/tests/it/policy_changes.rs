//! Policy files reload, and open connections and requests answer to the new rules.

use std::fs;
use std::os::unix::fs::symlink;

use crate::harness::frames::Event;
use crate::harness::pair::{Pair, Server, call};
use crate::harness::wire::{End, Wire, converse};
use crate::harness::{CLIENT, STRANGER, authorization};
use crate::http1::{WEBSOCKET_REQUEST, WEBSOCKET_RESPONSE};
use crate::http2::{self, INTERNAL_ERROR};
use crate::rules::{STRICT, audit_path, bearer, check_tokens, deny_path, deny_principal, dry_run};

#[track_caller]
fn expect_served(caller: &mut Wire, application: &mut Wire, path: &str) {
    caller.send_get(path);
    application.serve();
    assert_eq!(caller.message().status(), 200);
}

#[test]
fn each_request_of_a_connection_meets_the_policy_of_its_time() {
    let pair = Pair::start(&deny_path("/a"));
    let (mut caller, mut application) = pair.connect();
    assert_eq!(caller.get("/a").status(), 403);
    expect_served(&mut caller, &mut application, "/b");
    pair.server.set_policies(&deny_path("/b"));
    assert_eq!(caller.get("/b").status(), 403);
    expect_served(&mut caller, &mut application, "/a");
}

#[test]
fn policies_for_another_namespace_draw_a_warning() {
    let pair = Pair::start(&deny_path("/a"));
    let warning = ["no resource selects this workload", "are in `elsewhere`"];
    assert!(pair.server.proxy.logged(&warning[..1]).is_empty());
    let moved = deny_path("/a").replace("foo", "elsewhere");
    pair.server.set_policies(&moved);
    pair.server.proxy.wait_for_log(&warning);
}

#[test]
fn a_bad_edit_keeps_the_last_good_set_and_shows() {
    let pair = Pair::start(&deny_path("/a"));
    let proxy = &pair.server.proxy;
    let (mut caller, mut application) = pair.connect();
    fs::write(
        pair.server.path("policies/rules.yaml"),
        deny_path("/b").replace("paths", "pahts"),
    )
    .unwrap();
    proxy.wait_for_log(&["reload failed", "rules.yaml", "pahts"]);
    proxy.wait_for_metric("culvert_reloads_total", &[r#"result="failure""#], 1.0);
    assert_eq!(caller.get("/a").status(), 403);
    expect_served(&mut caller, &mut application, "/b");

    pair.server.set_policies(&deny_path("/b"));
    assert_eq!(caller.get("/b").status(), 403);
}

#[test]
fn a_configmap_swap_is_followed() {
    let pair = Pair::start(&deny_path("/a"));
    let path = |name: &str| pair.server.path("policies").join(name);
    let (mut caller, mut application) = pair.connect();
    // As the kubelet does it: a new folder, then one rename of the `..data` link.
    let publish = |version: &str, policies: String| {
        fs::create_dir(path(version)).unwrap();
        fs::write(path(version).join("rules.yaml"), policies).unwrap();
        symlink(version, path("..data_tmp")).unwrap();
        fs::rename(path("..data_tmp"), path("..data")).unwrap();
    };
    pair.server.proxy.reload(|| {
        publish("..2026_1", deny_path("/b"));
        symlink("..data/rules.yaml", path(".link")).unwrap();
        fs::rename(path(".link"), path("rules.yaml")).unwrap();
    });
    assert_eq!(caller.get("/b").status(), 403);

    pair.server
        .proxy
        .reload(|| publish("..2026_2", deny_path("/c")));
    assert_eq!(caller.get("/c").status(), 403);
    expect_served(&mut caller, &mut application, "/b");
}

#[test]
fn open_flows_are_closed_if_now_denied() {
    for inspection in [String::new(), check_tokens()] {
        let pair = Pair::start(&inspection);
        let stranger = pair.server.client(STRANGER);
        let (mut kept, mut its_application) = pair.connect();
        converse(&mut kept, &mut its_application);
        let (mut caller, mut application) = pair.server.connect_through(&stranger);
        converse(&mut caller, &mut application);

        pair.server
            .set_policies(&(deny_principal(STRANGER) + &inspection));
        caller.expect_end(End::Reset);
        application.expect_end(End::Reset);
        pair.server
            .proxy
            .wait_for_log(&[r#""scope":"access""#, STRANGER, "foo/banned"]);
        converse(&mut kept, &mut its_application);
    }
}

#[test]
fn idle_http_connections_are_closed_if_no_request_could_pass() {
    let pair = Pair::start(&deny_path("/a"));
    let (mut caller, mut application) = pair.connect();
    expect_served(&mut caller, &mut application, "/");
    let (mut plaintext, mut its_application) = (
        pair.server.call_in_plaintext(),
        pair.server.application.accept(),
    );
    expect_served(&mut plaintext, &mut its_application, "/");

    pair.server
        .set_policies(&(STRICT.to_owned() + &deny_path("/a")));
    plaintext.expect_nothing();
    expect_served(&mut caller, &mut application, "/");
    pair.server
        .set_policies(&(deny_principal(CLIENT) + &deny_path("/a")));
    caller.expect_nothing();
    assert_eq!(call(&pair.client).get("/").status(), 403);
}

#[test]
fn an_uninspected_flow_is_cut_only_by_an_enforced_rule_that_could_refuse_its_caller() {
    let rule = |action: &str, principal: &str, to: &str| {
        let from = format!("from: [{{source: {{principals: [{principal}]}}}}]");
        let name = format!("{}-{}", action.to_lowercase(), principal.replace('/', "-"));
        authorization(
            &name,
            &format!("{{action: {action}, rules: [{{{from}, {to}}}]}}"),
        )
    };
    let metrics = "to: [{operation: {paths: [/metrics]}}]";
    let allowed = rule("ALLOW", CLIENT, "");
    let remote = "{action: DENY, rules: [{from: [{source: {remoteIpBlocks: [192.0.2.1]}}]}]}";
    let pair = Pair::start(&allowed);
    let flow = || {
        let (mut caller, mut application) = pair.connect();
        expect_served(&mut caller, &mut application, "/");
        (caller, application)
    };

    let (mut caller, mut application) = flow();
    for harmless in [
        audit_path("/"),
        dry_run(&deny_path("/")),
        dry_run(&rule("ALLOW", CLIENT, metrics)),
        rule("ALLOW", STRANGER, metrics),
        rule("DENY", STRANGER, metrics),
        check_tokens(),
    ] {
        pair.server.set_policies(&(allowed.clone() + &harmless));
        converse(&mut caller, &mut application);
    }
    for refusing in [
        allowed.clone() + &deny_path("/admin"),
        allowed.clone() + &authorization("remote", remote),
        rule("ALLOW", CLIENT, metrics),
    ] {
        pair.server.set_policies(&refusing);
        caller.expect_end(End::Reset);
        application.expect_end(End::Reset);
        pair.server.set_policies(&allowed);
        (caller, application) = flow();
    }
}

#[test]
fn a_flow_whose_server_name_was_read_outlasts_rules_for_others() {
    let no_admin = "{action: DENY, rules: [{when: [{key: connection.sni, values: [admin.test]}]}]}";
    let no_admin = authorization("no-admin", no_admin);
    let server = Server::start(&no_admin);
    let (mut caller, mut application) = (server.call_in_plaintext(), server.application.accept());
    converse(&mut caller, &mut application);
    server.set_policies(&(no_admin.clone() + &check_tokens()));
    converse(&mut caller, &mut application);
    server.set_policies(&(no_admin + &deny_path("/admin")));
    caller.expect_end(End::Reset);
}

#[test]
fn long_requests_and_websockets_are_cut_if_now_denied() {
    let signed_in = authorization(
        "signed-in",
        "{rules: [{from: [{source: {requestPrincipals: ['*']}}]}]}",
    ) + &check_tokens();
    let pair = Pair::start(&signed_in);
    let start = |request: &str, response: &str| {
        let (mut caller, mut application) = pair.connect();
        caller.send(request.replace(
            "Host:",
            &format!("Authorization: {}\r\nHost:", bearer("ann")),
        ));
        application.head();
        application.send(response);
        caller.head();
        (caller, application)
    };
    let endless = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";
    let (mut kept, mut its_application) =
        start("GET /events HTTP/1.1\r\nHost: app\r\n\r\n", endless);
    let cut = [
        start("GET /chat/log HTTP/1.1\r\nHost: app\r\n\r\n", endless),
        start(WEBSOCKET_REQUEST, WEBSOCKET_RESPONSE),
    ];

    pair.server
        .set_policies(&(signed_in.clone() + &deny_path("/chat")));
    for (mut caller, mut application) in cut {
        caller.expect_end(End::Reset);
        application.expect_end(End::Reset);
    }
    its_application.send("1\r\n!\r\n");
    kept.expect("1\r\n!\r\n");
}

#[test]
fn an_http2_stream_that_is_now_denied_is_cut_alone() {
    let pair = Pair::start(&deny_path("/a"));
    let (mut caller, mut application) = http2::open(&pair, "/kept");
    caller.request(3, "GET", "/watch", &[], true);
    application.next();
    application.headers(3, &[(":status", "200")], false);
    caller.next();

    pair.server.set_policies(&deny_path("/watch"));
    assert_eq!(
        caller.next(),
        Event::Reset {
            stream: 3,
            code: INTERNAL_ERROR
        }
    );
    assert_eq!(
        application.next(),
        Event::Reset {
            stream: 3,
            code: INTERNAL_ERROR
        }
    );
    http2::expect_alive(&mut caller, &mut application);
}
