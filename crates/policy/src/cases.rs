//! The files of a policy test: a workload, requests, and the decisions expected for them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use culvert_proto::h1::parse_request;
use culvert_proto::head::{Head, Invalid};
use culvert_yaml::{Diagnostics, File, quoted};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Connection, Decision, Workload};

/// Reads a workload's `namespace` and `labels` from JSON or YAML.
pub fn read_workload(file: &File) -> Result<Workload, Diagnostics> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase", deny_unknown_fields)]
    struct Written {
        namespace: String,
        labels: Option<BTreeMap<String, String>>,
        tcp_ports: Option<BTreeSet<u16>>,
    }
    let Written {
        namespace,
        labels,
        tcp_ports,
    } = file.parse_yaml()?;
    Ok(Workload {
        namespace,
        labels: labels.unwrap_or_default(),
        tcp_ports: tcp_ports.unwrap_or_default(),
        ..Workload::default()
    })
}

/// Reads JSON objects, usually one on each line, each with the number of its first line.
pub fn read_lines<T: DeserializeOwned>(file: &File) -> Result<Vec<(usize, T)>, Diagnostics> {
    let text = file.text()?;
    let mut stream = serde_json::Deserializer::from_str(&text).into_iter();
    let mut items = Vec::new();
    let (mut line, mut counted) = (1, 0);
    loop {
        let start = text.len() - text[stream.byte_offset()..].trim_start().len();
        line += text[counted..start].matches('\n').count();
        counted = start;
        match stream.next() {
            Some(Ok(item)) => items.push((line, item)),
            Some(Err(error)) => {
                let message = error.to_string();
                let message = message
                    .rsplit_once(" at line ")
                    .map_or(&*message, |(what, _)| what);
                let message = format!("{message}; each line must be one JSON object");
                return Err(file.error_at(error.line(), error.column(), message));
            }
            None => return Ok(items),
        }
    }
}

/// The name of a request, which is echoed as it was written.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(untagged, expecting = "an `id` must be a string or a whole number")]
pub enum Id {
    /// A string.
    Text(String),
    /// A number.
    Number(i64),
}

impl std::fmt::Display for Id {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Text(text) => write!(f, "{}", text.escape_debug()),
            Self::Number(number) => number.fmt(f),
        }
    }
}

/// One line of a requests file: a connection, and perhaps an HTTP request on it.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Request {
    /// Names the request in the output.
    pub id: Id,
    /// The caller.
    pub source: Source,
    /// The workload's address.
    pub destination: Destination,
    /// The TLS server name.
    pub sni: Option<String>,
    /// Absent for opaque TCP.
    pub http: Option<Http>,
    /// The decision that the request should get.
    pub expect: Option<Decision>,
}

/// The caller of a [`Request`].
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Source {
    /// The peer's address.
    pub ip: IpAddr,
    /// Its mesh identity. Absent for plaintext.
    pub principal: Option<String>,
}

/// Where a [`Request`] goes.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Destination {
    /// The workload's address.
    pub ip: IpAddr,
    /// The application's port.
    pub port: u16,
}

/// The head of an HTTP request.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Http {
    /// The method.
    pub method: String,
    /// The `Host` header.
    pub host: String,
    /// The raw target, with its query.
    pub path: String,
    /// Names and values, in order.
    #[serde(default)]
    pub headers: Vec<(String, String)>,
}

/// One line of a file of expected decisions. Other members are ignored, so saved output serves.
#[derive(Clone, Debug, Deserialize)]
pub struct Expected {
    /// The request's id.
    pub id: Id,
    /// What it should get.
    pub decision: Decision,
}

impl Request {
    /// The connection that carries the request.
    pub fn connection(&self) -> Connection {
        let mut connection = Connection::new(
            self.source.ip,
            SocketAddr::new(self.destination.ip, self.destination.port),
        );
        if let Some(principal) = self
            .source
            .principal
            .as_deref()
            .filter(|text| !text.is_empty())
        {
            connection = connection.with_principal(principal);
        }
        if let Some(sni) = self.sni.as_deref().filter(|text| !text.is_empty()) {
            connection = connection.with_sni(sni);
        }
        connection
    }
}

impl Http {
    /// The request as an HTTP/1.1 server would hand it over, or why a server would answer 400.
    pub fn to_head(&self) -> Result<Head, String> {
        let invalid = |what: &str, text: &str| format!("{} is not a valid {what}", quoted(text));
        let mut head = Head::default();
        let line = format!("GET {} HTTP/1.1\r\n\r\n", self.path);
        if self.path.contains(' ')
            || parse_request(line.as_bytes(), &mut head) != Ok(Some(line.len()))
        {
            return Err(invalid("request target", &self.path));
        }
        head.set_method(self.method.as_bytes())
            .map_err(|_| invalid("method", &self.method))?;
        let headers = self
            .headers
            .iter()
            .map(|(name, value)| (name.as_str(), value));
        for (name, value) in [("host", &self.host)].into_iter().chain(headers) {
            head.append(name.as_bytes(), value.as_bytes())
                .map_err(|error| match error {
                    Invalid::Name => invalid("header name", name),
                    _ => invalid("header value", value),
                })?;
        }
        Ok(head)
    }
}
