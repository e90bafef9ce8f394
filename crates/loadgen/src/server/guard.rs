//! Who may use the routes that run load, fetch URLs or show the environment.
//!
//! They have no authentication, so they are for callers on this machine, unless `-allow-remote`
//! opens them. A browser is such a caller, but acts for any page that it shows: its requests count
//! only when they come from our own pages or from the address bar.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Mutex, MutexGuard, PoisonError};

use http::header::{CONTENT_SECURITY_POLICY, USER_AGENT};
use http::uri::Authority;
use http::{HeaderMap, HeaderValue, StatusCode, Uri};

use super::http::{Refusal, Request};
use super::net::Peer;

/// Headers by which a proxy on this machine tells that the caller is somebody else.
const RELAY_HEADERS: [&str; 6] = [
    "forwarded",
    "via",
    "x-forwarded-for",
    "x-forwarded-client-cert",
    "x-on-behalf-of",
    "x-real-ip",
];

pub(super) struct Guard {
    allow_remote: bool,
    /// The host of `-base-url`: the one name, besides `localhost`, that is known to be ours.
    public_host: Option<String>,
    /// The local ends of the connections that `-P` has opened for callers from elsewhere.
    relayed: Mutex<HashSet<SocketAddr>>,
}

impl Guard {
    pub(super) fn new(allow_remote: bool, base_url: &str) -> Self {
        let public_host = base_url
            .parse::<Uri>()
            .ok()
            .and_then(|url| url.host().map(str::to_ascii_lowercase));
        Self {
            allow_remote,
            public_host,
            relayed: Mutex::default(),
        }
    }

    pub(super) fn check(&self, request: &Request) -> Result<(), Refusal> {
        self.judge(request.peer, request.host(), &request.head.headers)
            .map_err(|reason| Refusal(StatusCode::FORBIDDEN, reason.to_owned()))
    }

    fn judge(&self, peer: Peer, host: &str, headers: &HeaderMap) -> Result<(), &'static str> {
        let relayed = RELAY_HEADERS.iter().any(|name| headers.contains_key(*name));
        if !self.allow_remote && (relayed || !self.is_local(peer)) {
            return Err(
                "this route answers only on loopback; start the server with -allow-remote to open it",
            );
        }
        // A page can point its own name at this server and so become "same-origin": DNS rebinding.
        let any_name = peer == Peer::Unix || (self.allow_remote && !is_browser(headers));
        if !any_name && !self.is_ours(host) {
            return Err(
                "this route does not answer under that host name; use localhost or an IP address, or give the name in -base-url",
            );
        }
        if self.is_cross_site(host, headers) {
            return Err(
                "this route refuses requests from another site's page; use the server's own form",
            );
        }
        Ok(())
    }

    /// Other loopback addresses are left out: Istio's sidecar delivers outside traffic from 127.0.0.6.
    pub(super) fn is_local(&self, peer: Peer) -> bool {
        let Peer::Ip(address) = peer else {
            return true;
        };
        (address.ip() == Ipv4Addr::LOCALHOST || address.ip() == Ipv6Addr::LOCALHOST)
            && !self.relayed().contains(&address)
    }

    /// Treats the connection from `source` as remote until the result is dropped.
    pub(super) fn distrust(&self, source: SocketAddr) -> impl Drop {
        struct Mark<'a>(&'a Guard, SocketAddr);
        impl Drop for Mark<'_> {
            fn drop(&mut self) {
                self.0.relayed().remove(&self.1);
            }
        }
        self.relayed().insert(source);
        Mark(self, source)
    }

    fn relayed(&self) -> MutexGuard<'_, HashSet<SocketAddr>> {
        self.relayed.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn is_ours(&self, host: &str) -> bool {
        host.parse::<Authority>().is_ok_and(|authority| {
            let name = authority.host().to_ascii_lowercase();
            name == "localhost"
                || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
                || self.public_host == Some(name)
        })
    }

    fn is_cross_site(&self, host: &str, headers: &HeaderMap) -> bool {
        let is_own_page = |value: &HeaderValue| {
            let url = Uri::try_from(value.as_bytes()).unwrap_or_default();
            url.authority().is_some_and(|authority| authority == host)
                || (self.public_host.is_some() && url.host() == self.public_host.as_deref())
        };
        let site = headers.get("sec-fetch-site");
        if site.is_some_and(|site| site != "same-origin" && site != "none") {
            return true;
        }
        match headers.get("origin").or_else(|| headers.get("referer")) {
            Some(page) => !is_own_page(page),
            // Over plain HTTP to another machine a browser sends no Sec-Fetch-Site, and a page
            // can hold back the other two. Silence from a browser therefore proves nothing.
            None => site.is_none() && is_browser(headers),
        }
    }
}

/// Keeps a browser from running a reply that the caller has shaped as a page of our origin, from
/// where it would pass the guard. The echo lets anybody choose a reply's type and its body.
pub(super) fn confine(request: &Request, reply: &mut HeaderMap) {
    if is_browser(&request.head.headers) {
        reply.append(CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
    }
}

/// PowerShell calls itself Mozilla too, but names no language.
fn is_browser(headers: &HeaderMap) -> bool {
    headers
        .get(USER_AGENT)
        .is_some_and(|agent| agent.as_bytes().starts_with(b"Mozilla/"))
        && (headers.contains_key("accept-language") || headers.contains_key("sec-fetch-site"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const BROWSER: [&str; 2] = ["user-agent:Mozilla/5.0", "accept-language:en"];

    fn allows(guard: &Guard, peer: &str, host: &str, headers: &[&str]) -> bool {
        let headers = headers
            .iter()
            .filter_map(|text| crate::server::wishes::header(text))
            .collect();
        guard
            .judge(Peer::Ip(peer.parse().unwrap()), host, &headers)
            .is_ok()
    }

    #[test]
    fn by_default_only_this_machine_is_served() {
        let guard = Guard::new(false, "");
        assert!(allows(&guard, "127.0.0.1:1", "localhost:8080", &[]));
        assert!(allows(&guard, "[::1]:1", "[::1]:8080", &[]));
        assert!(!allows(&guard, "192.0.2.1:1", "localhost:8080", &[]));
        assert!(!allows(&guard, "127.0.0.6:1", "localhost:8080", &[]));
        assert!(!allows(
            &guard,
            "127.0.0.1:1",
            "localhost:8080",
            &["x-forwarded-for:192.0.2.1"]
        ));
        assert!(!allows(
            &guard,
            "127.0.0.1:1",
            "localhost.example:8080",
            &[]
        ));
        let mark = guard.distrust("127.0.0.1:1".parse().unwrap());
        assert!(!allows(&guard, "127.0.0.1:1", "localhost", &[]));
        drop(mark);
        assert!(allows(&guard, "127.0.0.1:1", "localhost", &[]));
    }

    #[test]
    fn another_sites_page_is_refused_even_when_the_routes_are_open() {
        let guard = Guard::new(true, "https://load.example");
        let browser = |host, header| {
            allows(
                &guard,
                "192.0.2.1:1",
                host,
                &[BROWSER[0], BROWSER[1], header],
            )
        };
        assert!(allows(&guard, "192.0.2.1:1", "fortio.default:8080", &[]));
        assert!(browser("192.0.2.2:8080", "origin:http://192.0.2.2:8080"));
        assert!(browser("load.example", "sec-fetch-site:none"));
        for header in [
            "sec-fetch-site:cross-site",
            "sec-fetch-site:same-site",
            "origin:null",
            "origin:http://192.0.2.2:81",
            "referer:http://other.example/",
            "",
        ] {
            assert!(!browser("192.0.2.2:8080", header), "{header}");
        }
        assert!(!browser(
            "rebound.example:8080",
            "origin:http://rebound.example:8080"
        ));
    }
}
