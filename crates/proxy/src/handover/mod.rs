//! Moves open connections from one process to another. [`culvert_handover`] has the protocol.
//!
//! The sender's `send` thread goes through the workloads, and has each worker `offer` its units a
//! batch at a time. A worker blocks from the moment that it saves a batch until it has committed or
//! withdrawn it. Nothing can therefore change a saved connection, and a failure needs no repair.
//!
//! The receiver has a `receive` thread for each channel, which checks what is offered. Only after
//! the commit does a worker `adopt` it.

mod adopt;
mod offer;
mod process;
mod receive;
mod send;
mod unit;

pub use self::process::Handover;
pub use self::receive::PodRequest;
pub use self::unit::recode_unit;
