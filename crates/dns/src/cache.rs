//! One pod's answers from the upstream servers, kept for their TTL.
//!
//! Pods share none: a server may answer each differently, and a pod can forge what comes to it.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::hosts::LONGEST_TTL;
use crate::message::{Query, Transport, TtlFields};

const MAX_ENTRIES: usize = 4096;
const MAX_BYTES: usize = 1 << 20;

/// Replies, by all of their query but its id. So flags, EDNS and the name's case are as asked.
#[derive(Default)]
pub struct Cache {
    entries: HashMap<(Transport, Box<[u8]>), Entry>,
    bytes: usize,
}

struct Entry {
    reply: Box<[u8]>,
    ttls: TtlFields,
    stored: Instant,
    until: Instant,
}

impl Cache {
    /// The reply to `query`, with the TTLs that are left.
    pub(crate) fn get(&self, query: &Query<'_>, now: Instant) -> Option<Vec<u8>> {
        let entry = self.entries.get(&key(query)).filter(|it| now < it.until)?;
        let mut reply = entry.reply.to_vec();
        reply[..2].copy_from_slice(&query.bytes()[..2]);
        entry.ttls.age(&mut reply, now - entry.stored);
        Some(reply)
    }

    /// Keeps `reply` if it may be given again.
    pub(crate) fn insert(&mut self, query: &Query<'_>, reply: &[u8], now: Instant) {
        let ttls = TtlFields::find(reply).filter(|_| query.is_repeatable());
        let Some(ttls) = ttls.filter(|it| it.lifetime > Duration::ZERO) else {
            return;
        };
        let size = query.bytes().len() + reply.len();
        if self.entries.len() >= MAX_ENTRIES || self.bytes + size > MAX_BYTES {
            self.make_room(now);
        }
        let entry = Entry {
            reply: reply.into(),
            stored: now,
            until: now + ttls.lifetime.min(LONGEST_TTL),
            ttls,
        };
        let replaced = self.entries.insert(key(query), entry);
        self.bytes += size;
        self.bytes -= replaced.map_or(0, |old| query.bytes().len() + old.reply.len());
    }

    /// Makes room for many, so that this is rare.
    fn make_room(&mut self, now: Instant) {
        let (mut count, mut bytes) = (0, 0);
        self.entries.retain(|(_, query), entry| {
            let size = 2 + query.len() + entry.reply.len();
            let is_kept =
                now < entry.until && count < MAX_ENTRIES / 2 && bytes + size < MAX_BYTES / 2;
            if is_kept {
                (count, bytes) = (count + 1, bytes + size);
            }
            is_kept
        });
        self.bytes = bytes;
    }
}

fn key(query: &Query<'_>) -> (Transport, Box<[u8]>) {
    (query.transport, query.bytes()[2..].into())
}

#[cfg(test)]
mod tests {
    use domain::base::Rtype;

    use super::*;
    use crate::message::{Answer, Records, question};

    /// A query for `name`, and an answer that lasts for 30 s.
    fn exchange(name: &str) -> (Vec<u8>, Vec<u8>) {
        let bytes = question(name, Rtype::A).unwrap();
        let found = Records {
            canonical: None,
            addresses: vec![[192, 0, 2, 1].into()],
        };
        let reply = udp(&bytes).answer(&found);
        (bytes, reply)
    }

    fn udp(bytes: &[u8]) -> Query<'_> {
        Query::new(bytes, Transport::Udp).unwrap()
    }

    #[test]
    fn an_answer_is_given_with_what_is_left_of_its_ttl() {
        let (mut cache, start) = (Cache::default(), Instant::now());
        let ((first, reply), (again, _)) = (exchange("a.test"), exchange("a.test"));
        cache.insert(&udp(&first), &reply, start);
        let after = |seconds| cache.get(&udp(&again), start + Duration::from_secs(seconds));
        let kept = after(12).unwrap();
        assert!(udp(&again).outcome(&kept).is_some());
        assert_eq!(Answer::read(&kept, Rtype::A).unwrap().ttl.as_secs(), 18);
        assert_eq!(after(30), None);
        assert_eq!(cache.get(&udp(&exchange("b.test").0), start), None);
        let over_tcp = Query::new(&again, Transport::Tcp).unwrap();
        assert_eq!(cache.get(&over_tcp, start), None);
    }

    #[test]
    fn it_is_bounded() {
        let (mut cache, now) = (Cache::default(), Instant::now());
        for index in 0..3 * MAX_ENTRIES {
            let (query, reply) = exchange(&format!("{index}.test"));
            cache.insert(&udp(&query), &reply, now);
            assert!(cache.entries.len() <= MAX_ENTRIES && cache.bytes <= MAX_BYTES);
            assert!(cache.get(&udp(&query), now).is_some());
        }
    }
}
