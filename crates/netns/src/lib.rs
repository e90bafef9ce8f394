//! Pods in network namespaces with no route out: two on a veth pair or on two nodes, or many on a bridge.
//! A [`Link`] between them can have a rate, a delay and loss.
//!
//! The namespaces have no names and no mounts. File descriptors keep them alive, so any number can
//! exist side by side, and the kernel removes them, with their devices and firewall rules, once
//! their owner and the processes started in them are gone, however that came about.
//!
//! Needs root, `ip`, and for [`Pod::capture`] `iptables` and `ip6tables`.
//!
//! ```no_run
//! use std::net::{TcpListener, TcpStream};
//!
//! let pods = culvert_netns::Pods::new()?;
//! let address = (pods.server.ipv4(), 8080);
//! let listener = pods.server.enter(|| TcpListener::bind(address))?;
//! let stream = pods.client.enter(|| TcpStream::connect(address))?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod capture;
pub mod cni;
mod lan;
mod link;
mod names;
mod nodes;
mod pod;

use std::io;

pub use capture::PACKET_MARK;
pub use lan::Lan;
pub use link::{Link, LinkStats, Shape};
pub use names::NameServer;
pub use nodes::Nodes;
pub use pod::{Pod, Pods};

/// Why a pod could not be made or changed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The kernel refused to make a namespace.
    #[error("cannot create a network namespace: {0}; run as root")]
    Create(io::Error),
    /// A link could not be emulated.
    #[error("cannot emulate a link with /dev/net/tun: {0}")]
    Emulate(io::Error),
    /// A kernel setting could not be written.
    #[error("cannot set {name} in a network namespace: {cause}")]
    Sysctl {
        /// The setting, as `sysctl` spells it.
        name: String,
        /// What the kernel said.
        cause: io::Error,
    },
    /// A tool could not be started.
    #[error("cannot run `{program}`: {cause}; install iproute2 and iptables")]
    Start {
        /// The tool's name.
        program: String,
        /// Why it did not start.
        cause: io::Error,
    },
    /// A tool ran and failed.
    #[error("`{command}` failed in a network namespace: {stderr}")]
    Failed {
        /// The command line.
        command: String,
        /// What the tool printed.
        stderr: String,
    },
}
