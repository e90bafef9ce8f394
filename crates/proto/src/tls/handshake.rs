//! The handshake, which rustls runs, and the step from it to a record layer.

use std::sync::{Arc, OnceLock};

use rustls::{ClientConfig, CommonState, ProtocolVersion, ServerConfig};

use super::key_schedule::{FirstSecrets, SessionId};
use super::record::MAX_RECORDS_PER_KEY;
use super::records::Layer;
use super::sni::record_server_name;
use super::unbuffered::{RustlsRecords, Unbuffered};
use super::{RecordLayer, Records, SavedRecords, TlsError};
use crate::Role;

/// A TLS handshake under way.
pub struct Handshake {
    role: Role,
    connection: Unbuffered,
    secrets: Arc<FirstSecrets>,
    server_name: Option<Arc<OnceLock<String>>>,
}

impl Handshake {
    /// Starts a client's handshake. `config` must have `enable_secret_extraction` set, and its key
    /// log is not used.
    pub fn client(config: Arc<ClientConfig>) -> Result<Self, TlsError> {
        let (mut config, secrets) = (Arc::unwrap_or_clone(config), Arc::<FirstSecrets>::default());
        config.key_log = secrets.clone();
        Ok(Self {
            role: Role::Client,
            connection: Unbuffered::client(config.into())?,
            secrets,
            server_name: None,
        })
    }

    /// Starts a server's handshake. `config` must have `enable_secret_extraction` set, and its key
    /// log is not used.
    pub fn server(config: Arc<ServerConfig>) -> Result<Self, TlsError> {
        let (mut config, secrets) = (Arc::unwrap_or_clone(config), Arc::<FirstSecrets>::default());
        config.key_log = secrets.clone();
        let server_name = record_server_name(&mut config);
        Ok(Self {
            role: Role::Server,
            connection: Unbuffered::server(config.into())?,
            secrets,
            server_name: Some(server_name),
        })
    }

    /// Which end we are.
    pub fn role(&self) -> Role {
        self.role
    }

    /// How far the handshake has got, and what it has agreed on.
    pub fn state(&self) -> &CommonState {
        self.connection.state()
    }

    /// The name that the client asked this server for, in lower case.
    pub fn server_name(&self) -> Option<&str> {
        self.server_name.as_ref()?.get().map(String::as_str)
    }

    /// What names the session, once the server has sent its last message.
    pub fn session_id(&self) -> Option<SessionId> {
        self.secrets.session_id()
    }

    /// Reads handshake records from `wire`, and returns the bytes used.
    ///
    /// Stops at the record that ends the handshake, so that the record layer gets all that follows.
    pub fn read(&mut self, wire: &[u8]) -> Result<usize, TlsError> {
        self.connection.read_handshake(wire)
    }

    /// The handshake records, or the alert, to send next.
    pub fn take_outgoing(&mut self) -> Vec<u8> {
        self.connection.take_outgoing()
    }

    /// Hands a finished handshake to `layer`, which updates its key every `records_per_key`.
    /// TLS 1.2 stays with rustls, and has no key updates.
    pub fn finish(self, layer: RecordLayer, records_per_key: u64) -> Result<Records, TlsError> {
        let (layer, records_per_key) = match self.state().protocol_version() {
            Some(ProtocolVersion::TLSv1_2) => (RecordLayer::Rustls, u64::MAX),
            _ => (layer, records_per_key.clamp(1, MAX_RECORDS_PER_KEY)),
        };
        match layer {
            RecordLayer::Native => {
                let keys = self.connection.into_keys()?;
                let tx = self.secrets.take(self.role, keys.tx)?;
                let rx = self.secrets.take(self.role.peer(), keys.rx)?;
                Records::restore(SavedRecords::new(self.role, tx, rx, records_per_key))
            }
            RecordLayer::Rustls => {
                self.secrets.clear();
                let records = RustlsRecords::new(self.connection, records_per_key);
                Ok(Records(Layer::Rustls(records.into())))
            }
        }
    }
}
