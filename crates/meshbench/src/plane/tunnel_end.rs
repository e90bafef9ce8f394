//! One end of a WireGuard or IPsec tunnel: its address and its keys.

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use aws_lc_rs::agreement::{PrivateKey, X25519};

pub(super) const WIREGUARD_PORT: u16 = 51820;

/// One pod's end of a tunnel.
#[derive(Clone, Copy)]
pub(crate) struct End {
    pub(crate) ip: Ipv4Addr,
    /// WireGuard's private key. Its first 20 bytes are the key and salt of what ESP sends.
    pub(super) key: [u8; 32],
}

impl End {
    pub(crate) fn new(ip: Ipv4Addr) -> Self {
        Self {
            ip,
            key: rand::random(),
        }
    }

    pub(super) fn public_key(&self) -> Result<Vec<u8>> {
        let key = PrivateKey::from_private_key(&X25519, &self.key)?.compute_public_key();
        Ok(key.context("no public key")?.as_ref().to_vec())
    }
}

pub(super) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
