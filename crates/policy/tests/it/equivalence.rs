//! The index against the linear evaluator, on seeded random policies and requests.
//!
//! The values come from small, overlapping pools, so that rules collide and requests fall near edges.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use culvert_policy::{Admission, Connection, Decision, Engine, Reason, Scratch, Traffic};
use culvert_proto::head::Head;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use serde_json::{Value as Json, json};

use crate::support::{NOW, at, dry_run, engine, get, jwks, policy, resource, token};

const PRINCIPALS: &str = "* cluster.local/ns/a/sa/x cluster.local/ns/ab/sa/y cluster.local/ns/a* cluster.*/ns/b/sa/x */sa/x *y cluster.local/*";
const NAMESPACES: &str = "a ab b * a* *b *a a*b *a* a/sa ** b*x ns";
const ACCOUNTS: &str = "a/x ab/y b/x x foo/y ns/x";
const NETWORKS: &str =
    "10.0.0.0/8 10.1.2.3 10.1.2.200/25 10.1.0.0/16 0.0.0.0/0 ::/0 fd00::/8 fd00::1 11.0.0.1";
const SUBJECTS: &str = "* i/u i/v j/u i/* */u *u i* i/u* *j/v i";
const PATHS: &str = "* / /a /a/ /a/b /a* /a/* /a/b* *b */b *a/b /{*} /{**} /a/{*} /a/{**} /{*}/b /{**}/b /{*}/{*} /{*}/{**}/a/b /a/{*}/ /{**}/";
const WORDS: &str = "* a ab abc b a* ab* *b *bc *abc";
const PORTS: &str = "80 81 82";

const SOURCE: &[(&str, &str)] = &[
    ("Principals", PRINCIPALS),
    ("Namespaces", NAMESPACES),
    ("TrustDomains", "* cluster.local cluster* *.test"),
    ("IpBlocks", NETWORKS),
    ("RemoteIpBlocks", NETWORKS),
    ("RequestPrincipals", SUBJECTS),
];
const OPERATION: &[(&str, &str)] = &[
    ("Ports", PORTS),
    ("Paths", PATHS),
    ("Paths", PATHS),
    ("Methods", "GET PUT P* *"),
    ("Hosts", WORDS),
];
const WHEN: &[(&str, &str)] = &[
    ("source.serviceAccount", ACCOUNTS),
    ("destination.port", PORTS),
    ("destination.ip", NETWORKS),
    ("connection.sni", WORDS),
    ("request.headers[x-a]", WORDS),
    ("request.headers[x-b]", WORDS),
    ("request.headers[x-out]", WORDS),
    ("request.headers[host]", WORDS),
    ("request.headers[:path]", "/a /a?* *b"),
    ("request.auth.audiences", WORDS),
    ("request.auth.claims[scope]", WORDS),
    ("request.auth.claims[o]", WORDS),
    ("request.auth.claims[o][scope]", WORDS),
];

struct Dice(Xoshiro256PlusPlus);

impl Dice {
    fn chance(&mut self, percent: u32) -> bool {
        self.0.random_range(0..100) < percent
    }

    fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.0.random_range(0..items.len())].clone()
    }

    fn word(&mut self, pool: &'static str) -> &'static str {
        self.pick(&pool.split(' ').collect::<Vec<_>>())
    }

    fn some<T>(
        &mut self,
        count: RangeInclusive<usize>,
        mut make: impl FnMut(&mut Self) -> T,
    ) -> Vec<T> {
        (0..self.0.random_range(count))
            .map(|_| make(self))
            .collect()
    }

    fn values(&mut self, pool: &'static str) -> Json {
        let most = if self.chance(10) { 9 } else { 2 };
        self.some(1..=most, |dice| dice.word(pool)).into()
    }

    fn entries(&mut self, name: &str, fields: &[(&str, &'static str)], negations: u32) -> Json {
        let most = if self.chance(15) { 12 } else { 2 };
        let field = |dice: &mut Self| {
            let (field, pool) = dice.pick(fields);
            let name = if dice.chance(negations) {
                format!("not{field}")
            } else {
                field[..1].to_lowercase() + &field[1..]
            };
            (name, dice.values(pool))
        };
        self.some(
            1..=most,
            |dice| json!({name: Json::from_iter(dice.some(1..=3, field))}),
        )
        .into()
    }

    /// Without `is_http`, only the fields at the head of each list, which TCP has too.
    fn rule(&mut self, negations: u32, is_http: bool) -> Json {
        let (source, operation, when) = if is_http {
            (SOURCE, OPERATION, WHEN)
        } else {
            (&SOURCE[..4], &OPERATION[..1], &WHEN[..4])
        };
        let mut rule = json!({});
        if self.chance(85) {
            rule["from"] = self.entries("source", source, negations);
        }
        if self.chance(85) {
            rule["to"] = self.entries("operation", operation, negations);
        }
        let conditions = self.some(0..=3, |dice| {
            let (key, pool) = dice.pick(when);
            let name = if dice.chance(negations) {
                "notValues"
            } else {
                "values"
            };
            json!({"key": key, name: dice.values(pool)})
        });
        rule["when"] = conditions.into();
        rule
    }

    fn policies(&mut self) -> String {
        let (negations, http, most) = (
            self.pick(&[0, 25, 100]),
            self.pick(&[0, 30, 100]),
            self.pick(&[2, 10, 60]),
        );
        let mut yaml = String::new();
        for (i, action) in ["ALLOW", "ALLOW", "DENY", "AUDIT", "ALLOW", "DENY"]
            .into_iter()
            .enumerate()
        {
            let rules = self.some(1..=if i == 2 { 2 } else { most }, |dice| {
                let is_http = dice.chance(http);
                dice.rule(negations, is_http)
            });
            let document = policy(&format!("p{i}"), json!({"action": action, "rules": rules}));
            if self.chance(70) {
                yaml += &if i >= 4 { dry_run(document) } else { document };
            }
        }
        yaml
    }

    fn jwt_rules(&mut self) -> String {
        let rules = self.some(1..=8, |dice| {
            let header = |dice: &mut Self| json!({"name": dice.word("x-t x-u authorization"), "prefix": dice.pick(&["", "Bearer "])});
            let mut rule = json!({
                "issuer": dice.word("i j k"),
                "jwks": jwks(dice.word("key key other")),
                "audiences": dice.some(0..=1, |dice| dice.word("a ab")),
                "forwardOriginalToken": dice.chance(30),
                "outputClaimToHeaders": dice.some(0..=1, |_| json!({"header": "x-out", "claim": "scope"})),
            });
            if dice.chance(60) {
                rule["fromHeaders"] = dice.some(0..=2, header).into();
                rule["fromParams"] = dice.some(0..=1, |dice| dice.word("t access_token")).into();
                rule["fromCookies"] = dice.some(0..=1, |_| "t").into();
            }
            rule
        });
        resource("RequestAuthentication", "jwt", json!({"jwtRules": rules}))
    }

    fn connection(&mut self) -> Connection {
        let addresses = "10.1.2.3 10.1.2.129 10.2.0.1 11.0.0.1 fd00::1 fe80::1";
        let [source, destination] = [(); 2].map(|()| self.word(addresses).parse().unwrap());
        let mut connection = Connection::new(
            source,
            std::net::SocketAddr::new(destination, self.pick(&[80, 81, 82, 83])),
        );
        if self.chance(80) {
            let path = self.word("ns/a/sa/x ns/ab/sa/y ns/b/sa/x ns/foo/sa/x ns/ns/ns/a/z/sa/x/w ns/axb/sa/y sa/x/ns/b");
            connection = connection.with_principal(&format!("cluster.local/{path}"));
        }
        if self.chance(50) {
            connection = connection.with_sni(self.word("a AB abc c"));
        }
        connection
    }

    fn token(&mut self) -> String {
        let claim = |dice: &mut Self| {
            dice.pick(&[
                json!("a"),
                json!("c ab"),
                json!(["b", 1, "abc"]),
                json!(""),
                json!(7),
            ])
        };
        let nested = if self.chance(50) {
            json!({"scope": claim(self)})
        } else {
            claim(self)
        };
        let expires = if self.chance(10) { NOW - 61 } else { NOW };
        let claims = json!({
            "iss": self.word("i i j j k z"), "sub": self.word("u v uv"), "aud": self.word("a a ab"),
            "exp": expires, "scope": claim(self), "o": nested,
        });
        if self.chance(10) {
            "junk".into()
        } else {
            token(self.word("key key key key other"), &claims)
        }
    }

    fn request(&mut self, tokens: &[String]) -> Head {
        let mut target = self
            .some(1..=4, |dice| dice.word("/a /a /b /b /ab / /["))
            .concat();
        let mut headers = self.some(0..=3, |dice| {
            (
                dice.word("x-a x-b x-out"),
                dice.pick(&["a", "ab", "abc", "cb", ""]).to_owned(),
            )
        });
        if self.chance(30) {
            headers.push((
                "x-forwarded-for",
                self.word("10.1.2.3 11.0.0.1,fd00::1 junk").into(),
            ));
        }
        for token in self.some(0..=3, |dice| dice.pick(tokens)) {
            match self.word("authorization authorization x-t x-t x-u cookie t access_token") {
                "cookie" => headers.push(("cookie", format!("a=b; t={token}"))),
                name @ ("t" | "access_token") => {
                    target += &format!(
                        "{}{name}={token}",
                        if target.contains('?') { '&' } else { '?' }
                    )
                }
                name => headers.push((name, format!("{}{token}", self.pick(&["", "Bearer "])))),
            }
        }
        headers.push(("x-request-id", "1".into()));
        let mut request = get(
            &target,
            &headers
                .iter()
                .map(|(name, value)| (*name, &**value))
                .collect::<Vec<_>>(),
        );
        request
            .set_method(self.word("GET PUT POST").as_bytes())
            .unwrap();
        request
            .set(b"host", self.word("a AB abc c").as_bytes())
            .unwrap();
        request
    }
}

/// Checks one request in every way, and returns its decision.
fn compare(
    indexed: &Engine,
    connection: &Connection,
    request: &Head,
    scratch: &mut Scratch,
    seed: u64,
) -> Decision {
    let linear = indexed.linear();
    let context = format_args!("seed {seed}: {connection:?} {request:?}");
    let (mut ours, mut theirs) = (request.clone(), request.clone());
    let verdict = indexed.check_http(connection, &mut ours, at(NOW), scratch);
    let uncached = &mut Scratch::with_token_cache(0);
    assert_eq!(
        verdict,
        linear.check_http(connection, &mut theirs, at(NOW), uncached),
        "{context}"
    );
    assert_eq!(ours, theirs, "{context}");
    let tcp = indexed.check_tcp(connection, scratch);
    assert_eq!(tcp, linear.check_tcp(connection, scratch), "{context}");

    let admission = indexed.admit(connection, scratch);
    assert_eq!(admission, linear.admit(connection, scratch), "{context}");
    if let Admission::Decided(early) = admission {
        assert_eq!((early.reason, early), (verdict.reason, tcp), "{context}");
    }
    let open = indexed.recheck(connection, Traffic::Http, scratch);
    assert_eq!(
        open,
        linear.recheck(connection, Traffic::Http, scratch),
        "{context}"
    );
    if open.is_err() {
        assert_eq!(
            [verdict.decision(), tcp.decision()],
            [Decision::Deny; 2],
            "{context}"
        );
    }
    if indexed.check_unread(connection, true, scratch).is_allowed() {
        let is_refused_by_rule = matches!(verdict.reason, Reason::Denied(_) | Reason::NotAllowed);
        assert!(tcp.is_allowed() && !is_refused_by_rule, "{context}");
    }
    verdict.decision()
}

#[test]
fn the_index_and_the_linear_evaluator_agree() {
    let mut decisions = HashMap::<Decision, usize>::new();
    let scratch = &mut Scratch::with_token_cache(64 << 10);
    for seed in 0..120 {
        let mut dice = Dice(Xoshiro256PlusPlus::seed_from_u64(seed));
        let jwt_rules = if seed % 2 == 0 {
            dice.jwt_rules()
        } else {
            String::new()
        };
        let engine = engine(dice.policies() + &jwt_rules);
        let tokens = dice.some(12..=12, Dice::token);
        for _ in 0..100 {
            let decision = compare(
                &engine,
                &dice.connection(),
                &dice.request(&tokens),
                scratch,
                seed,
            );
            *decisions.entry(decision).or_default() += 1;
        }
    }
    for decision in [Decision::Allow, Decision::Deny, Decision::Unauthenticated] {
        assert!(
            decisions[&decision] > 1000,
            "too few cases of one kind: {decisions:?}"
        );
    }
}
