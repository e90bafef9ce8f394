//! What a tunnel knows, as plain data.
//!
//! Nothing here holds a socket, a waker, a shared counter or a permit, or reads the clock. The
//! [driver](crate::driver) keeps those beside this state, and passes the time in. A tunnel can
//! therefore be taken apart between two turns, and rebuilt around the same sockets.

mod congestion;
mod liveness;
mod pressure;
mod receive_rate;
mod saved;
mod scheduler;
mod send_rate;
mod stream;
mod transport;
mod tunnel;
mod write_buffer;

pub(crate) use liveness::{CHECK_INTERVAL, Liveness, SILENCE};
pub use saved::SavedTunnel;
pub(crate) use saved::{SavedStream, SavedTransport};
pub(crate) use scheduler::Class;
pub(crate) use stream::{Close, RecvState, SWEEP_INTERVAL, SendState, Stage, StreamState};
pub(crate) use transport::TransportState;
pub(crate) use tunnel::TunnelState;
pub(crate) use write_buffer::WriteBuffer;
