//! The variables that change the mesh's TLS.

use anyhow::{Result, bail};
use culvert_identity::{IS_FIPS, TlsSettings};

use super::{Env, RecordLayer};

pub(super) fn settings(env: &Env) -> Result<TlsSettings> {
    let usual = match env.flag("TLS12_ENABLED")? {
        Some(true) => TlsSettings::WithTls12,
        _ => TlsSettings::Standard,
    };
    match env.text("COMPLIANCE_POLICY")? {
        None => Ok(usual),
        Some("pqc") => Ok(TlsSettings::PostQuantum),
        Some("fips-140-2" | "fips-140-3") if IS_FIPS => Ok(usual),
        Some(policy @ ("fips-140-2" | "fips-140-3")) => {
            bail!("COMPLIANCE_POLICY={policy} needs a program built with `--features fips`")
        }
        Some(other) => {
            bail!("COMPLIANCE_POLICY={other:?} is invalid; give pqc, fips-140-2 or fips-140-3")
        }
    }
}

/// FIPS wants AES-GCM's nonces made inside the module, which only rustls's record layer arranges.
pub(super) fn record_layer(configured: RecordLayer) -> RecordLayer {
    if IS_FIPS {
        RecordLayer::Rustls
    } else {
        configured
    }
}
