use culvert_proto::head::Head;
use culvert_routes::Found;

use crate::{api, compile, http_route, request, rng};

/// Runs `work` on a request, with the rule that has this prefix and this filter.
fn under<T>(prefix: &str, filter: &str, text: &str, work: impl Fn(Found<'_>, Head) -> T) -> T {
    let rule = format!("[{{matches: [path: {{value: '{prefix}'}}], filters: [{filter}]}}]");
    let (routes, head) = (compile(&http_route(&rule)), request(text));
    assert_eq!(routes.problems(), []);
    work(routes.table(&api(), 80).unwrap().find(&head).unwrap(), head)
}

fn edited(found: Found<'_>, mut head: Head) -> Head {
    found
        .rule
        .filters
        .edit_request(&mut head, found.prefix)
        .unwrap();
    head
}

/// The Gateway API's own examples of `ReplacePrefixMatch`, and two for the root.
#[test]
fn a_prefix_is_replaced_by_whole_segments() {
    for (path, prefix, replacement, expected) in [
        ("/foo/bar", "/foo", "/xyz", "/xyz/bar"),
        ("/foo/bar", "/foo/", "/xyz/", "/xyz/bar"),
        ("/foo", "/foo", "/xyz", "/xyz"),
        ("/foo/", "/foo", "/xyz", "/xyz/"),
        ("/foo/bar", "/foo", "", "/bar"),
        ("/foo/", "/foo", "/", "/"),
        ("/foo", "/foo", "", "/"),
        ("/foo?a=/b", "/", "/xyz", "/xyz/foo?a=/b"),
        ("/", "/", "/xyz", "/xyz/"),
    ] {
        let filter = format!(
            "{{type: URLRewrite, urlRewrite: {{path: {{type: ReplacePrefixMatch, replacePrefixMatch: '{replacement}'}}}}}}"
        );
        let head = under(prefix, &filter, &format!("GET {path}"), edited);
        assert_eq!(head.target(), expected.as_bytes(), "{path} under {prefix}");
    }
}

#[test]
fn a_redirect_leaves_out_only_its_schemes_own_port() {
    for (redirect, host, port, expected) in [
        ("", "api:8080", 8080, "302 http://api:8080/a?b"),
        (
            "hostname: other, statusCode: 301",
            "api",
            80,
            "301 http://other/a?b",
        ),
        ("scheme: https", "api:8080", 8080, "302 https://api/a?b"),
        (
            "scheme: https, port: 80",
            "[::1]",
            80,
            "302 https://[::1]:80/a?b",
        ),
        ("port: 80", "[::1]:81", 81, "302 http://[::1]/a?b"),
        (
            "path: {type: ReplaceFullPath, replaceFullPath: /c}",
            "api",
            80,
            "302 http://api/c?b",
        ),
    ] {
        let filter = format!("{{type: RequestRedirect, requestRedirect: {{{redirect}}}}}");
        let (status, location) = under(
            "/",
            &filter,
            &format!("GET /a?b\nhost: {host}"),
            |found, head| {
                found
                    .rule
                    .filters
                    .redirect(&head, found.prefix, port)
                    .unwrap()
            },
        );
        assert_eq!(
            format!("{} {}", status.as_u16(), location.escape_ascii()),
            expected
        );
    }
}

#[test]
fn headers_are_set_added_and_removed_in_any_case() {
    let filter = "{type: RequestHeaderModifier, requestHeaderModifier:
        {set: [{name: A, value: new}], add: [{name: B, value: more}], remove: [C]}}";
    let head = under("/", filter, "GET /\na: 1\nA: 2\nb: 3\nc: 4\nC: 5", edited);
    let values = |name| Vec::from_iter(head.get_all(name)).join(&b',');
    assert_eq!(["a", "b", "c"].map(values), [&b"new"[..], b"3,more", b""]);
}

#[test]
fn a_mirror_takes_its_share() {
    for (share, expected) in [
        ("", 1000..1001),
        ("percent: 0", 0..1),
        ("percent: 20", 160..240),
        ("fraction: {numerator: 1, denominator: 2}", 450..550),
    ] {
        let filter = format!(
            "{{type: RequestMirror, requestMirror: {{backendRef: {{name: copy, port: 80}}, {share}}}}}"
        );
        let copies = under("/", &filter, "GET /", |found, _| {
            let rng = &mut rng();
            (0..1000)
                .filter(|_| found.rule.filters.mirrors[0].wants(rng))
                .count()
        });
        assert!(expected.contains(&copies), "{share}: {copies}");
    }
}
