//! Loads that show how connections fare on a strained network. meshbench is both their client and
//! their server, with a thread for each end of each connection.

mod ends;
mod flows;
mod outage;
mod probes;
mod slow_readers;

pub(crate) use ends::Direction;
pub(crate) use flows::Flows;
pub(super) use outage::run as outage;
pub(super) use slow_readers::run as slow_readers;
