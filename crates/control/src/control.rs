//! The loop that follows the sources and publishes what they say.

use std::sync::Arc;
use std::time::Duration;

use culvert_identity::{Credentials, CredentialsError};
use culvert_mesh::{Registry, Snapshot, View};
use culvert_policy::Diagnostics;
use tokio::sync::watch;
use tokio::time::{self, Instant};

use crate::certificates::Certificates;
use crate::configuration::Configuration;
use crate::health::Reload;
use crate::jwks::Refresher;
use crate::{Health, ReloadHealth, Sources};

/// An edit is read once it has lain still this long, so it takes effect within twice this.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// The owner of a proxy's certificates and configuration.
pub struct Control {
    certificates: Certificates,
    configuration: Configuration,
    keys: Refresher,
    credentials: watch::Sender<Arc<Credentials>>,
    snapshot: watch::Sender<Arc<Snapshot>>,
    registry: watch::Sender<Arc<Registry>>,
    health: watch::Sender<Health>,
}

/// The latest good version of everything. A value changes only when its content does.
#[derive(Clone)]
pub struct Receivers {
    /// The workload's certificate and roots.
    pub credentials: watch::Receiver<Arc<Credentials>>,
    /// The workload and its policy.
    pub snapshot: watch::Receiver<Arc<Snapshot>>,
    /// The rest of the mesh.
    pub registry: watch::Receiver<Arc<Registry>>,
}

impl Receivers {
    /// The mesh as the workload sees it now.
    pub fn view(&self) -> View {
        View::new(
            self.registry.borrow().clone(),
            self.snapshot.borrow().clone(),
        )
    }
}

/// Why the sources could not be loaded. The message names the file.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    /// The certificate folder is unusable.
    #[error(transparent)]
    Certificates(#[from] CredentialsError),
    /// The policies or the local YAML are unusable.
    #[error(transparent)]
    Configuration(#[from] Diagnostics),
}

impl Control {
    /// Reads all files once. Remote JWT keys follow in [`run`](Self::run).
    pub fn load(sources: Sources) -> Result<Self, LoadError> {
        let certificates = Certificates::load(&sources.cert_dir)?;
        let mut keys = Refresher::new(sources.policy.jwks_refresh);
        let configuration = Configuration::load(sources, certificates.current.id())?;
        keys.want(&configuration.current.remote_keys);
        Ok(Self {
            credentials: watch::Sender::new(certificates.current.clone()),
            snapshot: watch::Sender::new(Arc::new(configuration.current.snapshot.clone())),
            registry: watch::Sender::new(configuration.current.registry.clone()),
            health: watch::Sender::new(Health {
                certificates: ReloadHealth::default(),
                certificate_expiry: certificates.current.validity().not_after,
                configuration: ReloadHealth::default(),
                keys: keys.health(),
            }),
            certificates,
            configuration,
            keys,
        })
    }

    /// Channels for the data path.
    pub fn receivers(&self) -> Receivers {
        Receivers {
            credentials: self.credentials.subscribe(),
            snapshot: self.snapshot.subscribe(),
            registry: self.registry.subscribe(),
        }
    }

    /// A channel for metrics and readiness.
    pub fn health(&self) -> watch::Receiver<Health> {
        self.health.subscribe()
    }

    /// Follows the sources until the future is dropped.
    pub async fn run(mut self) {
        let mut next_poll = Instant::now() + POLL_INTERVAL;
        loop {
            tokio::select! {
                () = time::sleep_until(next_poll) => {
                    self.poll().await;
                    next_poll = Instant::now() + POLL_INTERVAL;
                }
                changed = self.keys.next() => {
                    if changed {
                        self.publish_snapshot();
                    }
                    self.health.send_modify(|health| health.keys = self.keys.health());
                }
            }
        }
    }

    /// Looks at the files once. [`run`](Self::run) does this twice a second.
    pub async fn poll(&mut self) {
        if let Some(outcome) = self.certificates.poll() {
            let current = &self.certificates.current;
            if outcome == Ok(Reload::Applied)
                && self.credentials.send_replace(current.clone()).id() != current.id()
            {
                self.configuration.invalidate();
            }
            self.health.send_modify(|health| {
                health.certificate_expiry = current.validity().not_after;
                health.certificates.record("certificates", outcome);
            });
        }
        if let Some(outcome) = self
            .configuration
            .poll(self.certificates.current.id())
            .await
        {
            if outcome == Ok(Reload::Applied) {
                self.keys.want(&self.configuration.current.remote_keys);
                self.registry
                    .send_replace(self.configuration.current.registry.clone());
                self.publish_snapshot();
            }
            self.health.send_modify(|health| {
                health.keys = self.keys.health();
                health.configuration.record("configuration", outcome);
            });
        }
    }

    fn publish_snapshot(&self) {
        let snapshot = &self.configuration.current.snapshot;
        let policy = snapshot.policy().with_keys(self.keys.store());
        self.snapshot.send_replace(Arc::new(Snapshot::new(
            snapshot.local().clone(),
            self.configuration.exposure(),
            policy,
        )));
    }
}
