//! The shape of the configuration file. A bad value is refused as it is read, which gives its line.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;

use culvert_identity::SpiffeId;
use culvert_policy::input::File;
use culvert_policy::{Diagnostics, PathNormalization};
use serde::{Deserialize, Deserializer, de};
use serde_saphyr::Spanned;

use super::tuning::{MAX_SECONDS, MAX_WORKERS};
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
    admin: Option<Admin>,
    metrics: Option<Switch>,
    readiness: Option<Switch>,
    pub(super) workers: Option<Workers>,
    pub(super) access_log: Option<bool>,
    pub(super) drain_deadline: Option<Deadline>,
    pub(super) record_layer: RecordLayer,
    pub(super) policy: Policy,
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
#[serde(default, deny_unknown_fields)]
pub(super) struct Workload {
    pub(super) name: Option<Name>,
    pub(super) namespace: Option<Name>,
    pub(super) labels: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Forward {
    pub(super) listen: Listen,
    pub(super) to: Dial,
    pub(super) identity: Identity,
    pub(super) hbone: Option<Dial>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Inbound {
    pub(super) listen: Option<Listen>,
    #[serde(default)]
    pub(super) ports: Vec<Spanned<Port>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Port {
    pub(super) port: NonZeroU16,
    pub(super) to: Option<Dial>,
    pub(super) plaintext: Option<Listen>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Policy {
    pub(super) root_namespace: Option<Name>,
    pub(super) path_normalization: PathNormalization,
    pub(super) jwks_refresh: Option<Period>,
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

/// Declares a scalar that is read by a function from `&str` to `Result<_, String>`.
macro_rules! scalar {
    ($(#[$attribute:meta])* $name:ident($inner:ty) = $parse:expr) => {
        $(#[$attribute])*
        pub(super) struct $name(pub(super) $inner);

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let parse: fn(&str) -> Result<$inner, String> = $parse;
                parse(String::deserialize(deserializer)?.trim()).map(Self).map_err(de::Error::custom)
            }
        }
    };
}

scalar!(
    Version(()) = |text| match text {
        "1" => Ok(()),
        _ => Err(format!(
            "version {text:?} is unknown; this Culvert reads `version: 1`"
        )),
    }
);

scalar!(
    Name(String) = |text| {
        let allowed =
            |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-._".contains(&byte);
        match (1..=253).contains(&text.len()) && text.bytes().all(allowed) {
            true => Ok(text.to_owned()),
            false => Err(format!(
                "{text:?} is not a name; use lower-case letters, digits, `-` and `.`"
            )),
        }
    }
);

scalar!(
    Identity(SpiffeId) =
        |text| SpiffeId::from_uri_or_principal(text).map_err(|error| error.to_string())
);

scalar!(
    #[derive(Clone, Copy)]
    Listen(SocketAddr) = address
);

scalar!(
    #[derive(Clone, Copy)]
    Dial(SocketAddr) = |text| match address(text)? {
        address if address.port() != 0 && !address.ip().is_unspecified() => Ok(address),
        _ => Err(format!(
            "{text} cannot be dialled; give a particular IP and port"
        )),
    }
);

scalar!(#[derive(Clone, Copy)] Switch(Option<SocketAddr>) = address_or_off);

scalar!(#[derive(Clone, Copy)] Admin(Option<SocketAddr>) = |text| match address_or_off(text)? {
    Some(address) if !address.ip().is_loopback() => {
        Err("whoever reaches the admin endpoint can stop the proxy; put it on 127.0.0.1 or [::1]".to_owned())
    }
    address => Ok(address),
});

scalar!(
    #[derive(Clone, Copy)]
    Workers(usize) = |text| match text.parse() {
        Ok(count @ 0..=MAX_WORKERS) => Ok(count),
        _ => Err(format!(
            "give up to {MAX_WORKERS} workers, or 0 for one per core"
        )),
    }
);

scalar!(
    #[derive(Clone, Copy)]
    Deadline(Duration) = duration
);

scalar!(
    #[derive(Clone, Copy)]
    Period(Duration) = |text| match duration(text)? {
        period if period.as_secs() == 0 => Err("give one second or more".to_owned()),
        period => Ok(period),
    }
);

fn address(text: &str) -> Result<SocketAddr, String> {
    let parsed = match text.strip_prefix("localhost:") {
        Some(port) => port
            .parse()
            .ok()
            .map(|port| (Ipv4Addr::LOCALHOST, port).into()),
        None => text.parse().ok().map(culvert_mesh::canonical),
    };
    parsed.ok_or_else(|| {
        format!("{text:?} is not an address; write IP:PORT, like 127.0.0.1:8080 or \"[::1]:8080\"")
    })
}

fn address_or_off(text: &str) -> Result<Option<SocketAddr>, String> {
    // A YAML 1.1 tool rewrites `off` as `false`.
    if ["off", "false"]
        .iter()
        .any(|word| text.eq_ignore_ascii_case(word))
    {
        return Ok(None);
    }
    address(text)
        .map(Some)
        .map_err(|message| format!("{message}, or `off`"))
}

fn duration(text: &str) -> Result<Duration, String> {
    match crate::duration::parse(text)? {
        long if long.as_secs() > MAX_SECONDS => Err("give a year or less".to_owned()),
        duration => Ok(duration),
    }
}
