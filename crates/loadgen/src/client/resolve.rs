//! From a name to the address of the next connection.

use std::net::{IpAddr, SocketAddr};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::{Cause, Failure};
use crate::cli::{ConnectionFlags, DnsMethod, IpType};

/// Shared by all workers, so that a round robin spreads their connections.
pub(super) struct Resolver {
    host: String,
    port: u16,
    ip_type: Option<IpType>,
    method: DnsMethod,
    rotation: Mutex<Rotation>,
}

#[derive(Default)]
struct Rotation {
    turn: usize,
    /// The last answer, and how many more connections may use it.
    cached: Vec<SocketAddr>,
    uses_left: usize,
}

impl Resolver {
    pub(super) fn new(flags: &ConnectionFlags, host: &str, port: u16) -> Self {
        Self {
            host: host.trim_matches(['[', ']']).to_owned(),
            port,
            ip_type: flags.resolve_ip_type,
            method: flags.dns_method,
            rotation: Mutex::default(),
        }
    }

    pub(super) async fn next(&self) -> Result<SocketAddr, Failure> {
        if self.method != DnsMethod::CachedRr || self.rotation().uses_left == 0 {
            let addresses = self.look_up().await?;
            let mut rotation = self.rotation();
            rotation.uses_left = addresses.len();
            rotation.cached = addresses;
        }
        let mut rotation = self.rotation();
        let count = rotation.cached.len();
        let index = match self.method {
            DnsMethod::First => 0,
            DnsMethod::Rnd => rand::random_range(0..count),
            DnsMethod::Rr | DnsMethod::CachedRr => rotation.turn % count,
        };
        rotation.turn += 1;
        rotation.uses_left = rotation.uses_left.saturating_sub(1);
        Ok(rotation.cached[index])
    }

    /// At least one address.
    pub(super) async fn look_up(&self) -> Result<Vec<SocketAddr>, Failure> {
        let host = &*self.host;
        if let Ok(address) = host.parse::<IpAddr>() {
            return Ok(vec![SocketAddr::new(address, self.port)]);
        }
        let failed = |why: &str| Failure::new(Cause::Dns, format!("lookup {host}: {why}"));
        let found = tokio::net::lookup_host((host, self.port)).await;
        let mut found: Vec<_> = found.map_err(|e| failed(&e.to_string()))?.collect();
        let any_ipv4 = found.iter().any(SocketAddr::is_ipv4);
        found.retain(|address| match self.ip_type {
            None => address.is_ipv4() == any_ipv4,
            Some(IpType::Ip4) => address.is_ipv4(),
            Some(IpType::Ip6) => address.is_ipv6(),
            Some(IpType::Ip) => true,
        });
        // Servers shuffle their answers, which would turn a round robin into a random choice.
        if self.method != DnsMethod::First {
            found.sort();
            found.dedup();
        }
        match found.is_empty() {
            true => Err(failed(
                "no address of the type that -resolve-ip-type asks for",
            )),
            false => Ok(found),
        }
    }

    fn rotation(&self) -> MutexGuard<'_, Rotation> {
        self.rotation.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
