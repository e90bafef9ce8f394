//! Tests that need another program.

mod browser;
#[path = "../harness/mod.rs"]
mod harness;
mod pages;
mod tab;
