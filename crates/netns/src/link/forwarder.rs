//! The thread that carries frames between two TAP devices.

use std::fs::File;
use std::io::{PipeReader, Read, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::time::{ClockId, clock_gettime};

use super::frame::Frame;
use super::lane::Lane;
use super::shape::{LinkStats, Shape};

/// The largest IP packet, and the headers before it.
const MAX_FRAME: usize = (64 << 10) + 128;
/// Frames read or written in one direction before the other has its turn.
const FRAMES_PER_TURN: usize = 16;
/// Waking for each frame costs more than carrying it. So on a link whose delay is 64 times as long,
/// the forwarder works in batches that are this far apart, unless it has a backlog.
const NAP: Duration = Duration::from_micros(250);

pub(super) struct Forwarder {
    devices: [File; 2],
    state: Mutex<State>,
}

pub(super) struct State {
    /// From each device to the other.
    pub(super) lanes: [Lane; 2],
    pub(super) stats: LinkStats,
}

impl Forwarder {
    pub(super) fn new(devices: [File; 2], shape: Shape) -> Self {
        let state = Mutex::new(State {
            lanes: [0, 1].map(|index| Lane::new(shape, index, Instant::now())),
            stats: LinkStats::default(),
        });
        Self { devices, state }
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Forwards until the other end of `stop` is closed, or a device is deleted.
    pub(super) fn run(&self, stop: &PipeReader) {
        // A wire does not wait for a core. Where both are refused, the statistics show any harm.
        if culvert_sys::schedule_in_real_time().is_err() {
            let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), -20);
        }
        let mut buffer = vec![0; MAX_FRAME];
        let mut events = [
            PollFd::new(&self.devices[0], PollFlags::IN),
            PollFd::new(&self.devices[1], PollFlags::IN),
            PollFd::new(stop, PollFlags::IN),
        ];
        let has_ended = |event: &PollFd| !(event.revents() - PollFlags::IN).is_empty();
        while !events.iter().any(has_ended) {
            let is_readable = [0, 1].map(|side| !events[side].revents().is_empty());
            let (due, may_nap) = self.turn(is_readable, &mut buffer);
            if may_nap {
                thread::sleep(NAP);
            }
            let wait = due
                .map(|due| due.saturating_duration_since(Instant::now()))
                .and_then(|wait| Timespec::try_from(wait).ok());
            // After a signal, the next turn merely comes early.
            let _ = poll(&mut events, wait.as_ref());
        }
    }

    /// Returns when the next frame is due, and whether all else can wait for a [`NAP`].
    fn turn(&self, is_readable: [bool; 2], buffer: &mut [u8]) -> (Option<Instant>, bool) {
        let State { lanes, stats } = &mut *self.state();
        let mut may_nap = lanes.iter().all(|lane| lane.delay() >= 64 * NAP);
        for (side, lane) in lanes.iter_mut().enumerate() {
            let (mut from, mut to) = (&self.devices[side], &self.devices[1 - side]);
            for count in (1..=FRAMES_PER_TURN).take_while(|_| is_readable[side]) {
                let Ok(length) = from.read(buffer) else { break };
                may_nap &= count < FRAMES_PER_TURN;
                let frame = Frame::new(&buffer[..length]);
                // The trouble is meant to lie beyond the first hop, where no host is told of it.
                if frame.is_neighbor_discovery() {
                    let _ = to.write(&buffer[..length]);
                } else {
                    lane.push(&frame, Instant::now(), stats);
                }
            }
            for frame in (0..FRAMES_PER_TURN).map_while(|_| lane.pop(Instant::now(), stats)) {
                // A device that is down refuses it, and so loses it.
                let _ = to.write(&frame);
            }
        }
        stats.cpu = Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
        let due = lanes.iter().filter_map(Lane::next_due).min();
        let is_behind = due.is_some_and(|due| due + NAP < Instant::now());
        (due, may_nap && !is_behind)
    }
}
