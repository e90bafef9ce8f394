//! The `egress` and `gateway` sections of the file.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::Result;
use culvert_mesh::HBONE_PORT;
use culvert_mesh::egress::{Relay, Settings};
use culvert_policy::Diagnostics;
use culvert_policy::input::File;
use serde::Deserialize;
use serde_saphyr::Spanned;

use super::file::Document;
use super::scalar::{Identity, Listen, Name, NameServer, Number, Remote};
use super::{Env, Listener, Role};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Egress {
    registry_only: Option<bool>,
    pub(super) nameservers: Vec<NameServer>,
    gateways: Vec<Spanned<Known>>,
}

/// A gateway that a sidecar may use.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Known {
    name: Name,
    address: Remote,
    port: Option<Number>,
    identity: Option<Identity>,
    #[serde(default)]
    plaintext: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Gateway {
    name: Name,
    listen: Option<Listen>,
    #[serde(default)]
    plaintext: Vec<Spanned<Plain>>,
    #[serde(default)]
    own_addresses: Vec<IpAddr>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Plain {
    port: Number,
    listen: Option<Listen>,
}

impl Gateway {
    /// `any` is the address for those that give none.
    pub(super) fn listeners(&self, any: Option<IpAddr>) -> Vec<Listener> {
        let listener = |listen: Option<Listen>, port, role| Listener {
            address: listen.map_or(
                SocketAddr::new(any.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), port),
                |it| it.0,
            ),
            role,
        };
        let plain = self.plaintext.iter().map(|Spanned { value, .. }| {
            listener(
                value.listen,
                value.port.0,
                Role::GatewayPlaintext(value.port.0),
            )
        });
        [listener(self.listen, HBONE_PORT, Role::Hbone)]
            .into_iter()
            .chain(plain)
            .collect()
    }
}

pub(super) fn settings(document: &Document, file: Option<&File>, env: &Env) -> Result<Settings> {
    let from_env = env.flag("CULVERT_REGISTRY_ONLY")?;
    let gateway = document.gateway.as_ref().map(|it| &it.value);
    let mut settings = Settings {
        registry_only: document.egress.registry_only.or(from_env).unwrap_or(false),
        gateway_name: gateway.map(|it| it.name.0.clone()),
        own_addresses: (gateway.iter().flat_map(|it| &it.own_addresses))
            .map(IpAddr::to_canonical)
            .collect(),
        ..Settings::default()
    };
    if let Some(file) = file {
        for known in &document.egress.gateways {
            add(known, &mut settings).map_err(|message| error(file, known, message))?;
        }
    }
    Ok(settings)
}

fn add(
    Spanned { value: known, .. }: &Spanned<Known>,
    settings: &mut Settings,
) -> Result<(), &'static str> {
    let tunnel = match (&known.identity, known.plaintext, known.port) {
        _ if settings.gateway_name.is_some() => {
            return Err("a gateway dials external hosts itself; remove `egress.gateways`");
        }
        (Some(identity), false, port) => {
            Some((port.map_or(HBONE_PORT, |it| it.0), identity.0.clone()))
        }
        (None, true, None) => None,
        (None, true, Some(_)) => {
            return Err("plain TCP goes to the port that the application dialled; remove `port`");
        }
        _ => {
            return Err(
                "give either the `identity` that the gateway must prove, or `plaintext: true`",
            );
        }
    };
    let host = known.address.0.clone();
    match settings
        .gateways
        .insert(known.name.0.clone(), Arc::new(Relay { host, tunnel }))
    {
        Some(_) => Err("this gateway's name is listed twice; remove one"),
        None => Ok(()),
    }
}

pub(super) fn error<T>(file: &File, entry: &Spanned<T>, message: impl Into<String>) -> Diagnostics {
    let at = entry.referenced;
    file.error_at(at.line() as usize, at.column() as usize, message)
}
