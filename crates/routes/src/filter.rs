//! The `filters` of a rule or of a backend.

use std::fmt::Write;

use culvert_proto::head::{Head, Invalid};
use http::{HeaderName, HeaderValue, StatusCode};
use rand::{Rng, RngExt};
use serde::Deserialize;
use serde_json::Value;

use crate::resource::part;
use crate::waypoint::Waypoint;

/// A change to one of these could make the next hop see another message than the one that is sent.
const FRAMING: [&str; 8] = [
    "connection",
    "content-length",
    "keep-alive",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

/// What is done to a request on its way, and to its response.
#[derive(Debug, Default)]
pub struct Filters {
    request: Vec<HeaderEdit>,
    response: Vec<HeaderEdit>,
    rewrite: Option<Rewrite>,
    redirect: Option<Redirect>,
    /// Where copies of requests go.
    pub mirrors: Vec<Mirror>,
}

/// One port of a service that requests are sent to.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct ServicePort {
    /// The service's namespace. For one that is named by its host, the route's.
    pub namespace: String,
    /// Its DNS name.
    pub hostname: String,
    /// Whether the route names it by that, so that any namespace may be the one to declare it.
    pub is_any_namespace: bool,
    /// The service's port.
    pub port: u16,
}

/// A service that gets a copy of some requests.
#[derive(Debug)]
pub struct Mirror {
    /// Where the copies go.
    pub service: ServicePort,
    fraction: Fraction,
}

#[derive(Debug)]
enum HeaderEdit {
    Set(HeaderName, HeaderValue),
    Add(HeaderName, HeaderValue),
    Remove(HeaderName),
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Rewrite {
    hostname: Option<String>,
    path: Option<PathModifier>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Redirect {
    scheme: Option<Scheme>,
    hostname: Option<String>,
    path: Option<PathModifier>,
    port: Option<u16>,
    status_code: Option<u16>,
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Scheme {
    Http,
    Https,
}

#[derive(Debug, Deserialize)]
#[serde(tag = "type", rename_all_fields = "camelCase", deny_unknown_fields)]
enum PathModifier {
    ReplaceFullPath { replace_full_path: String },
    ReplacePrefixMatch { replace_prefix_match: String },
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
struct Fraction {
    numerator: u32,
    denominator: Option<u32>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all_fields = "camelCase", deny_unknown_fields)]
enum FilterSpec {
    RequestHeaderModifier {
        request_header_modifier: HeadersSpec,
    },
    ResponseHeaderModifier {
        response_header_modifier: HeadersSpec,
    },
    RequestRedirect {
        request_redirect: Redirect,
    },
    #[serde(rename = "URLRewrite")]
    UrlRewrite {
        url_rewrite: Rewrite,
    },
    RequestMirror {
        request_mirror: MirrorSpec,
    },
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct HeadersSpec {
    set: Vec<HeaderSpec>,
    add: Vec<HeaderSpec>,
    remove: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct HeaderSpec {
    name: String,
    value: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct MirrorSpec {
    backend_ref: BackendSpec,
    percent: Option<u32>,
    fraction: Option<Fraction>,
}

/// An entry of `backendRefs`, or a mirror's `backendRef`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct BackendSpec {
    group: Option<String>,
    kind: Option<String>,
    name: String,
    namespace: Option<String>,
    port: Option<u16>,
    pub(crate) weight: Option<u32>,
    #[serde(default)]
    pub(crate) filters: Value,
}

impl Filters {
    /// Reads those of a route in `namespace`.
    pub(crate) fn read(filters: &Value, namespace: &str, at: &Waypoint) -> Result<Self, String> {
        let mut all = Self::default();
        for filter in part::<Vec<FilterSpec>>(filters)? {
            match filter {
                FilterSpec::RequestHeaderModifier {
                    request_header_modifier: spec,
                } => all.request.extend(spec.edits()?),
                FilterSpec::ResponseHeaderModifier {
                    response_header_modifier: spec,
                } => all.response.extend(spec.edits()?),
                FilterSpec::RequestRedirect {
                    request_redirect: redirect,
                } => {
                    check_target(redirect.hostname.as_deref(), redirect.path.as_ref())?;
                    if !matches!(redirect.status_code, None | Some(301..=303 | 307 | 308)) {
                        return Err("a redirect's status is 301, 302, 303, 307 or 308".to_owned());
                    }
                    all.redirect = Some(redirect);
                }
                FilterSpec::UrlRewrite {
                    url_rewrite: rewrite,
                } => {
                    check_target(rewrite.hostname.as_deref(), rewrite.path.as_ref())?;
                    all.rewrite = Some(rewrite);
                }
                FilterSpec::RequestMirror {
                    request_mirror: spec,
                } => all.mirrors.push(Mirror {
                    service: spec.backend_ref.service(namespace, at)?,
                    fraction: spec.fraction.unwrap_or(Fraction {
                        numerator: spec.percent.unwrap_or(100),
                        denominator: None,
                    }),
                }),
            }
        }
        Ok(all)
    }

    /// Whether they need the rule to match by a prefix.
    pub(crate) fn replaces_prefix(&self) -> bool {
        let paths = [
            self.rewrite.as_ref().and_then(|it| it.path.as_ref()),
            self.redirect.as_ref().and_then(|it| it.path.as_ref()),
        ];
        (paths.iter()).any(|it| matches!(it, Some(PathModifier::ReplacePrefixMatch { .. })))
    }

    /// Whether they give the request another path.
    pub(crate) fn rewrites_path(&self) -> bool {
        self.rewrite.as_ref().is_some_and(|it| it.path.is_some())
    }

    /// The redirect that answers `request`, if they have one. `prefix` is the length of what its rule
    /// matched, and `port` the one that its caller dialled.
    pub fn redirect(
        &self,
        request: &Head,
        prefix: usize,
        port: u16,
    ) -> Option<(StatusCode, Vec<u8>)> {
        let redirect = self.redirect.as_ref()?;
        let (scheme, default_port) = match redirect.scheme {
            Some(Scheme::Https) => ("https", 443),
            Some(Scheme::Http) | None => ("http", 80),
        };
        let asked = String::from_utf8_lossy(request.host().unwrap_or_default());
        let asked = (asked
            .rsplit_once(':')
            .filter(|(_, port)| !port.contains(']')))
        .map_or(&*asked, |(host, _)| host);
        let mut origin = format!(
            "{scheme}://{}",
            redirect.hostname.as_deref().unwrap_or(asked)
        );
        let port = (redirect.port).unwrap_or(redirect.scheme.map_or(port, |_| default_port));
        if port != default_port {
            let _ = write!(origin, ":{port}");
        }
        let mut location = origin.into_bytes();
        match &redirect.path {
            Some(path) => location.extend(path.apply(request, prefix)),
            None => location.extend(request.target()),
        }
        let status = redirect.status_code.and_then(|it| it.try_into().ok());
        Some((status.unwrap_or(StatusCode::FOUND), location))
    }

    /// Edits a request whose rule has matched `prefix` bytes of its path.
    pub fn edit_request(&self, request: &mut Head, prefix: usize) -> Result<(), Invalid> {
        for edit in &self.request {
            edit.apply(request)?;
        }
        if let Some(Rewrite { hostname, path }) = &self.rewrite {
            if let Some(path) = path {
                request.set_target(&path.apply(request, prefix))?;
            }
            if let Some(hostname) = hostname {
                set_host(request, hostname.as_bytes())?;
            }
        }
        Ok(())
    }

    /// Edits a final response.
    pub fn edit_response(&self, response: &mut Head) -> Result<(), Invalid> {
        self.response.iter().try_for_each(|it| it.apply(response))
    }
}

impl Mirror {
    /// Draws whether one request is copied.
    pub fn wants(&self, rng: &mut impl Rng) -> bool {
        let denominator = self.fraction.denominator.unwrap_or(100).max(1);
        rng.random_range(0..denominator) < self.fraction.numerator
    }
}

impl BackendSpec {
    /// The service that a route in `namespace` means by it.
    pub(crate) fn service(&self, namespace: &str, at: &Waypoint) -> Result<ServicePort, String> {
        let (name, namespace) = (&self.name, self.namespace.as_deref().unwrap_or(namespace));
        let (hostname, is_any_namespace) = match (self.group.as_deref(), self.kind.as_deref()) {
            (None | Some("" | "core"), None | Some("Service")) => {
                (at.hostname(namespace, name), false)
            }
            (Some("networking.istio.io"), Some("Hostname")) if self.namespace.is_none() => {
                (name.clone(), true)
            }
            _ => {
                return Err(format!(
                    "the backend {name:?} is neither a Service nor a Hostname without a namespace"
                ));
            }
        };
        Ok(ServicePort {
            namespace: namespace.to_owned(),
            hostname,
            is_any_namespace,
            port: (self.port).ok_or_else(|| format!("the backend {name:?} has no port"))?,
        })
    }
}

impl HeadersSpec {
    /// In Envoy's order.
    fn edits(self) -> Result<Vec<HeaderEdit>, String> {
        let name = |text: &str| match text.parse::<HeaderName>() {
            Ok(name) if FRAMING.contains(&name.as_str()) => {
                Err(format!("{name} frames a message, and may not be changed"))
            }
            name => name.map_err(|_| format!("{text:?} is not a header's name")),
        };
        let field = |spec: &HeaderSpec| {
            let invalid = |_| format!("the value of {:?} has a control character", spec.name);
            Ok::<_, String>((name(&spec.name)?, spec.value.parse().map_err(invalid)?))
        };
        let mut edits = Vec::new();
        for text in &self.remove {
            edits.push(HeaderEdit::Remove(name(text)?));
        }
        for (name, value) in self.add.iter().map(field).collect::<Result<Vec<_>, _>>()? {
            edits.push(HeaderEdit::Add(name, value));
        }
        let changes_host = |edit: &HeaderEdit| matches!(edit, HeaderEdit::Add(name, _) | HeaderEdit::Remove(name) if name == "host");
        if edits.iter().any(changes_host) {
            return Err("host can only be set".to_owned());
        }
        for spec in &self.set {
            let (name, value) = field(spec)?;
            check_target(Some(&*spec.value).filter(|_| name == "host"), None)?;
            edits.push(HeaderEdit::Set(name, value));
        }
        Ok(edits)
    }
}

impl HeaderEdit {
    fn apply(&self, head: &mut Head) -> Result<(), Invalid> {
        match self {
            Self::Set(name, value) if name == "host" && head.status == 0 => {
                set_host(head, value.as_bytes())
            }
            Self::Set(name, value) => head.set(name.as_ref(), value.as_bytes()),
            Self::Add(name, value) => head.append(name.as_ref(), value.as_bytes()),
            Self::Remove(name) => {
                head.remove(name.as_str());
                Ok(())
            }
        }
    }
}

impl PathModifier {
    /// The new target of `request`, with its query.
    fn apply(&self, request: &Head, prefix: usize) -> Vec<u8> {
        let (start, rest) = match self {
            Self::ReplaceFullPath {
                replace_full_path: path,
            } => (path.as_str(), &[][..]),
            Self::ReplacePrefixMatch {
                replace_prefix_match: start,
            } => (
                start.trim_end_matches('/'),
                request.path().get(prefix..).unwrap_or_default(),
            ),
        };
        let mut target = [start.as_bytes(), rest].concat();
        if !target.starts_with(b"/") {
            target.insert(0, b'/');
        }
        target.extend(&request.target()[request.path().len()..]);
        target
    }
}

fn set_host(request: &mut Head, host: &[u8]) -> Result<(), Invalid> {
    if request.authority().is_some() {
        request.set_authority(host)?;
    }
    request.set(b"host", host)
}

/// Fails unless a request can be sent with this host and this path.
fn check_target(host: Option<&str>, path: Option<&PathModifier>) -> Result<(), String> {
    if let Some(host) = host
        && (host.contains('@') || host.parse::<http::uri::Authority>().is_err())
    {
        return Err(format!("{host:?} is not a host"));
    }
    match path {
        Some(
            PathModifier::ReplaceFullPath {
                replace_full_path: path,
            }
            | PathModifier::ReplacePrefixMatch {
                replace_prefix_match: path,
            },
        ) if !(path.bytes()).all(|byte| byte.is_ascii_graphic() && !b"?#".contains(&byte)) => Err(
            format!("the path {path:?} has a character that needs escaping"),
        ),
        _ => Ok(()),
    }
}
