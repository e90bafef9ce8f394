//! The pipeline that every connection goes through, whatever its [`Role`]. It starts at [`serve`].

mod downstream;
mod error;
mod guarded;
mod metered;
pub(crate) mod movable;
pub mod peek;
mod relay;
mod relay_state;
mod request;
mod role;
mod saved;
mod serve;
mod upstream;

pub(crate) use self::downstream::{Downstream, DownstreamIo, InboundTunnel, PeerInfo};
pub(crate) use self::error::{EgressError, Error, log_end};
pub(crate) use self::relay::{HttpRelay, Mode, Router, relay, relay_inspected};
pub(crate) use self::request::{BAGGAGE, ConnectRequest, FORWARDED_NETWORK, TRACEPARENT};
pub(crate) use self::role::{ATTEMPTS, Grant, Role, Target};
pub(crate) use self::saved::{SavedFlow, SavedGrant, SavedRelay};
pub(crate) use self::serve::{serve, serve_open};
pub(crate) use self::upstream::{ServerInfo, Upstream};
