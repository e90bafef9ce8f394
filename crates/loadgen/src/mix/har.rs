//! HAR 1.2, in which browsers and proxies save the requests that they have made.

use std::collections::BTreeSet;

use anyhow::{Context, bail, ensure};
use base64::Engine;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::spec::{Body, Spec};

/// They belong to the recorded connection, or ask for what the browser had in its cache.
const NOT_REPLAYED: [&str; 9] = [
    "connection",
    "host",
    "if-modified-since",
    "if-none-match",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "upgrade",
];

#[derive(Deserialize)]
struct Har<T> {
    log: T,
}

#[derive(Deserialize)]
struct Log {
    entries: Vec<Entry>,
}

#[derive(Deserialize)]
struct Entry {
    request: Request,
    #[serde(default)]
    response: Response,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request {
    method: String,
    url: String,
    #[serde(default)]
    headers: Vec<Pair>,
    post_data: Option<PostData>,
    #[serde(default)]
    body_size: serde_json::Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Response {
    /// A request that got no reply may have anything here.
    status: serde_json::Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Pair {
    name: String,
    value: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PostData {
    mime_type: String,
    text: String,
    encoding: String,
    params: Vec<Pair>,
}

pub(super) fn is_har(text: &str) -> bool {
    serde_json::from_str::<Har<IgnoredAny>>(text).is_ok()
}

/// A page also calls other people's servers, so with several hosts the user must name `hosts`.
pub(super) fn parse(
    text: &str,
    hosts: &[String],
    mut add: impl FnMut(Spec) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let har: Har<Log> = serde_json::from_str(text).context("not a valid HAR file")?;
    let entries = (1..).zip(har.log.entries);
    let entries = entries.filter_map(|(number, it)| Some((number, host(&it.request.url)?, it)));
    let entries = Vec::from_iter(entries);
    let found = BTreeSet::from_iter(entries.iter().map(|(_, host, _)| &**host));
    let listed = || Vec::from_iter(found.iter().copied().take(50)).join(", ");
    let hosts = Vec::from_iter(hosts.iter().map(|host| host.trim().to_ascii_lowercase()));
    if let Some(missing) = hosts.iter().find(|host| !found.contains(&***host)) {
        bail!(
            "no request goes to {missing}, which -har-hosts names; there are {}",
            listed()
        );
    }
    ensure!(
        found.len() <= 1 || !hosts.is_empty(),
        "its requests go to several hosts; name those to load in -har-hosts, from {}",
        listed()
    );
    for (number, host, entry) in entries {
        if hosts.is_empty() || hosts.contains(&host) {
            let place = format!("entry {number}");
            let spec = target(entry).with_context(|| place.clone())?;
            add(Spec { place, ..spec })?;
        }
    }
    Ok(())
}

/// `None` for `data:`, `ws:` and the like.
fn host(url: &str) -> Option<String> {
    let (scheme, rest) = url.split_once("://")?;
    let authority: http::uri::Authority = rest.split(['/', '?', '#']).next()?.parse().ok()?;
    matches!(scheme, "http" | "https").then(|| authority.host().to_ascii_lowercase())
}

fn target(Entry { request, response }: Entry) -> anyhow::Result<Spec> {
    let mut spec = Spec {
        method: request.method,
        url: request.url,
        is_recorded: true,
        ..Spec::default()
    };
    for Pair { name, value } in &request.headers {
        if !name.starts_with(':') && !NOT_REPLAYED.contains(&&*name.to_ascii_lowercase()) {
            spec.add_header(name, value)?;
        }
    }
    // HTTP/2 may split a cookie, which HTTP/1 must not.
    let cookies = Vec::from_iter(
        spec.headers
            .extract_if(.., |it| it.0 == "cookie")
            .map(|it| it.1),
    );
    spec.headers
        .extend((!cookies.is_empty()).then(|| ("cookie".into(), cookies.join("; "))));
    let data = request.post_data.unwrap_or_default();
    let body = match &*data.encoding {
        "base64" => base64::engine::general_purpose::STANDARD.decode(&data.text)?,
        _ if !data.text.is_empty() || data.params.is_empty() => data.text.into_bytes(),
        _ => {
            ensure!(
                !data.mime_type.starts_with("multipart/"),
                "the body of this upload was not recorded; remove the entry"
            );
            let mut form = form_urlencoded::Serializer::new(String::new());
            form.extend_pairs(data.params.iter().map(|it| (&it.name, &it.value)));
            form.finish().into_bytes()
        }
    };
    ensure!(
        !body.is_empty() || request.body_size.as_u64().unwrap_or(0) == 0,
        "its body was not recorded; add it as postData, or remove the entry"
    );
    spec.body = Some(Body::Inline(body.into()));
    if !data.mime_type.is_empty() && spec.headers.iter().all(|(name, _)| name != "content-type") {
        spec.add_header("content-type", &data.mime_type)?;
    }
    // The page that it led to is an entry of its own.
    if matches!(response.status.as_u64(), Some(301..=303 | 307 | 308)) {
        spec.set("expect-status", &format!("2xx,{}", response.status))?;
    }
    Ok(spec)
}
