//! The shape of the configuration file. A bad value is refused as it is read, which gives its line.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;

use culvert_policy::PathNormalization;
use culvert_yaml::{Diagnostics, File};
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer, StrDeserializer};
use serde::{Deserialize, Deserializer, de};
use serde_saphyr::Spanned;

use super::scalar::{
    Admin, Deadline, Dial, Hbone, HostPort, Identity, Listen, Name, NameServer, Number, Period,
    Remote, Switch, Version, Workers,
};
use super::strictness::{Network, Principal};
use super::upgrade::Upgrade;
use super::{Endpoints, RecordLayer};

pub(super) fn parse(file: &File) -> Result<Document, Diagnostics> {
    /// Read first, because another version's keys would give a misleading error.
    #[derive(Deserialize)]
    struct Header {
        version: Option<Version>,
    }
    if file
        .parse_yaml::<Option<Header>>()?
        .and_then(|header| header.version)
        .is_none()
    {
        return Err(file.error("no version; start the proxy's configuration with `version: 1`"));
    }
    file.parse_yaml()
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Document {
    #[serde(rename = "version")]
    _version: Option<Version>,
    #[serde(deserialize_with = "path")]
    pub(super) cert_dir: Option<PathBuf>,
    #[serde(deserialize_with = "path")]
    pub(super) policies: Option<PathBuf>,
    pub(super) workload: Workload,
    pub(super) forwards: Vec<Spanned<Forward>>,
    pub(super) inbound: Option<Spanned<Inbound>>,
    pub(super) egress: Egress,
    pub(super) gateway: Option<Spanned<Gateway>>,
    admin: Option<Admin>,
    metrics: Option<Switch>,
    readiness: Option<Switch>,
    pub(super) workers: Option<Workers>,
    pub(super) access_log: Option<bool>,
    pub(super) http_access_log: Option<bool>,
    pub(super) http_metrics: Option<bool>,
    pub(super) drain_deadline: Option<Deadline>,
    pub(super) record_layer: RecordLayer,
    pub(super) policy: Policy,
    pub(super) extension_providers: Vec<Spanned<serde_json::Value>>,
}

impl Document {
    pub(super) fn has_traffic(&self) -> bool {
        !self.forwards.is_empty() || self.inbound.is_some()
    }

    pub(super) fn endpoints(&self, defaults: Endpoints) -> Endpoints {
        Endpoints {
            admin: self.admin.map_or(defaults.admin, |admin| admin.0),
            metrics: self.metrics.map_or(defaults.metrics, |metrics| metrics.0),
            readiness: self
                .readiness
                .map_or(defaults.readiness, |readiness| readiness.0),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Workload {
    pub(super) name: Option<Name>,
    pub(super) namespace: Option<Name>,
    pub(super) labels: Option<BTreeMap<String, String>>,
    pub(super) tcp_ports: Vec<Number>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Forward {
    pub(super) listen: Listen,
    pub(super) to: Hosts,
    pub(super) identity: Identity,
    pub(super) hbone: Option<Hbone>,
}

pub(super) struct Hosts(pub(super) Vec<HostPort>);

/// One host needs no list around it.
impl<'de> Deserialize<'de> for Hosts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;

        impl<'de> de::Visitor<'de> for Either {
            type Value = Vec<HostPort>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("HOST:PORT, or a list of them")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
                HostPort::deserialize(StrDeserializer::new(text)).map(|host| vec![host])
            }

            fn visit_seq<A: de::SeqAccess<'de>>(self, list: A) -> Result<Self::Value, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(list))
            }
        }

        deserializer.deserialize_any(Either).map(Self)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Inbound {
    pub(super) listen: Option<Listen>,
    #[serde(default)]
    pub(super) ports: Vec<Spanned<Port>>,
}

#[derive(Deserialize)]
#[serde(remote = "Self", deny_unknown_fields)]
pub(super) struct Port {
    pub(super) port: Number,
    pub(super) to: Option<Dial>,
    pub(super) plaintext: Option<Listen>,
}

/// `80` is short for `{port: 80}`.
impl<'de> Deserialize<'de> for Port {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;

        impl<'de> de::Visitor<'de> for Either {
            type Value = Port;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a port number, or a mapping like {port: 80, to: 127.0.0.1:8080}")
            }

            fn visit_u64<E: de::Error>(self, number: u64) -> Result<Port, E> {
                self.visit_str(&number.to_string())
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Port, E> {
                let port = Number::deserialize(StrDeserializer::new(text))?;
                Ok(Port {
                    port,
                    to: None,
                    plaintext: None,
                })
            }

            fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Port, A::Error> {
                Port::deserialize(MapAccessDeserializer::new(map))
            }
        }

        deserializer.deserialize_any(Either)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Policy {
    pub(super) root_namespace: Option<Name>,
    pub(super) trust_domain_aliases: Vec<Name>,
    pub(super) path_normalization: PathNormalization,
    pub(super) trusted_proxies: Option<Vec<Network>>,
    pub(super) trusted_proxy_principals: Option<Vec<Principal>>,
    pub(super) upgrades: Option<Vec<Upgrade>>,
    pub(super) jwks_refresh: Option<Period>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Egress {
    pub(super) registry_only: Option<bool>,
    pub(super) nameservers: Vec<NameServer>,
    pub(super) gateways: Vec<Spanned<KnownGateway>>,
}

/// A gateway that a sidecar may use.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct KnownGateway {
    pub(super) name: Name,
    pub(super) address: Remote,
    pub(super) port: Option<Number>,
    pub(super) identity: Option<Identity>,
    #[serde(default)]
    pub(super) plaintext: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Gateway {
    pub(super) name: Name,
    pub(super) listen: Option<Listen>,
    #[serde(default)]
    pub(super) plaintext: Vec<Spanned<PlaintextPort>>,
    #[serde(default)]
    pub(super) own_addresses: Vec<IpAddr>,
    #[serde(default)]
    pub(super) allowed_addresses: Vec<Dial>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct PlaintextPort {
    pub(super) port: Number,
    pub(super) listen: Option<Listen>,
}

/// An empty `policies:`, as a template with a missing value leaves it, must not mean "no policy".
fn path<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<PathBuf>, D::Error> {
    match Option::<String>::deserialize(deserializer)? {
        Some(path) if !path.is_empty() => Ok(Some(path.into())),
        _ => Err(de::Error::custom(
            "the path is empty; give one, or remove the key",
        )),
    }
}
