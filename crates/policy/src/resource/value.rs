//! The meaning of a condition's key, and of each of its values.

use std::net::IpAddr;

use culvert_yaml::{advice, quoted};
use http::HeaderName;
use ipnet::IpNet;
use smallvec::SmallVec;

use super::Options;
use super::rule::{
    ANY_SEGMENTS, Address, Attribute, ONE_SEGMENT, Pattern, Text, Value, is_segment_byte,
};
use super::trust_domain::{domains, principals};

/// Bounds the recursion when a path is matched, or a token's claims are walked.
const MAX_PARTS: usize = 128;

const KEYS: [&str; 14] = [
    "request.headers[NAME]",
    "request.auth.claims[NAME]",
    "request.auth.principal",
    "request.auth.audiences",
    "request.auth.presenter",
    "source.ip",
    "remote.ip",
    "source.namespace",
    "source.principal",
    "source.serviceAccount",
    "source.trustDomain",
    "destination.ip",
    "destination.port",
    "connection.sni",
];

pub(super) struct Context<'a> {
    /// The policy's own namespace.
    pub namespace: &'a str,
    pub options: &'a Options,
}

/// What is wrong with a piece of text, and what to do about it.
pub(super) struct Problem {
    pub message: String,
    pub help: String,
}

impl Problem {
    pub(super) fn new(text: &str, complaint: &str, help: impl Into<String>) -> Self {
        Self {
            message: format!("{} {complaint}", quoted(text)),
            help: help.into(),
        }
    }
}

/// The attribute that a `when` key names.
pub(super) fn attribute(key: &str) -> Result<Attribute, Problem> {
    let (name, brackets) = key.split_at(key.find('[').unwrap_or(key.len()));
    let inside = || {
        let inside = brackets
            .strip_prefix('[')
            .and_then(|rest| rest.strip_suffix(']'));
        inside.filter(|inside| !inside.is_empty()).ok_or_else(|| {
            Problem::new(
                key,
                "needs a name in brackets",
                format!("write it like `{name}[NAME]`"),
            )
        })
    };
    Ok(match key {
        "source.ip" => Attribute::Address(Address::Source),
        "remote.ip" => Attribute::Address(Address::Remote),
        "destination.ip" => Attribute::Address(Address::Destination),
        "destination.port" => Attribute::Port,
        "source.namespace" => Attribute::Namespace,
        "source.principal" => Attribute::Text(Text::Principal),
        "source.serviceAccount" => Attribute::ServiceAccount,
        "source.trustDomain" => Attribute::Text(Text::TrustDomain),
        "connection.sni" => Attribute::Text(Text::Sni),
        "request.auth.principal" => Attribute::RequestPrincipal,
        "request.auth.audiences" => Attribute::Claim(["aud".into()].into()),
        "request.auth.presenter" => Attribute::Claim(["azp".into()].into()),
        _ if name == "request.headers" => header(inside()?)?,
        _ if name == "request.auth.claims" => claim(inside()?)?,
        _ => return Err(unknown_key(key, name)),
    })
}

fn unknown_key(key: &str, name: &str) -> Problem {
    match name {
        _ if name.starts_with("experimental.envoy.filters.") => Problem::new(
            key,
            "reads an Envoy filter's data, which is not supported",
            "remove this condition",
        ),
        _ if name.len() < key.len() => Problem::new(
            key,
            "is not a condition key",
            advice(&format!("{name}[NAME]"), &KEYS),
        ),
        _ => Problem::new(key, "is not a condition key", advice(name, &KEYS)),
    }
}

fn header(name: &str) -> Result<Attribute, Problem> {
    Ok(match name.to_ascii_lowercase().as_str() {
        ":authority" | "host" => Attribute::Text(Text::Authority),
        ":method" => Attribute::Text(Text::Method),
        ":path" => Attribute::Text(Text::Target),
        ":scheme" => Attribute::Text(Text::Scheme),
        _ => Attribute::Header(header_name(name)?),
    })
}

pub(super) fn header_name(name: &str) -> Result<HeaderName, Problem> {
    HeaderName::try_from(name).map_err(|_| {
        Problem::new(
            name,
            "is not a header name",
            "use letters, digits, `-` and `_`",
        )
    })
}

/// `inside` is the key's part between its first and last bracket.
fn claim(inside: &str) -> Result<Attribute, Problem> {
    let names: Box<[Box<str>]> = inside.split("][").map(Box::from).collect();
    if names.len() > MAX_PARTS {
        let help = format!("use at most {MAX_PARTS} pairs of brackets");
        return Err(Problem::new(inside, "is nested too deeply", help));
    }
    // Where the brackets do not pair up, Istio takes all of it for one name.
    let is_paired = names.iter().all(|name| !name.contains(['[', ']']));
    Ok(Attribute::Claim(if is_paired {
        names
    } else {
        [inside.into()].into()
    }))
}

/// What `text` stands for: one value, or one for each name of the mesh's trust domain.
pub(super) fn parse(
    attribute: &Attribute,
    text: &str,
    context: &Context<'_>,
) -> Result<SmallVec<[Value; 1]>, Problem> {
    let each = |patterns: Vec<Pattern>| Ok(patterns.into_iter().map(Value::Pattern).collect());
    let value = match attribute {
        Attribute::Text(Text::Principal) => return each(principals(text, context.options)),
        Attribute::Text(Text::TrustDomain) => {
            return each(domains(trust_domain(text)?, context.options));
        }
        Attribute::Text(Text::Path) if text.contains(['{', '}']) => template(text)?,
        Attribute::Text(Text::Host) => {
            Value::Pattern(Pattern::parse_for_header(&text.to_ascii_lowercase()))
        }
        Attribute::Text(Text::Authority) | Attribute::Header(_) => {
            Value::Pattern(Pattern::parse_for_header(text))
        }
        Attribute::Text(_) | Attribute::Claim(_) => Value::Pattern(Pattern::parse(text)),
        Attribute::Address(_) => Value::Network(network(text)?),
        Attribute::Port => Value::Port(port(text)?),
        Attribute::Namespace => Value::Glob(text.into()),
        Attribute::ServiceAccount => service_account(text, context.namespace)?,
        Attribute::RequestPrincipal => Value::Pair(Box::new(request_principal(text))),
    };
    Ok([value].into())
}

fn trust_domain(text: &str) -> Result<Pattern, Problem> {
    let pattern = Pattern::parse(text);
    if pattern.literal().contains(['/', '*']) {
        let help = "leave out `/`, and use at most one `*`, at the start or the end";
        return Err(Problem::new(text, "is not a trust domain", help));
    }
    Ok(pattern)
}

fn template(text: &str) -> Result<Value, Problem> {
    let invalid = |help: &str| Err(Problem::new(text, "is not a valid path template", help));
    let Some(segments) = text.strip_prefix('/').filter(|rest| !rest.starts_with('/')) else {
        return invalid("start it with exactly one `/`");
    };
    if segments.split('/').count() > MAX_PARTS {
        return invalid(&format!("use at most {MAX_PARTS} segments"));
    }
    let mut is_after_any = false;
    for segment in segments.trim_end_matches('/').split('/') {
        match segment {
            ONE_SEGMENT | ANY_SEGMENTS if is_after_any => {
                return invalid("no operator may follow `{**}`");
            }
            ONE_SEGMENT | ANY_SEGMENTS => is_after_any = segment == ANY_SEGMENTS,
            _ if segment.contains(['{', '}']) => {
                return invalid("braces are allowed only as a whole segment, `{*}` or `{**}`");
            }
            _ if segment.contains('*') => return invalid("a template cannot also use a plain `*`"),
            _ if segment.is_empty() || !segment.bytes().all(is_segment_byte) => {
                return invalid("each other segment needs letters, digits or `-._~%!$&'()+,;:@=`");
            }
            _ => {}
        }
    }
    Ok(Value::Template(text.into()))
}

/// The standard library refuses leading zeros, as Go does, where `IpNet`'s own parser would not.
fn network(text: &str) -> Result<IpNet, Problem> {
    let parsed = match text.split_once('/') {
        None => text.parse::<IpAddr>().ok().map(IpNet::from),
        Some((address, length)) => (|| {
            let bits = length
                .parse::<u8>()
                .ok()
                .filter(|bits| bits.to_string() == length)?;
            IpNet::new(address.parse().ok()?, bits).ok()
        })(),
    };
    let help = "write it like 10.1.2.3, 10.1.0.0/16 or fd00::/8";
    parsed
        .map(|network| network.trunc())
        .ok_or_else(|| Problem::new(text, "is not an IP address or CIDR block", help))
}

fn port(text: &str) -> Result<u16, Problem> {
    let parsed = text.parse().ok().filter(|_| !text.starts_with('+'));
    parsed.ok_or_else(|| {
        Problem::new(
            text,
            "is not a port",
            "list each number, up to 65535; there are no wildcards or ranges",
        )
    })
}

fn service_account(text: &str, own_namespace: &str) -> Result<Value, Problem> {
    let (namespace, name) = text.split_once('/').unwrap_or((own_namespace, text));
    if text.starts_with('/') || name.is_empty() || name.contains('/') || text.contains('*') {
        let help = "write `namespace/name`, or `name` in the policy's namespace, without wildcards";
        return Err(Problem::new(text, "is not a service account", help));
    }
    Ok(Value::account(namespace, name))
}

/// Patterns for the issuer and the subject. An issuer may contain slashes, so the last one splits.
fn request_principal(text: &str) -> (Pattern, Pattern) {
    let exact = |text: &str| Pattern::Exact(text.into());
    match text.rsplit_once('/') {
        Some((issuer, subject)) if text.starts_with('*') => {
            (Pattern::parse(issuer), exact(subject))
        }
        Some((issuer, "*")) => (exact(issuer), Pattern::NonEmpty),
        Some((issuer, subject)) => match subject.strip_suffix('*') {
            Some(prefix) => (exact(issuer), Pattern::Prefix(prefix.into())),
            None => (exact(issuer), exact(subject)),
        },
        None if text.starts_with('*') => (Pattern::NonEmpty, Pattern::parse(text)),
        None if text.ends_with('*') => (Pattern::parse(text), Pattern::NonEmpty),
        None => (exact(text), exact("")),
    }
}
