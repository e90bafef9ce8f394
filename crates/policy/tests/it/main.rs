//! The policy engine through its public interface.

mod aliases;
mod corpus;
mod custom;
mod dump;
mod equivalence;
mod files;
mod lints;
mod requests;
mod strictness;
mod support;
mod tokens;
mod unread;
mod verdicts;
