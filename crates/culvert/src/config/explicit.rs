//! Explicit forwards and exposed ports, checked against each other.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use culvert_control::MeshSource;
use culvert_mesh::{HBONE_PORT, InboundPorts};
use culvert_proxy::{Forward, Listener, ListenerKind, OriginalSource};
use culvert_yaml::{Diagnostics, File};
use serde_saphyr::Spanned;

use super::file::{self, Document, Inbound};
use super::{Endpoints, TrafficSettings};

const MAX_HOSTS: usize = 256;

pub(super) fn traffic(document: &Document, file: &File) -> Result<TrafficSettings, Diagnostics> {
    if !document.has_traffic() && document.gateway.is_none() {
        return Err(file.error("nothing to proxy; add `forwards`, `inbound` or `gateway`"));
    }
    let endpoints = document.endpoints(Endpoints::default());
    let mut own = OwnAddresses {
        file,
        addresses: Vec::new(),
        listeners: Vec::new(),
    };
    for (name, address) in endpoints.named() {
        own.claim(name, address)
            .map_err(|message| file.error(message))?;
    }
    for entry in &document.forwards {
        let forward = forward(&entry.value).map_err(|message| own.error(entry, message))?;
        let kind = ListenerKind::Forward(forward.into());
        own.listen(entry, entry.value.listen.0, kind)?;
    }
    if let Some(gateway) = &document.gateway {
        for Listener { address, kind } in gateway.value.listeners(None) {
            own.listen(gateway, address, kind)?;
        }
    }
    let ports = match &document.inbound {
        Some(inbound) => expose(inbound, &mut own)?,
        None => BTreeMap::new(),
    };
    let workload = &document.workload;
    Ok(TrafficSettings {
        listeners: own.listeners,
        endpoints,
        mesh: MeshSource::Standalone {
            name: workload.name.as_ref().map(|name| name.0.clone()),
            namespace: workload.namespace.as_ref().map(|name| name.0.clone()),
        },
        workload: None,
        agent: None,
        dns: None,
        own_pod: None,
        inbound_ports: InboundPorts::Listed(ports),
        original_source: OriginalSource::Off,
    })
}

fn forward(entry: &file::Forward) -> Result<Forward, String> {
    let hosts = Vec::from_iter(entry.to.0.iter().map(|host| host.0.clone()));
    let (hbone_ip, hbone_port) = entry.hbone.map_or((None, HBONE_PORT), |hbone| hbone.0);
    match hosts.len() {
        0 => Err("`to` lists no host; give one, like 192.0.2.2:80".to_owned()),
        2.. if hbone_ip.is_some() => Err(format!(
            "each host of `to` has its own proxy; write `hbone: {hbone_port}`, with no address"
        )),
        1..=MAX_HOSTS => Ok(Forward {
            hosts,
            identities: Arc::new([entry.identity.0.clone()]),
            hbone_ip,
            hbone_port,
        }),
        _ => Err(format!("`to` lists more than {MAX_HOSTS} hosts")),
    }
}

fn expose(
    inbound: &Spanned<Inbound>,
    own: &mut OwnAddresses<'_>,
) -> Result<BTreeMap<u16, Option<SocketAddr>>, Diagnostics> {
    let hbone = inbound
        .value
        .listen
        .map_or((Ipv4Addr::UNSPECIFIED, HBONE_PORT).into(), |listen| {
            listen.0
        });
    own.listen(inbound, hbone, ListenerKind::Hbone)?;
    for entry in &inbound.value.ports {
        if let Some(plaintext) = entry.value.plaintext {
            own.listen(
                entry,
                plaintext.0,
                ListenerKind::Plaintext(entry.value.port.0),
            )?;
        }
    }

    let mut ports = BTreeMap::new();
    for entry in &inbound.value.ports {
        let (port, to) = (entry.value.port.0, entry.value.to.map(|to| to.0));
        if ports.insert(port, to).is_some() {
            return Err(own.error(entry, format!("port {port} is listed twice; remove one")));
        }
        // Such a port would loop, or hand callers the admin endpoint or this workload's identity.
        let entrances = [hbone]
            .into_iter()
            .chain(entry.value.plaintext.map(|plaintext| plaintext.0));
        let mut targets =
            entrances.map(|entrance| to.unwrap_or(SocketAddr::new(entrance.ip(), port)));
        if let Some((name, address)) = targets.find_map(|target| own.holder(target)) {
            let message = format!(
                "port {port} leads to the proxy's own {name} listener, {address}; give the application's address as `to`"
            );
            return Err(own.error(entry, message));
        }
    }
    if ports.is_empty() {
        return Err(own.error(
            inbound,
            "`inbound` exposes no port; list some under `ports`, or remove it".to_owned(),
        ));
    }
    Ok(ports)
}

/// The addresses that the proxy itself listens on.
struct OwnAddresses<'a> {
    file: &'a File,
    addresses: Vec<(&'static str, SocketAddr)>,
    listeners: Vec<Listener>,
}

impl OwnAddresses<'_> {
    fn listen<T>(
        &mut self,
        entry: &Spanned<T>,
        address: SocketAddr,
        kind: ListenerKind,
    ) -> Result<(), Diagnostics> {
        self.claim(kind.name(), address)
            .map_err(|message| self.error(entry, message))?;
        self.listeners.push(Listener { address, kind });
        Ok(())
    }

    fn claim(&mut self, name: &'static str, address: SocketAddr) -> Result<(), String> {
        if let Some((other, held)) = self.holder(address) {
            return Err(format!(
                "the {name} listener on {address} clashes with the {other} listener on {held}; give each its own port"
            ));
        }
        self.addresses.push((name, address));
        Ok(())
    }

    /// The listener that a connection to `address` could reach.
    fn holder(&self, address: SocketAddr) -> Option<(&'static str, SocketAddr)> {
        let covers = |wide: IpAddr, other: IpAddr| {
            wide == other || wide.is_unspecified() && (wide.is_ipv6() || other.is_ipv4())
        };
        self.addresses.iter().copied().find(|(_, held)| {
            let same_port = held.port() == address.port() && held.port() != 0;
            same_port && (covers(held.ip(), address.ip()) || covers(address.ip(), held.ip()))
        })
    }

    fn error<T>(&self, entry: &Spanned<T>, message: String) -> Diagnostics {
        super::egress::error(self.file, entry, message)
    }
}
