//! Tests of transparent capture, which need root, `ip` and `iptables`, and one that takes long.

#[path = "../harness/mod.rs"]
mod harness;

mod capture;
mod capture_cli;
mod clients;
mod corpus;
mod deadlines;
mod egress;
mod fairness;
mod forwards;
mod node;
mod node_l7;
mod oauth2_proxy;
mod pods;
mod waypoint;
