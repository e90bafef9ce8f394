//! Trust domain aliases.

use culvert_policy::ztunnel::{Action, Match, Policy, Scope, StringMatch};
use culvert_policy::{Engine, Options, Resources, Scratch};

use crate::support::{engine_under, plaintext, policy, workload};

fn options() -> Options {
    Options {
        trust_domain: "new.test".into(),
        trust_domain_aliases: vec!["old.test".into()],
        ..Options::default()
    }
}

/// Whether `ns/a/sa/app` gets in from the trust domain, from its alias and from another domain.
fn admitted(engine: &Engine) -> [bool; 3] {
    ["new.test", "old.test", "other.test"].map(|domain| {
        let caller = plaintext(80).with_principal(&format!("{domain}/ns/a/sa/app"));
        engine.check_tcp(&caller, &mut Scratch::new()).is_allowed()
    })
}

#[test]
fn a_rule_for_one_name_of_the_trust_domain_covers_them_all() {
    for (source, new, old) in [
        ("principals: [new.test/ns/a/sa/app]", true, true),
        ("principals: [old.test/ns/a/sa/app]", true, true),
        ("principals: [cluster.local/ns/a/sa/app]", true, true),
        ("principals: [old.test/ns/a/sa/*]", true, true),
        ("principals: ['*ld.test/ns/a/sa/app']", true, true),
        ("principals: ['ol*/ns/a/sa/app']", true, true),
        ("principals: [other.test/ns/a/sa/app]", false, false),
        ("principals: [old.test/ns/a/sa/web]", false, false),
        ("notPrincipals: [old.test/ns/a/sa/app]", false, false),
        ("trustDomains: [old.test]", true, true),
        ("notTrustDomains: [old.test]", false, false),
        // Istio rewrites only a value that has all five segments, and only an exact domain.
        ("principals: [old.test/*]", false, true),
        ("trustDomains: [old.*]", false, true),
    ] {
        let under = |action| {
            let spec = format!("{{action: {action}, rules: [from: [source: {{{source}}}]]}}");
            admitted(&engine_under(&options(), &policy("p", spec)))
        };
        assert_eq!(under("ALLOW"), [new, old, false], "ALLOW {source}");
        assert_eq!(under("DENY"), [!new, !old, false], "DENY {source}");
    }
}

#[test]
fn an_alias_does_not_escape_a_deny_in_ztunnels_form() {
    let deny = Policy {
        name: "p".into(),
        namespace: "foo".into(),
        scope: Scope::Namespace,
        action: Action::Deny,
        dry_run: false,
        rules: vec![vec![vec![Match {
            principals: vec![StringMatch::Exact("new.test/ns/a/sa/app".into())],
            ..Match::default()
        }]]],
    };
    let under = |policies: &[Policy]| {
        admitted(&Engine::compile(
            &Resources::empty(&options()),
            policies,
            &workload(),
        ))
    };
    assert_eq!(under(&[]), [true, true, false]);
    assert_eq!(under(&[deny]), [false; 3]);
}
