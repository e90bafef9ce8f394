//! ztunnel's variables for reaching istiod.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use culvert_control::issuer::CaSource;
use culvert_control::istiod::{Address, Endpoint, Roots, Token};
use culvert_control::xds::XdsSource;
use http::{HeaderMap, HeaderName, HeaderValue};
use rustls::pki_types::ServerName;
use serde_json::Value;

use super::Env;
use super::tuning::MAX_SECONDS;

const ISTIOD: &str = "istiod.istio-system.svc:15012";
/// Where Istio's chart mounts them.
const ROOT_FILE: &str = "/var/run/secrets/istio/root-cert.pem";
const TOKEN_FILE: &str = "/var/run/secrets/tokens/istio-token";
const DEFAULT_LIFETIME: Duration = Duration::from_secs(24 * 60 * 60);

/// In a pod, or given a ProxyConfig's `discoveryAddress`, the addresses need not be set.
pub(super) fn set_defaults(env: &mut Env, discovery_address: Option<&str>) -> Result<()> {
    let in_pod = env.text("KUBERNETES_SERVICE_HOST")?.map(|_| ISTIOD);
    let Some(address) = discovery_address.or(in_pod) else {
        return Ok(());
    };
    if env
        .raw("LOCAL_XDS_PATH")?
        .or(env.raw("LOCAL_XDS")?)
        .is_none()
    {
        env.set_default("XDS_ADDRESS", address);
    }
    env.set_default("CA_ADDRESS", address);
    Ok(())
}

/// `None` unless `XDS_ADDRESS` is set.
pub(super) fn xds(env: &Env) -> Result<Option<XdsSource>> {
    let Some(endpoint) = endpoint(env, "XDS")? else {
        return Ok(None);
    };
    let ip: IpAddr = env
        .parse("INSTANCE_IP", "the pod's IP address", |ip| ip.parse().ok())?
        .unwrap_or(Ipv4Addr::LOCALHOST.into());
    let pod = env.text("POD_NAME")?.unwrap_or_default();
    let namespace = env.text("POD_NAMESPACE")?.unwrap_or_default();
    let mut metadata = BTreeMap::<String, Value>::from([
        ("NAME".into(), pod.into()),
        ("NAMESPACE".into(), namespace.into()),
        ("INSTANCE_IPS".into(), ip.to_string().into()),
        (
            "NODE_NAME".into(),
            env.text("NODE_NAME")?.unwrap_or_default().into(),
        ),
    ]);
    for (key, text) in env.prefixed("ISTIO_META_")? {
        metadata.insert(key.to_owned(), text.into());
    }
    for (key, json) in env.prefixed("ISTIO_METAJSON_")? {
        let value = serde_json::from_str(json)
            .with_context(|| format!("ISTIO_METAJSON_{key} is not JSON"))?;
        metadata.insert(key.to_owned(), value);
    }
    Ok(Some(XdsSource {
        endpoint,
        // istiod chooses what to send by the first part.
        node_id: format!("ztunnel~{ip}~{pod}.{namespace}~{namespace}.svc.cluster.local"),
        metadata,
        root_namespace: env
            .text("CULVERT_ROOT_NAMESPACE")?
            .unwrap_or("istio-system")
            .to_owned(),
    }))
}

/// `None` unless `CA_ADDRESS` is set.
pub(super) fn ca(env: &Env, impersonate: bool) -> Result<Option<CaSource>> {
    let Some(endpoint) = endpoint(env, "CA")? else {
        return Ok(None);
    };
    let lifetime = env.duration("SECRET_TTL", 1..=MAX_SECONDS)?;
    Ok(Some(CaSource {
        endpoint,
        lifetime: lifetime.unwrap_or(DEFAULT_LIFETIME),
        impersonate,
    }))
}

/// `service` is `XDS` or `CA`, as in the names of its variables.
fn endpoint(env: &Env, service: &str) -> Result<Option<Endpoint>> {
    let wanted = "HOST:PORT, or http://HOST:PORT for a server without TLS";
    let Some(address) = env.parse(&format!("{service}_ADDRESS"), wanted, Address::parse)? else {
        return Ok(None);
    };
    let variable = format!("{service}_ROOT_CA");
    let roots = match env.text(&variable)?.unwrap_or(ROOT_FILE) {
        "SYSTEM" => Roots::System,
        text if text.contains("-----BEGIN") => Roots::Pem(text.to_owned()),
        path => Roots::File(path.into()),
    };
    if address.is_tls() {
        roots.check().map_err(|problem| {
            anyhow!("{problem}; set {variable} to the root of istiod's certificate: a file, PEM text or SYSTEM")
        })?;
    }
    Ok(Some(Endpoint {
        address,
        server_name: env.parse(&format!("ALT_{service}_HOSTNAME"), "a DNS name", |name| {
            ServerName::try_from(name.to_owned()).ok()
        })?,
        roots,
        token: token(env)?,
        headers: headers(env, service)?,
    }))
}

fn token(env: &Env) -> Result<Option<Token>> {
    let is_file = |path: &str| Path::new(path).is_file();
    Ok(match env.text("AUTH_TOKEN")? {
        None => is_file(TOKEN_FILE).then(|| Token::File(TOKEN_FILE.into())),
        Some(path) if is_file(path) => Some(Token::File(path.into())),
        Some(path) if path.starts_with(['/', '.']) => {
            bail!("AUTH_TOKEN={path:?} is not a file; give the token's file, or the token itself")
        }
        Some(text) => Some(Token::Text(text.to_owned())),
    })
}

fn headers(env: &Env, service: &str) -> Result<HeaderMap> {
    let value = |text: &str| HeaderValue::from_str(text).ok();
    let mut cluster = HeaderValue::from_static("Kubernetes");
    for name in ["CLUSTER_ID", "ISTIO_META_CLUSTER_ID"] {
        cluster = env.parse(name, "one line", value)?.unwrap_or(cluster);
    }
    let mut headers = HeaderMap::from_iter([(HeaderName::from_static("clusterid"), cluster)]);
    let prefix = format!("{service}_HEADER_");
    for (name, text) in env.prefixed(&prefix)? {
        let (Ok(name), Some(mut value)) = (name.parse::<HeaderName>(), value(text)) else {
            bail!("{prefix}{name} is not a valid HTTP header");
        };
        value.set_sensitive(true);
        headers.insert(name, value);
    }
    Ok(headers)
}

#[cfg(test)]
mod tests {
    use culvert_testkit::certs::TestCa;
    use serde_json::json;

    use super::*;

    #[test]
    fn reads_what_the_chart_sets() {
        let (root, token) = (TestCa::new(), tempfile::NamedTempFile::new().unwrap());
        let env = Env::new([
            ("XDS_ADDRESS", "istiod.istio-system.svc:15012"),
            ("XDS_ROOT_CA", root.root_pem()),
            ("XDS_HEADER_TENANT", "blue"),
            ("CA_ADDRESS", "http://localhost:15010"),
            ("AUTH_TOKEN", token.path().to_str().unwrap()),
            ("SECRET_TTL", "1h"),
            ("INSTANCE_IP", "10.0.0.7"),
            ("POD_NAME", "ztunnel-x"),
            ("POD_NAMESPACE", "istio-system"),
            ("NODE_NAME", "n1"),
            ("ISTIO_META_CLUSTER_ID", "east"),
            ("ISTIO_METAJSON_LABELS", r#"{"app":"ztunnel"}"#),
        ]);
        let xds = xds(&env).unwrap().unwrap();
        assert_eq!(
            xds.node_id,
            "ztunnel~10.0.0.7~ztunnel-x.istio-system~istio-system.svc.cluster.local"
        );
        assert_eq!(
            json!(xds.metadata),
            json!({
                "NAME": "ztunnel-x", "NAMESPACE": "istio-system", "INSTANCE_IPS": "10.0.0.7",
                "NODE_NAME": "n1", "CLUSTER_ID": "east", "LABELS": {"app": "ztunnel"},
            })
        );
        assert_eq!(xds.endpoint.token, Some(Token::File(token.path().into())));
        assert_eq!(xds.endpoint.headers["clusterid"], "east");
        assert_eq!(xds.endpoint.headers["tenant"], "blue");

        let ca = ca(&env, true).unwrap().unwrap();
        assert_eq!(ca.lifetime, Duration::from_secs(3600));
        assert!(ca.impersonate && !ca.endpoint.headers.contains_key("tenant"));
    }

    #[test]
    fn an_empty_address_turns_the_client_off() {
        let env = Env::new([("XDS_ADDRESS", "")]);
        assert!(xds(&env).unwrap().is_none() && ca(&env, false).unwrap().is_none());
    }

    #[test]
    fn a_mistake_names_its_variable() {
        let root = TestCa::new();
        for (name, value) in [
            ("XDS_ADDRESS", "unix:///run/xds"),
            ("XDS_ROOT_CA", "/no/such/root.pem"),
            ("XDS_ROOT_CA", "-----BEGIN CERTIFICATE-----"),
            ("AUTH_TOKEN", "/no/such/token"),
            ("ALT_XDS_HOSTNAME", "two words"),
            ("INSTANCE_IP", "pod"),
            ("ISTIO_METAJSON_LABELS", "app=web"),
            ("XDS_HEADER_A B", "c"),
        ] {
            let good = [
                ("XDS_ADDRESS", "istiod:1"),
                ("XDS_ROOT_CA", root.root_pem()),
            ];
            let env = Env::new(good.into_iter().chain([(name, value)]));
            let error = xds(&env).unwrap_err().to_string();
            assert!(error.contains(name), "{error}");
        }
    }
}
