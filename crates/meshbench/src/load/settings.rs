//! The settings of a load of requests.

use std::path::PathBuf;

use crate::command_line::CommandLine;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Protocol {
    Http1,
    /// A new connection for each request.
    Http1Close,
    H2c,
    /// Pings of 1 KiB, which `loadgen server` echoes.
    Grpc,
    /// HTTP/1.1 over TLS to the external host, which echoes a small payload.
    Tls,
    /// MongoDB's protocol over TLS to the external host, which stores a small payload and returns it.
    Mongodb,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Requests {
    pub(crate) generator: Generator,
    pub(crate) server: Server,
    pub(crate) protocol: Protocol,
    pub(crate) connections: u32,
    /// Requests per second. `None` is as fast as possible.
    pub(crate) rate: Option<u32>,
    /// Gives the generator and the server one core each, for studies of the generator.
    pub(crate) pinned: bool,
    /// What to ask for, if the study says.
    pub(crate) mix: Option<&'static Mix>,
}

/// A study's own requests.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Mix {
    pub(crate) path: Option<String>,
    /// Each as `Name: value`.
    pub(crate) headers: Vec<String>,
    /// The files for loadgen's flags of these names.
    pub(crate) targets: Option<PathBuf>,
    pub(crate) data: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Generator {
    Loadgen,
    Fortio,
    /// It cannot pace its requests, and speaks only HTTP/1.1.
    Wrk,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Server {
    /// `loadgen server`, which needs no other program.
    Echo,
    /// One nginx process, which counts its requests.
    Nginx,
    /// An empty database.
    Mongod,
    /// A study's own backend.
    Command(&'static CommandLine),
}
