//! The command line: `loadgen COMMAND [flags] [target]`, in the syntax of Go's `flag` package.

mod command;
mod fatal;
mod flags;
mod help;
mod invocation;
mod syntax;
mod unused;
pub(crate) mod value;

pub(crate) use self::command::Command;
pub(crate) use self::fatal::{Fatal, print};
pub(crate) use self::flags::{
    ConnectionFlags, DEFAULT_PERCENTILES, DnsMethod, Flags, GrpcFlags, IpType, RequestFlags,
    StreamFlags, TlsFlags,
};
pub(crate) use self::help::help;
pub(crate) use self::invocation::{Invocation, one_target, parse};
