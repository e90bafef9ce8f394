//! vegeta's JSON format: an object for each target.

use anyhow::{Context, bail, ensure};
use base64::Engine;
use serde_json::{Map, Value};

use super::spec::{Body, SETTINGS, Spec, is_url};

/// Reads objects one after another, as in vegeta, or in an array.
pub(super) fn parse(
    text: &str,
    mut add: impl FnMut(Spec) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<Value>();
    let (mut line, mut counted) = (1, 0);
    loop {
        let start = text.len() - text[values.byte_offset()..].trim_start().len();
        line += text[counted..start].matches('\n').count();
        counted = start;
        match values.next().transpose().context("not valid JSON")? {
            None => return Ok(()),
            Some(Value::Array(items)) => {
                for (number, item) in (1..).zip(&items) {
                    add(target(item, format!("target {number}"))?)?;
                }
            }
            Some(item) => add(target(&item, format!("line {line}"))?)?,
        }
    }
}

fn target(item: &Value, place: String) -> anyhow::Result<Spec> {
    let object = item.as_object().context("a target is a JSON object");
    let spec = object.and_then(read).with_context(|| place.clone())?;
    Ok(Spec { place, ..spec })
}

/// No message quotes a value, which may be a secret.
fn read(object: &Map<String, Value>) -> anyhow::Result<Spec> {
    let mut spec = Spec::default();
    for (key, value) in object.iter().filter(|(_, value)| !value.is_null()) {
        let text = || (value.as_str()).with_context(|| format!("{key:?} must be a string"));
        match &*key.to_ascii_lowercase().replace('_', "-") {
            "method" => spec.method = text()?.trim().to_ascii_uppercase(),
            "url" => spec.url = text()?.trim().to_owned(),
            "body" | "text" if text()?.is_empty() => {}
            "body" | "text" if spec.body.is_some() => {
                bail!("give only one of \"body\" and \"text\"")
            }
            "body" => {
                let bytes = base64::engine::general_purpose::STANDARD
                    .decode(text()?)
                    .ok();
                let bytes = bytes.context("\"body\" is in base64; give plain text as \"text\"")?;
                spec.body = Some(Body::Inline(bytes.into()));
            }
            "text" => spec.body = Some(Body::Inline(text()?.to_owned().into())),
            "header" => {
                let headers = value.as_object();
                for (name, values) in headers.context("\"header\" must be an object")? {
                    (each(name, values)?.iter()).try_for_each(|it| spec.add_header(name, it))?;
                }
            }
            setting if SETTINGS.contains(&setting) => {
                (each(key, value)?.iter()).try_for_each(|it| spec.set(setting, it))?;
            }
            _ => bail!(
                "{key:?} is not a key of a target, which has method, url, header, body, text, {}",
                SETTINGS.join(", ")
            ),
        }
    }
    ensure!(
        is_url(&spec.url),
        "\"url\" must start with http://, https:// or /"
    );
    Ok(spec)
}

/// A string or a number, or each in an array of them.
fn each(key: &str, value: &Value) -> anyhow::Result<Vec<String>> {
    let items = (value.as_array()).map_or(std::slice::from_ref(value), Vec::as_slice);
    let text = |item: &Value| match item {
        Value::String(text) => Ok(text.clone()),
        Value::Number(number) => Ok(number.to_string()),
        _ => bail!("{key:?} must be a string or a number, or an array of them"),
    };
    items.iter().map(text).collect()
}
