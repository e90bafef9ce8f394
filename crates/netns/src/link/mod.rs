//! A link with a rate, a delay and loss. Not every kernel has netem, so a thread of this process
//! carries the packets between two TAP devices.

mod forwarder;
mod frame;
mod lane;
mod shape;

use std::fs::File;
use std::io::{self, PipeWriter, Seek};
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use crate::{Error, Pod, Pods};
use forwarder::Forwarder;
pub use shape::{LinkStats, Shape};

/// Frames that a device holds for the forwarder.
const DEVICE_QUEUE: usize = 16384;

/// An emulated link, which carries packets in order until it is dropped.
///
/// ARP and neighbor discovery are never delayed or lost, so a `loss` of 1 is a silent outage.
pub struct Link {
    forwarder: Arc<Forwarder>,
    /// Each device's name, and its namespace's `/proc/net/dev`.
    counters: [(String, File); 2],
    created: Instant,
    _stop: PipeWriter,
}

impl Pods {
    /// As [`Pods::new`], but joined by a link that has `shape` in both directions.
    pub fn shaped(shape: Shape) -> Result<(Self, Link), Error> {
        let (client, server) = (Pod::new(1)?, Pod::new(2)?);
        let link = Link::new([(&client, "eth0"), (&server, "eth0")], shape)?;
        client.bring_up()?;
        server.bring_up()?;
        Ok((Self { client, server }, link))
    }
}

impl Link {
    /// Makes a device of the given name at each end, and leaves it down.
    pub(crate) fn new(ends: [(&Pod, &str); 2], shape: Shape) -> Result<Self, Error> {
        let open = |(pod, name): (&Pod, &str)| {
            let files = pod.enter(|| {
                let device = culvert_sys::open_tap(name)?;
                Ok((device, File::open("/proc/thread-self/net/dev")?))
            });
            let (device, counters) = files.map_err(Error::Emulate)?;
            pod.run("ip", &format!("link set {name} txqueuelen {DEVICE_QUEUE}"))?;
            Ok::<_, Error>((device, (name.to_owned(), counters)))
        };
        let (near, far) = (open(ends[0])?, open(ends[1])?);
        let (stopped, stop) = io::pipe().map_err(Error::Emulate)?;
        let link = Self {
            forwarder: Arc::new(Forwarder::new([near.0, far.0], shape)),
            counters: [near.1, far.1],
            created: Instant::now(),
            _stop: stop,
        };
        let forwarder = link.forwarder.clone();
        (thread::Builder::new().name("link".to_owned()))
            .spawn(move || forwarder.run(&stopped))
            .map_err(Error::Emulate)?;
        Ok(link)
    }

    /// Changes both directions, for the packets that are sent from now on. The seed stays.
    pub fn set(&self, shape: Shape) {
        self.set_each(shape, shape);
    }

    /// As [`Self::set`], with `upstream` from the client or the joined pod, and `downstream` to it.
    pub fn set_each(&self, upstream: Shape, downstream: Shape) {
        let lanes = &mut self.forwarder.state().lanes;
        lanes[0].set(upstream);
        lanes[1].set(downstream);
    }

    /// What the link has done so far.
    pub fn stats(&self) -> Result<LinkStats, Error> {
        let mut stats = self.forwarder.state().stats;
        stats.elapsed = self.created.elapsed();
        for (name, counters) in &self.counters {
            stats.overruns += transmit_drops(name, counters).map_err(Error::Emulate)?;
        }
        Ok(stats)
    }
}

/// The frames that found the device's queue full.
fn transmit_drops(device: &str, mut counters: &File) -> io::Result<u64> {
    counters.rewind()?;
    (io::read_to_string(counters)?.lines())
        .find_map(|line| line.trim_start().strip_prefix(device)?.strip_prefix(':'))
        .and_then(|columns| columns.split_whitespace().nth(11)?.parse().ok())
        .ok_or_else(|| io::Error::other(format!("{device} has no counters")))
}
