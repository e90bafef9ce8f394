//! The secret that admits a caller to the guarded routes from anywhere.

use anyhow::ensure;
use aws_lc_rs::constant_time::verify_slices_are_equal;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::HeaderMap;
use http::header::AUTHORIZATION;

const VARIABLE: &str = "LOADGEN_TOKEN";
/// A shorter one could be guessed over the network.
const MIN_LEN: usize = 16;

pub(super) struct Token {
    secret: String,
    /// Whether the operator chose it, and so knows it.
    is_given: bool,
}

impl Token {
    /// The one in the environment, or else a random one.
    pub(super) fn new() -> anyhow::Result<Self> {
        let Some(given) = std::env::var_os(VARIABLE) else {
            return Ok(Self {
                secret: format!("{:032x}", rand::random::<u128>()),
                is_given: false,
            });
        };
        let secret = given.to_string_lossy().trim().to_owned();
        ensure!(
            secret.len() >= MIN_LEN && secret.bytes().all(|byte| byte.is_ascii_graphic()),
            "{VARIABLE} must have at least {MIN_LEN} printable ASCII characters, and no space"
        );
        Ok(Self {
            secret,
            is_given: true,
        })
    }

    /// The secret, if the operator can learn it only from the log.
    pub(super) fn to_announce(&self) -> Option<String> {
        (!self.is_given).then(|| self.secret.clone())
    }

    /// Whether `headers` carry it as a bearer token, or as the password of any user.
    pub(super) fn is_in(&self, headers: &HeaderMap) -> bool {
        let presented = |value: &str| {
            let (scheme, credentials) = value.split_once(' ')?;
            match &*scheme.to_ascii_lowercase() {
                "bearer" => Some(credentials.trim().to_owned()),
                "basic" => {
                    let pair = String::from_utf8(STANDARD.decode(credentials.trim()).ok()?).ok()?;
                    Some(pair.split_once(':')?.1.to_owned())
                }
                _ => None,
            }
        };
        let values = headers.get_all(AUTHORIZATION).into_iter();
        values
            .filter_map(|value| presented(value.to_str().ok()?))
            .any(|text| verify_slices_are_equal(text.as_bytes(), self.secret.as_bytes()).is_ok())
    }
}
