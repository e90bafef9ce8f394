//! Who may use the routes that run load, fetch URLs or show the environment.
//!
//! They are for programs on this machine that call directly, and for whoever has the token, unless
//! `-allow-remote` opens them. A browser acts for any page that it shows: its requests count only
//! when they come from our own pages or from the address bar.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::OnceLock;

use http::header::{AUTHORIZATION, CONTENT_SECURITY_POLICY, USER_AGENT};
use http::uri::Authority;
use http::{HeaderMap, HeaderValue, StatusCode, Uri};
use tokio::sync::Semaphore;

use super::caller;
use super::http::{HttpError, Request};
use super::net::Peer;
use super::token::Token;

const NEEDS_TOKEN: &str = "this caller may be elsewhere, so this route needs the token from the server's log, \
    as a password or in `Authorization: Bearer`; -allow-remote would open it to all";
/// Looking a caller up takes a thread, so requests for that queue.
static LOOKUPS: Semaphore = Semaphore::const_new(1);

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
    token: Token,
    /// The HTTP port, if it is TCP.
    port: OnceLock<u16>,
}

/// What a request's address and headers say of its sender.
#[derive(Debug, PartialEq)]
enum Trust {
    Admitted,
    /// On this machine, unless it came through a relay.
    Loopback,
    Remote,
}

impl Guard {
    pub(super) fn new(allow_remote: bool, base_url: &str, token: Token) -> Self {
        let public_host = base_url
            .parse::<Uri>()
            .ok()
            .and_then(|url| url.host().map(str::to_ascii_lowercase));
        Self {
            allow_remote,
            public_host,
            token,
            port: OnceLock::new(),
        }
    }

    pub(super) fn set_port(&self, port: u16) {
        self.port.get_or_init(|| port);
    }

    pub(super) async fn check(&self, request: &Request) -> Result<(), HttpError> {
        let headers = &request.head.headers;
        let trust = (self.classify(request.peer, request.host(), headers))
            .map_err(|reason| HttpError(StatusCode::FORBIDDEN, reason.to_owned()))?;
        let status = match trust {
            Trust::Admitted => return Ok(()),
            Trust::Loopback if self.is_direct(request.peer).await => return Ok(()),
            // This makes it ask its user for the token.
            _ if is_browser(headers) => StatusCode::UNAUTHORIZED,
            _ => StatusCode::FORBIDDEN,
        };
        Err(HttpError(status, NEEDS_TOKEN.to_owned()))
    }

    /// Keeps the token from being passed on with a caller's other headers.
    pub(super) fn remove_token(&self, headers: &mut HeaderMap) {
        if self.token.is_in(headers) {
            headers.remove(AUTHORIZATION);
        }
    }

    fn classify(&self, peer: Peer, host: &str, headers: &HeaderMap) -> Result<Trust, &'static str> {
        let relayed = RELAY_HEADERS.iter().any(|name| headers.contains_key(*name));
        let trust = if self.allow_remote || self.token.is_in(headers) {
            Trust::Admitted
        } else if is_loopback(peer) && !relayed {
            Trust::Loopback
        } else {
            Trust::Remote
        };
        // A page can point its own name at this server and so become "same-origin": DNS rebinding.
        let any_name =
            matches!(peer, Peer::Unix(_)) || (trust != Trust::Loopback && !is_browser(headers));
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
        Ok(trust)
    }

    async fn is_direct(&self, peer: Peer) -> bool {
        let port = self.port.get().copied().unwrap_or_default();
        let turn = LOOKUPS.acquire().await;
        let lookup = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            // The kernel's tables can skip a line while other sockets come and go.
            (0..2).any(|_| caller::is_direct(peer, port))
        });
        lookup.await.unwrap_or(false)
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

/// Other loopback addresses are left out: Istio's sidecar delivers outside traffic from 127.0.0.6.
fn is_loopback(peer: Peer) -> bool {
    match peer {
        Peer::Ip(address) => {
            address.ip() == Ipv4Addr::LOCALHOST || address.ip() == Ipv6Addr::LOCALHOST
        }
        Peer::Unix(_) => true,
    }
}

/// Keeps a browser from running a reply that the caller has shaped as a page of our origin, from
/// where it would pass the guard. The echo lets anybody choose a reply's type and its body.
pub(super) fn sandbox(request: &Request, reply: &mut HeaderMap) {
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
            .filter_map(|text| crate::server::echo_params::header(text))
            .collect();
        guard
            .classify(Peer::Ip(peer.parse().unwrap()), host, &headers)
            .is_ok_and(|trust| trust != Trust::Remote)
    }

    #[test]
    fn by_default_only_this_machine_is_served() {
        let guard = Guard::new(false, "", Token::new().unwrap());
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
    }

    #[test]
    fn another_sites_page_is_refused_even_when_the_routes_are_open() {
        let guard = Guard::new(true, "https://load.example", Token::new().unwrap());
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
