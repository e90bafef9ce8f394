//! The protocols besides WebSocket to which a request on an inspected port may upgrade.

use anyhow::Result;
use serde::Deserialize;

use super::Env;

/// The file's list overrides the environment's.
pub(super) fn resolve(listed: Option<&[Upgrade]>, env: &Env) -> Result<Vec<String>> {
    let listed = listed.map(<[_]>::to_vec).or(env.parse(
        "CULVERT_HTTP_UPGRADES",
        "protocols with commas between, like SPDY/3.1, and neither HTTP nor TLS",
        |text| {
            (text
                .split(',')
                .map(|it| it.trim().to_owned().try_into().ok()))
            .collect()
        },
    )?);
    Ok(listed.into_iter().flatten().map(|it| it.0).collect())
}

/// A protocol, as the `Upgrade` header names it.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Upgrade(String);

impl TryFrom<String> for Upgrade {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let is_valid = |byte: u8| byte.is_ascii_alphanumeric() || b"-._+/".contains(&byte);
        if text.is_empty() || !text.bytes().all(is_valid) {
            return Err(format!(
                "{text:?} is not a protocol; write it like SPDY/3.1"
            ));
        }
        let name = text.split('/').next().unwrap_or_default();
        match &*name.to_ascii_lowercase() {
            "h2" | "h2c" | "http" | "tls" => Err(format!(
                "an upgrade to {text} would let any request past the rules"
            )),
            _ => Ok(Self(text)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_list_may_name_a_way_to_carry_http() {
        let read = |text| resolve(None, &Env::new([("CULVERT_HTTP_UPGRADES", text)])).ok();
        assert_eq!(read("SPDY/3.1, tcp").unwrap(), ["SPDY/3.1", "tcp"]);
        for text in ["tcp,H2C", "TLS/1.2", "HTTP/2.0", "*", "tcp h2c", "tcp,"] {
            assert_eq!(read(text), None, "{text}");
        }
    }
}
