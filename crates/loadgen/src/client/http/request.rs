//! The request, built once in the forms that HTTP/1 and HTTP/2 send.

use std::io::Write;

use anyhow::{Context as _, ensure};
use bytes::Bytes;
use culvert_http_proxy::Proxy;
use http::header::CONTENT_LENGTH;
use http::uri::PathAndQuery;
use http::{HeaderName, HeaderValue, Method, Uri};

use crate::cli::Flags;
use crate::client::headers::{Headers, canonical, is_allowed_in_h2};
use crate::client::{Cause, Failure, Url};
use crate::mix::{Context, Placeholders, Row, Spec, Template};

#[derive(Clone)]
pub(super) struct Request {
    pub(super) method: Method,
    /// Its path ends before the first placeholder.
    pub(super) url: Url,
    path: Template,
    pub(super) headers: Headers,
    /// The headers that have placeholders.
    varying: Vec<(HeaderName, Template)>,
    /// As given, without the default for a body.
    pub(super) content_type: String,
    body: Template,
    http10: bool,
    h2: bool,
}

impl Request {
    /// Adds what the flags say to `spec`, whose URL is whole and whose body is `body`.
    pub(super) fn new(
        flags: &Flags,
        spec: &Spec,
        body: &Bytes,
        placeholders: &mut Placeholders,
    ) -> anyhow::Result<Self> {
        let http = &flags.http;
        let mut parse = |text: Bytes, context| match spec.is_recorded && context != Context::Header
        {
            true => Ok(Template::literal(text)),
            false => placeholders.parse(&text, context, &spec.place),
        };
        let (url, path) = Url::parse_template(&parse(spec.url.clone().into(), Context::Url)?)?;
        let mut headers = Headers::from_flags(flags, &url)?;
        if !http.content_type.is_empty() {
            HeaderValue::try_from(&http.content_type)
                .context("-content-type cannot hold control characters")?;
            headers.set("content-type", &http.content_type);
        }
        headers.replace(spec.headers.iter().filter(|_| !spec.is_recorded));
        let content_type = headers.get("content-type").unwrap_or_default().to_owned();
        let mut varying = Vec::new();
        for (name, value) in std::mem::take(&mut headers.0) {
            let template = parse(value.into(), Context::Header)?;
            match template.fixed() {
                Some(value) => headers
                    .0
                    .push((name, String::from_utf8_lossy(value).into())),
                None => {
                    let is_free = is_allowed_in_h2(&name) && !name.starts_with("content-");
                    ensure!(is_free, "the header {name} cannot differ from call to call");
                    varying.push((HeaderName::try_from(name)?, template));
                }
            }
        }
        // A flag brings a fresh token or cookie in place of the recorded one.
        let is_given = |name: &str| match name {
            "authorization" if !flags.request.user.is_empty() => true,
            "content-type" if !content_type.is_empty() => true,
            _ => (flags.request.headers.iter()).any(|given| given.0.eq_ignore_ascii_case(name)),
        };
        headers.replace((spec.headers.iter()).filter(|it| spec.is_recorded && !is_given(&it.0)));

        let is_form = (headers.get("content-type"))
            .is_some_and(|it| it.starts_with("application/x-www-form-urlencoded"));
        let body = match (http.stream, is_form) {
            (true, _) => Template::default(),
            (_, true) => parse(body.clone(), Context::Form)?,
            (_, false) => parse(body.clone(), Context::Body)?,
        };
        let is_empty = body.length() == Some(0);
        // Fortio gives a body a type, and vegeta does not.
        if !is_empty && flags.mix.targets.is_empty() {
            headers.set_if_absent("content-type", "application/octet-stream");
        }
        let has_body =
            !is_empty || (spec.method.is_empty() && headers.get("content-type").is_some());
        let method = match (&*spec.method, &*http.method) {
            ("", "") if has_body || http.stream => Method::POST,
            ("", "") => Method::GET,
            ("", name) => name.parse().with_context(|| format!("bad -X {name:?}"))?,
            (name, _) => name.parse().context("the method is not valid")?,
        };
        let expects_body = matches!(method, Method::POST | Method::PUT | Method::PATCH);
        match body.length() {
            None => headers.remove("content-length"),
            Some(length) if (has_body || expects_body) && !http.stream => {
                headers.set_if_absent("content-length", length.to_string());
            }
            Some(_) => {}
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
            url,
            path,
            headers,
            varying,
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

    /// Asks for no encoding but gzip, which is the only one that can be read.
    pub(super) fn accept_only_readable(&mut self) {
        match self.headers.get("accept-encoding") {
            Some(list) if list.contains("gzip") => self.headers.set("accept-encoding", "gzip"),
            Some(list) if list != "identity" => self.headers.remove("accept-encoding"),
            _ => {}
        }
    }

    /// The request to make after a redirect, by Go's rules.
    pub(super) fn redirected(
        mut self,
        row: Row<'_>,
        status: u16,
        location: &str,
    ) -> anyhow::Result<Self> {
        self.url.path = String::from_utf8_lossy(&self.path.render(row)).into();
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
                self.varying.retain(|(other, _)| other != name);
            }
        }
        let path = Template::literal(url.path.clone());
        Ok(Self { url, path, ..self })
    }

    /// `proxy` is the HTTP proxy on the way, which reads the request unless that is in TLS.
    pub(super) fn prepare(self, proxy: Option<Proxy>) -> anyhow::Result<Prepared> {
        let host = self.headers.get("host").unwrap_or(&self.url.authority);
        let minor = if self.http10 { 0 } else { 1 };
        let mut fields = format!(" HTTP/1.{minor}\r\nHost: {host}\r\n");
        for (name, value) in self.headers.0.iter().filter(|(name, _)| name != "host") {
            fields += &format!("{}: {value}\r\n", canonical(name));
        }
        let mut start = format!("{} ", self.method);
        if let Some(proxy) = proxy.filter(|_| !self.url.is_secure()) {
            start += &format!("http://{}", self.url.authority);
            if let Some(value) = proxy.authorization
                && self.headers.get("proxy-authorization").is_none()
            {
                fields += &format!("Proxy-Authorization: {}\r\n", value.to_str()?);
            }
        }
        let mut wire = Template::literal(start);
        wire.append(&self.path);
        wire.append(&Template::literal(fields));
        for (name, value) in &self.varying {
            wire.append(&Template::literal(format!(
                "{}: ",
                canonical(name.as_str())
            )));
            wire.append(value);
            wire.append(&Template::literal("\r\n"));
        }
        let is_whole = self.body.length().is_some();
        if is_whole {
            wire.append(&Template::literal("\r\n"));
            wire.append(&self.body);
        }
        let head = self.h2.then(|| {
            let path = self.path.render(Row::default());
            (self.headers).h2_head(self.method.clone(), self.url.is_secure(), &self.url, &path)
        });
        Ok(Prepared {
            wire,
            is_whole,
            head: head.transpose()?.map(Box::new),
            request: self,
        })
    }
}

pub(super) struct Prepared {
    pub(super) request: Request,
    /// The HTTP/1 request, up to its length if that differs from call to call.
    wire: Template,
    is_whole: bool,
    head: Option<Box<http::Request<()>>>,
}

impl Prepared {
    /// The bytes of one HTTP/1 call. `scratch` is used only if they vary.
    #[inline]
    pub(super) fn for_h1<'a>(&'a self, row: Row<'_>, scratch: &'a mut Vec<u8>) -> &'a [u8] {
        if let Some(bytes) = self.wire.fixed().filter(|_| self.is_whole) {
            return bytes;
        }
        scratch.clear();
        if self.is_whole {
            self.wire.write(row, scratch);
            return scratch;
        }
        self.request.body.write(row, scratch);
        let length = scratch.len();
        self.wire.write(row, scratch);
        let _ = write!(scratch, "Content-Length: {length}\r\n\r\n");
        scratch.rotate_left(length);
        scratch
    }

    /// The head and the body of one HTTP/2 call.
    #[inline]
    pub(super) fn for_h2(&self, row: Row<'_>) -> Result<(http::Request<()>, Bytes), Failure> {
        let request = &self.request;
        let head = self.head.as_deref();
        let head = head.expect("the run is one of HTTP/2");
        let body = request.body.render(row);
        if self.is_whole && request.varying.is_empty() && request.path.fixed().is_some() {
            return Ok((head.clone(), body));
        }
        let mut head = head.clone();
        let mut fill = || -> Result<(), http::Error> {
            if request.path.fixed().is_none() {
                let mut parts = head.uri().clone().into_parts();
                let path = PathAndQuery::from_maybe_shared(request.path.render(row))?;
                parts.path_and_query = Some(path);
                *head.uri_mut() = Uri::from_parts(parts)?;
            }
            for (name, value) in &request.varying {
                let value = HeaderValue::from_maybe_shared(value.render(row))?;
                head.headers_mut().append(name, value);
            }
            if !self.is_whole {
                head.headers_mut().insert(CONTENT_LENGTH, body.len().into());
            }
            Ok(())
        };
        let unfit = |error| format!("this row's request cannot be sent over HTTP/2: {error}");
        fill().map_err(|error| Failure::new(Cause::Protocol, unfit(error)))?;
        Ok((head, body))
    }

    /// About how much memory it takes.
    pub(super) fn size(&self) -> usize {
        self.wire
            .length()
            .or(self.request.body.length())
            .unwrap_or(0)
    }
}
