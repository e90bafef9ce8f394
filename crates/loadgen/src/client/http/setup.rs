//! The requests and the options of an HTTP run.

use std::ops::RangeInclusive;

use bytes::Bytes;

use super::requests::Requests;
use crate::cli::Flags;
use crate::client::Url;
use crate::client::meter::Limits;

/// The requests and the options, shared by all workers.
pub(crate) struct Setup {
    pub(crate) requests: Requests,
    pub(crate) h2: bool,
    /// Whether to count sizes as Fortio's standard client does, not as its default one.
    pub(crate) standard: bool,

    /// As the user gave it.
    pub(crate) content_type: String,
    /// With `-sse`: when to end a stream, and `-sse-last`.
    pub(in crate::client) events: Option<(Limits, String)>,
    pub(super) gunzip: bool,
    pub(super) half_close: bool,
    /// How many calls a connection serves.
    lifetime: Option<RangeInclusive<u32>>,
    /// With `-L`: the flags from which to build a route to the target's host, and to any other.
    pub(super) follow: Option<Box<[Flags; 2]>>,
}

impl Setup {
    pub(crate) fn new(flags: &Flags, url: &str, payload: &Bytes) -> anyhow::Result<Self> {
        let http = &flags.http;
        let requests = Requests::new(flags, url, payload)?;
        let each = || requests.entries.iter().map(|entry| &entry.prepared.request);
        let keep_alive = each().any(|request| request.keeps_alive());
        let h2 = http.h2 || http.stream;
        Ok(Self {
            h2,
            standard: http.stdclient || h2 || http.follow_redirects,
            content_type: match &requests.entries[..] {
                [only] => only.prepared.request.content_type.clone(),
                _ => String::new(),
            },
            events: (flags.stream.sse)
                .then(|| (Limits::new(&flags.stream), flags.stream.sse_last.clone())),
            gunzip: http.compression || flags.stream.sse,
            half_close: http.halfclose && !keep_alive,
            lifetime: match http.connection_reuse {
                _ if !keep_alive => Some(1..=1),
                [0, 0] => None,
                [min, max] => Some(min.max(1)..=max),
            },
            follow: http.follow_redirects.then(|| {
                let mut for_other_hosts = flags.clone();
                for_other_hosts.connection.resolve.clear();
                Box::new([flags.clone(), for_other_hosts])
            }),
            requests,
        })
    }

    /// The protocols to offer in TLS, or `None` for plain text.
    pub(crate) fn alpn_for(&self, url: &Url) -> Option<&'static [&'static [u8]]> {
        url.is_secure().then_some(match self.h2 {
            true => &[b"h2", b"http/1.1"],
            false => &[],
        })
    }

    /// The flags for `url`, to which a redirect has led.
    pub(super) fn flags_for(&self, url: &Url) -> &Flags {
        let [home, other] = self.follow.as_deref().expect("only -L follows redirects");
        let mut origins = self.requests.origins.iter();
        match origins.any(|origin| url.host.eq_ignore_ascii_case(&origin.host)) {
            true => home,
            false => other,
        }
    }

    pub(super) fn draw_lifetime(&self) -> u64 {
        let range = self.lifetime.clone();
        range.map_or(u64::MAX, |range| rand::random_range(range).into())
    }
}
