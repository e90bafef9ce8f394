//! CIDR blocks, in one hash map that is probed once for each prefix length in use.

use std::net::IpAddr;

use foldhash::HashMap;
use ipnet::IpNet;

use super::Atom;

#[derive(Default)]
pub(super) struct Networks {
    v4: Family,
    v6: Family,
}

#[derive(Default)]
struct Family {
    /// How many host bits the blocks have, each count once.
    host_bits: Vec<u8>,
    atoms: HashMap<(u128, u8), Atom>,
}

impl Networks {
    pub(super) fn new(networks: impl IntoIterator<Item = (IpNet, Atom)>) -> Self {
        let mut table = Self::default();
        for (network, atom) in networks {
            let (family, address) = match network.addr() {
                IpAddr::V4(address) => (&mut table.v4, address.to_bits().into()),
                IpAddr::V6(address) => (&mut table.v6, address.to_bits()),
            };
            let host_bits = network.max_prefix_len() - network.prefix_len();
            if !family.host_bits.contains(&host_bits) {
                family.host_bits.push(host_bits);
            }
            family.atoms.insert(key(address, host_bits), atom);
        }
        table
    }

    pub(super) fn find(&self, address: IpAddr, atoms: &mut Vec<Atom>) {
        let (family, address) = match address {
            IpAddr::V4(address) => (&self.v4, address.to_bits().into()),
            IpAddr::V6(address) => (&self.v6, address.to_bits()),
        };
        for &host_bits in &family.host_bits {
            atoms.extend(family.atoms.get(&key(address, host_bits)));
        }
    }
}

fn key(address: u128, host_bits: u8) -> (u128, u8) {
    (address.unbounded_shr(host_bits.into()), host_bits)
}
