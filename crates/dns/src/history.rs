//! The addresses that each name has had.
//!
//! An application looks a name up by itself, and may get another answer than the proxy: an older
//! one, or the next of a rotation. So every address that a name has had is remembered for a while.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use culvert_mesh::egress::Evidence;
use tokio::time::Instant;

const MAX_NAMES: usize = 65_536;
/// For each name.
const MAX_ADDRESSES: usize = 256;
/// The time that a client takes to use an answer, whose TTL may be 0.
const GRACE: Duration = Duration::from_secs(5);
/// How long an address is remembered after that. Some clients never look a name up again.
const MEMORY: Duration = Duration::from_secs(60 * 60);
/// The least time between two rounds of queries for a name.
const PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct History(Mutex<HashMap<String, Arc<Record>>>);

#[derive(Default)]
pub(crate) struct Record {
    state: Mutex<State>,
    /// Held for a round of queries.
    pub(crate) asking: tokio::sync::Mutex<()>,
}

#[derive(Default)]
pub(crate) struct State {
    /// Each with the end of its TTL.
    pub(crate) addresses: HashMap<IpAddr, Instant>,
    /// When the last round ended, and when its answer expires.
    pub(crate) round: Option<(Instant, Instant)>,
    /// Why the last round got no answer.
    pub(crate) failure: Option<Arc<str>>,
    /// The most addresses that one answer has had.
    largest_answer: usize,
    /// Whether the application's own answers are seen.
    pub(crate) is_observed: bool,
}

impl History {
    pub(crate) fn record(&self, name: &str) -> Arc<Record> {
        let mut records = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(record) = records.get(name) {
            return record.clone();
        }
        if records.len() >= MAX_NAMES {
            records.clear();
        }
        records.entry(name.to_owned()).or_default().clone()
    }
}

impl Record {
    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    pub(crate) fn evidence(&self, ip: IpAddr, now: Instant) -> Option<Evidence> {
        match now.saturating_duration_since(*self.addresses.get(&ip)?) {
            age if age < GRACE => Some(Evidence::Current),
            age => (age < MEMORY).then_some(Evidence::Expired),
        }
    }

    /// Whether the application may know addresses that we do not. A host that has merely moved has
    /// had two answers' worth.
    pub(crate) fn is_pool(&self) -> bool {
        let now = Instant::now();
        let remembered = (self.addresses.keys()).filter(|&&ip| self.evidence(ip, now).is_some());
        !self.is_observed && remembered.count() > 2 * self.largest_answer
    }

    /// Whether the last answer has expired, or is older than `patience`.
    pub(crate) fn is_due(&self, patience: Duration) -> bool {
        self.round.is_none_or(|(ended, expiry)| {
            ended.elapsed()
                >= patience
                    .min(expiry.saturating_duration_since(ended))
                    .max(PAUSE)
        })
    }

    /// Tells whether any of `addresses` was not current.
    pub(crate) fn learn(&mut self, addresses: &[IpAddr], until: Instant) -> bool {
        let (now, mut is_new) = (Instant::now(), false);
        self.largest_answer = self.largest_answer.max(addresses.len());
        for ip in addresses.iter().map(IpAddr::to_canonical) {
            is_new |= self.evidence(ip, now) != Some(Evidence::Current);
            let end = self.addresses.entry(ip).or_insert(until);
            *end = until.max(*end);
            if self.addresses.len() > MAX_ADDRESSES
                && let Some((&oldest, _)) = self.addresses.iter().min_by_key(|(_, end)| **end)
            {
                self.addresses.remove(&oldest);
            }
        }
        is_new
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn an_address_is_current_then_expired_then_forgotten() {
        let (mut state, until, ip) = (
            State::default(),
            Instant::now() + MEMORY,
            [192, 0, 2, 1].into(),
        );
        assert!(state.learn(&[ip], until) && !state.learn(&[ip], until));
        assert_eq!(
            [until, until + GRACE, until + MEMORY].map(|now| state.evidence(ip, now)),
            [Some(Evidence::Current), Some(Evidence::Expired), None]
        );

        let later = Vec::from_iter((0..1000).map(|bits| Ipv4Addr::from_bits(bits).into()));
        state.learn(&later, until + GRACE);
        assert_eq!(
            (state.addresses.len(), state.evidence(ip, until)),
            (MAX_ADDRESSES, None)
        );
    }

    #[test]
    fn a_host_that_moves_once_is_no_pool_and_nor_is_one_whose_answers_are_seen() {
        let mut state = State::default();
        let pools = [1, 2, 3].map(|last| {
            state.learn(&[[192, 0, 2, last].into()], Instant::now());
            state.is_pool()
        });
        assert_eq!(pools, [false, false, true]);
        state.is_observed = true;
        assert!(!state.is_pool());
    }
}
