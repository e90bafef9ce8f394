//! Many endless downloads, each of which is read slowly and steadily.

use std::io::{ErrorKind, Read, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::ends::{Direction, Ends};
use super::flows::record_shares;
use crate::load::{Metric, Sample};
use crate::place::{Side, Testbed};
use crate::plane::Variant;

/// Bytes per second, for each reader.
const PACE: f64 = 32768.0;
const STEP: Duration = Duration::from_millis(125);
/// Left to grow, the kernel's buffers would hold all that the proxies are meant to.
const SOCKET_BUFFERS: &str = "4096 65536 262144";

pub(in crate::load) fn run(
    testbed: &Testbed,
    variant: &Variant,
    count: u16,
    length: Duration,
) -> Result<Sample> {
    for side in [Side::Client, Side::Server] {
        for setting in ["net.ipv4.tcp_rmem", "net.ipv4.tcp_wmem"] {
            testbed.namespace(side)?.sysctl(setting, SOCKET_BUFFERS)?;
        }
    }
    let ends = Ends::start(testbed, variant, count)?;
    let (streams, flows) = (ends.open_flows(Direction::Download)?, &ends.shared.flows);
    for stream in &streams {
        stream.set_nonblocking(true)?;
    }
    testbed.start_measuring()?;
    for stream in &streams {
        (&**stream).write_all(&[0])?;
    }

    let (started, mut buffer) = (Instant::now(), vec![0; PACE as usize]);
    let (mut window, mut most_memory) = (Duration::ZERO, 0);
    let mut has_read_lately = vec![false; flows.len()];
    while window < length {
        ends.wait(started + (window + STEP).min(length), || false)?;
        window = started.elapsed();
        for ((stream, flow), lately) in streams.iter().zip(flows).zip(&mut has_read_lately) {
            let due = (window.as_secs_f64() * PACE) as u64;
            let owed = due.saturating_sub(flow.bytes.load(Relaxed));
            let wanted = (owed as usize).clamp(1, buffer.len());
            let is_open = match (&**stream).read(&mut buffer[..wanted]) {
                Ok(read) => {
                    flow.bytes.fetch_add(read as u64, Relaxed);
                    *lately |= window > length / 2;
                    read > 0
                }
                Err(error) => error.kind() == ErrorKind::WouldBlock,
            };
            // A read reports a reset only after all the data that came before it.
            if !is_open || stream.take_error()?.is_some() {
                flow.has_ended.store(true, Relaxed);
            }
        }
        most_memory = most_memory.max(ends.deployment.memory()?.resident);
    }

    let mut sample = Sample::of("slow readers", count, window);
    let moved = Vec::from_iter(flows.iter().map(|flow| flow.bytes.load(Relaxed)));
    record_shares(&mut sample, &moved, window);
    let survivors = (flows.iter().zip(has_read_lately))
        .filter(|(flow, lately)| !flow.has_ended.load(Relaxed) && *lately);
    let share = survivors.count() as f64 / f64::from(count);
    sample.values.insert(Metric::Survivors, share);
    if ends.deployment.has_proxies() {
        (sample.values).insert(Metric::ResidentMemory, most_memory as f64);
    }
    Ok(sample)
}
