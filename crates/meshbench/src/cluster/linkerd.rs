//! What the server's Linkerd proxy says about its callers.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::pods::HTTP_PORT;

pub(super) const ADMIN_PORT: u16 = 4191;

#[derive(Serialize, Deserialize)]
pub(super) struct Callers {
    version: String,
    /// Of the connections to the echo server. It is empty for one with no certificate.
    identities: BTreeSet<String>,
}

impl Callers {
    pub(super) fn from_metrics(metrics: &str) -> Self {
        let series = |name| metrics.lines().filter(move |line| line.starts_with(name));
        let inbound = series("tcp_open_total{").filter(|line| {
            label(line, "direction") == "inbound"
                && label(line, "peer") == "src"
                && label(line, "target_port").parse() == Ok(HTTP_PORT)
        });
        Self {
            version: (series("proxy_build_info{").map(|line| label(line, "version"))).collect(),
            identities: (inbound.map(|line| label(line, "client_id").to_owned())).collect(),
        }
    }

    /// Fails unless every caller had the certificate of the client in `namespace`. Says what was seen.
    pub(super) fn check(&self, namespace: &str) -> Result<String> {
        let client = format!("client.{namespace}.serviceaccount.identity.");
        let all = Vec::from_iter(self.identities.iter().map(String::as_str));
        ensure!(
            matches!(all[..], [only] if only.starts_with(&client)),
            "Linkerd's mutual TLS was not on: the server's proxy knew its callers as {all:?}"
        );
        Ok(format!(
            "the server's proxy, {}, knew the client by its certificate",
            self.version
        ))
    }
}

/// Empty where the series lacks it. None of the values that are read can hold a comma or a quote.
fn label<'a>(series: &'a str, name: &str) -> &'a str {
    let mut labels = series.split(['{', ',', '}']);
    let value = labels.find_map(|it| it.strip_prefix(name)?.strip_prefix('='));
    value.unwrap_or_default().trim_matches('"')
}

#[cfg(test)]
mod tests {
    use super::*;

    const MUTUAL: &str =
        r#"tls="true",client_id="client.a.serviceaccount.identity.linkerd.cluster.local""#;
    const PLAIN: &str = r#"tls="no_identity",no_tls_reason="no_tls_from_remote""#;

    fn check(connections: &[(u16, &str)]) -> Result<String> {
        let mut metrics =
            "proxy_build_info{profile=\"release\",version=\"2.359.0\"} 1\n".to_owned();
        for (port, tls) in connections {
            metrics += &format!(
                "tcp_open_total{{direction=\"inbound\",peer=\"src\",target_port=\"{port}\",{tls}}} 1\n"
            );
        }
        Callers::from_metrics(&metrics).check("a")
    }

    #[test]
    fn only_the_clients_certificate_proves_mutual_tls() {
        let with_probes = check(&[(HTTP_PORT, MUTUAL), (ADMIN_PORT, PLAIN)]);
        assert!(with_probes.unwrap().contains("2.359.0"));
        let another = MUTUAL.replace("client.a.", "client.b.");
        for callers in [
            &[][..],
            &[(HTTP_PORT, PLAIN)],
            &[(HTTP_PORT, r#"tls="true",client_id="""#)],
            &[(HTTP_PORT, MUTUAL), (HTTP_PORT, PLAIN)],
            &[(HTTP_PORT, &another)],
        ] {
            assert!(check(callers).is_err(), "{callers:?}");
        }
    }
}
