//! rustls's unbuffered connection: it runs every handshake, and is the second record layer.

use std::mem;
use std::sync::Arc;

use rustls::client::UnbufferedClientConnection;
use rustls::pki_types::ServerName;
use rustls::server::UnbufferedServerConnection;
use rustls::unbuffered::{ConnectionState, EncodeError, UnbufferedStatus};
use rustls::{ClientConfig, CommonState, ExtractedSecrets, ServerConfig};

use super::TlsError;
use super::record::{MAX_PLAINTEXT, first_record};
use crate::buffer::Buffer;

/// Bytes held for one unfinished handshake message. rustls allows 64 KiB of content.
const MAX_UNFINISHED: usize = 96 * 1024;

pub(super) struct Unbuffered {
    side: Side,
    /// The records of a message that is not whole yet. rustls joins them in place.
    incoming: Vec<u8>,
    /// Records that rustls made of its own accord.
    outgoing: Vec<u8>,
}

enum Side {
    Client(UnbufferedClientConnection),
    Server(UnbufferedServerConnection),
}

/// What to do once rustls has nothing more to read.
enum Then<'a, 'b> {
    Rest,
    /// Data may arrive, and goes here.
    Collect(&'a mut Buffer<'b>),
    Seal(&'a [u8], &'a mut Buffer<'b>),
    UpdateKey,
    Close(&'a mut Buffer<'b>),
}

impl Unbuffered {
    pub(super) fn client(config: Arc<ClientConfig>) -> Result<Self, TlsError> {
        // An address as the name keeps SNI out of the hello. Peers are known by their SPIFFE id.
        let name = ServerName::from(std::net::Ipv4Addr::UNSPECIFIED);
        let mut client = Self::new(Side::Client(UnbufferedClientConnection::new(config, name)?));
        client.run(Then::Rest)?;
        Ok(client)
    }

    pub(super) fn server(config: Arc<ServerConfig>) -> Result<Self, TlsError> {
        Ok(Self::new(Side::Server(UnbufferedServerConnection::new(
            config,
        )?)))
    }

    fn new(side: Side) -> Self {
        Self {
            side,
            incoming: Vec::new(),
            outgoing: Vec::new(),
        }
    }

    pub(super) fn state(&self) -> &CommonState {
        match &self.side {
            Side::Client(connection) => connection,
            Side::Server(connection) => connection,
        }
    }

    /// Reads records up to the one that ends the handshake, and returns the bytes used.
    pub(super) fn read_handshake(&mut self, wire: &[u8]) -> Result<usize, TlsError> {
        let mut used = 0;
        while self.state().is_handshaking()
            && let Some(record) = first_record(&wire[used..])?
        {
            used += record.len();
            self.read_record(record, Then::Rest)?;
        }
        Ok(used)
    }

    /// The handshake records, or the alert, to send next.
    pub(super) fn take_outgoing(&mut self) -> Vec<u8> {
        mem::take(&mut self.outgoing)
    }

    /// Gives up the current keys, and the numbers of their next records.
    pub(super) fn into_keys(self) -> Result<ExtractedSecrets, TlsError> {
        Ok(match self.side {
            Side::Client(connection) => connection.dangerous_into_kernel_connection()?.0,
            Side::Server(connection) => connection.dangerous_into_kernel_connection()?.0,
        })
    }

    fn read_record(&mut self, record: &[u8], then: Then<'_, '_>) -> Result<(), TlsError> {
        if self.incoming.len() + record.len() > MAX_UNFINISHED {
            return Err(TlsError::Oversized);
        }
        self.incoming.extend_from_slice(record);
        self.run(then).inspect_err(|_| {
            // rustls yields the alert for an error on the next call.
            while self.state().wants_write() && self.step(&mut Then::Rest) == Ok(Step::Again) {}
        })
    }

    fn run(&mut self, mut then: Then<'_, '_>) -> Result<(), TlsError> {
        while self.step(&mut then)? == Step::Again {}
        Ok(())
    }

    fn step(&mut self, then: &mut Then<'_, '_>) -> Result<Step, TlsError> {
        let (discard, step) = match &mut self.side {
            Side::Client(connection) => handle(
                connection.process_tls_records(&mut self.incoming),
                &mut self.outgoing,
                then,
            ),
            Side::Server(connection) => handle(
                connection.process_tls_records(&mut self.incoming),
                &mut self.outgoing,
                then,
            ),
        };
        self.incoming.drain(..discard.min(self.incoming.len()));
        step
    }
}

#[derive(PartialEq)]
enum Step {
    Again,
    Done,
}

/// Does what rustls asks for. Returns how much input it has finished with.
fn handle<Data>(
    status: UnbufferedStatus<'_, '_, Data>,
    outgoing: &mut Vec<u8>,
    then: &mut Then<'_, '_>,
) -> (usize, Result<Step, TlsError>) {
    let step = status
        .state
        .map_err(TlsError::from)
        .and_then(|state| match (state, then) {
            (ConnectionState::EncodeTlsData(mut data), _) => {
                let Err(EncodeError::InsufficientSize(needed)) = data.encode(&mut []) else {
                    return Err(TlsError::Cipher);
                };
                let start = outgoing.len();
                outgoing.resize(start + needed.required_size, 0);
                data.encode(&mut outgoing[start..])
                    .map_err(|_| TlsError::Cipher)?;
                Ok(Step::Again)
            }
            (ConnectionState::TransmitTlsData(data), _) => {
                data.done();
                Ok(Step::Again)
            }
            (ConnectionState::ReadTraffic(mut traffic), Then::Collect(plain)) => {
                while let Some(record) = traffic.next_record() {
                    plain.extend(record?.payload);
                }
                Ok(Step::Again)
            }
            (ConnectionState::WriteTraffic(mut traffic), Then::Seal(plain, wire)) => {
                wire.extend(&mem::take(outgoing));
                let len = traffic
                    .encrypt(plain, wire.spare())
                    .map_err(|_| TlsError::Cipher)?;
                wire.advance(len);
                Ok(Step::Done)
            }
            (ConnectionState::WriteTraffic(traffic), Then::UpdateKey) => {
                traffic.refresh_traffic_keys()?;
                Ok(Step::Done)
            }
            (ConnectionState::WriteTraffic(mut traffic), Then::Close(wire)) => {
                let len = traffic
                    .queue_close_notify(wire.spare())
                    .map_err(|_| TlsError::Cipher)?;
                wire.advance(len);
                Ok(Step::Done)
            }
            (
                ConnectionState::WriteTraffic(_) | ConnectionState::BlockedHandshake,
                Then::Rest | Then::Collect(_),
            ) => Ok(Step::Done),
            (ConnectionState::PeerClosed | ConnectionState::Closed, _) => Err(TlsError::Closed),
            _ => Err(TlsError::Unexpected),
        });
    (status.discard, step)
}

/// rustls's record layer.
pub(super) struct RustlsRecords {
    connection: Unbuffered,
    records_per_key: u64,
    sealed: u64,
}

impl RustlsRecords {
    pub(super) fn new(connection: Unbuffered, records_per_key: u64) -> Self {
        Self {
            connection,
            records_per_key,
            sealed: 0,
        }
    }

    pub(super) fn open(&mut self, wire: &[u8], plain: &mut Buffer) -> Result<usize, TlsError> {
        let mut used = 0;
        while let Some(record) = first_record(&wire[used..])? {
            used += record.len();
            self.connection.read_record(record, Then::Collect(plain))?;
        }
        self.connection.incoming.shrink_to_fit();
        Ok(used)
    }

    pub(super) fn seal(&mut self, plain: &[u8], wire: &mut Buffer) -> Result<(), TlsError> {
        if self.sealed >= self.records_per_key {
            self.connection.run(Then::UpdateKey)?;
            self.sealed = 0;
        }
        self.sealed += plain.len().div_ceil(MAX_PLAINTEXT) as u64;
        self.connection.run(Then::Seal(plain, wire))
    }

    pub(super) fn close(&mut self, wire: &mut Buffer) {
        let alert = self.connection.take_outgoing();
        wire.extend(&alert);
        if alert.is_empty() {
            // Without the alert, the peer sees a truncated connection: the right reading.
            let _ = self.connection.run(Then::Close(wire));
        }
    }
}
