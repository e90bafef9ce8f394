//! The header fields of a request, for HTTP and the protocols on top of it.

use anyhow::{Context, ensure};
use base64::Engine;
use http::uri::{Authority, Scheme};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri};

use super::Url;
use crate::cli::Flags;
use crate::mix;

/// RFC 9113, section 8.2.2, and `Host`, which becomes the authority.
const NOT_IN_H2: [&str; 6] = [
    "connection",
    "host",
    "keep-alive",
    "proxy-connection",
    "transfer-encoding",
    "upgrade",
];

pub(super) fn is_allowed_in_h2(name: &str) -> bool {
    !NOT_IN_H2.contains(&name)
}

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
                flags.placeholders().refuse_columns("-user", user)?;
                Some(
                    flags
                        .placeholders()
                        .fill(user, mix::Context::Header)
                        .context("-user")?,
                )
            }
        };
        if let Some(credentials) = credentials {
            let encoded = base64::engine::general_purpose::STANDARD.encode(credentials);
            headers.set("authorization", format!("Basic {encoded}"));
        }
        Ok(headers)
    }

    /// The same with the environment filled in, for protocols that send them alike every time.
    pub(super) fn fixed(flags: &Flags, url: &Url) -> anyhow::Result<Self> {
        let mut headers = Self::from_flags(flags, url)?;
        let mut placeholders = flags.placeholders();
        placeholders.keeps_uuid = true;
        for (name, value) in &mut headers.0 {
            let template = placeholders.parse(&value.clone().into(), mix::Context::Header, "-H")?;
            let fixed = template.fixed().with_context(|| {
                format!("the header {name} can differ from call to call only in HTTP")
            })?;
            *value = String::from_utf8_lossy(fixed).into();
        }
        Ok(headers)
    }

    /// Adds `fields`, in place of any that have their names.
    pub(super) fn replace<'a>(
        &mut self,
        fields: impl Iterator<Item = &'a (String, String)> + Clone,
    ) {
        fields.clone().for_each(|(name, _)| self.remove(name));
        self.0.extend(fields.cloned());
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

    pub(super) fn set_if_absent(&mut self, name: &str, value: impl Into<String>) {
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
            if is_allowed_in_h2(name) && (name != "te" || value == "trailers") {
                fields.try_append(
                    HeaderName::try_from(name)?,
                    HeaderValue::from_bytes(value.as_bytes())?,
                )?;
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

/// `x-request-id` as Go sends it: `X-Request-Id`.
pub(super) fn canonical(name: &str) -> String {
    let mut starts_word = true;
    let cased = name
        .chars()
        .map(|c| match std::mem::replace(&mut starts_word, c == '-') {
            true => c.to_ascii_uppercase(),
            false => c,
        });
    cased.collect()
}
