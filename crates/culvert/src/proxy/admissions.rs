//! Limits on inbound tunnels.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Anybody can start a handshake, and keep it for its deadline.
const MAX_HANDSHAKES: usize = 4096;

/// Tunnels and handshakes from one address: over 100,000 streams, and a quarter of the above.
const MAX_PER_ADDRESS: usize = 1024;

const MAX_TUNNELS: usize = 65_536;

/// Counts the process's inbound tunnels against their limits.
#[derive(Default)]
pub(super) struct Admissions(Mutex<Counts>);

#[derive(Default)]
struct Counts {
    handshakes: usize,
    tunnels: usize,
    by_address: HashMap<IpAddr, usize>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum Limit {
    #[error("{MAX_HANDSHAKES} handshakes are under way already")]
    Handshakes,
    #[error("this address has {MAX_PER_ADDRESS} tunnels already")]
    PerAddress,
    #[error("{MAX_TUNNELS} tunnels are open already")]
    Tunnels,
}

impl Admissions {
    pub(super) fn admit(&self, address: IpAddr) -> Result<Ticket<'_>, Limit> {
        let mut counts = self.lock();
        if counts.by_address.get(&address) == Some(&MAX_PER_ADDRESS) {
            return Err(Limit::PerAddress);
        } else if counts.handshakes == MAX_HANDSHAKES {
            return Err(Limit::Handshakes);
        } else if counts.tunnels == MAX_TUNNELS {
            return Err(Limit::Tunnels);
        }
        counts.handshakes += 1;
        counts.tunnels += 1;
        *counts.by_address.entry(address).or_default() += 1;
        Ok(Ticket {
            admissions: self,
            address,
            is_handshaking: true,
        })
    }

    fn lock(&self) -> MutexGuard<'_, Counts> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One tunnel's place in the counts.
pub(super) struct Ticket<'a> {
    admissions: &'a Admissions,
    address: IpAddr,
    is_handshaking: bool,
}

impl Ticket<'_> {
    pub(super) fn end_handshake(&mut self) {
        if std::mem::take(&mut self.is_handshaking) {
            self.admissions.lock().handshakes -= 1;
        }
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.end_handshake();
        let mut counts = self.admissions.lock();
        counts.tunnels -= 1;
        if let Some(count @ 2..) = counts.by_address.remove(&self.address) {
            counts.by_address.insert(self.address, count - 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill(admissions: &Admissions, host: u8) -> Vec<Ticket<'_>> {
        std::iter::from_fn(|| admissions.admit([192, 0, 2, host].into()).ok()).collect()
    }

    fn refusal(admissions: &Admissions, host: u8) -> Option<Limit> {
        admissions.admit([192, 0, 2, host].into()).err()
    }

    #[test]
    fn one_address_cannot_take_every_handshake() {
        let admissions = Admissions::default();
        let first = fill(&admissions, 1);
        assert_eq!(
            (first.len(), refusal(&admissions, 1)),
            (MAX_PER_ADDRESS, Some(Limit::PerAddress))
        );
        assert_eq!(refusal(&admissions, 2), None);

        let others = [2, 3, 4].map(|host| fill(&admissions, host));
        assert_eq!(refusal(&admissions, 5), Some(Limit::Handshakes));
        drop((first, others));
        let counts = admissions.lock();
        assert_eq!(
            (counts.handshakes, counts.tunnels, counts.by_address.len()),
            (0, 0, 0)
        );
    }

    #[test]
    fn finished_handshakes_count_only_as_tunnels() {
        let admissions = Admissions::default();
        let mut tickets = Vec::new();
        for host in 0..100 {
            tickets.extend(fill(&admissions, host).into_iter().map(|mut ticket| {
                ticket.end_handshake();
                ticket
            }));
        }
        assert_eq!(
            (tickets.len(), refusal(&admissions, 200)),
            (MAX_TUNNELS, Some(Limit::Tunnels))
        );
    }
}
