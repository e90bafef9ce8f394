//! Black-box tests of the `culvert` binary, on loopback and without root.

#[path = "../harness/mod.rs"]
mod harness;

mod admin;
mod bypasses;
mod ca;
mod capture_cli;
mod explain;
mod ext_authz;
mod faults;
mod forwards;
mod handshakes;
mod http1;
mod http2;
mod integrity;
mod intruders;
mod limits;
mod name_constraints;
mod operations;
mod outages;
mod pki;
mod policy_changes;
mod policy_cli;
mod policy_files;
mod policy_settings;
mod profile;
mod remote_keys;
mod request_metrics;
mod revocation;
mod rotation;
mod rules;
mod samples;
mod secrets;
mod spans;
mod startup;
mod tls_settings;
mod tunnels;
mod upgrades;
mod verdicts;
