//! The attributes of one connection or request, as both evaluators read them.

use std::borrow::Cow;
use std::net::IpAddr;

use culvert_proto::head::Head;
use serde_json::{Map, Value as Json};

use crate::Connection;
use crate::normalize::{X_FORWARDED_FOR, X_FORWARDED_PROTO};
use crate::resource::rule::{Address, Text};

#[derive(Clone, Copy)]
pub(crate) struct Facts<'a> {
    pub connection: &'a Connection,
    /// Not the connection's own where mTLS is disabled, since Istio then reads no TLS hello.
    pub sni: Option<&'a str>,
    pub request: Option<&'a Head>,
    pub claims: Option<Claims<'a>>,
    /// Another reading of the request's path and query.
    pub target: Option<&'a [u8]>,
    pub ignores_forwarded_for: bool,
}

impl<'a> Facts<'a> {
    pub(crate) fn principal(&self) -> Option<&'a str> {
        self.connection.principal.as_deref()
    }

    /// The values of a header, whose name is in lower case.
    pub(crate) fn header(&self, name: &str) -> impl Iterator<Item = &'a [u8]> {
        (self.request.into_iter()).flat_map(move |request| request.get_all(name))
    }

    pub(crate) fn text(&self, attribute: Text) -> Option<Cow<'a, [u8]>> {
        let text = match attribute {
            Text::Principal => self.principal()?.as_bytes(),
            Text::TrustDomain => self.connection.trust_domain()?.as_bytes(),
            Text::PeerNamespace => self.namespace().unwrap_or_default().as_bytes(),
            Text::Sni => self.sni?.as_bytes(),
            Text::Method => self.request?.method(),
            Text::Path => match self.target {
                Some(target) => target.split(|&byte| byte == b'?').next()?,
                None => self.request?.path(),
            },
            Text::Target => match self.target {
                Some(target) => target,
                None => self.request?.target(),
            },
            Text::Scheme => match self.request?.get(X_FORWARDED_PROTO) {
                Some(scheme @ b"https") => scheme,
                _ => b"http",
            },
            Text::Authority | Text::Host => {
                let authority = self.request?.host()?;
                if attribute == Text::Host && authority.iter().any(u8::is_ascii_uppercase) {
                    return Some(authority.to_ascii_lowercase().into());
                }
                authority
            }
        };
        Some(text.into())
    }

    pub(crate) fn address(&self, attribute: Address) -> IpAddr {
        match attribute {
            Address::Source => self.connection.source,
            Address::Remote if self.ignores_forwarded_for => self.connection.source,
            Address::Remote => self.forwarded_for().unwrap_or(self.connection.source),
            Address::Destination => self.connection.destination.ip(),
        }
    }

    pub(crate) fn port(&self) -> u16 {
        self.connection.destination.port()
    }

    /// Each namespace and account that the identity can be read as having: `/ns/N/`, and later `sa/S`.
    pub(crate) fn service_accounts(&self, mut found: impl FnMut(&'a str, &'a str)) {
        let mut segments = self.principal().unwrap_or_default().split('/');
        segments.next();
        while let Some(segment) = segments.next() {
            if segment != "ns" {
                continue;
            }
            let mut later = segments.clone();
            let namespace = later.next().unwrap_or_default();
            let mut previous = "";
            for segment in later {
                if previous == "sa" {
                    found(namespace, segment);
                }
                previous = segment;
            }
        }
    }

    fn namespace(&self) -> Option<&'a str> {
        self.principal()?
            .split('/')
            .skip(1)
            .skip_while(|segment| *segment != "ns")
            .nth(1)
    }

    fn forwarded_for(&self) -> Option<IpAddr> {
        let chain = self.request?.get(X_FORWARDED_FOR)?;
        let last = chain.rsplit(|&byte| byte == b',').next()?;
        str::from_utf8(last.trim_ascii()).ok()?.parse().ok()
    }
}

/// A verified token's payload.
#[derive(Clone, Copy)]
pub(crate) struct Claims<'a> {
    pub object: &'a Map<String, Json>,
    /// The top-level claims that are lists written with spaces.
    pub spaced: &'a [Box<str>],
}

impl<'a> Claims<'a> {
    /// The issuer and the subject.
    pub(crate) fn principal(&self) -> Option<(&'a str, &'a str)> {
        let whole = |name| {
            self.object
                .get(name)?
                .as_str()
                .filter(|_| !self.is_spaced(name))
        };
        Some((whole("iss")?, whole("sub")?))
    }

    pub(crate) fn is_spaced(&self, name: &str) -> bool {
        self.spaced.iter().any(|spaced| **spaced == *name)
    }

    /// The strings that patterns are tried on, for the claim at `path`.
    pub(crate) fn strings_at(&self, path: &[Box<str>], found: impl FnMut(&'a str)) {
        let Some((first, rest)) = path.split_first() else {
            return;
        };
        let descend = |claim: &'a Json, name: &str| claim.as_object()?.get(name);
        let top = self.object.get(&**first);
        if let Some(claim) = top.and_then(|top| {
            rest.iter()
                .try_fold(top, |claim, name| descend(claim, name))
        }) {
            claim_strings(claim, rest.is_empty() && self.is_spaced(first), found);
        }
    }
}

/// A claim's string, its words if it is `spaced`, or the strings directly in its list.
pub(crate) fn claim_strings<'a>(claim: &'a Json, spaced: bool, mut found: impl FnMut(&'a str)) {
    match claim {
        Json::String(text) if spaced => text
            .split(' ')
            .filter(|word| !word.is_empty())
            .for_each(found),
        Json::String(text) => found(text),
        Json::Array(items) => items.iter().filter_map(Json::as_str).for_each(found),
        _ => {}
    }
}
