//! The request, built once in the forms that HTTP/1 and HTTP/2 send.

use anyhow::{Context, ensure};
use base64::Engine;
use bytes::Bytes;
use culvert_http_proxy::Proxy;
use http::uri::{Authority, PathAndQuery, Scheme};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri};

use super::template::Template;
use crate::cli::Flags;
use crate::client::Url;

/// RFC 9113, section 8.2.2, and `Host`, which becomes the authority.
const NOT_IN_H2: [&str; 6] = [
    "connection",
    "host",
    "keep-alive",
    "proxy-connection",
    "transfer-encoding",
    "upgrade",
];

/// Header fields in the order given, with names in lower case.
#[derive(Clone, Debug, Default)]
pub(crate) struct Headers(pub(crate) Vec<(String, String)>);

impl Headers {
    /// What HTTP and gRPC have in common: Fortio's user agent, `-H` and `-user`.
    pub(crate) fn from_flags(flags: &Flags, url: &Url) -> anyhow::Result<Self> {
        let mut headers = Self::default();
        headers.set(
            "user-agent",
            format!("fortio.org/fortio-{}", crate::VERSION),
        );
        for (name, value) in &flags.request.headers {
            let name = name.to_ascii_lowercase();
            match &*name {
                "user-agent" if value.is_empty() => headers.remove(&name),
                "host" if value.trim().is_empty() => headers.remove(&name),
                "user-agent" | "host" | "content-type" => headers.set(&name, value.trim()),
                _ => headers.0.push((name, value.trim().to_owned())),
            }
        }
        let credentials = match &*flags.request.user {
            "" if headers.get("authorization").is_some() => None,
            "" => url
                .credentials
                .as_ref()
                .map(|given| match given.contains(':') {
                    true => given.clone(),
                    false => format!("{given}:"),
                }),
            user => {
                ensure!(user.contains(':'), "-user must have the form user:password");
                Some(user.to_owned())
            }
        };
        if let Some(credentials) = credentials {
            let encoded = base64::engine::general_purpose::STANDARD.encode(credentials);
            headers.set("authorization", format!("Basic {encoded}"));
        }
        Ok(headers)
    }

    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        let found = self.0.iter().find(|(other, _)| other == name);
        found.map(|(_, value)| &**value)
    }

    pub(crate) fn set(&mut self, name: &str, value: impl Into<String>) {
        self.remove(name);
        self.0.push((name.to_owned(), value.into()));
    }

    pub(crate) fn remove(&mut self, name: &str) {
        self.0.retain(|(other, _)| other != name);
    }

    fn set_if_absent(&mut self, name: &str, value: impl Into<String>) {
        if self.get(name).is_none() {
            self.set(name, value);
        }
    }

    /// The head of an HTTP/2 request for `path` at `url`'s host.
    pub(crate) fn h2_head(
        &self,
        method: Method,
        secure: bool,
        url: &Url,
        path: &[u8],
    ) -> anyhow::Result<http::Request<()>> {
        let host = self.get("host").unwrap_or(&url.authority);
        let authority = Authority::try_from(host).with_context(|| format!("bad host {host:?}"))?;
        let mut fields = HeaderMap::new();
        for (name, value) in &self.0 {
            if !NOT_IN_H2.contains(&&**name) && (name != "te" || value == "trailers") {
                fields.try_append(HeaderName::try_from(name)?, HeaderValue::try_from(value)?)?;
            }
        }
        let mut head = http::Request::new(());
        *head.method_mut() = method;
        *head.version_mut() = http::Version::HTTP_2;
        *head.headers_mut() = fields;
        *head.uri_mut() = Uri::builder()
            .scheme(if secure { Scheme::HTTPS } else { Scheme::HTTP })
            .authority(authority)
            .path_and_query(path)
            .build()
            .context("the path cannot be sent over HTTP/2")?;
        Ok(head)
    }
}

#[derive(Clone)]
pub(super) struct Request {
    pub(super) method: Method,
    pub(super) url: Url,
    pub(super) headers: Headers,
    /// As given, without the default for a body.
    pub(super) content_type: String,
    body: Template,
    http10: bool,
    h2: bool,
}

impl Request {
    pub(super) fn new(flags: &Flags, url: &Url, payload: &Bytes) -> anyhow::Result<Self> {
        let http = &flags.http;
        let mut headers = Headers::from_flags(flags, url)?;
        if !http.content_type.is_empty() {
            HeaderValue::try_from(&http.content_type)
                .context("-content-type cannot hold control characters")?;
            headers.set("content-type", &http.content_type);
        }
        let content_type = headers.get("content-type").unwrap_or_default().to_owned();
        let body = Template::new(if http.stream { &[] } else { payload });
        if body.len() > 0 {
            headers.set_if_absent("content-type", "application/octet-stream");
        }
        let has_body = headers.get("content-type").is_some();
        let method = match &*http.method {
            "" if has_body || http.stream => Method::POST,
            "" => Method::GET,
            name => name.parse().with_context(|| format!("bad -X {name:?}"))?,
        };
        let expects_body = matches!(method, Method::POST | Method::PUT | Method::PATCH);
        if (has_body || expects_body) && !http.stream {
            headers.set_if_absent("content-length", body.len().to_string());
        }
        if http.compression {
            headers.set_if_absent("accept-encoding", "gzip");
        }
        let h2 = http.h2 || http.stream;
        if !http.keepalive && !http.http10 {
            headers.set("connection", "close");
        }
        Ok(Self {
            method,
            url: url.clone(),
            headers,
            content_type,
            body,
            http10: http.http10 && !h2,
            h2,
        })
    }

    pub(super) fn keeps_alive(&self) -> bool {
        let connection = self.headers.get("connection");
        !self.http10 && !connection.is_some_and(|value| value.eq_ignore_ascii_case("close"))
    }

    /// The request to make after a redirect, by Go's rules.
    pub(super) fn redirected(mut self, status: u16, location: &str) -> anyhow::Result<Self> {
        let url = self.url.join(location)?;
        if !matches!(status, 307 | 308) && self.method != Method::HEAD {
            self.method = Method::GET;
            self.body = Template::default();
            self.headers.remove("content-length");
            self.headers.remove("content-type");
        }
        let downgraded = self.url.is_secure() && !url.is_secure();
        if downgraded || !url.host.eq_ignore_ascii_case(&self.url.host) {
            for name in ["authorization", "cookie", "host", "proxy-authorization"] {
                self.headers.remove(name);
            }
        }
        Ok(Self { url, ..self })
    }

    /// `proxy` is the HTTP proxy on the way, which reads the request unless that is in TLS.
    pub(super) fn prepare(self, proxy: Option<Proxy>) -> anyhow::Result<Prepared> {
        let path = Template::new(self.url.path.as_bytes());
        let host = self.headers.get("host").unwrap_or(&self.url.authority);
        let minor = if self.http10 { 0 } else { 1 };
        let mut rest = format!(" HTTP/1.{minor}\r\nHost: {host}\r\n");
        for (name, value) in self.headers.0.iter().filter(|(name, _)| name != "host") {
            rest += &format!("{}: {value}\r\n", canonical(name));
        }
        let mut start = format!("{} ", self.method);
        if let Some(proxy) = proxy.filter(|_| !self.url.is_secure()) {
            start += &format!("http://{}", self.url.authority);
            if let Some(value) = proxy.authorization
                && self.headers.get("proxy-authorization").is_none()
            {
                rest += &format!("Proxy-Authorization: {}\r\n", value.to_str()?);
            }
        }
        let start = Template::literal(start);
        let rest = Template::literal(rest + "\r\n");
        let (url, secure) = (&self.url, self.url.is_secure());
        Ok(Prepared {
            wire: Template::concat(&[&start, &path, &rest, &self.body]),
            head: match self.h2 {
                true => {
                    self.headers
                        .h2_head(self.method.clone(), secure, url, &path.render_owned())?
                }
                false => http::Request::default(),
            },
            path,
            request: self,
        })
    }
}

pub(super) struct Prepared {
    pub(super) request: Request,
    /// The whole HTTP/1 request.
    pub(super) wire: Template,
    head: http::Request<()>,
    path: Template,
}

impl Prepared {
    /// The head and the body of one HTTP/2 call.
    pub(super) fn for_h2(&self) -> (http::Request<()>, Bytes) {
        let mut head = self.head.clone();
        if self.path.varies() {
            let mut parts = head.uri().clone().into_parts();
            parts.path_and_query = PathAndQuery::from_maybe_shared(self.path.render_owned()).ok();
            *head.uri_mut() = Uri::from_parts(parts).expect("it was valid with other UUIDs");
        }
        (head, self.request.body.render_owned())
    }
}

/// `x-request-id` as Go sends it: `X-Request-Id`.
fn canonical(name: &str) -> String {
    let mut starts_word = true;
    let cased = name
        .chars()
        .map(|c| match std::mem::replace(&mut starts_word, c == '-') {
            true => c.to_ascii_uppercase(),
            false => c,
        });
    cased.collect()
}
