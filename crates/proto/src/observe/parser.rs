//! One connection, from its first bytes to its end.

use std::mem;

use culvert_codec::codec;

use super::event::{Detail, Stop, Turn};
use super::exchange::Exchanges;
use super::http1::{Http1, Upgrade};
use super::http2::Http2;
use crate::Role;
use crate::h2::take;
use crate::sniff::{self, Protocol};
use crate::stats::ResponseFlag;

/// How much is copied at a time while the protocol is unknown.
const STEP_BYTES: usize = 1024;

/// Far more than the SETTINGS that an HTTP/2 server may send before its client has spoken.
const MAX_EARLY_BYTES: usize = 1024;

/// Follows both directions of a connection. It is plain data, and between requests holds no buffer
/// but HTTP/2's header tables.
#[derive(Clone, Debug)]
pub struct Parser {
    state: State,
    exchanges: Exchanges,
    has_client_ended: bool,
}

#[derive(Clone, Debug)]
enum State {
    /// With what each side has sent so far.
    Sniffing {
        client: Vec<u8>,
        server: Vec<u8>,
    },
    Http1(Http1),
    Http2(Box<Http2>),
    /// The one open request lasts as long as the connection, as a WebSocket does.
    Upgraded,
    Done,
}

impl Parser {
    /// Makes a parser for a connection on which nothing has been sent yet.
    pub fn new(detail: Detail) -> Self {
        Self {
            state: State::Sniffing {
                client: Vec::new(),
                server: Vec::new(),
            },
            exchanges: Exchanges::new(detail),
            has_client_ended: false,
        }
    }

    /// The memory that it holds beyond its own size.
    pub fn held_bytes(&self) -> usize {
        self.exchanges.held_bytes()
            + match &self.state {
                State::Sniffing { client, server } => client.capacity() + server.capacity(),
                State::Http1(http1) => http1.held_bytes(),
                State::Http2(http2) => http2.held_bytes(),
                State::Upgraded | State::Done => 0,
            }
    }

    /// Takes the next bytes of one side. After an error it holds nothing, and finds nothing more.
    pub fn handle_data(
        &mut self,
        from: Role,
        mut bytes: &[u8],
        turn: &mut Turn<'_>,
    ) -> Result<(), Stop> {
        while !bytes.is_empty() {
            (self.step(from, &mut bytes, turn)).inspect_err(|_| self.stop())?;
        }
        Ok(())
    }

    /// Notes that one side has sent all that it will.
    pub fn handle_end(&mut self, from: Role, turn: &mut Turn<'_>) {
        match (from, &self.state) {
            (Role::Client, _) => self.has_client_ended = true,
            (Role::Server, State::Upgraded) => {}
            (Role::Server, state) => {
                if matches!(state, State::Http1(http1) if http1.ends_at_close()) {
                    self.exchanges.end(0, None, turn);
                }
                self.close(Role::Server, turn);
            }
        }
    }

    /// Ends every open request, since the connection is gone. That is put down to `by`, unless the
    /// client had ended its side before.
    pub fn close(&mut self, by: Role, turn: &mut Turn<'_>) {
        if matches!(self.state, State::Upgraded) {
            self.exchanges.end(0, None, turn);
        }
        let flag = match by {
            Role::Server if !self.has_client_ended => ResponseFlag::UpstreamTermination,
            _ => ResponseFlag::DownstreamTermination,
        };
        self.exchanges.end_all(flag, turn);
        self.stop();
    }

    /// Drops all that it holds, and says nothing of the open requests.
    pub fn stop(&mut self) {
        (self.state, self.exchanges) = (State::Done, Exchanges::new(Detail::Requests));
    }

    /// Takes at least one byte.
    fn step(&mut self, from: Role, bytes: &mut &[u8], turn: &mut Turn<'_>) -> Result<(), Stop> {
        let exchanges = &mut self.exchanges;
        match (&mut self.state, from) {
            (State::Sniffing { client, server }, Role::Client) => {
                client.extend_from_slice(take(bytes, STEP_BYTES));
                let state = match sniff::detect(client) {
                    None => return Ok(()),
                    Some(Protocol::Http1) => State::Http1(Http1::default()),
                    Some(Protocol::Http2) => State::Http2(Box::new(Http2::new(0))),
                    Some(other) => return Err(Stop::NotHttp(other)),
                };
                let (client, server) = (mem::take(client), mem::take(server));
                self.state = state;
                self.handle_data(Role::Server, &server, turn)?;
                self.handle_data(Role::Client, &client, turn)?;
            }
            (State::Sniffing { client, server }, Role::Server) => {
                server.extend_from_slice(take(bytes, STEP_BYTES));
                let is_greeting = sniff::is_greeting(server) && !sniff::starts_tls(client);
                if is_greeting || server.len() > MAX_EARLY_BYTES {
                    return Err(Stop::NotHttp(Protocol::Other));
                }
            }
            (State::Done, _) => *bytes = &[],
            (State::Http2(_), Role::Server) if !exchanges.wants_outcomes() => *bytes = &[],
            (State::Http1(http1), Role::Client) => http1.read_request(bytes, exchanges, turn)?,
            (State::Http1(http1), Role::Server) => {
                match http1.read_response(bytes, exchanges, turn)? {
                    None => {}
                    Some(Upgrade::Opaque) => self.state = State::Upgraded,
                    Some(Upgrade::H2c) => {
                        exchanges.oldest().into_iter().for_each(|it| it.stream = 1);
                        self.state = State::Http2(Box::new(Http2::new(1)));
                    }
                }
            }
            (State::Http2(http2), _) => http2.read(from, bytes, exchanges, turn)?,
            (State::Upgraded, _) => {
                let len = mem::take(bytes).len() as u64;
                match (exchanges.oldest(), from) {
                    (Some(exchange), Role::Client) => exchange.stats.request_bytes += len,
                    (Some(exchange), Role::Server) => exchange.stats.response_bytes += len,
                    (None, _) => {}
                }
            }
        }
        Ok(())
    }
}

codec! { struct Parser { state, exchanges, has_client_ended } }

codec! { enum State { Sniffing { client, server }, Http1(http1), Http2(http2), Upgraded, Done } }
