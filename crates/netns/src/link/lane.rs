//! One direction of a link: loss, then a queue ahead of a bottleneck, then delay. It does no I/O
//! and reads no clock.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use super::frame::Frame;
use super::shape::{LinkStats, Shape};

/// What the queue holds besides [`Shape::queue`], so that the slowest link has room for a packet.
const BURST: usize = 16 << 10;
/// Segments that cross the bottleneck within this time stay in one frame, as a network card would
/// merge them. It is just enough for a whole frame at 1 Gbit/s.
const MAX_BATCH: Duration = Duration::from_micros(600);
/// The bytes under way: two seconds at 1 Gbit/s.
const MAX_HELD: usize = 256 << 20;

pub(super) struct Lane {
    shape: Shape,
    random: Xoshiro256PlusPlus,
    /// When the bottleneck will have sent all that is in its queue.
    idle_at: Instant,
    under_way: VecDeque<Delivery>,
    held: usize,
}

struct Delivery {
    due: Instant,
    frame: Vec<u8>,
    segments: u64,
}

impl Lane {
    /// Lanes with different `index`es lose different packets.
    pub(super) fn new(shape: Shape, index: u64, now: Instant) -> Self {
        Self {
            shape,
            random: Xoshiro256PlusPlus::seed_from_u64(shape.seed.wrapping_mul(2) | index),
            idle_at: now,
            under_way: VecDeque::new(),
            held: 0,
        }
    }

    /// Packets that are already under way keep their times.
    pub(super) fn set(&mut self, shape: Shape) {
        self.shape = shape;
    }

    pub(super) fn delay(&self) -> Duration {
        self.shape.delay
    }

    pub(super) fn push(&mut self, frame: &Frame, now: Instant, stats: &mut LinkStats) {
        if self.held > MAX_HELD {
            stats.overruns += frame.segments() as u64;
            return;
        }
        self.idle_at = self.idle_at.max(now);
        let full_at = now + self.shape.queue + self.time_to_send(BURST);
        let (mut batch, mut batch_began) = (0..0, self.idle_at);
        for segment in 0..frame.segments() {
            let sent_at = self.idle_at + self.time_to_send(frame.wire_size(segment));
            let is_lost = self.shape.loss > 0.0 && self.random.random::<f64>() < self.shape.loss;
            let is_dropped = is_lost || (self.shape.rate.is_some() && sent_at > full_at);
            if is_dropped || sent_at > batch_began + MAX_BATCH {
                self.send(frame, batch);
                let next = segment + usize::from(is_dropped);
                (batch, batch_began) = (next..next, self.idle_at);
            }
            if is_lost {
                stats.lost += 1;
            } else if is_dropped {
                stats.overflowed += 1;
            } else {
                (batch.end, self.idle_at) = (segment + 1, sent_at);
            }
        }
        self.send(frame, batch);
    }

    /// When [`Self::pop`] will next give a frame.
    pub(super) fn next_due(&self) -> Option<Instant> {
        self.under_way.front().map(|delivery| delivery.due)
    }

    pub(super) fn pop(&mut self, now: Instant, stats: &mut LinkStats) -> Option<Vec<u8>> {
        let delivery = self.under_way.pop_front_if(|next| next.due <= now)?;
        self.held -= delivery.frame.len();
        stats.delivered += delivery.segments;
        if now > delivery.due + LinkStats::TOLERANCE {
            stats.late += delivery.segments;
        }
        Some(delivery.frame)
    }

    /// Sends off `segments`, the last of which leaves the bottleneck at `idle_at`.
    fn send(&mut self, frame: &Frame, segments: Range<usize>) {
        if segments.is_empty() {
            return;
        }
        let due = self.idle_at + self.shape.delay;
        let delivery = Delivery {
            // A delay that has been shortened lets no packet overtake.
            due: self.under_way.back().map_or(due, |last| last.due.max(due)),
            segments: segments.len() as u64,
            frame: frame.slice(segments),
        };
        self.held += delivery.frame.len();
        self.under_way.push_back(delivery);
    }

    fn time_to_send(&self, bytes: usize) -> Duration {
        let nanoseconds = |rate: u64| bytes as u64 * 8_000_000_000 / rate.max(1);
        Duration::from_nanos(self.shape.rate.map_or(0, nanoseconds))
    }
}

#[cfg(test)]
mod tests {
    use super::super::frame::tests::{HEADERS, gso_frame};
    use super::*;

    const MILLISECOND: Duration = Duration::from_millis(1);

    /// Pushes `frames` of 40 segments at once, and returns when how many segments came out.
    fn pass(shape: Shape, frames: usize) -> (Vec<(Duration, usize)>, LinkStats) {
        let (start, bytes) = (Instant::now(), gso_frame(40 * 946));
        let (mut lane, mut stats) = (Lane::new(shape, 0, start), LinkStats::default());
        (0..frames).for_each(|_| lane.push(&Frame::new(&bytes), start, &mut stats));
        let mut arrivals = Vec::new();
        while let Some(due) = lane.next_due() {
            assert!(lane.pop(due - MILLISECOND, &mut stats).is_none());
            let frame = lane.pop(due, &mut stats).unwrap();
            arrivals.push((due - start, (frame.len() - HEADERS) / 946));
        }
        (arrivals, stats)
    }

    #[test]
    fn a_slow_link_spaces_segments_and_drops_what_its_queue_cannot_hold() {
        let shape = Shape {
            rate: Some(8_000_000),
            delay: 25 * MILLISECOND,
            ..Shape::default()
        };
        let (arrivals, stats) = pass(shape, 2);
        let expected = Vec::from_iter((1..=50 + 16).map(|count| ((25 + count) * MILLISECOND, 1)));
        assert_eq!(arrivals, expected);
        assert_eq!((stats.delivered, stats.overflowed, stats.late), (66, 14, 0));
    }

    #[test]
    fn a_fast_link_keeps_frames_whole() {
        let shape = Shape {
            rate: Some(1_000_000_000),
            ..Shape::default()
        };
        let expected = [320, 640].map(|micros| (Duration::from_micros(micros), 40));
        assert_eq!(pass(shape, 2).0, expected);
    }

    #[test]
    fn loss_is_of_single_segments_and_follows_the_seed() {
        let lossy = |seed| Shape {
            loss: 0.01,
            seed,
            ..Shape::default()
        };
        let (arrivals, stats) = pass(lossy(1), 2500);
        let arrived: usize = arrivals.iter().map(|(_, segments)| segments).sum();
        assert_eq!(arrived as u64 + stats.lost, 100_000);
        assert!((900..1100).contains(&stats.lost), "{stats:?}");
        assert_eq!(pass(lossy(1), 50), pass(lossy(1), 50));
        assert_ne!(pass(lossy(1), 50), pass(lossy(2), 50));
    }

    #[test]
    fn a_forwarder_that_falls_behind_says_so() {
        let (start, bytes) = (Instant::now(), gso_frame(40 * 946));
        let mut stats = LinkStats::default();
        let mut lane = Lane::new(Shape::default(), 0, start);
        lane.push(&Frame::new(&bytes), start, &mut stats);
        assert_eq!(stats.shortfall(), None);
        lane.pop(start + 3 * MILLISECOND, &mut stats).unwrap();
        let expected = "it delivered 40 of 40 packets more than 2ms late";
        assert_eq!(stats.shortfall().unwrap(), expected);
    }
}
