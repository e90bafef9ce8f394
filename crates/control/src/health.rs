//! How following the sources has gone, for metrics.

use std::collections::BTreeMap;
use std::time::SystemTime;

use tracing::{error, info};

/// The state of every source.
#[derive(Debug, Clone)]
pub struct Health {
    /// The certificate folder.
    pub certificates: ReloadHealth,
    /// When the certificate in force expires.
    pub certificate_expiry: SystemTime,
    /// The policies and the local YAML, which are swapped together.
    pub configuration: ReloadHealth,
    /// Each source of remote JWT keys, by its URI or issuer.
    pub keys: BTreeMap<String, KeyHealth>,
}

impl Health {
    /// Whether every source of JWT keys has been asked at least once, whatever it answered.
    pub fn keys_tried(&self) -> bool {
        self.keys
            .values()
            .all(|source| source.fetched + source.failed > 0)
    }
}

/// The reloads of one set of files.
#[derive(Debug, Clone, Default)]
pub struct ReloadHealth {
    /// Edits that took effect.
    pub applied: u64,
    /// Edits that were refused.
    pub refused: u64,
    /// Why the files as they are now are not in force.
    pub problem: Option<String>,
}

impl ReloadHealth {
    pub(crate) fn record(&mut self, source: &str, outcome: Result<Reload, String>) {
        match outcome {
            Ok(Reload::Applied) => {
                self.applied += 1;
                self.problem = None;
                info!(target: "reload", source, "reloaded");
            }
            Ok(Reload::Same) if self.problem.take().is_some() => {
                info!(target: "reload", source, "the files are back to the version in force");
            }
            Ok(Reload::Same) => {}
            Err(problem) if self.problem.as_ref() == Some(&problem) => {}
            Err(problem) => {
                self.refused += 1;
                error!(target: "reload", source, error = problem, "reload failed; keeping the last good version");
                self.problem = Some(problem);
            }
        }
    }
}

/// What came of reading good files again.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Reload {
    Applied,
    Same,
}

/// The fetches from one source of JWT keys.
#[derive(Debug, Clone, Default)]
pub struct KeyHealth {
    /// Fetches that gave keys. While there is none, the issuer's tokens are refused.
    pub fetched: u64,
    /// Fetches that did not.
    pub failed: u64,
    /// When the keys in force were last confirmed.
    pub last_success: Option<SystemTime>,
}
