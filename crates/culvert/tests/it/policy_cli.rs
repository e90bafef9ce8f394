//! `culvert policy`, run as users run it.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value as Json, json};
use tempfile::TempDir;

const POLICIES: &str = "\
apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata: {name: orders}
spec:
  selector: {matchLabels: {app: shop}}
  rules:
  - from:
    - source:
        namespaces: [web]
    to:
    - operation:
        methods: [GET]
        notPaths: [/admin/*]
";

struct Run {
    code: i32,
    out: String,
    err: String,
}

fn folder(files: &[(&str, &str)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    files
        .iter()
        .for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    folder
}

fn policy(folder: impl AsRef<Path>, arguments: &str) -> Run {
    let mut command = Command::new(env!("CARGO_BIN_EXE_culvert"));
    let output = command
        .current_dir(&folder)
        .arg("policy")
        .args(arguments.split_whitespace())
        .output()
        .unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Run {
        code: output.status.code().unwrap(),
        out,
        err,
    }
}

fn request(id: &str, method: &str) -> String {
    let source = json!({"ip": "10.0.0.1", "principal": "cluster.local/ns/web/sa/a"});
    let http = json!({"method": method, "host": "shop", "path": "/"});
    format!(
        "{}\n",
        json!({"id": id, "source": source, "destination": {"ip": "10.0.0.2", "port": 80}, "http": http})
    )
}

#[test]
fn a_recorded_suite_passes_as_a_policy_test() {
    let suite = Path::new(env!("CARGO_MANIFEST_DIR")).join("../policy/tests/cases/random-all-01");
    let run = policy(
        &suite,
        "check --policies policies.yaml --workload workload.json --requests requests.jsonl --decisions expected.jsonl",
    );
    assert_eq!(run.code, 0, "{}", run.err);
    let decisions = |text: &str| -> Vec<_> {
        let lines = text
            .lines()
            .map(|line| serde_json::from_str::<Json>(line).unwrap());
        lines
            .map(|line| (line["id"].clone(), line["decision"].clone()))
            .collect()
    };
    assert_eq!(
        decisions(&run.out),
        decisions(&fs::read_to_string(suite.join("expected.jsonl")).unwrap())
    );
}

#[test]
fn a_policy_test_fails_on_a_wrong_or_unmatched_expectation() {
    let check = |expected: &[(&str, &str)]| {
        let expected: String = expected
            .iter()
            .map(|(id, decision)| format!("{}\n", json!({"id": id, "decision": decision})))
            .collect();
        let requests = request("read", "GET") + "\n" + &request("write", "PUT");
        let folder = folder(&[("p.yaml", POLICIES), ("r", &requests), ("e", &expected)]);
        policy(
            folder,
            "check --policies p.yaml -n foo -l app=shop --requests r --decisions e",
        )
    };
    let wrong = check(&[("write", "allow"), ("read", "allow")]);
    assert_eq!(wrong.code, 1);
    assert!(
        wrong.err.contains("r:3: write: expected allow, got deny"),
        "{}",
        wrong.err
    );
    let first: Json = serde_json::from_str(wrong.out.lines().next().unwrap()).unwrap();
    assert_eq!(
        first["rule"],
        json!({"policy": "foo/orders", "index": 0, "file": "p.yaml", "line": 7})
    );

    assert_eq!(check(&[("write", "deny"), ("read", "allow")]).code, 0);
    assert_eq!(check(&[("read", "allow")]).code, 2);
    assert_eq!(
        check(&[("read", "allow"), ("write", "deny"), ("gone", "deny")]).code,
        2
    );
}

#[test]
fn one_request_gets_its_rule_or_the_reasons_for_each_miss() {
    let folder = folder(&[("p.yaml", POLICIES)]);
    let check = |flags| {
        policy(
            &folder,
            &format!("check --policies p.yaml -n foo -l app=shop --port 80 {flags}"),
        )
    };
    assert_eq!(
        check("--principal cluster.local/ns/web/sa/a --path /a/../b?c").out,
        "allow: allowed by foo/orders rules[0] (p.yaml:7)\nthe application receives: GET /b?c\n"
    );
    let denied = check("-X PUT --path /admin/x --expect allow");
    assert_eq!(denied.code, 1);
    assert_eq!(
        denied.out,
        "\
deny: no ALLOW rule matched

foo/orders rules[0] (p.yaml:7)
  line 9: there is no namespace, and the rule wants `web`
  line 12: method `PUT` does not match `GET`
  line 13: path `/admin/x` is excluded by `/admin/*`
"
    );
    assert!(
        check("")
            .out
            .contains("line 12: the rule tests the HTTP method, so none of it applies to TCP")
    );
}

#[test]
fn a_workload_that_nothing_selects_draws_a_warning() {
    let folder = folder(&[
        ("p.yaml", POLICIES),
        ("shop", "{namespace: foo, labels: {app: shop}}"),
        ("bare", "namespace: foo"),
        ("typo", "namespace: Foo"),
    ]);
    let check = |workload| {
        policy(
            &folder,
            &format!("check --policies p.yaml --workload {workload} --port 80"),
        )
    };
    let (selected, open, typo) = (check("shop"), check("bare"), check("typo"));
    assert!(
        typo.out.is_empty() && typo.err.contains("is not a namespace"),
        "{}",
        typo.err
    );
    assert!(
        selected.out.starts_with("deny") && selected.err.is_empty(),
        "{}",
        selected.err
    );
    assert!(
        open.out.starts_with("allow") && open.err.contains("no resource selects"),
        "{}",
        open.err
    );
}

#[test]
fn validate_fails_on_errors_and_on_warnings_only_if_strict() {
    let bad = POLICIES
        .replace("namespaces", "namespace")
        .replace("[GET]", "GET");
    let folder = folder(&[("good.yaml", POLICIES), ("bad.yaml", &bad)]);
    assert_eq!(
        policy(&folder, "validate good.yaml").out,
        "1 resource in 1 file: 0 errors, 1 warning\n"
    );
    assert_eq!(policy(&folder, "validate good.yaml").code, 0);
    assert_eq!(policy(&folder, "validate --strict good.yaml").code, 1);
    assert_eq!(
        policy(&folder, "validate --strict -n foo good.yaml").code,
        0
    );
    assert_eq!(policy(&folder, "validate absent.yaml").code, 1);

    let run = policy(&folder, "validate -n foo bad.yaml");
    assert_eq!(run.code, 1);
    for part in [
        "bad.yaml:9:9",
        "namespace: [web]",
        "did you mean `namespaces`?",
        "bad.yaml:12:18",
    ] {
        assert!(run.err.contains(part), "{part} is not in:\n{}", run.err);
    }
}

#[test]
fn generated_policies_accept_the_generated_token() {
    for (is_invalid, decision) in [(false, "allow"), (true, "unauthenticated")] {
        let config = json!({
            "authZ": {"action": "ALLOW", "numPolicies": 2, "numRequestPrincipals": 3, "numSourceIP": 300,
                      "numPaths": 2, "numValues": 2, "numNamespaces": 2, "numPrincipals": 2},
            "peerAuthN": {"numPolicies": 2, "mtlsMode": "PERMISSIVE"},
            "requestAuthN": {"numPolicies": 2, "NumJwks": 3, "invalidToken": is_invalid},
        });
        let folder = folder(&[("config.json", &config.to_string())]);
        let generated = policy(&folder, "generate --config config.json");
        assert_eq!(
            generated.out.matches("\n---\n").count(),
            6,
            "{}",
            generated.err
        );
        fs::write(folder.path().join("p.yaml"), generated.out).unwrap();
        let line = fs::read_to_string(folder.path().join("token.txt")).unwrap();
        let token = line
            .strip_prefix(r#""Authorization":"Bearer "#)
            .unwrap()
            .strip_suffix('"')
            .unwrap();

        for (flags, decision) in [
            (&*format!("--token {token}"), decision),
            ("--path /", "deny"),
            ("--path /invalid-path-1", "allow"),
            ("-H x-token:admin", "allow"),
            ("--path / --source-ip 0.0.1.43", "allow"),
            ("--path / --source-ip 0.0.1.44", "deny"),
        ] {
            let run = policy(
                &folder,
                &format!(
                    "check --policies p.yaml -n twopods-istio --port 80 {flags} --expect {decision}"
                ),
            );
            assert_eq!(run.code, 0, "{flags}: {}{}", run.out, run.err);
        }
    }
}

#[test]
fn generate_refuses_a_configuration_that_it_cannot_follow() {
    for (config, complaint) in [
        ("{}", "nothing to generate"),
        ("", "must be a JSON object"),
        (
            r#"{"authZ": {"numPaths": "3"}}"#,
            r#""numPaths" must be a whole number"#,
        ),
        (
            r#"{"authZ": {"numPolicies": 1}}"#,
            "a DENY policy needs a rule",
        ),
        (
            r#"{"authZ": {"numPolicies": 1, "numPath": 1}}"#,
            "unknown field `numPath`",
        ),
        (
            r#"{"authZ": {"numPolicies": 4000000000, "numPaths": 4000000000}}"#,
            "lower the counts",
        ),
    ] {
        let run = policy(folder(&[("c.json", config)]), "generate --config c.json");
        assert_eq!((run.code, &*run.out), (1, ""));
        assert!(run.err.contains(complaint), "{}", run.err);
    }
}

#[test]
fn remote_keys_can_come_from_a_file() {
    let signer = culvert_policy::Signer::generate().unwrap();
    let token = signer
        .sign(&json!({"iss": "me", "sub": "you", "exp": 2_000_000_000}))
        .unwrap();
    let rules = "{apiVersion: security.istio.io/v1, kind: RequestAuthentication, metadata: {name: a}, \
        spec: {jwtRules: [{issuer: me, jwksUri: 'http://127.0.0.1:1/keys'}]}}";
    let folder = folder(&[("p.yaml", rules), ("keys.json", &signer.jwks())]);
    let check = |flags| {
        policy(
            &folder,
            &format!("check --policies p.yaml -n foo --port 80 --offline --token {token} {flags}"),
        )
        .out
    };
    assert!(check("--now 2030-01-01T00:00:00Z").contains("have not been fetched"));
    assert!(
        check("--now 2030-01-01T00:00:00Z --jwks http://127.0.0.1:1/keys=keys.json")
            .starts_with("allow")
    );
    assert!(
        check("--now 2040-01-01T00:00:00Z --jwks http://127.0.0.1:1/keys=keys.json")
            .contains("expired")
    );
}

#[test]
fn a_custom_policy_is_checked_against_the_configurations_providers() {
    let custom = "{apiVersion: security.istio.io/v1, kind: AuthorizationPolicy, metadata: {name: p}, \
        spec: {action: CUSTOM, provider: {name: gate}, rules: [to: [operation: {ports: ['80']}]]}}";
    let config = |name, port| {
        format!(
            "version: 1\nextensionProviders:\n- {{name: {name}, envoyExtAuthzGrpc: {{service: opa, port: {port}}}}}"
        )
    };
    let folder = folder(&[
        ("p.yaml", custom),
        (
            "q.yaml",
            &custom
                .replace("gate", "next")
                .replace("name: p}", "name: q}"),
        ),
        ("good.yaml", &config("gate", 9191)),
        (
            "joined.yaml",
            &config("gate", 80).replace(
                "Grpc: {",
                "Http: {headersToUpstreamOnAllow: ['*-id', 'x-*', ':path', 'a, b'], ",
            ),
        ),
        ("other.yaml", &config("other", 9191)),
        ("bad.yaml", &config("gate", 0)),
    ]);
    let validate = |config| {
        policy(
            &folder,
            &format!("validate --strict -n foo --config {config} p.yaml"),
        )
    };
    assert_eq!(validate("good.yaml").code, 0);
    for (config, message) in [
        ("other.yaml", "not in extensionProviders"),
        ("bad.yaml", "bad.yaml:3"),
        ("joined.yaml", "`a, b`, which matches no header"),
        ("good.yaml q.yaml", "can have one provider"),
    ] {
        let run = validate(config);
        assert!(run.code != 0 && run.err.contains(message), "{}", run.err);
    }
    let check = |more| {
        policy(
            &folder,
            &format!("check --policies p.yaml -n foo --port 80 --path / {more}"),
        )
        .out
    };
    assert!(check("").starts_with("deny") && check("").contains("has not been asked"));
    assert!(check("--provider-allows").starts_with("allow"));
    assert!(check("--provider-allows -X CONNECT").starts_with("bad_request"));
}

#[test]
fn check_gives_no_verdict_on_a_caller_that_would_not_reach_the_policies() {
    let config =
        "version: 1\npolicies: p.yaml\nworkload: {namespace: a, labels: {}}\ninbound: {ports: [1]}";
    let requests = request("one", "GET");
    let folder = folder(&[
        ("c.yaml", config),
        ("p.yaml", POLICIES),
        ("r.jsonl", &requests),
    ]);
    for (flags, cause) in [
        ("--requests r.jsonl", "not in inbound.ports"),
        ("--port 1", "give a principal"),
    ] {
        let run = policy(&folder, &format!("check --config c.yaml {flags}"));
        assert!(
            run.code == 2 && run.out.is_empty() && run.err.contains(cause),
            "{}",
            run.err
        );
    }
}
