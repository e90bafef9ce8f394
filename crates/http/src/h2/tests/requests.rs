//! Heads, trailers, verdicts and the limit on streams.

use culvert_proto::h2::{ErrorCode, Queue, setting};

use super::{APP, Client, DENY_ADMIN, MS, NOTHING, Rig, engine};

const WEBSOCKET: &[(u16, u32)] = &[(setting::ENABLE_CONNECT_PROTOCOL, 1)];
const ONE_STREAM: &[(u16, u32)] = &[(setting::MAX_CONCURRENT_STREAMS, 1)];

#[test]
fn a_whole_exchange_passes_and_leaves_nothing_held() {
    let mut rig = Rig::open(DENY_ADMIN, &[]);
    rig.request(1, "HEAD /admin a=1", true);
    rig.request(3, "POST /x/../y a=1 content-length=5", false);
    rig.data(Client, 3, 5, false);
    rig.head(Client, 3, "sum=5 x-forwarded-client-cert=me", true);
    let request = ["1 POST /y a=1 content-length=5", "1 data 5", "1 sum=5 end"];
    assert_eq!(rig.take(APP), request);
    assert!(rig.take(Client)[0].starts_with("1 403"));

    (0..20).for_each(|_| rig.head(APP, 1, ":status=102", false));
    assert_eq!(rig.take(Client), ["3 102"; 20]);
    rig.head(APP, 1, ":status=200 b=2", false);
    rig.data(APP, 1, 7, false);
    rig.head(APP, 1, "grpc-status=0", true);
    let response = ["3 200 b=2", "3 data 7", "3 grpc-status=0 end"];
    assert_eq!(rig.take(Client), response);
    assert_eq!(rig.relay.held_bytes(), 0);
}

#[test]
fn data_that_contradicts_the_length_never_reaches_the_other_side() {
    for (len, end) in [(6, false), (4, true)] {
        let mut rig = Rig::open(DENY_ADMIN, &[]);
        rig.request(1, "POST / content-length=5", false);
        rig.data(Client, 1, len, end);
        assert_eq!(rig.take(APP)[1..], ["1 reset INTERNAL_ERROR"]);
        assert_eq!(rig.take(Client), ["1 reset PROTOCOL_ERROR"]);

        rig.request(3, "GET /", true);
        rig.head(APP, 3, ":status=200 content-length=5", false);
        rig.data(APP, 3, len, end);
        assert_eq!(rig.take(Client)[1..], ["3 reset INTERNAL_ERROR"]);
        assert_eq!(rig.take(APP)[1..], ["3 reset PROTOCOL_ERROR"]);
    }
}

#[test]
fn a_response_without_content_may_still_give_a_length() {
    for (method, status, passes) in [("HEAD", 200, true), ("GET", 304, true), ("GET", 200, false)] {
        let mut rig = Rig::open(DENY_ADMIN, &[]);
        rig.request(1, &format!("{method} /"), true);
        rig.head(APP, 1, &format!(":status={status} content-length=5"), true);
        let expected = if passes { status } else { 502 };
        assert!(rig.take(Client)[0].starts_with(&format!("1 {expected} ")));
    }
}

#[test]
fn a_large_response_head_passes_and_one_past_the_limit_gets_502() {
    for (len, status) in [(400_000, 200), (600_000, 502)] {
        let mut rig = Rig::open(DENY_ADMIN, &[]);
        rig.request(1, "GET /", true);
        rig.head(APP, 1, &format!(":status=200 a={}", "x".repeat(len)), true);
        let head = &rig.take(Client)[0];
        assert!(head.starts_with(&format!("1 {status} ")));
        assert_eq!(head.len() > len, status == 200);
        assert!(!rig.relay.upstreams[0].is_finished);
    }
}

#[test]
fn an_application_that_does_not_speak_http2_gives_502() {
    let mut rig = Rig::connect(DENY_ADMIN);
    rig.request(1, "HEAD /", true);
    rig.send(APP, |out| out.0.extend(b"HTTP/1.1 400 Bad Request\r\n\r\n"));
    assert!(rig.take(Client)[1].starts_with("1 502"));
}

#[test]
fn a_refused_upload_is_stopped_and_what_crossed_that_is_dropped() {
    let mut rig = Rig::open(DENY_ADMIN, &[]);
    rig.request(1, "POST /admin", false);
    assert_eq!(rig.take(Client)[1..], ["1 data 19 end", "1 reset NO_ERROR"]);
    rig.data(Client, 1, 5, false);
    rig.head(Client, 1, "entered=the-table", true);
    rig.request(3, "GET / entered=the-table", true);
    assert_eq!(rig.take(APP), ["1 GET / entered=the-table end"]);
    assert_eq!(rig.take(Client), NOTHING);
}

#[test]
fn the_clients_first_settings_are_the_applications() {
    for (settings, expected) in [
        (ONE_STREAM, "settings 1"),
        (WEBSOCKET, "settings 4096 connect"),
    ] {
        let mut rig = Rig::connect(DENY_ADMIN);
        assert_eq!(rig.take(Client), NOTHING);
        assert_eq!(rig.take(APP), ["settings"]);
        rig.send(APP, |out| out.settings(settings));
        assert_eq!(rig.take(Client), [expected]);
        rig.send(APP, |out| out.settings(&[]));
        assert_eq!(rig.take(Client), NOTHING);
    }
}

#[test]
fn the_application_hears_nothing_of_a_caller_that_no_request_could_help() {
    let others =
        "{rules: [{from: [{source: {namespaces: [a]}}], to: [{operation: {paths: [/]}}]}]}";
    let mut rig = Rig::connect(others);
    assert_eq!(rig.take(Client), ["settings 100"]);
    rig.send(APP, |out| out.settings(&[]));
    rig.request(1, "HEAD /", true);
    rig.ping(Client);
    assert_eq!(rig.take(Client).last().unwrap(), "pong are you?");
    assert_eq!(rig.relay.upstreams[0].bytes, b"");
}

#[test]
fn a_stream_past_the_applications_limit_waits_a_second_at_most() {
    let mut rig = Rig::open(DENY_ADMIN, ONE_STREAM);
    rig.request(1, "GET /first", true);
    rig.request(3, "POST /second", false);
    rig.data(Client, 3, 5, true);
    rig.request(5, "GET /third", true);
    assert_eq!(rig.take(APP), ["1 GET /first end"]);
    rig.relay.wait(999 * MS);
    rig.head(APP, 1, ":status=204", true);
    assert_eq!(rig.take(APP), ["3 POST /second", "3 data 5 end"]);
    rig.relay.wait(MS);
    assert_eq!(rig.take(Client), ["1 204 end", "5 reset REFUSED_STREAM"]);
}

#[test]
fn an_application_with_no_limit_gets_a_thousand_streams() {
    let mut rig = Rig::open(DENY_ADMIN, &[]);
    let mut frames = Queue::default();
    (0..1000).for_each(|n| frames.headers(2 * n + 1, 1, b"\x82\x86\x84\x01\x01a"));
    rig.relay.client_sends(&frames.0);
    assert_eq!((rig.take(APP).len(), rig.take(Client).len()), (1000, 0));
}

#[test]
fn a_new_policy_cuts_the_streams_that_it_denies_whether_open_or_queued() {
    let mut rig = Rig::open(DENY_ADMIN, ONE_STREAM);
    for (id, path) in [(1, "/old"), (3, "/old"), (5, "/kept")] {
        rig.request(id, &format!("GET {path}"), true);
    }
    rig.take(APP);
    rig.relay
        .set_policy(&engine(&DENY_ADMIN.replace("admin", "old")));
    let cuts = ["1 reset INTERNAL_ERROR", "3 reset INTERNAL_ERROR"];
    assert_eq!(rig.take(Client), cuts);
    assert_eq!(rig.take(APP), [cuts[0], "3 GET /kept end"]);
}

#[test]
fn a_websocket_is_judged_as_a_get_that_asks_for_an_upgrade() {
    let only_websockets = "{rules: [{to: [{operation: {methods: [GET], paths: [/chat]}}], \
                           when: [{key: 'request.headers[upgrade]', values: [websocket]}]}]}";
    let mut rig = Rig::open(only_websockets, WEBSOCKET);
    rig.request(1, "CONNECT /./chat :protocol=websocket", false);
    assert_eq!(rig.take(APP), ["1 CONNECT /chat websocket"]);
    rig.head(APP, 1, ":status=200", false);
    rig.data(APP, 1, 3, false);
    rig.relay.set_policy(&engine(only_websockets));
    assert_eq!(rig.take(Client), ["1 200", "1 data 3"]);

    for (id, request, status) in [
        (3, "CONNECT /other :protocol=websocket", 403),
        (5, "GET /chat", 403),
        (7, "CONNECT /chat :protocol=connect-tcp", 400),
    ] {
        rig.request(id, request, true);
        assert!(rig.take(Client)[0].starts_with(&format!("{id} {status}")));
    }
    assert_eq!(rig.take(APP), NOTHING);
}

#[test]
fn a_websocket_reaches_only_an_application_that_offers_it() {
    for (settings, is_offered) in [(WEBSOCKET, true), (ONE_STREAM, false)] {
        let mut rig = Rig::connect(DENY_ADMIN);
        rig.request(1, "CONNECT /chat :protocol=websocket", false);
        rig.send(APP, |out| out.settings(settings));
        assert_eq!(rig.take(APP).len(), 1 + usize::from(is_offered));
        let is_reset = rig
            .take(Client)
            .ends_with(&["1 reset PROTOCOL_ERROR".into()]);
        assert_eq!(is_reset, !is_offered);
    }
}

#[test]
fn a_list_of_addresses_is_an_authority_unless_a_rule_tests_the_host() {
    let deny_host = "{action: DENY, rules: [{to: [{operation: {hosts: ['internal:80']}}]}]}";
    for (policy, authority, passes) in [
        (DENY_ADMIN, "10.0.0.1:80,10.0.0.2:80", true),
        (DENY_ADMIN, "10.0.0.1:80%2C10.0.0.2:80", true),
        (DENY_ADMIN, "me@app", false),
        (deny_host, "[::1]:80", true),
        (deny_host, "internal:80,other:80", false),
        (deny_host, "intern%61l:80", false),
    ] {
        let mut rig = Rig::open(policy, &[]);
        let fields = format!(":method=GET :scheme=http :path=/ :authority={authority}");
        rig.head(Client, 1, &fields, true);
        assert_eq!(rig.take(APP).len(), usize::from(passes), "{authority}");
    }
}

#[test]
fn cancelling_is_free_unless_it_is_rapid() {
    for (age, is_cut) in [(10 * MS, false), (9 * MS, true)] {
        let mut rig = Rig::open(DENY_ADMIN, &[]);
        for round in 0..12 {
            let [mut opens, mut resets] = [(); 2].map(|()| Queue::default());
            for id in (200 * round..200 * (round + 1)).map(|n| 2 * n + 1) {
                opens.headers(id, 1, b"\x82\x86\x84\x01\x01a");
                resets.reset(id, ErrorCode::CANCEL);
            }
            rig.relay.client_sends(&opens.0);
            rig.relay.wait(age);
            rig.relay.client_sends(&resets.0);
        }
        let told = rig.take(Client);
        assert_eq!(told.len(), usize::from(is_cut), "{told:?}");
        assert!(told.iter().all(|line| line.ends_with("ENHANCE_YOUR_CALM")));
    }
}
