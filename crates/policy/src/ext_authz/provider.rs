//! Reads an entry of MeshConfig's `extensionProviders`.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use http::uri::PathAndQuery;
use http::{HeaderName, StatusCode};
use jiff::SignedDuration;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::answer::frames;
use super::names::HeaderNames;
use super::template::{self, Segment};

/// Istio's default.
const TIMEOUT: Duration = Duration::from_secs(600);
/// Stands in for a timeout of zero, which Envoy takes as none.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);

/// The providers of a mesh, by name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Providers(BTreeMap<String, Entry>);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Entry {
    /// An error says why it cannot be used.
    provider: Result<Arc<Provider>, String>,
    /// The application trusts these even while the rest of the entry has a fault.
    to_upstream_on_allow: HeaderNames,
}

/// An external authorizer.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Provider {
    /// What policies call it.
    pub name: String,
    /// The namespace of its service, if that is given.
    pub namespace: Option<String>,
    /// The hostname or address of its service.
    pub host: String,
    /// The service's port.
    pub port: u16,
    /// How long a check may take, connecting included.
    pub timeout: Duration,
    /// Whether requests go on when it fails.
    pub fail_open: bool,
    /// The status of a request that does not.
    pub status_on_error: StatusCode,
    /// Whether it judges bodies too.
    pub wants_body: bool,
    /// How it is asked.
    pub protocol: Protocol,
}

/// The two forms of Envoy's protocol.
#[derive(Debug, PartialEq, Eq, Hash)]
pub enum Protocol {
    /// `envoy.service.auth.v3.Authorization`, which is shown the whole head.
    Grpc,
    /// A copy of the request without its body, to which 200 means yes.
    Http(HttpService),
}

/// What passes to and from an HTTP provider.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct HttpService {
    /// Put before the request's path.
    pub path_prefix: String,
    /// The request's headers that it is shown, besides `Host` and `Authorization`.
    pub request_headers: HeaderNames,
    /// The headers that are added to the check.
    pub additional_headers: Vec<(HeaderName, Vec<Segment>)>,
    /// Its headers that go to the application.
    pub to_upstream_on_allow: HeaderNames,
    /// Its headers that are added to the application's response.
    pub to_downstream_on_allow: HeaderNames,
    /// Its headers that go with a denial. An empty list is all of them.
    pub to_downstream_on_deny: HeaderNames,
}

impl Providers {
    /// Adds an entry of `extensionProviders`. One that has a name and a fault is kept as unusable,
    /// so that it closes only the policies that name it.
    pub fn add(&mut self, entry: &Value) -> Result<(), String> {
        let name = entry["name"].as_str().filter(|it| !it.is_empty());
        let name = name.ok_or("a provider needs a `name`")?;
        let mut to_upstream_on_allow = to_upstream_on_allow(entry).unwrap_or_default();
        let provider = match self.0.get(name) {
            Some(earlier) => {
                to_upstream_on_allow.extend(&earlier.to_upstream_on_allow);
                Err("it is declared twice".to_owned())
            }
            None => Provider::read(name, entry).map(Arc::new),
        };
        let entry = Entry {
            provider,
            to_upstream_on_allow,
        };
        self.0.insert(name.to_owned(), entry);
        self.find(name).map(drop)
    }

    /// Adds the providers of `later`, which replace those of the same names.
    pub fn merge(&mut self, later: &Self) {
        self.0.extend(later.0.clone());
    }

    pub(crate) fn find(&self, name: &str) -> Result<&Arc<Provider>, String> {
        match self.0.get(name).map(|it| &it.provider) {
            Some(Ok(provider)) => Ok(provider),
            Some(Err(why)) => Err(format!("the provider {name:?} cannot be used: {why}")),
            None => Err(format!(
                "the provider {name:?} is not in extensionProviders"
            )),
        }
    }

    /// The `headersToUpstreamOnAllow` of all the `named` providers. A gRPC provider has none.
    pub(crate) fn upstream_headers(&self, named: &BTreeSet<&str>) -> HeaderNames {
        let mut all = HeaderNames::default();
        for entry in named.iter().filter_map(|name| self.0.get(*name)) {
            all.extend(&entry.to_upstream_on_allow);
        }
        all
    }
}

fn to_upstream_on_allow(entry: &Value) -> Option<HeaderNames> {
    let http = Fields(entry.as_object()?.clone()).take("envoyExtAuthzHttp");
    Fields(http.ok()??).names("headersToUpstreamOnAllow").ok()
}

impl Provider {
    fn read(name: &str, entry: &Value) -> Result<Self, String> {
        let mut entry = Fields(entry.as_object().cloned().unwrap_or_default());
        let kinds = (
            entry.take("envoyExtAuthzGrpc")?,
            entry.take("envoyExtAuthzHttp")?,
        );
        let (mut fields, is_http) = match kinds {
            (Some(grpc), None) => (Fields(grpc), false),
            (None, Some(http)) => (Fields(http), true),
            _ => return Err("it needs one of `envoyExtAuthzGrpc` and `envoyExtAuthzHttp`".into()),
        };
        entry.take::<Value>("name")?;
        entry.finish()?;

        let service = fields.parse("service", "a hostname or an address", service)?;
        let (namespace, host) = service.ok_or("it needs a `service`")?;
        let port = fields.parse("port", "from 1 to 65535", |it| {
            it.parse().ok().filter(|&it| it > 0)
        });
        let status = fields.parse("statusOnError", "a status from 200 to 599", |it| {
            StatusCode::from_bytes(it.as_bytes())
                .ok()
                .filter(|it| (200..600).contains(&it.as_u16()))
        });
        // There are no routes, so there is nothing to clear.
        fields.take::<bool>("clearRouteCache")?;
        let provider = Self {
            name: name.to_owned(),
            namespace,
            host,
            port: port?.ok_or("it needs a `port`")?,
            timeout: (fields.parse("timeout", "a duration like 0.5s", timeout)?).unwrap_or(TIMEOUT),
            fail_open: fields.take("failOpen")?.unwrap_or(false),
            status_on_error: status?.unwrap_or(StatusCode::FORBIDDEN),
            wants_body: fields.take::<Value>("includeRequestBodyInCheck")?.is_some(),
            protocol: match is_http {
                true => Protocol::Http(HttpService::read(&mut fields)?),
                false => Protocol::Grpc,
            },
        };
        fields.finish().map(|()| provider)
    }

    /// An item of its lists of headers that matches none.
    pub(crate) fn invalid_header_name(&self) -> Option<&str> {
        let Protocol::Http(http) = &self.protocol else {
            return None;
        };
        let lists = [
            &http.request_headers,
            &http.to_upstream_on_allow,
            &http.to_downstream_on_allow,
            &http.to_downstream_on_deny,
        ];
        lists.into_iter().find_map(HeaderNames::first_invalid)
    }
}

impl HttpService {
    fn read(fields: &mut Fields) -> Result<Self, String> {
        let is_path = |it: &str| {
            it.starts_with('/') && PathAndQuery::try_from(it).is_ok_and(|path| path == it)
        };
        let prefix = fields.parse("pathPrefix", "a path that starts with `/`", |it| {
            is_path(it).then(|| it.to_owned())
        });
        let (listed, deprecated) = (
            fields.names("includeRequestHeadersInCheck")?,
            fields.names("includeHeadersInCheck")?,
        );
        const ADDITIONAL: &str = "includeAdditionalHeadersInCheck";
        let additional: Option<BTreeMap<String, String>> = fields.take(ADDITIONAL)?;
        let additional = additional.into_iter().flatten().map(|(name, value)| {
            let header = HeaderName::try_from(&name)
                .ok()
                .filter(|it| !frames(it.as_ref()));
            let header = header.ok_or_else(|| format!("the header {name:?} cannot be set"))?;
            Ok((header, template::parse(&value)?))
        });
        let additional: Result<_, String> = additional.collect();
        Ok(Self {
            path_prefix: prefix?.unwrap_or_default(),
            request_headers: if listed.is_empty() {
                deprecated
            } else {
                listed
            },
            additional_headers: additional.map_err(|why| format!("`{ADDITIONAL}`: {why}"))?,
            to_upstream_on_allow: fields.names("headersToUpstreamOnAllow")?,
            to_downstream_on_allow: fields.names("headersToDownstreamOnAllow")?,
            to_downstream_on_deny: fields.names("headersToDownstreamOnDeny")?,
        })
    }
}

/// `HOST` or `NAMESPACE/HOST`.
fn service(text: &str) -> Option<(Option<String>, String)> {
    let is_name = |it: &str| {
        !it.is_empty()
            && it
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte))
    };
    let (namespace, host) = text
        .split_once('/')
        .map_or((None, text), |(a, b)| (Some(a), b));
    (namespace.is_none_or(is_name) && (is_name(host) || host.parse::<IpAddr>().is_ok()))
        .then(|| (namespace.map(str::to_owned), host.to_ascii_lowercase()))
}

fn timeout(text: &str) -> Option<Duration> {
    match Duration::try_from(text.parse::<SignedDuration>().ok()?).ok()? {
        Duration::ZERO => Some(LONGEST_TIMEOUT),
        timeout => Some(timeout.min(LONGEST_TIMEOUT)),
    }
}

/// The fields of a protobuf message in its JSON form that have not been read yet.
struct Fields(Map<String, Value>);

impl Fields {
    /// A field may also be spelt in snake case, and is absent if it is null.
    fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, String> {
        let mut snake = String::new();
        for letter in name.chars() {
            snake.extend(letter.is_ascii_uppercase().then_some('_'));
            snake.push(letter.to_ascii_lowercase());
        }
        let value = self.0.remove(name).or_else(|| self.0.remove(&snake));
        serde_json::from_value(value.unwrap_or_default()).map_err(|why| format!("`{name}`: {why}"))
    }

    /// Reads a string or a number. An empty string is absent.
    fn parse<T>(
        &mut self,
        name: &str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>, String> {
        let parsed = match self.take(name)? {
            None => return Ok(None),
            Some(Value::String(text)) if text.is_empty() => return Ok(None),
            Some(Value::String(text)) => parse(&text),
            Some(Value::Number(number)) => parse(&number.to_string()),
            Some(_) => None,
        };
        parsed
            .map(Some)
            .ok_or_else(|| format!("`{name}` must be {expected}"))
    }

    fn names(&mut self, name: &str) -> Result<HeaderNames, String> {
        HeaderNames::new(self.take(name)?.unwrap_or_default())
            .map_err(|why| format!("`{name}`: {why}"))
    }

    fn finish(self) -> Result<(), String> {
        (self.0.keys().next()).map_or(Ok(()), |name| {
            Err(format!("the field {name:?} is not known"))
        })
    }
}
