//! Black-box tests of the `culvert` binary, on loopback and without root.

mod bypasses;
#[path = "../harness/mod.rs"]
mod harness;
mod http1;
mod http2;
mod intruders;
mod operations;
mod policy_changes;
mod rules;
mod tunnels;
mod verdicts;
