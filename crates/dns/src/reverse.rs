//! Which of some names an address belongs to.

use std::net::IpAddr;
use std::time::Duration;

use culvert_mesh::egress::{Evidence, ReverseLookup};
use futures_util::{StreamExt, stream};
use tokio::time::Instant;

use crate::history::Record;
use crate::hosts::LONGEST_TTL;
use crate::{Hosts, SocketFactory};

/// What each name adds to the pause between rounds within a TTL, so that strange addresses cannot cause a flood.
const PAUSE_PER_NAME: Duration = Duration::from_millis(20);
/// The queries of one round, which goes on for as long as they bring new addresses.
const MAX_QUERIES: usize = 8;
/// The names that one connection looks up at once.
const CONCURRENCY: usize = 32;

impl Hosts {
    /// Finds those of `names` that resolve to `ip`, or failing that, lately did.
    pub async fn reverse(
        &self,
        sockets: &dyn SocketFactory,
        names: &[&str],
        ip: IpAddr,
    ) -> ReverseLookup {
        let records = Vec::from_iter(names.iter().map(|&name| (name, self.history.record(name))));
        let having = |evidence| {
            let now = Instant::now();
            let having =
                (records.iter()).filter(|(_, it)| it.state().evidence(ip, now) == Some(evidence));
            let mut names = Vec::from_iter(having.map(|(name, _)| (*name).to_owned()));
            names.sort_unstable();
            names
        };
        let refresh = |patience, with_failed: bool| {
            let due = records.iter().filter(move |(_, record)| {
                let state = record.state();
                state.is_due(patience) && (with_failed || state.failure.is_none())
            });
            stream::iter(due).for_each_concurrent(CONCURRENCY, move |(name, record)| {
                self.ask_about(sockets, name, record, ip, patience)
            })
        };

        // A name whose servers are down delays only the connections that no other name explains.
        refresh(Duration::MAX, false).await;
        let (mut found, mut evidence) = (having(Evidence::Current), Evidence::Current);
        if found.is_empty() {
            refresh(PAUSE_PER_NAME * names.len() as u32, true).await;
            found = having(Evidence::Current);
        }
        if found.is_empty() {
            (found, evidence) = (having(Evidence::Expired), Evidence::Expired);
        }
        let failures = records.iter().filter_map(|(name, record)| {
            let state = record.state();
            let cause = state
                .failure
                .clone()
                .filter(|_| state.addresses.is_empty())?;
            Some(((*name).to_owned(), cause))
        });
        let pools = (records.iter()).filter(|(_, it)| found.is_empty() && it.state().is_pool());
        ReverseLookup {
            pools: pools.map(|(name, _)| (*name).to_owned()).collect(),
            names: found,
            evidence,
            failures: failures.collect(),
        }
    }

    /// Notes an answer that an application has been given.
    pub(crate) fn observe(&self, name: &str, addresses: &[IpAddr], ttl: Duration) {
        let until = Instant::now() + ttl.min(LONGEST_TTL);
        let record = self.history.record(name);
        let mut state = record.state();
        state.learn(addresses, until);
        state.is_observed = true;
    }

    /// One round of queries, shared by all who want it at once.
    async fn ask_about(
        &self,
        sockets: &dyn SocketFactory,
        name: &str,
        record: &Record,
        ip: IpAddr,
        patience: Duration,
    ) {
        let _turn = match record.asking.try_lock() {
            Ok(turn) => turn,
            Err(_) if record.state().failure.is_some() => return,
            Err(_) => record.asking.lock().await,
        };
        if !record.state().is_due(patience) {
            return;
        }
        for left in (0..MAX_QUERIES).rev() {
            let entry = self.look_up(sockets, name).await;
            let addresses = entry.outcome.as_deref().unwrap_or_default();
            let mut state = record.state();
            let is_new = state.learn(addresses, entry.until);
            if !is_new || addresses.contains(&ip) || left == 0 {
                state.round = Some((Instant::now(), entry.until));
                state.failure = entry
                    .outcome
                    .as_ref()
                    .err()
                    .filter(|_| entry.is_failure)
                    .cloned();
                return;
            }
        }
    }
}
