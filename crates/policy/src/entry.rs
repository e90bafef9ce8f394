//! Istio's `ServiceEntry`: a host outside the mesh that workloads may reach.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::{Diagnostic, Diagnostics, Severity};

/// A checked `ServiceEntry`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServiceEntry {
    /// The resource's name.
    pub name: String,
    /// Its namespace.
    pub namespace: String,
    /// The file and line that define it.
    pub origin: (String, u32),
    /// In lower case; never empty. One that starts with `*.` stands for every name under the rest.
    pub hosts: Vec<String>,
    /// The destinations that mean this entry.
    pub addresses: Vec<IpNet>,
    /// The ports that callers use.
    pub ports: Vec<Port>,
    /// Where its connections go.
    pub resolution: Resolution,
    /// The gateway that its label `istio.io/use-waypoint` names.
    pub gateway: Option<String>,
    /// The namespaces that may use it; `None` for all.
    pub export_to: Option<Vec<String>>,
}

impl ServiceEntry {
    /// An error about the entry as a whole, at its line.
    pub fn error(&self, problem: &str) -> Diagnostics {
        let (
            (file, line),
            Self {
                namespace, name, ..
            },
        ) = (&self.origin, self);
        let message = format!("ServiceEntry {namespace}/{name}: {problem}");
        Diagnostic::new(Severity::Error, file, message)
            .on_line(*line)
            .into()
    }
}

/// One port of a [`ServiceEntry`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    /// What callers dial.
    pub number: u16,
    /// What the host listens on.
    pub target: u16,
    /// Where a connection names its host, if it does.
    pub naming: Option<Naming>,
    /// Where connections go under [`Resolution::Endpoints`].
    pub endpoints: Vec<Endpoint>,
}

/// Where a client's first bytes name the host that it wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Naming {
    /// In the TLS server name.
    Tls,
    /// In the `Host` of an HTTP/1 request.
    Http,
    /// In whichever of the two it speaks.
    Either,
}

/// Where the connections of a [`ServiceEntry`] go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resolution {
    /// To the address that the caller dialled.
    Original,
    /// To the port's endpoints.
    Endpoints,
    /// To the addresses that DNS gives for the host.
    Host,
}

/// A place to dial.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// Its address or name.
    pub host: Host,
    /// Its port.
    pub port: u16,
    /// Its share of the connections; at least 1.
    pub weight: u32,
}

/// An address, or a name that stands for some.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Host {
    Address(IpAddr),
    Name(String),
}

impl Host {
    /// `None` unless `text` is an IP address or a DNS name.
    pub fn parse(text: &str) -> Option<Self> {
        match text.parse::<IpAddr>() {
            Ok(ip) => Some(Self::Address(ip.to_canonical())),
            Err(_) => dns_name(text).map(Self::Name),
        }
    }
}

/// `text` in lower case and without a final dot, if it is a DNS name.
///
/// A last label of digits is refused, since resolvers read names like `127.1` as addresses.
pub fn dns_name(text: &str) -> Option<String> {
    let name = text.strip_suffix('.').unwrap_or(text);
    let is_label = |label: &str| {
        let fits = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        (1..=63).contains(&label.len()) && label.bytes().all(fits)
    };
    let last = name.rsplit('.').next()?;
    let is_numeric = last.bytes().all(|byte| byte.is_ascii_digit());
    (name.len() <= 253 && name.split('.').all(is_label) && !is_numeric)
        .then(|| name.to_ascii_lowercase())
}
