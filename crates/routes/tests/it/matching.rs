use rand::RngExt;
use rand::seq::IndexedRandom;

use crate::{PARENT, api, compile, http_route, outcome, request, resource, rng, rules};

#[test]
fn the_most_specific_match_wins_in_whatever_order_they_are_written() {
    let mut all = [
        ("exact", "path: {type: Exact, value: /a/b}"),
        ("long", "path: {value: /a/b/}"),
        ("method", "path: {value: /a}, method: PUT"),
        (
            "headers",
            "path: {value: /a}, headers: [{name: X, value: '1'}, {name: y, value: '2,3'}]",
        ),
        (
            "header",
            "path: {value: /a}, headers: [{name: x, type: RegularExpression, value: '[0-9]'}]",
        ),
        (
            "query",
            "path: {value: /a}, queryParams: [{name: q, value: a b}]",
        ),
        ("short", "path: {value: /a}"),
        ("regex", "path: {type: RegularExpression, value: '/a.*|/z'}"),
    ];
    for _ in 0..all.len() {
        all.rotate_left(1);
        let routes = compile(&http_route(&rules(&all)));
        assert_eq!(routes.problems(), []);
        for (request, backend) in [
            ("PUT /a/b?q=a+b", "exact"),
            ("PUT /a/b/", "long"),
            ("PUT /a/bc\nx: 1", "method"),
            ("GET /a\nx: 1\ny: 2\ny: 3", "headers"),
            ("GET /a?q=a+b\nx: 1", "header"),
            ("GET /a?q=a%20b\nx: 12", "query"),
            ("GET /a/?q=c&q=a+b", "short"),
            ("GET /ab", "regex"),
            ("GET /z/", "404"),
            ("GET /A", "404"),
        ] {
            assert_eq!(outcome(&routes, 80, request), backend, "{request}");
        }
    }
}

#[test]
fn a_tie_goes_to_the_oldest_route_then_the_first_name_then_the_first_rule() {
    let route = |name, year| {
        let metadata = format!("name: {name}, creationTimestamp: '{year}-01-01T00:00:00Z'");
        let rules = rules(&[(name, ""), ("second", "")]);
        resource("HTTPRoute", &metadata, &format!("{PARENT}, rules: {rules}"))
    };
    let routes = compile(&[route("a", 2025), route("c", 2024), route("b", 2024)].concat());
    assert_eq!(outcome(&routes, 80, "GET /"), "b");
}

#[test]
fn a_route_for_one_port_leaves_the_others_alone() {
    let spec = format!(
        "parentRefs: [{{kind: Service, name: api, port: 81}}], rules: {}",
        rules(&[("one", "")])
    );
    let one = resource("HTTPRoute", "name: one", &spec);
    assert_eq!(
        [80, 81].map(|port| outcome(&compile(&one), port, "GET /")),
        ["api", "one"]
    );
    let both = compile(&(one + &http_route(&rules(&[("all", "path: {value: /all}")]))));
    assert_eq!(
        [80, 81].map(|port| outcome(&both, port, "GET /")),
        ["404", "one"]
    );
    assert_eq!(
        [80, 81].map(|port| outcome(&both, port, "GET /all")),
        ["all", "all"]
    );
}

#[test]
fn a_grpc_route_goes_by_service_and_then_method_and_displaces_an_http_route() {
    let grpc = rules(&[
        ("any", ""),
        ("method", "method: {method: Add}"),
        ("service", "method: {service: shop.Cart}"),
        ("both", "method: {service: shop.Cart, method: Add}"),
    ]);
    let grpc = resource(
        "GRPCRoute",
        "name: api",
        &format!("{PARENT}, rules: {grpc}"),
    );
    let routes = compile(&(grpc + &http_route(&rules(&[("http", "path: {value: /x}")]))));
    for (path, backend) in [
        ("/shop.Cart/Add", "both"),
        ("/shop.Cart/List", "service"),
        ("/shop.Carts/Add", "method"),
        ("/x/List", "any"),
    ] {
        assert_eq!(outcome(&routes, 80, &format!("POST {path}")), backend);
    }
    assert_eq!(routes.problems().len(), 1);
}

#[test]
fn an_invalid_backend_keeps_its_share_and_a_weight_of_zero_gets_nothing() {
    let routes = compile(&http_route(
        "[backendRefs: [{name: none, port: 80, weight: 0}, {name: a, port: 80, weight: 3}, {name: no-port}]]",
    ));
    let table = routes.table(&api(), 80).unwrap();
    let (rule, rng) = (table.find(&request("GET /")).unwrap().rule, &mut rng());
    let served = Vec::from_iter((0..4000).filter_map(|_| rule.choose(rng)));
    assert!(
        served
            .iter()
            .all(|it| it.service.hostname.starts_with("a."))
    );
    assert!((2900..3100).contains(&served.len()), "{}", served.len());
    for rules in ["[{}]", "[backendRefs: [{name: a, port: 80, weight: 0}]]"] {
        assert_eq!(outcome(&compile(&http_route(rules)), 80, "GET /"), "500");
    }
}

#[test]
fn the_index_finds_what_trying_every_rule_would() {
    let rng = &mut rng();
    let mut path = || {
        let segments =
            (0..rng.random_range(1..4)).map(|_| *["/a", "/ab", "/b", "/"].choose(rng).unwrap());
        String::from_iter(segments)
    };
    for _ in 0..100 {
        let all = Vec::from_iter((0..8).map(|index| (format!("r{index}"), index % 3 == 0, path())));
        let written = Vec::from_iter(all.iter().map(|(_, is_exact, path)| {
            let kind = if *is_exact { "Exact" } else { "PathPrefix" };
            format!("path: {{type: {kind}, value: '{path}'}}")
        }));
        let pairs = Vec::from_iter(all.iter().zip(&written).map(|(it, text)| (&*it.0, &**text)));
        let routes = compile(&http_route(&rules(&pairs)));
        for asked in (0..20).map(|_| path()) {
            let fit = |(name, is_exact, path): &(String, bool, String)| {
                let prefix = path.trim_end_matches('/');
                let is_under = format!("{asked}/").starts_with(&format!("{prefix}/"));
                let matches = if *is_exact { *path == asked } else { is_under };
                matches.then(|| ((*is_exact, prefix.len()), name.clone()))
            };
            let best = all
                .iter()
                .rev()
                .filter_map(fit)
                .max_by_key(|(rank, _)| *rank);
            let expected = best.map_or("404".into(), |(_, name)| name);
            assert_eq!(
                outcome(&routes, 80, &format!("GET {asked}")),
                expected,
                "{asked} in {all:?}"
            );
        }
    }
}
