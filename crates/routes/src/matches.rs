//! A rule's `matches`: which requests it is for.

use std::cmp::Reverse;

use culvert_proto::head::Head;
use regex_lite::{Regex, RegexBuilder};
use serde::Deserialize;
use serde_json::Value;

use crate::resource::part;

/// The memory of one compiled expression, which also bounds its work for each byte.
const REGEX_BYTES: usize = 256 * 1024;

/// One entry of `matches`.
#[derive(Debug, Clone)]
pub(crate) struct Match {
    pub(crate) path: PathMatch,
    /// Among expressions, the larger goes first.
    length: (usize, usize),
    method: Option<String>,
    headers: Vec<(String, ValueMatch)>,
    parameters: Vec<(String, ValueMatch)>,
}

#[derive(Debug, Clone)]
pub(crate) enum PathMatch {
    Exact(String),
    /// Whole segments, with no slash at the end. The root is empty.
    Prefix(String),
    Regex(Regex),
}

#[derive(Debug, Clone)]
enum ValueMatch {
    Exact(String),
    Regex(Regex),
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct HttpSpec {
    path: Option<PathSpec>,
    method: Option<String>,
    headers: Vec<ValueSpec>,
    query_params: Vec<ValueSpec>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct GrpcSpec {
    method: MethodSpec,
    headers: Vec<ValueSpec>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct PathSpec {
    r#type: PathType,
    value: Option<String>,
}

#[derive(Default, Deserialize)]
enum PathType {
    Exact,
    #[default]
    PathPrefix,
    RegularExpression,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct MethodSpec {
    r#type: ValueType,
    service: String,
    method: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ValueSpec {
    #[serde(default)]
    r#type: ValueType,
    name: String,
    value: String,
}

#[derive(Default, Deserialize)]
enum ValueType {
    #[default]
    Exact,
    RegularExpression,
}

impl Match {
    /// Reads an HTTPRoute's. None is one that matches everything.
    pub(crate) fn http(matches: &Value) -> Result<Vec<Self>, String> {
        read(matches, |spec: HttpSpec| {
            let PathSpec { r#type, value } = spec.path.unwrap_or_default();
            let value = value.unwrap_or_else(|| "/".to_owned());
            if let Some(method) = spec
                .method
                .as_ref()
                .filter(|it| it.contains(char::is_lowercase))
            {
                return Err(format!("write the method {method:?} in capitals"));
            }
            Ok(Self {
                length: (value.len(), 0),
                path: match r#type {
                    PathType::RegularExpression => PathMatch::Regex(whole(&value)?),
                    _ if !value.starts_with('/') => {
                        return Err(format!("the path {value:?} does not start with a slash"));
                    }
                    PathType::Exact => PathMatch::Exact(value),
                    PathType::PathPrefix => PathMatch::Prefix(value.trim_end_matches('/').into()),
                },
                method: spec.method,
                headers: values(spec.headers, str::to_ascii_lowercase)?,
                parameters: values(spec.query_params, str::to_owned)?,
            })
        })
    }

    /// The same for a GRPCRoute's.
    pub(crate) fn grpc(matches: &Value) -> Result<Vec<Self>, String> {
        read(matches, |spec: GrpcSpec| {
            let MethodSpec {
                r#type,
                service,
                method,
            } = spec.method;
            let pattern = |service: &str, method: &str| {
                let [service, method] = [service, method].map(|part| match part {
                    "" => Ok("[^/]*".to_owned()),
                    part => whole(part).map(|_| format!("(?:{part})")),
                });
                whole(&format!("/{}/{}", service?, method?)).map(PathMatch::Regex)
            };
            Ok(Self {
                length: (service.len(), method.len()),
                path: match (r#type, &*service, &*method) {
                    // A prefix would go before the expressions that name a method.
                    (_, "", "") => PathMatch::Regex(whole(".*")?),
                    (ValueType::RegularExpression, ..) => pattern(&service, &method)?,
                    (ValueType::Exact, "", method) => pattern("", &regex_lite::escape(method))?,
                    (ValueType::Exact, service, "") => PathMatch::Prefix(format!("/{service}")),
                    (ValueType::Exact, ..) => PathMatch::Exact(format!("/{service}/{method}")),
                },
                method: None,
                headers: values(spec.headers, str::to_ascii_lowercase)?,
                parameters: Vec::new(),
            })
        })
    }

    /// Sorts first the one that wins, of those with one path or of all expressions.
    pub(crate) fn precedence(&self) -> impl Ord + use<> {
        let length = matches!(self.path, PathMatch::Regex(_)).then_some(self.length);
        let counts = (self.headers.len(), self.parameters.len());
        Reverse((length, self.method.is_some(), counts))
    }

    /// Whether `request` matches, given that it has this exact path or prefix.
    pub(crate) fn accepts(&self, request: &Head) -> bool {
        (self.method.iter()).all(|method| method.as_bytes() == request.method())
            && (self.headers.iter()).all(|(name, wanted)| wanted.accepts_header(request, name))
            && (self.parameters.iter()).all(|(name, wanted)| {
                let mut all = form_urlencoded::parse(request.query().unwrap_or_default());
                let first = all.find(|(key, _)| key == name);
                first.is_some_and(|(_, value)| wanted.accepts(value.as_bytes()))
            })
            && match &self.path {
                PathMatch::Regex(regex) => is_match(regex, request.path()),
                PathMatch::Exact(_) | PathMatch::Prefix(_) => true,
            }
    }
}

impl ValueMatch {
    fn accepts(&self, value: &[u8]) -> bool {
        match self {
            Self::Exact(wanted) => wanted.as_bytes() == value,
            Self::Regex(regex) => is_match(regex, value),
        }
    }

    /// A header's lines are joined by commas, as in Envoy.
    fn accepts_header(&self, request: &Head, name: &str) -> bool {
        let mut lines = request.get_all(name);
        match (lines.next(), lines.next()) {
            _ if name == "host" => request.host().is_some_and(|host| self.accepts(host)),
            (None, _) => false,
            (Some(value), None) => self.accepts(value),
            _ => self.accepts(&Vec::from_iter(request.get_all(name)).join(&b',')),
        }
    }
}

fn read<'v, S: Deserialize<'v> + Default>(
    matches: &'v Value,
    compile: impl Fn(S) -> Result<Match, String>,
) -> Result<Vec<Match>, String> {
    let mut specs: Vec<S> = part(matches)?;
    if specs.is_empty() {
        specs.push(S::default());
    }
    specs.into_iter().map(compile).collect()
}

/// Only the first entry for each name counts.
fn values(
    specs: Vec<ValueSpec>,
    spell: fn(&str) -> String,
) -> Result<Vec<(String, ValueMatch)>, String> {
    let mut all = Vec::<(String, _)>::new();
    for spec in specs {
        let name = spell(&spec.name);
        if all.iter().all(|(earlier, _)| *earlier != name) {
            let wanted = match spec.r#type {
                ValueType::Exact => ValueMatch::Exact(spec.value),
                ValueType::RegularExpression => ValueMatch::Regex(whole(&spec.value)?),
            };
            all.push((name, wanted));
        }
    }
    Ok(all)
}

/// An expression that must match all of a value.
fn whole(pattern: &str) -> Result<Regex, String> {
    let build = |text: &str| RegexBuilder::new(text).size_limit(REGEX_BYTES).build();
    // Alone first, so that a stray parenthesis cannot get out from between the anchors.
    (build(pattern).and_then(|_| build(&format!("^(?:{pattern})$"))))
        .map_err(|error| format!("{pattern:?} is not a regular expression: {error}"))
}

fn is_match(regex: &Regex, value: &[u8]) -> bool {
    regex.is_match(&String::from_utf8_lossy(value))
}
