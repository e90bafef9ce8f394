//! Which proxy, if any, a target is reached through.

use std::net::IpAddr;

use http::Uri;
use http::uri::{Authority, Scheme};
use hyper_util::client::proxy::matcher::Matcher;

use crate::{Proxy, authority};

/// The three variables. The default has none set.
#[derive(Default)]
pub struct Proxies {
    http: Option<Variable>,
    https: Option<Variable>,
    no_proxy: String,
}

struct Variable {
    name: &'static str,
    value: String,
}

/// A variable that applies to the target, and names no proxy that can be used. Its value may hold a
/// password, so only its name is given.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{variable} must have the form http://[user:password@]host:port, or NO_PROXY must name the host"
)]
pub struct UnusableProxy {
    /// Its name.
    pub variable: &'static str,
}

impl Proxies {
    /// Reads the process's environment.
    pub fn from_env() -> Self {
        Self::read(|name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()))
    }

    fn read(get: impl Fn(&str) -> Option<String>) -> Self {
        let first = |names: [&'static str; 2]| {
            names.into_iter().find_map(|name| {
                let value = get(name)?.trim().to_owned();
                (!value.is_empty()).then_some(Variable { name, value })
            })
        };
        Self {
            http: first(["HTTP_PROXY", "http_proxy"]),
            https: first(["HTTPS_PROXY", "https_proxy"]),
            no_proxy: first(["NO_PROXY", "no_proxy"]).map_or_else(String::new, |it| it.value),
        }
    }

    /// The proxy for `host`, which has no brackets. Loopback is always reached directly.
    pub fn choose(
        &self,
        is_https: bool,
        host: &str,
        port: u16,
    ) -> Result<Option<Proxy>, UnusableProxy> {
        let variable = if is_https { &self.https } else { &self.http };
        let Some(Variable { name, value }) = variable.as_ref().filter(|_| !is_loopback(host))
        else {
            return Ok(None);
        };
        let target = format!("http://{}", authority(host, port)).parse::<Uri>();
        let target = target.map_err(|_| UnusableProxy { variable: name })?;
        let intercept = |proxy: &str| {
            let matcher = Matcher::builder().all(proxy).no(self.exceptions(port));
            matcher.build().intercept(&target)
        };
        // The matcher passes over a proxy that it cannot read, and that must not look like NO_PROXY.
        if intercept("http://proxy").is_none() {
            return Ok(None);
        }
        let proxy = intercept(value).filter(|it| it.uri().scheme() == Some(&Scheme::HTTP));
        let proxy = proxy.ok_or(UnusableProxy { variable: name })?;
        Ok(Some(Proxy {
            host: proxy.uri().host().unwrap_or_default().to_owned(),
            port: proxy.uri().port_u16().unwrap_or(80),
            authorization: proxy.basic_auth().cloned(),
            variable: name,
        }))
    }

    /// `NO_PROXY` for a target at `port`, with the forms that only Go knows put in the matcher's.
    fn exceptions(&self, port: u16) -> String {
        let entries = self.no_proxy.split(',').map(str::trim).filter_map(|entry| {
            if entry == "*" {
                return Some("*,0.0.0.0/0,::/0".to_owned());
            }
            let entry = entry.strip_prefix('*').unwrap_or(entry);
            match entry.parse::<Authority>() {
                Ok(it) if it.port_u16().is_some_and(|only| only != port) => None,
                Ok(it) => Some(it.host().trim_matches(['[', ']']).to_owned()),
                Err(_) => Some(entry.to_owned()),
            }
        });
        Vec::from_iter(entries).join(",")
    }
}

fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost")
        || (host.parse::<IpAddr>()).is_ok_and(|ip| ip.to_canonical().is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxies(variables: &[(&str, &str)]) -> Proxies {
        Proxies::read(|name| Some(variables.iter().find(|it| it.0 == name)?.1.to_owned()))
    }

    #[test]
    fn each_scheme_has_its_own_variable() {
        let proxies = proxies(&[
            ("HTTP_PROXY", ""),
            ("http_proxy", "plain.test:3128"),
            ("HTTPS_PROXY", "http://me:p%40ss@[2001:db8::1]/"),
            ("https_proxy", "unused.test"),
        ]);
        let [plain, secure] =
            [false, true].map(|https| proxies.choose(https, "a.test", 1).unwrap().unwrap());
        assert_eq!(plain.to_string(), "plain.test:3128 (http_proxy)");
        assert_eq!(plain.authorization, None);
        assert_eq!(secure.to_string(), "[2001:db8::1]:80 (HTTPS_PROXY)");
        assert_eq!(secure.authorization.unwrap(), "Basic bWU6cEBzcw==");
    }

    #[test]
    fn exceptions_are_read_as_in_go() {
        for (no_proxy, host, is_direct) in [
            ("", "a.test", false),
            ("", "localhost", true),
            ("", "127.0.0.2", true),
            ("", "::1", true),
            ("*", "a.test", true),
            ("*", "192.0.2.1", true),
            ("b.test, A.test", "www.a.test", true),
            ("a.test", "aa.test", false),
            (".a.test", "www.a.test", true),
            ("*.a.test", "www.a.test", true),
            ("a.test:80", "a.test", true),
            ("a.test:81", "a.test", false),
            ("192.0.2.0/24", "192.0.2.1", true),
            ("192.0.2.0/24", "198.51.100.1", false),
            ("2001:db8::1", "2001:db8::1", true),
            ("[2001:db8::1]:80", "2001:db8::1", true),
        ] {
            let proxies = proxies(&[("HTTP_PROXY", "proxy.test"), ("no_proxy", no_proxy)]);
            let chosen = proxies.choose(false, host, 80).unwrap();
            assert_eq!(chosen.is_none(), is_direct, "{no_proxy:?} and {host}");
        }
    }

    #[test]
    fn a_proxy_that_cannot_be_used_is_not_gone_round() {
        for value in ["socks5://p.test:1", "https://p.test", "ftp://p.test", "a b"] {
            let proxies = proxies(&[("HTTP_PROXY", value), ("NO_PROXY", "near.test")]);
            let refusal = Err(UnusableProxy {
                variable: "HTTP_PROXY",
            });
            assert_eq!(proxies.choose(false, "far.test", 80), refusal);
            assert_eq!(proxies.choose(false, "near.test", 80), Ok(None));
        }
    }
}
