//! The pipeline that every connection goes through, whatever its [`Role`]. It starts at [`serve`].

mod downstream;
mod error;
mod metered;
pub mod peek;
mod relay;
mod request;
mod role;
mod serve;
mod upstream;

pub(crate) use self::downstream::{Downstream, InboundTunnel, PeerInfo};
pub(crate) use self::error::{EgressError, Error};
pub(crate) use self::relay::{HttpRelay, Mode};
pub(crate) use self::request::{BAGGAGE, ConnectRequest};
pub(crate) use self::role::{ATTEMPTS, Grant, Role, Target};
pub(crate) use self::serve::serve;
pub(crate) use self::upstream::Upstream;
