//! Files as people have them, and files that must be refused.

use std::fs;
use std::os::unix::fs::symlink;
use std::sync::Arc;

use culvert_policy::{CachedFile, Engine, Options, Resources, Scratch, Workload};
use culvert_yaml::File;
use serde_json::json;

use crate::support::{dry_run, engine, from, parse, policy, resource};

const CLEAN: &str = "\
apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata:
  name: p # café
  namespace: foo
spec:
  rules:
  - from:
    - source:
        namespaces: [shop]
";

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

fn refusal(bytes: impl Into<Vec<u8>>) -> String {
    let errors = parse(bytes).expect_err("it should be refused");
    assert!(!errors.to_string().is_empty());
    errors
        .iter()
        .map(|error| error.one_line())
        .collect::<Vec<_>>()
        .join("\n")
}

#[test]
fn every_form_of_a_file_gives_the_same_verdicts() {
    let object = json!({
        "apiVersion": "security.istio.io/v1", "kind": "AuthorizationPolicy",
        "metadata": {
            "name": "p", "namespace": "foo", "uid": "1", "generation": 2, "resourceVersion": "3",
            "creationTimestamp": "2024-05-01T12:00:00Z", "labels": {"a": "b"}, "annotations": {"note": "SMILE"},
            "managedFields": [{"fieldsV1": {"f:spec": {".": {}}}}],
        },
        "spec": {"selector": null, "rules": [{"from": [{"source": {"namespaces": ["shop"]}}]}]},
        "status": {"conditions": [{"status": "True"}]},
    });
    let pretty = serde_json::to_string_pretty(&object).unwrap();
    let other = "apiVersion: v1\nkind: Service\nmetadata: {name: a}\nspec: {ports: [{port: 80}]}\n";
    let indented = CLEAN.replace('\n', "\n  ");
    let forms: Vec<Vec<u8>> = vec![
        CLEAN.into(),
        CLEAN.replace('\n', "\r\n").into(),
        CLEAN.replace("/v1", "/v1beta1").into(),
        format!("\u{feff}{CLEAN}").into(),
        utf16(&format!("\u{feff}{CLEAN}"), u16::to_le_bytes),
        utf16(&format!("\u{feff}{CLEAN}"), u16::to_be_bytes),
        format!("---\n# Source: empty.yaml\n---\n{other}---\n{CLEAN}---\n...\n").into(),
        format!("{CLEAN}---\n{CLEAN}").into(),
        format!("apiVersion: v1\nkind: List\nmetadata: {{resourceVersion: ''}}\nitems:\n- {indented}").into(),
        CLEAN.replace("[shop]", "&all [shop]\n    - source: &s {namespaces: *all}\n    - source: {<<: *s}").into(),
        CLEAN.replace("namespaces: [shop]", "<<: {namespaces: [other]}\n        namespaces: [shop]").into(),
        object.to_string().into(),
        object.to_string().replace("SMILE", r"\ud83d\ude00 \/").into(),
        pretty.replace("  ", "\t").into(),
        format!("{}\n{pretty}\n", json!({"apiVersion": "v1", "kind": "Service"})).into(),
        json!([object]).to_string().into(),
        json!({"apiVersion": "security.istio.io/v1", "kind": "AuthorizationPolicyList", "items": [object]}).to_string().into(),
    ];
    for form in forms {
        let engine = engine(form.clone());
        let allows = |namespace| {
            engine
                .check_tcp(&from(namespace, 80), &mut Scratch::new())
                .is_allowed()
        };
        assert!(
            allows("shop") && !allows("other"),
            "{}",
            String::from_utf8_lossy(&form)
        );
    }
}

#[test]
fn utf16_without_a_byte_order_mark_is_refused() {
    for bytes in [u16::to_le_bytes, u16::to_be_bytes] {
        for text in [CLEAN.to_owned(), CLEAN.replace('é', "e")] {
            assert!(refusal(utf16(&text, bytes)).contains("UTF-16 needs a byte-order mark"));
        }
    }
}

#[test]
fn a_byte_order_mark_between_joined_files_loses_no_policy() {
    let first = CLEAN.replace("name: p", "name: first");
    for separator in [
        "---\n\u{feff}",
        "\u{feff}---\n",
        "---\n\u{feff}# p\n",
        "\u{feff}# p\n---\n",
        "...\n\u{feff}",
    ] {
        match parse(format!("\u{feff}{first}{separator}{CLEAN}")) {
            Ok(resources) => assert_eq!(resources.len(), 2, "{separator:?}"),
            Err(errors) => assert!(
                errors.to_string().contains("byte-order mark"),
                "{separator:?}: {errors}"
            ),
        }
    }
}

#[test]
fn a_missing_namespace_must_be_supplied() {
    let files = [File::new("p.yaml", CLEAN.replace("  namespace: foo\n", ""))];
    assert!(refusal(files[0].bytes.clone()).contains("no namespace"));
    let options = Options {
        default_namespace: Some("foo".into()),
        ..Options::default()
    };
    assert_eq!(Resources::parse(&files, &options).unwrap().len(), 1);
}

#[test]
fn ten_thousand_documents_fit_in_a_file() {
    let yaml: String = (0..10_000)
        .map(|i| policy(&format!("p{i}"), "{}"))
        .collect();
    assert_eq!(parse(yaml).unwrap().len(), 10_000);
}

#[test]
fn a_slip_that_would_drop_a_policy_or_a_condition_is_an_error() {
    let service = "apiVersion: v1\nkind: Service\nmetadata: {name: a}\n";
    for (text, complaint) in [
        (
            CLEAN.replace("AuthorizationPolicy", "AuthorisationPolicy"),
            "p.yaml:2: unknown kind `AuthorisationPolicy`; did you mean `AuthorizationPolicy`?",
        ),
        (
            CLEAN.replace("security.istio.io", "security.istio.oi"),
            "did you mean `security.istio.io/v1`?",
        ),
        (
            CLEAN.replace("security.istio.io", "networking.istio.io"),
            "did you mean `security.istio.io/v1`?",
        ),
        (
            "{apiVersion: v1, kind: List, item: []}".into(),
            "did you mean `items`?",
        ),
        (
            resource(
                "RequestAuthentication",
                "r",
                "{jwtRules: [{issuer: i, outputClaimToHeaders: [{header: x.user, claim: sub}]}]}",
            ),
            "not a name for a claim's header",
        ),
        (CLEAN.replace("/v1", "/v2"), "unknown version `v2`"),
        (CLEAN.replace("kind:", "Kind:"), "did you mean `kind`?"),
        (CLEAN.replace("spec:", "spce:"), "did you mean `spec`?"),
        (
            CLEAN.replace("namespace: foo", "namepsace: foo"),
            "did you mean `namespace`?",
        ),
        (
            CLEAN.replace("namespace: foo", "namespace: Foo"),
            "not a Kubernetes namespace",
        ),
        (CLEAN.replace("from:", "form:"), "did you mean `from`?"),
        (
            CLEAN.replace("spec:", "---\nspec:"),
            "needs `apiVersion` and `kind`",
        ),
        (CLEAN.replace("[shop]", "shop"), "must be a list"),
        (CLEAN.replace("[shop]", "[*shop]"), "not valid YAML"),
        (
            CLEAN.replace("[shop]", "[shop]\n        namespaces: [other]"),
            "given twice",
        ),
        (
            CLEAN.replace("  - from:", "  -\n  - from:"),
            "a rule must be a mapping",
        ),
        (
            format!("{service}{CLEAN}"),
            "separate resources with a `---` line",
        ),
        (
            format!("{CLEAN}---\n{}", CLEAN.replace("shop", "other")),
            "already defined at p.yaml:1",
        ),
        (format!("{service}---\n\0{CLEAN}"), "p.yaml:5: not UTF-8"),
        (
            "workloads: []\npolicies: []\n".into(),
            "not a Kubernetes resource",
        ),
        (dry_run(policy("p", "{action: AUDIT}")), "can be a dry run"),
        (
            dry_run(resource("PeerAuthentication", "p", "{}")),
            "can be a dry run",
        ),
        ("just some words".into(), "not a Kubernetes resource"),
    ] {
        let refusal = refusal(text);
        assert!(
            refusal.contains(complaint),
            "{complaint} is not in: {refusal}"
        );
    }
    assert!(refusal(*b"a: b\nc: caf\xE9").contains("p.yaml:2: not UTF-8"));
}

#[test]
fn all_errors_are_reported_at_once() {
    let first = policy(
        "a",
        "{action: DENI, rules: [{to: [operation: {ports: [80], path: [/]}]}]}",
    );
    let files = [
        File::new("a.yaml", first + &policy("b", "{rule: []}")),
        File::new("b.yaml", "a: ["),
    ];
    let errors = Resources::parse(&files, &Options::default()).unwrap_err();
    let places: Vec<_> = errors
        .iter()
        .map(|error| (&*error.file, error.line.unwrap()))
        .collect();
    assert_eq!(
        places,
        [
            ("a.yaml", 5),
            ("a.yaml", 5),
            ("a.yaml", 5),
            ("a.yaml", 10),
            ("b.yaml", 1)
        ]
    );
}

#[test]
fn input_past_a_limit_is_refused() {
    let mut bomb = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n".to_owned();
    for level in 1..12 {
        bomb += &format!(
            "a{level}: &a{level} [{}]\n",
            format!("*a{}, ", level - 1).repeat(9)
        );
    }
    let chain: String = (1..100)
        .map(|i| format!("a{i}: &a{i} [*a{}]\n", i - 1))
        .collect();
    for (text, complaint) in [
        (bomb, "aliases expand past the limit"),
        (
            format!("a0: &a0 []\n{chain}"),
            "nested deeper than the limit",
        ),
        ("- ".repeat(100_000), "limit"),
        ("[".repeat(100_000), "limit of 64 levels"),
        ("&a [*a]".into(), "alias"),
        (
            " ".repeat(culvert_yaml::MAX_BYTES + 1),
            "larger than the limit of 64 MiB",
        ),
    ] {
        let file = File::new("p.yaml", text);
        let typed = file
            .parse_yaml::<serde_json::Value>()
            .unwrap_err()
            .to_string();
        assert!(typed.contains(complaint), "{typed}");
        assert!(refusal(file.bytes).contains(complaint));
    }
}

#[test]
fn a_users_text_cannot_disturb_the_terminal() {
    let text = policy("a", r#"{"\e[31m\nrules": [], "\u202e": 1}"#) + "---\n\"\u{1b}[2J\"\n";
    let shown = parse(text).unwrap_err().to_string();
    assert!(!shown.contains(['\u{1b}', '\u{202e}']), "{shown:?}");
}

#[test]
fn a_config_map_is_read_once_and_from_its_current_version() {
    let root = tempfile::tempdir().unwrap();
    let path = |name: &str| root.path().join(name);
    for (version, names) in [
        ("..old", &["a.yaml"][..]),
        ("..new", &["a.yaml", "added.yaml"]),
    ] {
        fs::create_dir(path(version)).unwrap();
        names
            .iter()
            .for_each(|name| fs::write(path(version).join(name), version).unwrap());
    }
    symlink("..new", path("..data")).unwrap();
    symlink("..data/a.yaml", path("a.yaml")).unwrap();
    let expected =
        ["a.yaml", "added.yaml"].map(|name| File::new(path(name).to_str().unwrap(), "..new"));
    assert_eq!(culvert_yaml::read_path(root.path(), "").unwrap(), expected);
}

#[test]
fn a_folder_is_searched_for_resource_files() {
    let root = tempfile::tempdir().unwrap();
    let path = |name: &str| root.path().join(name);
    fs::create_dir(path("team")).unwrap();
    for name in [
        "b.YML",
        "a.json",
        "team/c.yaml",
        "README.md",
        ".a.yaml",
        "a.yaml~",
    ] {
        fs::write(path(name), name).unwrap();
    }
    symlink("..", path("team/loop")).unwrap();
    symlink("a.json", path("z.json")).unwrap();
    let contents: Vec<_> = culvert_yaml::read_path(root.path(), "")
        .unwrap()
        .into_iter()
        .map(|file| file.bytes)
        .collect();
    assert_eq!(contents, [&b"a.json"[..], b"b.YML", b"team/c.yaml"]);

    for broken in ["broken.yaml", "a-folder"] {
        symlink("gone", path(broken)).unwrap();
        let message = culvert_yaml::read_path(root.path(), "")
            .unwrap_err()
            .to_string();
        assert!(message.contains(broken), "{message}");
    }
}

#[test]
fn a_snippet_never_shows_a_shared_key() {
    let keys = r#"{"keys": [{"k": "c2VjcmV0", "kty": "oct"}]}"#;
    for rule in [
        format!("{{isuer: a, jwks: '{keys}'}}"),
        format!("{{isuer: a, jwks: {keys:?}}}"),
        format!("{{issuer: a, jwks: '{keys},'}}"),
        format!("{{issuer: a, jwks: {keys}}}"),
        format!("{{issuer: a, jwks: '{keys}}}"),
    ] {
        let spec = format!("{{jwtRules: [{rule}]}}");
        let message = refusal(resource("RequestAuthentication", "a", spec));
        assert!(
            message.contains("p.yaml:") && !message.contains("c2VjcmV0"),
            "{message}"
        );
    }
}

#[test]
fn a_value_of_the_wrong_type_is_told_what_to_be() {
    fn check<T: serde::de::DeserializeOwned>(yaml: &str, wanted: &str) {
        let errors = File::new("f.yaml", yaml).parse_yaml::<T>().err().unwrap();
        let message = &errors.iter().next().unwrap().message;
        assert!(message.starts_with(wanted), "{message}");
    }
    check::<bool>("maybe", "expected true or false");
    check::<u16>("70000", "expected a whole number that");
    check::<i64>("1.5", "expected a whole number");
    check::<f64>("fast", "expected a number");
    check::<Vec<String>>("a", "expected a list");
    check::<std::collections::BTreeMap<String, String>>("[a]", "expected a mapping");
    check::<String>("[a]", "expected one value");
}

#[test]
fn an_invisible_character_is_named_wherever_a_space_was_meant() {
    for (space, name) in [
        ("\u{a0}", "U+00A0 (no-break space)"),
        ("\u{202f}", "U+202F"),
        ("\u{3000}", "U+3000"),
        ("\u{200b}", "U+200B"),
        ("\u{2003}", "U+2003"),
    ] {
        for (typed, pasted, line) in [
            ("  ", "__", 4),
            ("kind: ", "kind:_", 2),
            ("namespace: ", "namespace:_", 5),
            ("namespaces: ", "namespaces:_", 10),
            ("spec:", "spec:_", 6),
            ("spec:", "spec_:", 6),
            ("- from", "-_from", 8),
            ("[shop]", "[web,_shop]", 10),
            ("[shop]", "[shop_]", 10),
            ("[shop]", "[shop]_", 10),
            ("p #", "p_#", 4),
            ("spec:", "_\nspec:", 6),
        ] {
            let message = refusal(CLEAN.replace(typed, &pasted.replace('_', space)));
            let wanted = format!("p.yaml:{line}: the invisible character {name}");
            assert!(message.starts_with(&wanted), "{pasted}: {message}");
        }
    }
    let warnings = |text: String| parse(text).unwrap().warnings().to_string();
    assert_eq!(warnings(CLEAN.replace("café", "\u{a0}café\u{a0}!")), "");
    assert!(warnings(CLEAN.replace("shop", "'shop\u{200b}'")).contains("U+200B"));
    assert!(warnings(CLEAN.replace("shop", "sh\u{ad}op")).contains("soft hyphen"));
}

/// A policy with `rules` rules, for the workloads labelled `app`.
pub(crate) fn large(app: &str, rules: usize) -> Arc<CachedFile> {
    let rule = |i| format!("{{from: [source: {{namespaces: [n{i}]}}]}}");
    let rules = Vec::from_iter((0..rules).map(rule)).join(", ");
    let spec = format!("{{selector: {{matchLabels: {{app: {app}}}}}, rules: [{rules}]}}");
    CachedFile::new(File::new(format!("{app}.yaml"), policy(app, &spec)))
}

pub(crate) fn labelled(app: &str) -> Workload {
    Workload {
        namespace: "foo".into(),
        labels: [("app".into(), app.into())].into(),
        ..Workload::default()
    }
}

#[test]
fn a_file_is_parsed_once_and_only_the_workloads_rules_are_kept() {
    const RULES: usize = 2000;
    let files = [large("web", RULES), large("db", RULES)];
    let parse = |app, namespace: &str| {
        let options = Options {
            default_namespace: Some(namespace.into()),
            ..Options::default()
        };
        Resources::parse_for(&files, &options, &labelled(app))
            .unwrap()
            .0
    };
    let other = allocation_counter::measure(|| drop(parse("other", "foo")));
    assert!(
        other.count_total > RULES as u64 && other.count_current < 100,
        "{other:?}"
    );

    for app in ["web", "db"] {
        let engine = Engine::compile(&parse(app, "foo"), &[], &labelled(app));
        let allows = |name| (engine.check_tcp(&from(name, 80), &mut Scratch::new())).is_allowed();
        assert!(allows("n1999") && !allows("n2000"));
    }
    let again = allocation_counter::measure(|| drop(parse("web", "bar")));
    assert!(again.count_total < 100, "{again:?}");
}

#[test]
fn a_file_is_parsed_again_where_the_options_change_its_meaning() {
    let unplaced = CLEAN.replace("  namespace: foo\n", "");
    let files: [Arc<CachedFile>; 1] = [CachedFile::new(File::new("p.yaml", unplaced))];
    for (namespace, applies) in [("foo", true), ("bar", false), ("foo", true)] {
        let options = Options {
            default_namespace: Some(namespace.into()),
            ..Options::default()
        };
        let resources = Resources::parse_for(&files, &options, &labelled("web"))
            .unwrap()
            .0;
        assert_eq!(resources.miss(&labelled("web")).is_none(), applies);
    }
}

#[test]
fn the_index_is_kept_until_a_rule_of_the_workload_changes() {
    const RULES: usize = 2000;
    let (big, workload) = (large("web", RULES), labelled("web"));
    let compile = |small: &str, earlier: &[Engine]| {
        let files = [big.clone(), CachedFile::new(File::new("small.yaml", small))];
        let mut engine = None;
        let work = allocation_counter::measure(|| {
            let resources = Resources::parse_for(&files, &Options::default(), &workload)
                .unwrap()
                .0;
            engine = Some(Engine::recompile(&resources, &[], &workload, earlier));
        });
        (engine.unwrap(), work.count_total > RULES as u64)
    };
    let verdict = |engine: &Engine| {
        let verdict = engine.check_tcp(&from("shop", 80), &mut Scratch::new());
        verdict.to_string()
    };
    let earlier = [compile(CLEAN, &[]).0];

    let elsewhere = CLEAN.replace("namespace: foo", "namespace: bar");
    let (moved, is_rebuilt) = compile(&format!("# A comment\n{CLEAN}---\n{elsewhere}"), &earlier);
    assert!(!is_rebuilt);
    assert_eq!(verdict(&moved), "allowed by foo/p rules[0] (small.yaml:9)");

    for (old, new) in [
        ("[shop]", "[web]"),
        ("namespaces", "notNamespaces"),
        ("namespaces", "principals"),
        ("spec:", "spec:\n  action: DENY"),
        (
            "metadata:",
            "metadata:\n  annotations: {istio.io/dry-run: 'true'}",
        ),
    ] {
        let (edited, is_rebuilt) = compile(&CLEAN.replace(old, new), &earlier);
        assert!(
            is_rebuilt && !verdict(&edited).starts_with("allowed"),
            "{new}"
        );
    }
}
