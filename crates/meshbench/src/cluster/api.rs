//! Reading and writing Kubernetes objects as JSON values.

use anyhow::Result;
use serde_json::Value;

pub(super) fn yaml(objects: &[Value]) -> Result<String> {
    let document = |object| Ok(format!("---\n{}", serde_saphyr::to_string(object)?));
    objects.iter().map(document).collect()
}

/// A field of an API object that is text, or else nothing.
pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Likewise for a list.
pub(super) fn items(value: &Value) -> std::slice::Iter<'_, Value> {
    value.as_array().map_or(&[][..], Vec::as_slice).iter()
}

pub(super) fn words(owned: &[String]) -> Vec<&str> {
    owned.iter().map(String::as_str).collect()
}
