//! What an engine says of itself.

use serde_json::json;

use crate::support::{engine, jwks, policy, resource};

#[test]
fn a_dump_shows_what_applies_and_no_secret() {
    let keys = json!({"jwtRules": [
        {"issuer": "a", "jwks": jwks("sesame-sesame-sesame-sesame-sesame")},
        {"issuer": "b", "jwksUri": "https://login.test/keys?key=sesame"},
    ]});
    let rule = "{to: [operation: {ports: ['80'], notPaths: [/admin*]}], \
                when: [{key: 'request.headers[x-api-key]', values: [sesame]}]}";
    let documents = [
        policy("ours", format!("{{rules: [{rule}]}}")),
        policy("theirs", "{selector: {matchLabels: {app: other}}}"),
        resource("RequestAuthentication", "keys", keys),
        resource("PeerAuthentication", "peers", "{mtls: {mode: STRICT}}"),
    ];
    let dump = serde_json::to_value(engine(documents.concat()).dump()).unwrap();

    let text = dump.to_string();
    for secret in ["sesame", "c2VzYW1l"] {
        assert!(!text.contains(secret), "{text}");
    }
    let [policy] = &dump["authorizationPolicies"].as_array().unwrap()[..] else {
        panic!("{text}");
    };
    assert_eq!(policy["name"], "ours");
    assert_eq!(policy["action"], "ALLOW");
    assert_eq!(policy["source"], "p.yaml");
    for condition in [
        json!({"attribute": "path", "notValues": ["/admin*"]}),
        json!({"attribute": "port", "values": ["80"]}),
        json!({"attribute": "header x-api-key", "values": ["[redacted]"]}),
    ] {
        assert!(text.contains(&condition.to_string()), "{text}");
    }
    assert_eq!(dump["inspectedPorts"], json!({"allBut": []}));
    assert_eq!(dump["peerAuthentication"][0]["mode"], "STRICT");
    assert_eq!(dump["jwtRules"][0]["keyIds"], json!([""]));
    assert_eq!(dump["jwtRules"][1]["keySource"], "https://login.test/keys");
    assert_eq!(dump["jwtRules"][1]["keyIds"], json!(null));
}
