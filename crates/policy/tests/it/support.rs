//! Short ways to write policies, requests and tokens.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use aws_lc_rs::hmac;
use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use culvert_policy::{Connection, Engine, Options, Resources, Workload};
use culvert_proto::head::Head;
use culvert_yaml::{Diagnostics, File};
use serde_json::{Value as Json, json};

pub(crate) const NOW: u64 = 1_800_000_000;

pub(crate) fn at(seconds: u64) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(seconds)
}

/// A document in namespace `foo`. `spec` is YAML in flow style.
pub(crate) fn resource(kind: &str, name: &str, spec: impl std::fmt::Display) -> String {
    format!(
        "---\napiVersion: security.istio.io/v1\nkind: {kind}\nmetadata: {{name: {name}, namespace: foo}}\nspec: {spec}\n"
    )
}

pub(crate) fn policy(name: &str, spec: impl std::fmt::Display) -> String {
    resource("AuthorizationPolicy", name, spec)
}

pub(crate) fn dry_run(document: String) -> String {
    document.replacen(
        "metadata: {",
        "metadata: {annotations: {istio.io/dry-run: 'true'}, ",
        1,
    )
}

pub(crate) fn parse(bytes: impl Into<Vec<u8>>) -> Result<Resources, Diagnostics> {
    Resources::parse(&[File::new("p.yaml", bytes)], &Options::default())
}

pub(crate) fn workload() -> Workload {
    Workload {
        namespace: "foo".into(),
        ..Workload::default()
    }
}

pub(crate) fn engine(bytes: impl Into<Vec<u8>>) -> Engine {
    let resources = parse(bytes).unwrap_or_else(|errors| panic!("{errors}"));
    Engine::compile(&resources, &[], &workload())
}

pub(crate) fn engine_under(options: &Options, text: &str) -> Engine {
    let resources = Resources::parse(&[File::new("p.yaml", text)], options).unwrap();
    Engine::compile(&resources, &[], &workload())
}

pub(crate) fn plaintext(port: u16) -> Connection {
    Connection::new([10, 0, 0, 1].into(), ([10, 0, 0, 2], port).into())
}

pub(crate) fn from(namespace: &str, port: u16) -> Connection {
    plaintext(port).with_principal(&format!("spiffe://cluster.local/ns/{namespace}/sa/app"))
}

pub(crate) fn get(target: &str, headers: &[(&str, &str)]) -> Head {
    let start = http::Request::get(target).header("host", "app");
    let request = headers.iter().fold(start, |request, (name, value)| {
        request.header(*name, value.as_bytes())
    });
    request.body(()).unwrap().into()
}

/// The first value of a header, or `-`.
pub(crate) fn value<'h>(request: &'h Head, name: &str) -> &'h str {
    str::from_utf8(request.get(name).unwrap_or(b"-")).unwrap()
}

/// A key set with one HMAC key.
pub(crate) fn jwks(secret: &str) -> String {
    json!({"keys": [{"kty": "oct", "k": URL_SAFE_NO_PAD.encode(secret)}]}).to_string()
}

pub(crate) fn token(secret: &str, claims: &Json) -> String {
    let signed = [&json!({"alg": "HS256"}), claims]
        .map(|part| URL_SAFE_NO_PAD.encode(part.to_string()))
        .join(".");
    let tag = hmac::sign(
        &hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()),
        signed.as_bytes(),
    );
    format!("{signed}.{}", URL_SAFE_NO_PAD.encode(tag))
}
