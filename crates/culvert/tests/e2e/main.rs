//! Tests of transparent capture, in network namespaces. They need root, `ip` and `iptables`.

#[path = "../harness/mod.rs"]
mod harness;

mod capture;
mod corpus;
mod pods;
