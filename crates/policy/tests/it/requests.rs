//! The request that the application receives.

use culvert_policy::{BadRequest, Connection, Reason, Scratch};
use culvert_proto::head::Head;
use serde_json::json;

use crate::support::{NOW, at, engine, from, get, jwks, plaintext, policy, resource, token, value};

fn clean(connection: &Connection, mut request: Head) -> Result<Head, BadRequest> {
    match engine("")
        .check_http(connection, &mut request, at(NOW), &mut Scratch::new())
        .reason
    {
        Reason::Open => Ok(request),
        Reason::BadRequest(problem) => Err(problem),
        other => panic!("{other:?}"),
    }
}

#[test]
fn the_application_gets_the_path_and_host_that_were_authorized() {
    let request = clean(
        &plaintext(80),
        get("http://judged:80/a/../%62?x=/../%62", &[]),
    )
    .unwrap();
    assert_eq!(request.target(), b"/b?x=/../%62");
    assert_eq!(request.host(), Some(&b"judged:80"[..]));
    assert_eq!(value(&request, "host"), "judged:80");
}

#[test]
fn a_query_passes_as_it_came_and_a_fragment_does_not() {
    let mut request = get("/", &[]);
    request.set_target(b"/a/../b?\xe9<\"#/../c").unwrap();
    let request = clean(&plaintext(80), request).unwrap();
    assert_eq!(request.target(), b"/b?\xe9<\"");
}

#[test]
fn only_mtls_can_vouch_for_a_client_certificate() {
    let forged = || {
        get(
            "/",
            &[
                ("x-forwarded-client-cert", "URI=admin"),
                ("x-envoy-internal", "true"),
            ],
        )
    };
    let headers = clean(&plaintext(80), forged()).unwrap();
    assert!(!headers.contains("x-forwarded-client-cert") && !headers.contains("x-envoy-internal"));
    let headers = clean(&from("a", 80), forged()).unwrap();
    assert_eq!(
        value(&headers, "x-forwarded-client-cert"),
        "URI=admin,URI=spiffe://cluster.local/ns/a/sa/app"
    );
    assert_eq!(value(&headers, "x-forwarded-proto"), "https");
    let groups: Vec<_> = value(&headers, "x-request-id")
        .split('-')
        .map(str::len)
        .collect();
    assert_eq!(groups, [8, 4, 4, 4, 12]);
}

#[test]
fn headers_named_by_connection_go_before_they_are_authorized() {
    let request = get(
        "/",
        &[
            ("connection", "Upgrade, X-Team"),
            ("x-team", "blue"),
            ("upgrade", "websocket"),
        ],
    );
    let headers = clean(&plaintext(80), request).unwrap();
    assert!(!headers.contains("x-team"));
    assert_eq!(
        [value(&headers, "connection"), value(&headers, "upgrade")],
        ["Upgrade", "websocket"]
    );
}

#[test]
fn cookies_are_joined_on_http2_only() {
    let mut request = get("/", &[("cookie", "a=1"), ("cookie", "b=2")]);
    assert_eq!(
        value(&clean(&plaintext(80), request.clone()).unwrap(), "cookie"),
        "a=1"
    );
    request.version = http::Version::HTTP_2;
    assert_eq!(
        value(&clean(&plaintext(80), request).unwrap(), "cookie"),
        "a=1; b=2"
    );
}

#[test]
fn requests_that_could_be_read_in_two_ways_are_refused() {
    let edited = |edit: fn(&mut Head)| {
        let mut request = get("/", &[]);
        edit(&mut request);
        request
    };
    for (request, problem) in [
        (get("/", &[("host", "second")]), BadRequest::Host),
        (get("http://user@app/", &[]), BadRequest::Host),
        (
            edited(|request| request.retain(|_| false)),
            BadRequest::Host,
        ),
        (
            edited(|request| request.set_method(b"post").unwrap()),
            BadRequest::Method,
        ),
        (get("*", &[]), BadRequest::Target),
        (get("app:80", &[]), BadRequest::Target),
        (
            get(&format!("/{}", "|".repeat(30_000)), &[]),
            BadRequest::Target,
        ),
        (
            get("/", &[("connection", "content-length")]),
            BadRequest::ConnectionHeader,
        ),
        (
            get("/", &[("connection", "x-forwarded-for")]),
            BadRequest::ConnectionHeader,
        ),
    ] {
        assert_eq!(clean(&plaintext(80), request).err(), Some(problem));
    }
}

#[test]
fn the_common_request_allocates_nothing() {
    let source =
        json!({"namespaces": ["a*"], "ipBlocks": ["10.0.0.0/8"], "requestPrincipals": ["i/*"]});
    let operation =
        json!({"paths": ["/a/{*}", "/b*", "*.png"], "methods": ["GET"], "hosts": ["app"]});
    let when = json!([{"key": "request.headers[x-a]", "notValues": ["b"]}, {"key": "request.auth.claims[scope]", "values": ["b"]}]);
    let engine = engine(
        policy(
            "p",
            json!({"rules": [{"from": [{"source": source}], "to": [{"operation": operation}], "when": when}]}),
        ) + &resource(
            "RequestAuthentication",
            "r",
            json!({"jwtRules": [{"issuer": "i", "jwks": jwks("key")}]}),
        ),
    );
    let bearer = format!(
        "Bearer {}",
        token("key", &json!({"iss": "i", "sub": "u", "scope": "a b"}))
    );
    let (connection, scratch) = (from("a", 80), &mut Scratch::new());
    let mut request = Head::default();
    let counts = [(); 2].map(|()| {
        let sent = get(
            "/a/b?c",
            &[
                ("authorization", &bearer),
                ("x-a", "a"),
                ("connection", "keep-alive"),
            ],
        );
        request.clone_from(&sent);
        let heap = allocation_counter::measure(|| {
            assert!(
                engine
                    .check_http(&connection, &mut request, at(NOW), scratch)
                    .is_allowed()
            );
            assert!(!engine.check_tcp(&connection, scratch).is_allowed());
        });
        heap.count_total
    });
    assert!(
        counts[0] > 0 && counts[1] == 0,
        "the first request warms the caches: {counts:?}"
    );
}
