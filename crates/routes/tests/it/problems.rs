use culvert_policy::Target;

use crate::{api, compile, http_route, outcome, resource};

#[test]
fn a_rule_that_cannot_be_carried_out_says_why_and_leaves_the_others_alone() {
    let headers =
        |spec| format!("filters: [{{type: RequestHeaderModifier, requestHeaderModifier: {spec}}}]");
    let rewrite = |spec| format!("filters: [{{type: URLRewrite, urlRewrite: {spec}}}]");
    for (rule, words) in [
        ("filters: [type: ExtensionRef]".to_owned(), "ExtensionRef"),
        ("timeouts: {request: soon}".to_owned(), "not a duration"),
        ("retries: 3".to_owned(), "retries"),
        (
            headers("{set: [{name: Content-Length, value: '1'}]}"),
            "frames a message",
        ),
        (headers("{remove: [host]}"), "can only be set"),
        (
            headers(r#"{add: [{name: a, value: "b\r\nc: d"}]}"#),
            "control character",
        ),
        (rewrite("{hostname: 'a@b'}"), "not a host"),
        (
            rewrite("{path: {type: ReplaceFullPath, replaceFullPath: '/a b'}}"),
            "needs escaping",
        ),
    ] {
        let backend = "backendRefs: [{name: a, port: 80}]";
        let routes = compile(&http_route(&format!(
            "[{{matches: [path: {{value: /bad}}], {backend}, {rule}}}, {backend}]"
        )));
        let [problem] = routes.problems() else {
            panic!("{rule}: {:?}", routes.problems());
        };
        assert!(problem.message.contains(words), "{}", problem.message);
        assert_eq!(
            ["GET /bad", "GET /"].map(|it| outcome(&routes, 80, it)),
            ["500", "a"]
        );
    }
}

#[test]
fn an_expression_cannot_get_out_from_between_its_anchors() {
    let routes = compile(&http_route(
        "[matches: [path: {type: RegularExpression, value: '/a)|(.*'}]]",
    ));
    assert!(
        routes.problems()[0]
            .message
            .contains("not a regular expression")
    );
    assert_eq!(outcome(&routes, 80, "GET /b"), "404");
}

#[test]
fn only_what_is_meant_for_this_waypoint_is_reported() {
    let service = "{kind: Service, name: api, namespace: shop}";
    for (kind, namespace, spec, is_reported) in [
        (
            "HTTPRoute",
            "other",
            format!("parentRefs: [{service}]"),
            true,
        ),
        (
            "HTTPRoute",
            "shop",
            "parentRefs: [name: waypoint]".into(),
            true,
        ),
        (
            "HTTPRoute",
            "shop",
            "parentRefs: [name: ingress]".into(),
            false,
        ),
        ("TCPRoute", "shop", format!("parentRefs: [{service}]"), true),
        (
            "VirtualService",
            "shop",
            "hosts: ['*.cluster.local']".into(),
            true,
        ),
        (
            "VirtualService",
            "shop",
            "hosts: [api], gateways: [ingress]".into(),
            false,
        ),
        ("Telemetry", "istio-system", String::new(), true),
        ("Telemetry", "shop", "selector: {}".into(), false),
        ("EnvoyFilter", "shop", "workloadSelector: {}".into(), false),
        (
            "DestinationRule",
            "shop",
            "host: api, subsets: []".into(),
            true,
        ),
        (
            "DestinationRule",
            "shop",
            "host: other, subsets: []".into(),
            false,
        ),
    ] {
        let routes = compile(&resource(
            kind,
            &format!("name: a, namespace: {namespace}"),
            &spec,
        ));
        assert_eq!(
            routes.problems().len(),
            usize::from(is_reported),
            "{kind} {spec}"
        );
        assert!(routes.closed().is_empty() && routes.table(&api(), 80).is_none());
    }
}

#[test]
fn an_extension_closes_its_targets_unless_it_is_safe_to_skip() {
    let spec = "targetRefs: [{kind: Gateway, name: waypoint}, {kind: Service, name: other}]";
    let closed = |metadata| {
        Vec::from_iter(
            compile(&resource("EnvoyFilter", metadata, spec))
                .closed()
                .clone(),
        )
    };
    assert_eq!(
        closed("name: a"),
        [Target::new("Gateway", "shop", "waypoint")]
    );
    assert_eq!(
        closed("name: a, annotations: {culvert/safe-to-skip: 'true'}"),
        []
    );
}
