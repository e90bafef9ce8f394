//! What a link does to packets, and what it has done.

use std::time::Duration;

/// The properties of one direction of a link. The default is a perfect link.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shape {
    /// Bits per second, counting Ethernet, IP and TCP headers. `None` is unlimited.
    pub rate: Option<u64>,
    /// How long a packet travels. A round trip takes twice this.
    pub delay: Duration,
    /// The chance, from 0 to 1, that a wire-sized packet is lost.
    pub loss: f64,
    /// The queue ahead of the bottleneck holds what `rate` sends in this time, and 16 KiB more,
    /// as under `tbf burst 16k latency ...`. It drops what does not fit.
    pub queue: Duration,
    /// Chooses which packets are lost.
    pub seed: u64,
}

impl Default for Shape {
    fn default() -> Self {
        Self {
            rate: None,
            delay: Duration::ZERO,
            loss: 0.0,
            queue: Duration::from_millis(50),
            seed: 0,
        }
    }
}

/// Counts of wire-sized packets, in both directions, since the link was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LinkStats {
    /// Handed to the far end.
    pub delivered: u64,
    /// Dropped by [`Shape::loss`].
    pub lost: u64,
    /// Dropped because the bottleneck's queue was full.
    pub overflowed: u64,
    /// Delivered more than [`Self::TOLERANCE`] after they were due.
    pub late: u64,
    /// Dropped because the forwarder had no time or no room for them.
    pub overruns: u64,
    /// The forwarder's CPU time, which includes the kernel's work to receive each packet.
    pub cpu: Duration,
    /// The link's age.
    pub elapsed: Duration,
}

impl LinkStats {
    /// How long after its time a packet may be delivered.
    pub const TOLERANCE: Duration = Duration::from_millis(2);

    /// What has happened since `earlier`.
    pub fn since(&self, earlier: &Self) -> Self {
        Self {
            delivered: self.delivered - earlier.delivered,
            lost: self.lost - earlier.lost,
            overflowed: self.overflowed - earlier.overflowed,
            late: self.late - earlier.late,
            overruns: self.overruns - earlier.overruns,
            cpu: self.cpu - earlier.cpu,
            elapsed: self.elapsed - earlier.elapsed,
        }
    }

    /// How the forwarder itself held traffic back, if it did.
    pub fn shortfall(&self) -> Option<String> {
        let busy = self.cpu.div_duration_f64(self.elapsed);
        if self.overruns > 0 {
            Some(format!("it had to drop {} packets", self.overruns))
        } else if self.late > (self.delivered / 20).max(10) {
            let (late, all, tolerance) = (self.late, self.delivered, Self::TOLERANCE);
            Some(format!(
                "it delivered {late} of {all} packets more than {tolerance:?} late"
            ))
        } else if busy > 0.8 {
            Some(format!("it used {:.0}% of a core", busy * 100.0))
        } else {
            None
        }
    }
}
