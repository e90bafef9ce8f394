//! The kinds of rule, each with a way to write its Nth value and a request that matches only that.

use std::fmt::Write;

use culvert_policy::Decision;
use culvert_yaml::File;

use crate::{ISSUER, Probe, Shape, address, heading, issuers};

/// A family of ALLOW rules.
pub struct Kind {
    /// Its name in benchmark ids.
    pub name: &'static str,
    /// Whether criterion measures it in every shape, and not only as N rules.
    pub is_headline: bool,
    /// A rule in YAML, from the numbers of the values that it has.
    rule: fn(&[u32]) -> String,
    probe: fn(u32) -> Probe,
}

/// Every kind. Those on identities and addresses are judged as connections, the rest as requests.
pub static KINDS: [Kind; 12] = [
    Kind {
        name: "principals",
        is_headline: true,
        rule: |all| format!("from: [source: {{principals: {}}}]", list(all, principal)),
        probe: |i| Probe::tcp("web", &format!("app-{i}"), 0),
    },
    Kind {
        name: "source-ips",
        is_headline: true,
        rule: |all| {
            format!(
                "from: [source: {{ipBlocks: {}}}]",
                list(all, |i| format!("{}/29", address(i)))
            )
        },
        probe: |i| Probe::tcp("web", "app", i),
    },
    Kind {
        name: "exact-paths",
        is_headline: true,
        rule: |all| paths(all, |i| format!("/api/item-{i}")),
        probe: |i| caller().http(&format!("/api/item-{i}")),
    },
    Kind {
        name: "prefix-paths",
        is_headline: true,
        rule: |all| paths(all, |i| format!("/api/item-{i}/*")),
        probe: |i| caller().http(&format!("/api/item-{i}/reviews")),
    },
    Kind {
        name: "template-paths",
        is_headline: true,
        rule: |all| paths(all, |i| format!("/api/{{*}}/item-{i}/{{**}}")),
        probe: |i| caller().http(&format!("/api/v1/item-{i}/reviews/7")),
    },
    Kind {
        name: "request-principals",
        is_headline: true,
        rule: |all| {
            format!(
                "from: [source: {{requestPrincipals: {}}}]",
                list(all, |i| format!("{ISSUER}/user-{i}"))
            )
        },
        probe: |i| caller().http("/").token(&format!("user-{i}")),
    },
    Kind {
        name: "mixed",
        is_headline: true,
        rule: |all| {
            let source = format!(
                "principals: {}, ipBlocks: [10.0.0.0/8]",
                list(all, principal)
            );
            let paths = list(all, |i| format!("/api/item-{i}/*"));
            let when = "{key: 'request.headers[x-env]', notValues: [test]}";
            format!(
                "from: [source: {{{source}}}], to: [operation: {{methods: [GET, PUT], paths: {paths}}}], when: [{when}]"
            )
        },
        probe: |i| {
            Probe::tcp("web", &format!("app-{i}"), 0)
                .http(&format!("/api/item-{i}/x"))
                .header("x-env", "live")
        },
    },
    Kind {
        name: "namespaces",
        is_headline: false,
        rule: |all| {
            format!(
                "from: [source: {{namespaces: {}}}]",
                list(all, |i| format!("team-{i}"))
            )
        },
        probe: |i| Probe::tcp(&format!("team-{i}"), "app", 0),
    },
    Kind {
        name: "headers",
        is_headline: false,
        rule: |all| {
            format!(
                "when: [{{key: 'request.headers[x-tenant]', values: {}}}]",
                list(all, |i| format!("t{i}"))
            )
        },
        probe: |i| caller().http("/").header("x-tenant", &format!("t{i}")),
    },
    Kind {
        name: "claims",
        is_headline: false,
        rule: |all| {
            format!(
                "when: [{{key: 'request.auth.claims[groups]', values: {}}}]",
                list(all, |i| format!("g{i}"))
            )
        },
        probe: |i| caller().http("/").token(&format!("g{i}")),
    },
    Kind {
        name: "one-principal-many-paths",
        is_headline: false,
        rule: |all| {
            format!(
                "from: [source: {{principals: [{}]}}], {}",
                principal(0),
                paths(all, |i| format!("/item-{i}"))
            )
        },
        probe: |i| Probe::tcp("web", "app-0", 0).http(&format!("/item-{i}")),
    },
    Kind {
        name: "principals-by-paths",
        is_headline: false,
        // Each principal has 256 paths, and each path a principal for every 256 rules.
        rule: |all| {
            let principals = list(all, |i| principal(i / 256));
            format!(
                "from: [source: {{principals: {principals}}}], {}",
                paths(all, |i| format!("/item-{}", i % 256))
            )
        },
        probe: |i| {
            Probe::tcp("web", &format!("app-{}", i / 256), 0).http(&format!("/item-{}", i % 256))
        },
    },
];

impl Kind {
    /// ALLOW policies with the values numbered below `count`.
    pub fn policies(&self, shape: Shape, count: u32) -> File {
        let needs_token = self
            .matching(0)
            .request
            .is_some_and(|request| request.contains("authorization"));
        let mut yaml = if needs_token {
            String::from_utf8(issuers(1).bytes).unwrap()
        } else {
            String::new()
        };
        let numbers: Vec<_> = (0..count).collect();
        let values_per_rule = if shape == Shape::Values {
            numbers.len()
        } else {
            1
        };
        for (i, values) in numbers.chunks(values_per_rule).enumerate() {
            if i == 0 || shape == Shape::Policies {
                yaml += &(heading("AuthorizationPolicy", i) + "  rules:\n");
            }
            writeln!(yaml, "  - {{{}}}", (self.rule)(values)).unwrap();
        }
        File::new("policies.yaml", yaml)
    }

    /// Matches the value with this number.
    pub fn matching(&self, number: u32) -> Probe {
        (self.probe)(number)
    }

    /// Looks like the others, but matches none of up to 100,000 values.
    pub fn missing(&self) -> Probe {
        Probe {
            expected: Decision::Deny,
            ..self.matching(999_936)
        }
    }
}

fn caller() -> Probe {
    Probe::tcp("web", "app", 0)
}

fn principal(number: u32) -> String {
    format!("cluster.local/ns/web/sa/app-{number}")
}

fn paths(numbers: &[u32], path: fn(u32) -> String) -> String {
    format!("to: [operation: {{paths: {}}}]", list(numbers, path))
}

fn list(numbers: &[u32], value: fn(u32) -> String) -> String {
    let values: Vec<_> = numbers
        .iter()
        .map(|&number| format!("'{}'", value(number)))
        .collect();
    format!("[{}]", values.join(", "))
}
