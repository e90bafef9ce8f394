//! Remote keys, the token cache, and what a token passes on.

use std::sync::Arc;
use std::time::Duration;

use culvert_policy::{
    Engine, KeySet, KeySetError, KeySource, KeyStore, Reason, Scratch, TokenError,
};
use serde_json::{Value as Json, json};

use crate::support::{NOW, at, engine, get, jwks, plaintext, resource, token, value};

const URI: &str = "https://login.test/keys";

fn with_rules(rules: Json) -> Engine {
    engine(resource(
        "RequestAuthentication",
        "r",
        json!({"jwtRules": rules}),
    ))
}

fn with_secret(engine: &Engine, secret: &str) -> Engine {
    let keys = Arc::new(KeySet::parse(jwks(secret).as_bytes()).unwrap());
    engine.with_keys(&KeyStore::from([(KeySource::Uri(URI.into()), keys)]))
}

fn check(engine: &Engine, token: &str, now: u64, scratch: &mut Scratch) -> Result<(), TokenError> {
    let mut request = get("/", &[("authorization", &format!("Bearer {token}"))]);
    match engine
        .check_http(&plaintext(80), &mut request, at(now), scratch)
        .reason
    {
        Reason::Open => Ok(()),
        Reason::Token(error) | Reason::StaleKeys(error, _) => Err(error),
        other => panic!("{other:?}"),
    }
}

#[test]
fn each_remote_key_set_is_wanted_once() {
    let engine = with_rules(json!([
        {"issuer": "a", "jwksUri": URI, "timeout": "1.5s"},
        {"issuer": "b", "jwks_uri": URI, "timeout": "1m30s"},
        {"issuer": "https://sso.test"},
        {"issuer": "c", "jwks": jwks("key")},
    ]));
    let remote = |source, seconds| (source, Duration::from_secs(seconds));
    let wanted = engine.remote_keys().into_iter();
    let discovery = KeySource::Discovery {
        issuer: "https://sso.test".into(),
    };
    assert_eq!(
        Vec::from_iter(wanted.map(|it| (it.source, it.timeout))),
        [remote(KeySource::Uri(URI.into()), 90), remote(discovery, 5)]
    );
}

#[test]
fn a_cached_token_is_good_only_under_the_keys_that_verified_it() {
    let keyless = with_rules(json!([{"issuer": "i", "jwksUri": URI}]));
    let (token, scratch) = (token("old", &json!({"iss": "i"})), &mut Scratch::new());
    assert_eq!(
        check(&keyless, &token, NOW, scratch),
        Err(TokenError::NoKeys)
    );
    assert_eq!(
        check(&with_secret(&keyless, "old"), &token, NOW, scratch),
        Ok(())
    );
    assert_eq!(
        check(&with_secret(&keyless, "new"), &token, NOW, scratch),
        Err(TokenError::Signature)
    );
    assert_eq!(
        check(&keyless, &token, NOW, scratch),
        Err(TokenError::NoKeys)
    );
}

#[test]
fn a_cached_token_is_still_held_to_the_clock_and_the_audience() {
    let engine = |audience| {
        with_rules(json!([{"issuer": "i", "jwks": jwks("key"), "audiences": [audience]}]))
    };
    let token = token(
        "key",
        &json!({"iss": "i", "aud": "a", "nbf": NOW, "exp": NOW + 100}),
    );
    let scratch = &mut Scratch::new();
    let outcomes = [NOW - 60, NOW + 160, NOW + 161, NOW - 61]
        .map(|now| check(&engine("a"), &token, now, scratch));
    assert_eq!(
        outcomes,
        [
            Ok(()),
            Ok(()),
            Err(TokenError::Expired),
            Err(TokenError::NotYetValid)
        ]
    );
    assert_eq!(
        check(&engine("b"), &token, NOW, scratch),
        Err(TokenError::Audience)
    );
}

#[test]
fn a_rule_without_an_issuer_accepts_any_that_its_keys_signed() {
    let engine = with_secret(
        &with_rules(json!([{"jwksUri": URI}, {"issuer": "i", "jwks": jwks("other")}])),
        "key",
    );
    let outcome = |secret| {
        check(
            &engine,
            &token(secret, &json!({"iss": "anyone"})),
            NOW,
            &mut Scratch::new(),
        )
    };
    assert_eq!(
        [outcome("key"), outcome("other")],
        [Ok(()), Err(TokenError::Signature)]
    );
}

#[test]
fn claims_become_headers_and_the_token_is_removed() {
    let names = [
        "text", "whole", "real", "flag", "list", "deep.er", "empty", "lines", "absent",
    ];
    let header = |claim: &str| format!("x-{}", claim.replace('.', "-"));
    let outputs = names.map(|claim| json!({"header": header(claim), "claim": claim}));
    let engine =
        with_rules(json!([{"issuer": "i", "jwks": jwks("key"), "outputClaimToHeaders": outputs}]));
    let claims = json!({
        "iss": "i", "text": "Zoë", "whole": 3, "real": 2.5, "flag": true, "list": ["a"],
        "deep": {"er": "x"}, "empty": "", "lines": "a\r\nx-admin: 1",
    });
    let target = format!("/p?a=%20&access_token={}&b", token("key", &claims));
    let mut request = get(&target, &[("x-absent", "forged"), ("x-text", "forged")]);
    assert!(
        engine
            .check_http(&plaintext(80), &mut request, at(NOW), &mut Scratch::new())
            .is_allowed()
    );

    assert_eq!(request.target(), b"/p?a=%20&b");
    let written = names.map(|claim| value(&request, &header(claim)));
    assert_eq!(
        written,
        [
            "Zoë", "3", "2.500000", "true", "WyJhIl0=", "x", "-", "-", "-"
        ]
    );
    assert!(engine.writes_header(b"X-Absent"));
}

#[test]
fn a_key_set_needs_one_usable_key() {
    let parse = |keys: Json| KeySet::parse(json!({"keys": keys}).to_string().as_bytes());
    let (secret, short) = (
        json!({"kty": "oct", "k": "c2VjcmV0"}),
        json!({"kty": "RSA", "e": "AQAB", "n": "_".repeat(171)}),
    );
    let usable = parse(json!([7, {"kty": "future"}, short, secret])).unwrap();
    assert!(!format!("{usable:?}").contains("c2VjcmV0"));
    assert_eq!(
        parse(json!([short])),
        Err(KeySetError::NoUsableKey(
            "an RSA key must have 2048 to 8192 bits"
        ))
    );
    assert!(matches!(parse(json!([])), Err(KeySetError::NoUsableKey(_))));
    assert!(matches!(
        parse(json!([{"kty": "EC", "crv": "P-256", "x": "AQ", "y": "AQ"}])),
        Err(KeySetError::NoUsableKey(_))
    ));
    assert_eq!(parse(vec![secret; 257].into()), Err(KeySetError::TooLarge));
    assert_eq!(KeySet::parse(b"[]"), Err(KeySetError::NoKeyList));
}
