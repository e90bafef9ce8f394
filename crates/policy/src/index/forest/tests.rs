//! Counts the candidates that a decision checks, which is what would make it slow.

use std::cell::Cell;
use std::time::UNIX_EPOCH;

use culvert_yaml::File;

use crate::{Connection, Engine, Options, Resources, Scratch, Workload};

thread_local!(pub(super) static CHECKED: Cell<usize> = const { Cell::new(0) });

const COUNT: usize = 900;

/// The most candidates checked for a few requests from `a0`, in namespace `n0`, for `/0` and others.
fn most_checked(rules: &str) -> usize {
    let head = "apiVersion: security.istio.io/v1\nkind: AuthorizationPolicy\nmetadata: {name: p, namespace: istio-system}";
    let file = File::new("p.yaml", format!("{head}\nspec: {{rules: [{rules}]}}"));
    let resources = Resources::parse(&[file], &Options::default()).unwrap();
    let engine = Engine::compile(&resources, &[], &Workload::default());
    let connection = Connection::new([10, 0, 0, 1].into(), ([10, 0, 0, 2], 80).into());
    let connection = connection.with_principal("cluster.local/ns/n0/sa/a0");
    let counts = ["/0", "/29", "/899", "/other"].map(|path| {
        let request = http::Request::get(path).header("host", "app");
        let mut request = request.body(()).unwrap().into();
        CHECKED.set(0);
        let _ = engine.check_http(&connection, &mut request, UNIX_EPOCH, &mut Scratch::new());
        CHECKED.get()
    });
    counts.into_iter().max().unwrap()
}

fn each(item: impl Fn(usize) -> String) -> String {
    (0..COUNT).map(item).collect::<Vec<_>>().join(", ")
}

fn rule(source: &str, operation: &str) -> String {
    format!("{{from: [source: {{{source}}}], to: [operation: {{{operation}}}]}}")
}

#[test]
fn few_candidates_are_checked_however_the_rules_overlap() {
    let wide_from = each(|i| format!("source: {{namespaces: [n{}]}}", COUNT - 1 - i));
    let wide_to = each(|i| format!("operation: {{paths: [/{i}], methods: [GET]}}"));
    let cases = [
        (
            "one caller",
            each(|i| rule("namespaces: [n0]", &format!("paths: [/{i}]"))),
        ),
        (
            "one path",
            each(|i| rule(&format!("serviceAccounts: [n0/a{}]", i + 1), "paths: [/0]")),
        ),
        (
            "a grid",
            each(|i| {
                rule(
                    &format!("namespaces: [n{}]", i % 30),
                    &format!("paths: [/{}]", i / 30),
                )
            }),
        ),
        (
            "one value shared",
            each(|i| {
                rule(
                    &format!("namespaces: [n0, x{i}]"),
                    &format!("paths: [/{i}]"),
                )
            }),
        ),
        (
            "one rule repeated",
            each(|_| rule("namespaces: [n0]", "methods: [PUT]")),
        ),
        (
            "a shared negation",
            each(|i| rule("notNamespaces: [n0]", &format!("notPaths: [/{i}]"))),
        ),
        (
            "a shared negated value",
            each(|i| rule(&format!("notNamespaces: [x{i}, n0]"), "methods: [GET]")),
        ),
        (
            "many entries",
            format!("{{from: [{wide_from}], to: [{wide_to}]}}"),
        ),
    ];
    for (name, rules) in cases {
        let checked = most_checked(&rules);
        assert!(checked <= 3, "{name}: {checked} candidates");
    }
}
