//! The Kubernetes watch, which brings HTTP and JWT rules to a node.

use std::net::Ipv6Addr;

use anyhow::{Context, Result};
use culvert_control::kube::KubeSource;

use super::Env;

const ACCOUNT_DIR: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// `None` unless `CULVERT_L7_POLICY` is true.
pub(super) fn source(env: &Env) -> Result<Option<KubeSource>> {
    if env.flag("CULVERT_L7_POLICY")? != Some(true) {
        return Ok(None);
    }
    let node = env.parse("NODE_NAME", "a node's name", |name| {
        is_dns_name(name).then(|| name.to_owned())
    })?;
    let mut source = api_server(env, "CULVERT_L7_POLICY=true")?;
    source.node =
        node.context("CULVERT_L7_POLICY=true needs NODE_NAME; set it from spec.nodeName")?;
    let name = |variable| {
        let parse = |name: &str| is_dns_name(name).then(|| name.to_owned());
        env.parse(variable, "a Kubernetes name", parse)
    };
    let (revision, namespace) = istiod_service(env.text("XDS_ADDRESS")?.unwrap_or_default());
    let revision = (name("CULVERT_ISTIO_REVISION")?.or(name("REVISION")?)).or(revision);
    source.revision = revision.unwrap_or(source.revision);
    let namespace = name("CULVERT_ISTIO_NAMESPACE")?.or(namespace);
    source.istio_namespace = namespace.unwrap_or(source.istio_namespace);
    source.shared_mesh_config = name("SHARED_MESH_CONFIG")?;
    source.pod_uid = env.text("POD_UID")?.map(str::to_owned);
    Ok(Some(source))
}

/// The API server of the cluster that this pod is in, which `user` needs.
pub(crate) fn api_server(env: &Env, user: &str) -> Result<KubeSource> {
    let port = env.number("KUBERNETES_SERVICE_PORT", 1..=u16::MAX)?;
    let port = port.unwrap_or(443);
    let address =
        env.parse(
            "KUBERNETES_SERVICE_HOST",
            "an IP or a host name",
            |host| match host.parse::<Ipv6Addr>() {
                Ok(ip) => format!("[{ip}]:{port}").parse().ok(),
                Err(_) if is_dns_name(host) => format!("{host}:{port}").parse().ok(),
                Err(_) => None,
            },
        )?;
    let address = address.with_context(|| {
        format!("{user} needs KUBERNETES_SERVICE_HOST, which the kubelet sets in every pod")
    })?;
    let account_dir = env.text("CULVERT_KUBE_ACCOUNT_DIR")?;
    Ok(KubeSource::new(
        address,
        account_dir.unwrap_or(ACCOUNT_DIR),
        String::new(),
    ))
}

/// The revision and the namespace in an address like `istiod-REVISION.NAMESPACE.svc:15012`.
fn istiod_service(address: &str) -> (Option<String>, Option<String>) {
    let host = address.rsplit("://").next().unwrap_or_default();
    let host = host.split(':').next().filter(|host| is_dns_name(host));
    let mut labels = host.unwrap_or_default().split('.');
    let revision = labels.next().and_then(|it| it.strip_prefix("istiod-"));
    let namespace = labels.next().filter(|_| labels.next() == Some("svc"));
    (revision.map(str::to_owned), namespace.map(str::to_owned))
}

fn is_dns_name(text: &str) -> bool {
    text.bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(extra: &str) -> Result<Option<KubeSource>> {
        let all =
            format!("CULVERT_L7_POLICY=true KUBERNETES_SERVICE_HOST=192.0.2.1 NODE_NAME=n {extra}");
        source(&Env::new(
            all.split(' ').filter_map(|pair| pair.split_once('=')),
        ))
    }

    #[test]
    fn the_watch_is_opt_in() {
        assert_eq!(read("CULVERT_L7_POLICY=").unwrap(), None);
        assert_eq!(read("CULVERT_L7_POLICY=false").unwrap(), None);
    }

    #[test]
    fn the_address_comes_from_the_kubelets_variables() {
        let address = |extra| read(extra).unwrap().unwrap().address;
        assert_eq!(address(""), "192.0.2.1:443");
        assert_eq!(
            address("KUBERNETES_SERVICE_HOST=2001:db8::1 KUBERNETES_SERVICE_PORT=6443"),
            "[2001:db8::1]:6443"
        );
    }

    #[test]
    fn the_revision_follows_istiods_name_unless_it_is_given() {
        let canary = "XDS_ADDRESS=https://istiod-1-32.istio-system.svc:15012";
        for (extra, revision) in [
            ("XDS_ADDRESS=istiod.istio-system.svc:15012", "default"),
            (canary, "1-32"),
            (&format!("{canary} REVISION=a"), "a"),
            ("REVISION=a CULVERT_ISTIO_REVISION=b", "b"),
        ] {
            assert_eq!(read(extra).unwrap().unwrap().revision, revision);
        }
    }

    #[test]
    fn the_namespace_follows_istiods_name_unless_it_is_given() {
        for (extra, namespace) in [
            ("XDS_ADDRESS=istiod.mesh.svc:15012", "mesh"),
            ("XDS_ADDRESS=istiod.example.com:15012", "istio-system"),
            (
                "XDS_ADDRESS=istiod.mesh.svc:1 CULVERT_ISTIO_NAMESPACE=a",
                "a",
            ),
        ] {
            assert_eq!(read(extra).unwrap().unwrap().istio_namespace, namespace);
        }
    }

    #[test]
    fn a_mistake_names_its_variable() {
        for mistake in [
            "CULVERT_L7_POLICY=on",
            "NODE_NAME=",
            "NODE_NAME=a,b",
            "CULVERT_ISTIO_NAMESPACE=a/b",
            "KUBERNETES_SERVICE_HOST=",
            "KUBERNETES_SERVICE_HOST=https://api",
            "KUBERNETES_SERVICE_PORT=0",
        ] {
            let (name, _) = mistake.split_once('=').unwrap();
            let message = read(mistake).unwrap_err().to_string();
            assert!(message.contains(name), "{message}");
        }
    }
}
