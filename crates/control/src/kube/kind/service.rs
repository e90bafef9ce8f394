//! The Services that declare a port to be something other than HTTP, and those of renamed Gateways.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{Item, Kind, Object, items, value_of};

#[derive(Debug, PartialEq)]
pub(crate) struct Service {
    pub(crate) tcp_ports: BTreeSet<u16>,
    /// The Gateway that it leads to, if that has another name.
    pub(crate) gateway: Option<String>,
}

impl Kind for Service {
    const NAME: &str = "services";
    const FALLBACK: Option<&str> = Some("a RequestAuthentication has every port inspected");

    fn keep(service: &Object, _revision: &str) -> Option<Self> {
        let tcp_ports = BTreeSet::from_iter(items(&service.spec["ports"]).filter_map(tcp_port));
        let gateway = value_of(
            &service.metadata.labels,
            "gateway.networking.k8s.io/gateway-name",
        );
        let gateway = gateway
            .filter(|&it| it != service.metadata.name)
            .map(str::to_owned);
        (!tcp_ports.is_empty() || gateway.is_some()).then_some(Self { tcp_ports, gateway })
    }
}

/// The port's number, if Istio's protocol selection has it carried as plain TCP.
fn tcp_port(port: &Value) -> Option<u16> {
    let number = u16::try_from(port["port"].as_u64()?).ok()?;
    let declared = port["appProtocol"].as_str().or(port["name"].as_str());
    let declared = declared.unwrap_or_default().to_ascii_lowercase();
    let is_tcp = match declared.split('-').next()? {
        _ if port["protocol"].as_str().is_some_and(|it| it != "TCP") => false,
        "tcp" | "tls" | "https" | "mongo" | "mysql" | "redis" | "kubernetes.io/wss" => true,
        "http" | "http2" | "http_proxy" | "grpc" | "udp" => false,
        "kubernetes.io/h2c" | "kubernetes.io/ws" => false,
        // SMTP, DNS, MySQL and MongoDB.
        _ => matches!(number, 25 | 53 | 3306 | 27017),
    };
    is_tcp.then_some(number)
}

impl Item for Service {
    fn bytes(&self) -> usize {
        self.tcp_ports.len() * size_of::<u16>() + self.gateway.as_ref().map_or(0, String::len)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_port_is_tcp_by_its_application_protocol_then_its_name_then_its_number() {
        for (port, is_tcp) in [
            (json!({"port": 1, "name": "tcp-db"}), true),
            (json!({"port": 1, "name": "Redis"}), true),
            (
                json!({"port": 1, "name": "http", "appProtocol": "tcp"}),
                true,
            ),
            (
                json!({"port": 1, "name": "tcp", "appProtocol": "http"}),
                false,
            ),
            (json!({"port": 1, "name": "tcp", "protocol": "UDP"}), false),
            (json!({"port": 1, "name": "tcpish"}), false),
            (json!({"port": 1}), false),
            (json!({"port": 3306}), true),
            (json!({"port": 3306, "name": "grpc-web-db"}), false),
        ] {
            assert_eq!(tcp_port(&port).is_some(), is_tcp, "{port}");
        }
    }
}
