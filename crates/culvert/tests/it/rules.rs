//! Policies and tokens that several tests use.

use aws_lc_rs::hmac;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;

use crate::harness::{authorization, resource};

const SECRET: &[u8] = b"a secret that only these tests use";

pub(crate) const STRICT: &str = "apiVersion: security.istio.io/v1\nkind: PeerAuthentication\n\
    metadata: {name: strict, namespace: foo}\nspec: {mtls: {mode: STRICT}}\n";

/// Denies one path and what lies under it. As in Istio, that also denies opaque TCP.
pub(crate) fn deny_path(path: &str) -> String {
    authorization(
        "closed",
        &format!("{{action: DENY, rules: [{{to: [{{operation: {{paths: ['{path}*']}}}}]}}]}}"),
    )
}

pub(crate) fn audit_path(path: &str) -> String {
    let rule = format!("{{to: [{{operation: {{paths: ['{path}*']}}}}]}}");
    authorization("watched", &format!("{{action: AUDIT, rules: [{rule}]}}"))
}

/// Makes one policy a dry run, under the name `trial`.
pub(crate) fn dry_run(policy: &str) -> String {
    let (before, after) = policy.split_once("{name: ").unwrap();
    let (_, after) = after.split_once(',').unwrap();
    format!("{before}{{name: trial, annotations: {{istio.io/dry-run: 'true'}},{after}")
}

pub(crate) fn deny_principal(principal: &str) -> String {
    authorization(
        "banned",
        &format!(
            "{{action: DENY, rules: [{{from: [{{source: {{principals: [{principal}]}}}}]}}]}}"
        ),
    )
}

/// Checks tokens and copies their subject to `x-user`. Alone, it leaves opaque TCP open.
pub(crate) fn check_tokens() -> String {
    let keys = format!(
        r#"{{"keys":[{{"kty":"oct","alg":"HS256","k":"{}"}}]}}"#,
        BASE64.encode(SECRET)
    );
    let rule = format!(
        "{{issuer: test, jwks: '{keys}', outputClaimToHeaders: [{{header: x-user, claim: sub}}]}}"
    );
    resource(
        "RequestAuthentication",
        "tokens",
        &format!("{{jwtRules: [{rule}]}}"),
    )
}

/// An `authorization` value that [`check_tokens`] accepts.
pub(crate) fn bearer(subject: &str) -> String {
    sign(&format!(r#"{{"iss":"test","sub":"{subject}"}}"#))
}

pub(crate) fn expired_bearer() -> String {
    sign(r#"{"iss":"test","sub":"late","exp":1000}"#)
}

fn sign(claims: &str) -> String {
    let text = format!(
        "{}.{}",
        BASE64.encode(r#"{"alg":"HS256"}"#),
        BASE64.encode(claims)
    );
    let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, SECRET), text.as_bytes());
    format!("Bearer {text}.{}", BASE64.encode(signature))
}
