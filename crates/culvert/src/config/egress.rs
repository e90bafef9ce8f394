//! The `egress` and `gateway` sections of the file.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::Result;
use culvert_mesh::HBONE_PORT;
use culvert_mesh::egress::{EgressGateway, Settings};
use culvert_proxy::{Listener, ListenerKind};
use culvert_yaml::{Diagnostics, File};
use serde_saphyr::Spanned;

use super::Env;
use super::file::{Document, Gateway, KnownGateway};
use super::scalar::Listen;

impl Gateway {
    /// `any` is the address for those that give none.
    pub(super) fn listeners(&self, any: Option<IpAddr>) -> Vec<Listener> {
        let listener = |listen: Option<Listen>, port, kind| Listener {
            address: listen.map_or(
                SocketAddr::new(any.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), port),
                |it| it.0,
            ),
            kind,
        };
        let plain = self.plaintext.iter().map(|Spanned { value, .. }| {
            listener(
                value.listen,
                value.port.0,
                ListenerKind::GatewayPlaintext(value.port.0),
            )
        });
        [listener(self.listen, HBONE_PORT, ListenerKind::Hbone)]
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
        allowed_addresses: (gateway.iter().flat_map(|it| &it.allowed_addresses))
            .map(|it| it.0)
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
    Spanned { value: known, .. }: &Spanned<KnownGateway>,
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
    match settings.gateways.insert(
        known.name.0.clone(),
        Arc::new(EgressGateway { host, tunnel }),
    ) {
        Some(_) => Err("this gateway's name is listed twice; remove one"),
        None => Ok(()),
    }
}

pub(super) fn error<T>(file: &File, entry: &Spanned<T>, message: impl Into<String>) -> Diagnostics {
    let at = entry.referenced;
    file.error_at(at.line() as usize, at.column() as usize, message)
}
