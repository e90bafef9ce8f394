//! The form that Istio's and ztunnel's authorization policies both take before they are indexed.
//!
//! A rule needs all of its clauses, a clause one of its entries, an entry all of its conditions,
//! and a condition one of its values (or none of them, if it is negated).

use std::fmt;
use std::sync::Arc;

use http::HeaderName;
use ipnet::IpNet;

#[derive(Debug)]
pub(crate) struct Policy {
    pub namespace: String,
    pub name: String,
    /// `None` for a policy in ztunnel's form.
    pub file: Option<Arc<str>>,
    pub action: Action,
    pub dry_run: bool,
    /// The external authorizer of a CUSTOM policy.
    pub provider: Option<String>,
    pub rules: Vec<Rule>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Allow,
    Deny,
    Audit,
    Custom,
}

#[derive(Debug)]
pub(crate) struct Rule {
    pub line: u32,
    pub clauses: Box<[Clause]>,
}

/// A `from` list, a `to` list or one `when` condition. With no entries it is false.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Clause {
    pub entries: Box<[Entry]>,
}

/// One `source` or `operation`. With no conditions it is true.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    pub conditions: Box<[Condition]>,
}

#[derive(Debug)]
pub(crate) struct Condition {
    pub attribute: Attribute,
    pub negated: bool,
    /// Never empty, and all of the kinds that suit `attribute`.
    pub values: Box<[Value]>,
    pub line: u32,
}

/// Where a condition is written is no part of its meaning.
impl PartialEq for Condition {
    fn eq(&self, other: &Self) -> bool {
        let Self {
            attribute,
            negated,
            values,
            line: _,
        } = self;
        (attribute, negated, values) == (&other.attribute, &other.negated, &other.values)
    }
}

impl Eq for Condition {}

impl Policy {
    /// Whether the two differ at most in their names and in where they are written.
    pub(crate) fn decides_as(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.rules.iter(), other.rules.iter());
        (self.action, self.dry_run) == (other.action, other.dry_run)
            && ours.map(|it| &it.clauses).eq(theirs.map(|it| &it.clauses))
    }
}

impl Rule {
    pub(crate) fn conditions(&self) -> impl Iterator<Item = &Condition> {
        let entries = self.clauses.iter().flat_map(|clause| &clause.entries);
        entries.flat_map(|entry| &entry.conditions)
    }

    pub(crate) fn tests(&self, attribute: &Attribute) -> bool {
        self.conditions().any(|it| it.attribute == *attribute)
    }

    /// The highest layer that any of the rule's conditions reads.
    pub(crate) fn layer(&self) -> Layer {
        let layers = self
            .conditions()
            .map(|condition| condition.attribute.layer());
        layers.max().unwrap_or(Layer::Connection)
    }
}

/// How much of the traffic must be understood to know an attribute.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Layer {
    Connection,
    /// Known on TCP, but a request's `x-forwarded-for` can change it.
    Forwarded,
    Http,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Attribute {
    Text(Text),
    Address(Address),
    Port,
    /// Istio's reading: a glob that must follow some `/ns/` of the identity.
    Namespace,
    ServiceAccount,
    RequestPrincipal,
    Header(HeaderName),
    /// The names that lead to a claim, outermost first.
    Claim(Box<[Box<str>]>),
}

/// The attributes that are at most one string.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Text {
    Principal,
    TrustDomain,
    /// ztunnel's reading: the identity's namespace, or an empty string for plaintext.
    PeerNamespace,
    Sni,
    /// The authority, in lower case.
    Host,
    Authority,
    Method,
    Scheme,
    Path,
    /// The path and the query.
    Target,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Address {
    Source,
    Remote,
    Destination,
}

impl Attribute {
    /// Whether a rule's values for it could be credentials, as with an API key in a header or a query.
    pub(crate) fn may_be_secret(&self) -> bool {
        matches!(self, Self::Header(_) | Self::Text(Text::Target))
    }

    /// Whether only a caller with a mesh certificate has it.
    pub(crate) fn is_peer_identity(&self) -> bool {
        matches!(
            self,
            Self::Text(Text::Principal | Text::TrustDomain)
                | Self::Namespace
                | Self::ServiceAccount
        )
    }

    pub(crate) fn layer(&self) -> Layer {
        match self {
            Self::Text(Text::Principal | Text::TrustDomain | Text::PeerNamespace | Text::Sni)
            | Self::Address(Address::Source | Address::Destination)
            | Self::Port
            | Self::Namespace
            | Self::ServiceAccount => Layer::Connection,
            Self::Address(Address::Remote) => Layer::Forwarded,
            Self::Text(_) | Self::RequestPrincipal | Self::Header(_) | Self::Claim(_) => {
                Layer::Http
            }
        }
    }
}

impl fmt::Display for Attribute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Text(Text::Principal) => "principal",
            Self::Text(Text::TrustDomain) => "trust domain",
            Self::Text(Text::PeerNamespace) | Self::Namespace => "namespace",
            Self::Text(Text::Sni) => "SNI",
            Self::Text(Text::Host | Text::Authority) => "host",
            Self::Text(Text::Method) => "method",
            Self::Text(Text::Scheme) => "scheme",
            Self::Text(Text::Path) => "path",
            Self::Text(Text::Target) => "path with query",
            Self::Address(Address::Source) => "source address",
            Self::Address(Address::Remote) => "remote address",
            Self::Address(Address::Destination) => "destination address",
            Self::Port => "port",
            Self::ServiceAccount => "service account",
            Self::RequestPrincipal => "request principal",
            Self::Header(name) => return write!(f, "header {name}"),
            Self::Claim(path) => return write!(f, "claim [{}]", path.join("][")),
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Value {
    Pattern(Pattern),
    /// A path with `{*}` or `{**}` segments, already checked.
    Template(Box<str>),
    /// A namespace in which every star is a wildcard.
    Glob(Box<str>),
    /// An issuer and a subject, or a namespace and a service account.
    Pair(Box<(Pattern, Pattern)>),
    /// With its host bits cleared.
    Network(IpNet),
    Port(u16),
}

impl Value {
    pub(crate) fn account(namespace: &str, name: &str) -> Self {
        Self::Pair(Box::new((
            Pattern::Exact(namespace.into()),
            Pattern::Exact(name.into()),
        )))
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pattern(pattern) => pattern.fmt(f),
            Self::Template(text) | Self::Glob(text) => f.write_str(text),
            Self::Pair(pair) => write!(f, "{}/{}", pair.0, pair.1),
            Self::Network(network) => network.fmt(f),
            Self::Port(port) => port.fmt(f),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Pattern {
    Exact(Box<str>),
    Prefix(Box<str>),
    Suffix(Box<str>),
    NonEmpty,
}

impl Pattern {
    /// Reads Istio's notation, in which only a first or else a last star is a wildcard.
    pub(crate) fn parse(text: &str) -> Self {
        if text == "*" {
            Self::NonEmpty
        } else if let Some(suffix) = text.strip_prefix('*') {
            Self::Suffix(suffix.into())
        } else if let Some(prefix) = text.strip_suffix('*') {
            Self::Prefix(prefix.into())
        } else {
            Self::Exact(text.into())
        }
    }

    /// As [`Self::parse`], except that a lone star also matches an empty header.
    pub(crate) fn parse_for_header(text: &str) -> Self {
        match Self::parse(text) {
            Self::NonEmpty => Self::Prefix("".into()),
            pattern => pattern,
        }
    }

    /// The text that is compared literally.
    pub(crate) fn literal(&self) -> &str {
        match self {
            Self::Exact(text) | Self::Prefix(text) | Self::Suffix(text) => text,
            Self::NonEmpty => "",
        }
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exact(text) => f.write_str(text),
            Self::Prefix(text) => write!(f, "{text}*"),
            Self::Suffix(text) => write!(f, "*{text}"),
            Self::NonEmpty => f.write_str("*"),
        }
    }
}

/// The operator for one segment of a path template.
pub(crate) const ONE_SEGMENT: &str = "{*}";
/// The operator for one or more segments, which may be empty.
pub(crate) const ANY_SEGMENTS: &str = "{**}";

/// Whether a template's operators can match this byte within a segment.
pub(crate) fn is_segment_byte(byte: u8) -> bool {
    matches!(byte, b'!' | b'$'..=b'.' | b'0'..=b';' | b'=' | b'@'..=b'Z' | b'_' | b'a'..=b'z' | b'~')
}
