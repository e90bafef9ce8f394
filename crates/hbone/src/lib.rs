//! HBONE: TCP streams carried as HTTP/2 CONNECT requests over mutual TLS 1.3.
//!
//! TLS and HTTP/2 are the state machines of [`culvert_proto`]. One task for each tunnel drives them,
//! and moves the bytes of all its streams.
//!
//! A tunnel and its streams stay on the thread that made them, which must run a tokio runtime that
//! allows `spawn_local`. Open streams with a [`Pool`], or a single [`ClientTunnel`]; answer them
//! with a [`ServerTunnel`]. Either way the result is a [`Stream`], to be joined to an
//! [`Io`](culvert_net::Io).
//!
//! This crate knows nothing of identities, policy or addresses.

mod client;
mod driver;
mod error;
mod handover;
mod handshake;
mod placement;
mod pool;
mod server;
mod settings;
mod state;
mod stream;

pub use client::{Client, ClientTunnel};
pub use culvert_proto::connect::Request;
pub use culvert_proto::h2::{ErrorCode, Response, Violation};
pub use culvert_proto::tls::{RecordLayer, TlsError};
pub use error::{StreamError, TunnelError};
pub use handover::{FrozenTunnel, OpenTunnel, RestoredTunnel};
pub use pool::Pool;
pub use server::{Responder, ServerTunnel};
pub use settings::Settings;
pub use state::SavedTunnel;
pub use stream::{Relay, Stream};
