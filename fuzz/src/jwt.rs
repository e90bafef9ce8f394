//! JWTs and key sets. Most tokens are well signed, so that their claims are what is tested.

use std::sync::LazyLock;
use std::time::{Duration, UNIX_EPOCH};

use aws_lc_rs::hmac;
use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use culvert_policy::{Engine, KeySet, Options, Resources, Scratch, Workload};
use culvert_proto::head::Head;
use culvert_yaml::File;
use serde_json::Value;

use crate::request_text::{connections, request};

const NOW: f64 = 2000.0;
const LEEWAY: f64 = 60.0;

/// The keys are `secret` and `other`.
const POLICIES: &str = r#"
apiVersion: security.istio.io/v1
kind: RequestAuthentication
metadata: {name: tokens, namespace: foo}
spec:
  jwtRules:
  - issuer: us
    audiences: [web]
    jwks: '{"keys": [{"kty": "oct", "kid": "k", "k": "c2VjcmV0"}]}'
    fromHeaders: [{name: authorization, prefix: "Bearer "}]
    fromParams: [token]
    fromCookies: [token]
    outputClaimToHeaders: [{header: x-sub, claim: sub}, {header: x-role, claim: realm.role}]
  - issuer: them
    jwks: '{"keys": [{"kty": "oct", "k": "b3RoZXI"}]}'
---
apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata: {name: allow, namespace: foo}
spec:
  rules:
  - from: [source: {requestPrincipals: ["us/*", "them/*"]}]
  - when: [{key: "request.auth.claims[scope]", values: [read]}]
  - when: [{key: "request.auth.claims[realm][role]", values: ["admin*"]}]
"#;

static ENGINE: LazyLock<Engine> = LazyLock::new(|| {
    let resources = Resources::parse(&[File::new("p.yaml", POLICIES)], &Options::default());
    let workload = Workload {
        namespace: "foo".into(),
        ..Workload::default()
    };
    Engine::compile(&resources.unwrap(), &[], &workload)
});

/// A token's header and claims on two lines, to be signed; or a key set; or a request.
pub fn check(input: &[u8]) {
    if let Ok(keys) = KeySet::parse(input) {
        assert_eq!(KeySet::parse(input), Ok(keys));
    }
    let mut scratch = Scratch::new();
    if let Some(request) = request(input) {
        assert!(judge(&request, &mut scratch).is_none(), "nobody signed it");
    }

    let Some(end) = input.iter().position(|&byte| byte == b'\n') else {
        return;
    };
    let (header, claims) = (&input[..end], &input[end + 1..]);
    let signed = [header, claims].map(|it| URL_SAFE_NO_PAD.encode(it));
    let signed = signed.join(".");
    let token = |secret: &[u8]| {
        let key = hmac::Key::new(hmac::HMAC_SHA256, secret);
        let signature = URL_SAFE_NO_PAD.encode(hmac::sign(&key, signed.as_bytes()));
        format!("{signed}.{signature}")
    };
    let mut present = |head: String| {
        let request = request(format!("{head}\nx-sub:forged").as_bytes()).unwrap();
        judge(&request, &mut scratch)
    };

    let good = token(b"secret");
    let passed = present(format!("GET /\nauthorization:Bearer {good}"));
    let by_cookie = present(format!("GET /\ncookie:a=b; token={good}"));
    assert_eq!(by_cookie.is_some(), passed.is_some());
    // The good token is in the cache by now.
    let forged = token(b"guess");
    assert!(present(format!("GET /?token={forged}")).is_none());
    assert!(present(format!("GET /?token={signed}.")).is_none());

    if let Some(passed) = passed {
        let [header, claims] = [header, claims].map(|it| serde_json::from_slice(it).unwrap());
        check_claims(&header, &claims);
        for subject in passed.get_all("x-sub") {
            assert_eq!(
                claims["sub"].as_str().unwrap().as_bytes().trim_ascii(),
                subject
            );
        }
    }
}

/// What a token that was let in must have said.
fn check_claims(header: &Value, claims: &Value) {
    assert!(header["alg"] == "HS256" && claims["iss"] == "us");
    let audiences = match &claims["aud"] {
        Value::Array(audiences) => &audiences[..],
        one => std::slice::from_ref(one),
    };
    assert!(audiences.iter().any(|it| it.to_string().contains("web")));
    let seconds = |name| claims.get(name).map(|it| it.as_f64().unwrap().floor());
    assert!(seconds("nbf").is_none_or(|start| start <= NOW + LEEWAY));
    // Envoy too takes an `exp` of zero for none.
    assert!(seconds("exp").is_none_or(|end| end == 0.0 || NOW <= end + LEEWAY));
}

/// The request as the application gets it. The cache and the index must make no difference.
fn judge(sent: &Head, scratch: &mut Scratch) -> Option<Head> {
    let [connection, ..] = connections();
    let now = UNIX_EPOCH + Duration::from_secs_f64(NOW);
    let (mut request, linear) = (sent.clone(), ENGINE.linear());
    let verdict = ENGINE.check_http(&connection, &mut request, now, scratch);
    let plain = linear.explain(&connection, Some(&mut sent.clone()), now);
    assert_eq!(verdict, plain.verdict);
    verdict.is_allowed().then_some(request)
}
