//! Targets as Fortio takes them: the scheme is optional, and a path may hold `{uuid}`.

use std::net::Ipv6Addr;

use anyhow::{Context, bail, ensure};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use crate::mix::Template;

const GRPC_PORT: u16 = 8079;
/// What a request line cannot carry. Everything else is sent as it was typed.
const UNSENDABLE: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scheme {
    Http,
    Https,
    Ws,
    Wss,
    Tcp,
    Udp,
    Mongodb,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Url {
    pub(crate) scheme: Scheme,
    /// `user:password`, decoded.
    pub(crate) credentials: Option<String>,
    /// The host and port as written, for the `Host` header.
    pub(crate) authority: String,
    /// Without the brackets of an IPv6 address.
    pub(crate) host: String,
    pub(crate) port: u16,
    /// With the query.
    pub(crate) path: String,
}

impl Url {
    pub(crate) fn parse(text: &str) -> anyhow::Result<Self> {
        ensure!(
            !text.contains(char::is_control),
            "it holds a control character"
        );
        let (name, rest) = split_scheme(text).unwrap_or(("http", text));
        let (scheme, default_port) = match &*name.to_ascii_lowercase() {
            "http" => (Scheme::Http, Some(80)),
            "https" => (Scheme::Https, Some(443)),
            "ws" => (Scheme::Ws, Some(80)),
            "wss" => (Scheme::Wss, Some(443)),
            "tcp" => (Scheme::Tcp, None),
            "udp" => (Scheme::Udp, None),
            "mongodb" => (Scheme::Mongodb, Some(27017)),
            _ => bail!("the scheme must be http, https, ws, wss, tcp, udp or mongodb"),
        };
        let rest = rest.split('#').next().unwrap_or(rest);
        let (authority, path) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        let (credentials, authority) = match authority.rsplit_once('@') {
            Some((credentials, authority)) => (Some(credentials), authority),
            None => (None, authority),
        };
        let (host, port) = split_host(authority)?;
        let slash = if path.starts_with('/') { "" } else { "/" };
        Ok(Self {
            scheme,
            credentials: credentials.map(|c| percent_decode_str(c).decode_utf8_lossy().into()),
            authority: authority.to_owned(),
            host: host.to_owned(),
            port: port
                .or(default_port)
                .context("add a port, as in host:8078")?,
            path: format!("{slash}{}", utf8_percent_encode(path, UNSENDABLE)),
        })
    }

    /// An HTTP URL whose path ends before the first placeholder, and the whole path.
    pub(super) fn parse_template(template: &Template) -> anyhow::Result<(Self, Template)> {
        let (start, rest) = template.split_url();
        let start = String::from_utf8_lossy(start);
        let after_scheme = split_scheme(&start).map_or(&*start, |(_, rest)| rest);
        ensure!(
            rest.fixed().is_some() || after_scheme.contains(['/', '?']),
            "only the path and the query can differ from call to call; put a / after the host"
        );
        let url = Self::parse(&start)?;
        ensure!(
            matches!(url.scheme, Scheme::Http | Scheme::Https),
            "it is not HTTP"
        );
        let mut path = Template::literal(url.path.clone());
        path.append(&rest);
        Ok((url, path))
    }

    /// The scheme, the host and the port.
    pub(crate) fn origin(&self) -> String {
        let scheme = if self.is_secure() { "https" } else { "http" };
        format!("{scheme}://{}", self.authority)
    }

    /// `host` (port 8079), `host:port`, `http://host` or `https://host`.
    pub(crate) fn parse_grpc(text: &str) -> anyhow::Result<Self> {
        let text = text.strip_prefix("dns:///").unwrap_or(text);
        Self::parse_address(text, GRPC_PORT)
    }

    /// A host without a path, at `default_port` unless it has a port or a scheme.
    pub(super) fn parse_address(text: &str, default_port: u16) -> anyhow::Result<Self> {
        let mut url = match text.parse::<Ipv6Addr>() {
            Ok(address) => Self::parse(&format!("[{address}]")),
            Err(_) => Self::parse(text),
        }?;
        ensure!(
            matches!(url.scheme, Scheme::Http | Scheme::Https) && url.path == "/",
            "expected a host or host:port, without a path"
        );
        if split_scheme(text).is_none() && split_host(&url.authority)?.1.is_none() {
            url.port = default_port;
            url.authority = format!("{}:{default_port}", url.authority.trim_end_matches(':'));
        }
        Ok(url)
    }

    pub(crate) fn is_secure(&self) -> bool {
        matches!(self.scheme, Scheme::Https | Scheme::Wss)
    }

    pub(crate) fn same_origin(&self, other: &Self) -> bool {
        (self.scheme, self.port) == (other.scheme, other.port)
            && self.host.eq_ignore_ascii_case(&other.host)
    }

    /// Where a `Location` header leads from here.
    pub(crate) fn join(&self, location: &str) -> anyhow::Result<Self> {
        let scheme = if self.is_secure() { "https:" } else { "http:" };
        let origin = self.origin();
        let path = self.path.split('?').next().unwrap_or("/");
        let mut url = Self::parse(&match location.bytes().next() {
            _ if split_scheme(location).is_some() => location.to_owned(),
            _ if location.starts_with("//") => format!("{scheme}{location}"),
            Some(b'/') => format!("{origin}{location}"),
            Some(b'?') => format!("{origin}{path}{location}"),
            _ => {
                let folder = path.rsplit_once('/').map_or("", |(folder, _)| folder);
                format!("{origin}{folder}/{location}")
            }
        })?;
        ensure!(
            matches!(url.scheme, Scheme::Http | Scheme::Https),
            "it is not HTTP"
        );
        url.path = remove_dots(&url.path);
        Ok(url)
    }

    pub(crate) fn is_http(text: &str) -> bool {
        let scheme = split_scheme(text).map_or("http", |(scheme, _)| scheme);
        matches!(&*scheme.to_ascii_lowercase(), "http" | "https")
    }

    /// Whether `text` leaves out the scheme, so that `http://` is assumed. A variable may hold it.
    pub(crate) fn lacks_scheme(text: &str) -> bool {
        split_scheme(text).is_none() && !text.starts_with("{env:")
    }
}

fn split_scheme(text: &str) -> Option<(&str, &str)> {
    let parts = text.split_once("://");
    parts.filter(|(scheme, _)| !scheme.contains(['/', '?', ':']))
}

fn split_host(authority: &str) -> anyhow::Result<(&str, Option<u16>)> {
    let (host, port) = match authority.strip_prefix('[') {
        Some(rest) => rest
            .split_once(']')
            .filter(|(host, _)| host.parse::<Ipv6Addr>().is_ok())
            .context("the brackets must hold an IPv6 address")?,
        None => {
            let parts = authority.split_at(authority.find(':').unwrap_or(authority.len()));
            let allowed = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
            ensure!(
                parts.0.chars().all(allowed),
                "the host is not a name or an address"
            );
            parts
        }
    };
    let port = match port {
        "" | ":" => None,
        _ => {
            let number = port.strip_prefix(':').and_then(|port| port.parse().ok());
            let number = number.filter(|&number| number > 0);
            Some(number.context("the port must be a number from 1 to 65535")?)
        }
    };
    match (host, port) {
        ("", None) => bail!("the host is missing"),
        // As in Go, `:8080` is this machine.
        ("", Some(_)) => Ok(("localhost", port)),
        _ => Ok((host, port)),
    }
}

/// RFC 3986, section 5.2.4.
fn remove_dots(target: &str) -> String {
    let (path, query) = target.split_at(target.find('?').unwrap_or(target.len()));
    let mut kept = Vec::new();
    for segment in path.split('/').skip(1) {
        match segment {
            "." => {}
            ".." => drop(kept.pop()),
            _ => kept.push(segment),
        }
    }
    if path.ends_with("/.") || path.ends_with("/..") {
        kept.push("");
    }
    format!("/{}{query}", kept.join("/"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parts(url: anyhow::Result<Url>) -> String {
        let url = url.unwrap();
        format!("{:?} {} {} {}", url.scheme, url.host, url.port, url.path)
    }

    #[test]
    fn targets_parse_as_in_fortio() {
        for (text, expected) in [
            ("svc", "Http svc 80 /"),
            (":8080/a", "Http localhost 8080 /a"),
            ("svc:81?u=http://x#top", "Http svc 81 /?u=http://x"),
            (
                "HTTPS://u:p@[::1]/{uuid} é",
                "Https ::1 443 /{uuid}%20%C3%A9",
            ),
            ("tcp://svc:8078/", "Tcp svc 8078 /"),
        ] {
            assert_eq!(parts(Url::parse(text)), expected);
        }
        for text in [
            "", "http://", "ftp://a", "a:0", "a:65536", "a b", "tcp://a", "[a]", "a/\r\n",
        ] {
            assert!(Url::parse(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn grpc_targets_have_their_own_default_ports() {
        for (text, port) in [
            ("a", 8079),
            ("::1", 8079),
            ("a:1", 1),
            ("http://a", 80),
            ("https://a/", 443),
        ] {
            assert_eq!(Url::parse_grpc(text).unwrap().port, port, "{text}");
        }
    }

    #[test]
    fn locations_resolve_against_the_request() {
        let base = Url::parse("https://a:1/b/c?d").unwrap();
        for (location, expected) in [
            ("/x", "Https a 1 /x"),
            ("x?y", "Https a 1 /b/x?y"),
            ("../../x/.", "Https a 1 /x/"),
            ("?y", "Https a 1 /b/c?y"),
            ("//z/x", "Https z 443 /x"),
            ("http://z", "Http z 80 /"),
        ] {
            assert_eq!(parts(base.join(location)), expected);
        }
        assert!(base.join("tcp://z:1").is_err());
    }
}
