//! A link that loses every packet for a while.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::ends::Ends;
use super::probes::{Probes, Schedule};
use crate::load::sample::Reading;
use crate::load::{Metric, Sample};
use crate::place::Testbed;
use crate::plane::Variant;

/// Of each kind: those that are called as the outage begins, and those that are idle throughout.
const CONNECTIONS: usize = 8;
/// New connections are tried from this long before the link is back, as clients would.
const LEAD: Duration = Duration::from_secs(5);
const GAP: Duration = Duration::from_millis(250);
/// TCP doubles its wait between retransmissions up to this.
const MAX_BACK_OFF: Duration = Duration::from_secs(120);
const MARGIN: Duration = Duration::from_secs(10);

pub(in crate::load) fn run(
    testbed: &Testbed,
    variant: &Variant,
    length: Duration,
) -> Result<Sample> {
    let ends = Ends::start(testbed, variant, 0)?;
    let (busy, idle) = (
        ends.open_echoes(CONNECTIONS)?,
        ends.open_echoes(CONNECTIONS)?,
    );
    testbed.start_measuring()?;
    testbed.set_outage(true)?;
    let (began, lead) = (Instant::now(), LEAD.min(length));
    let (over, patience) = (began + length, length.min(MAX_BACK_OFF) + MARGIN);
    let once_each = |start| Schedule {
        start,
        length: Duration::from_millis(CONNECTIONS as u64),
        gap: Duration::from_millis(1),
    };
    let busy = Probes::on_open(&ends, busy, once_each(began));
    let attempts = Schedule {
        // Half a gap off, so that the first after the outage shows how finely this is measured.
        start: over - lead + GAP / 2,
        length: lead + patience,
        gap: GAP,
    };
    let new = Probes::on_new(&ends, attempts);
    ends.wait(over, || false)?;
    let back = Instant::now();
    testbed.set_outage(false)?;
    let idle = Probes::on_open(&ends, idle, once_each(back));
    ends.wait(back + patience, || {
        busy.have_ended() && idle.have_ended() && new.answers().next().is_some()
    })?;

    let mut sample = Sample::of("outage", 2 * CONNECTIONS as u16, began.elapsed());
    let survivors = busy.answers().chain(idle.answers()).count() as f64;
    (sample.values).insert(Metric::Survivors, survivors / (2 * CONNECTIONS) as f64);
    let recovery = match new.answers().min() {
        Some(first) => Reading::Exactly((first - back).as_secs_f64()),
        None => Reading::AtLeast(back.elapsed().as_secs_f64()),
    };
    sample.record(Metric::Recovery, recovery);
    Ok(sample)
}
