//! The data path: listeners, worker threads, and what happens to each connection.
//!
//! Each worker is a single-threaded runtime, and a connection stays on the one that it was given
//! to. Each workload's listeners are on one of them, which chooses the worker for each connection.
//!
//! A connection comes in through `listener`, which chooses its `role`, and is then served by the one
//! pipeline in `connection`. What it needs of its workload and of the process is data, in `workload`
//! and `state`.
//!
//! This crate reads no flag, variable or file. It is started with a [`Config`], and each workload
//! comes with the channels through which the control plane describes it.

mod accounts;
mod config;
mod connection;
mod cpu;
mod forward;
mod handover;
mod handshake;
mod listener;
mod local_dials;
pub mod metrics;
mod netns;
mod proxy;
mod role;
mod sockets;
mod state;
mod worker;
mod workload;

pub use config::{
    Config, Counts, Keepalive, Limits, Listener, ListenerKind, OriginalSource, Sockets, StreamRole,
};
pub use connection::peek;
pub use cpu::thread_cpu_time;
pub use forward::Forward;
pub use handover::{Handover, PodRequest, recode_unit};
pub use listener::{BIND_PATIENCE, BIND_RETRY, cannot_listen};
pub use netns::NetworkNamespace;
pub use proxy::{Proxy, ProxyHandle, WorkloadGuard};
