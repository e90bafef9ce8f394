//! Decides which stream sends next.
//!
//! Busy streams take turns of one quantum each. As in FQ-CoDel (RFC 8290), a stream that has been
//! using less than its share is *sparse*, and goes before them. How much a stream has used is kept
//! in virtual time, as in fair queueing, so an idle stream costs nothing and is in no queue.

use std::collections::VecDeque;

use culvert_proto::h2::StreamId;

/// How far a stream may run ahead of its share before it counts as busy. This is about TCP's initial
/// window, which a connection of its own could send at once.
const BURST: u64 = 16 * 1024;

/// The quanta that a class may send in a row while a lower one waits, so that none starves.
const MAX_RUN: usize = 4;

/// The queue that a stream waits in, most urgent first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Class {
    /// It is within its burst, and has just got something to send.
    Sparse,
    /// It is within its burst, but one quantum is not enough. Every download begins here, which is
    /// why these do not wait with the sparse ones.
    Burst,
    Busy,
}

/// The virtual time at which a stream will have paid for what it has sent.
#[derive(Clone, Copy, Default)]
pub(crate) struct FinishTime(u64);

#[derive(Default)]
pub(crate) struct Scheduler {
    /// By [`Class`]. A stream is in at most one.
    queues: [VecDeque<StreamId>; 3],
    /// By class, the bytes sent since a lower class last had a turn or had nothing to send.
    runs: [usize; 3],
    /// The virtual time: the bytes that a stream which was always busy would have sent.
    now: u64,
    /// The latest finish time of any stream.
    latest: u64,
}

impl Scheduler {
    pub(crate) fn is_empty(&self) -> bool {
        self.queues.iter().all(VecDeque::is_empty)
    }

    /// Queues a stream that had nothing to send, or no credit.
    pub(crate) fn wake(&mut self, id: StreamId, finish: FinishTime) {
        if self.is_empty() {
            // Nobody was kept waiting, so nobody owes anything.
            self.now = self.now.max(self.latest);
        }
        self.push(id, finish, Class::Sparse);
    }

    /// Queues a stream that has more to send than its turn in `class` allowed.
    pub(crate) fn requeue(&mut self, class: Class, id: StreamId, finish: FinishTime) {
        self.push(id, finish, class.max(Class::Burst));
    }

    pub(crate) fn remove(&mut self, id: StreamId) {
        for queue in &mut self.queues {
            queue.retain(|&other| other != id);
        }
    }

    /// The class whose turn it is.
    pub(crate) fn next_class(&self, quantum: usize) -> Option<Class> {
        let mut waiting = [Class::Sparse, Class::Burst, Class::Busy]
            .into_iter()
            .filter(|&class| !self.queues[class as usize].is_empty());
        (waiting.clone())
            .find(|&class| self.runs[class as usize] < MAX_RUN * quantum)
            .or_else(|| waiting.next_back())
    }

    /// Takes the first stream of `class`. What it then sends must be [charged](Self::charge).
    pub(crate) fn pop(&mut self, class: Class) -> Option<StreamId> {
        self.runs[..class as usize].fill(0);
        self.queues[class as usize].pop_front()
    }

    /// Counts the `len` bytes that a stream of `class` has sent in a turn of at most `quantum`.
    pub(crate) fn charge(
        &mut self,
        class: Class,
        finish: &mut FinishTime,
        len: usize,
        quantum: usize,
    ) {
        let lower = &self.queues[class as usize + 1..];
        let run = &mut self.runs[class as usize];
        *run = match lower.iter().all(VecDeque::is_empty) {
            true => 0,
            false => *run + len,
        };

        // With this bound, a stream that falls quiet is sparse again after a round or so.
        let most = self.now + BURST + quantum as u64;
        finish.0 = most.min(finish.0.max(self.now) + len as u64);
        self.latest = self.latest.max(finish.0);
        if class == Class::Busy {
            let [_, bursts, busy] = &self.queues;
            self.now += len.div_ceil(bursts.len() + busy.len() + 1) as u64;
        }
    }

    fn push(&mut self, id: StreamId, finish: FinishTime, within_burst: Class) {
        let class = match finish.0 < self.now + BURST {
            true => within_burst,
            false => Class::Busy,
        };
        self.queues[class as usize].push_back(id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUANTUM: usize = 2048;
    const ENDLESS: usize = usize::MAX;

    #[derive(Clone, Copy, Default)]
    struct Flow {
        finish: FinishTime,
        left: usize,
        sent: usize,
    }

    struct Flows(Scheduler, Vec<Flow>);

    impl Flows {
        /// Streams `0..busy` never run dry, and have had `turns` between them.
        fn beside(busy: StreamId, turns: usize) -> Self {
            let mut flows = Self(Scheduler::default(), vec![Flow::default(); 10_000]);
            (0..busy).for_each(|id| flows.offer(id, ENDLESS));
            (0..turns).for_each(|_| _ = flows.turn());
            flows
        }

        fn offer(&mut self, id: StreamId, len: usize) {
            let flow = &mut self.1[id as usize];
            if flow.left == 0 {
                flow.left = len;
                self.0.wake(id, flow.finish);
            }
        }

        fn turn(&mut self) -> StreamId {
            let class = self.0.next_class(QUANTUM).unwrap();
            let id = self.0.pop(class).unwrap();
            let flow = &mut self.1[id as usize];
            let len = flow.left.min(QUANTUM);
            (flow.left, flow.sent) = (flow.left - len, flow.sent + len);
            self.0.charge(class, &mut flow.finish, len, QUANTUM);
            if flow.left > 0 {
                self.0.requeue(class, id, flow.finish);
            }
            id
        }

        fn turns_until_sent(&mut self, id: StreamId, len: usize) -> usize {
            self.offer(id, len);
            (1..)
                .find(|_| self.turn() == id && self.1[id as usize].left == 0)
                .unwrap()
        }
    }

    #[test]
    fn a_small_message_goes_first_once_every_download_has_had_one_turn() {
        let mut flows = Flows::beside(90, 120);
        for _ in 0..1000 {
            assert_eq!(flows.turns_until_sent(100, 64), 1);
            (0..5).for_each(|_| _ = flows.turn());
        }
    }

    #[test]
    fn a_message_of_a_few_quanta_does_not_wait_for_a_round() {
        let mut flows = Flows::beside(90, 2000);
        assert!(flows.turns_until_sent(100, 6 * QUANTUM) <= 8);
    }

    #[test]
    fn busy_streams_share_evenly_even_if_one_runs_dry_in_every_turn() {
        let mut flows = Flows::beside(9, 200);
        flows.1.iter_mut().for_each(|flow| flow.sent = 0);
        for _ in 0..10_000 {
            flows.offer(9, QUANTUM);
            flows.turn();
        }
        for flow in &flows.1[..10] {
            assert!(flow.sent.abs_diff(1000 * QUANTUM) <= BURST as usize + 2 * QUANTUM);
        }
    }

    #[test]
    fn a_download_that_falls_quiet_is_sparse_again() {
        let mut flows = Flows::beside(16, 500);
        flows.turns_until_sent(100, 1 << 20);
        (0..2 * 16).for_each(|_| _ = flows.turn());
        assert_eq!(flows.turns_until_sent(100, 64), 1);
    }

    #[test]
    fn an_endless_supply_of_new_streams_starves_nobody() {
        let mut flows = Flows::beside(1, 100);
        let before = flows.1[0].sent;
        for id in 1..=1000 {
            flows.offer(id, 3 * QUANTUM);
            flows.turn();
        }
        assert!(flows.1[0].sent - before >= 1000 / 26 * QUANTUM);
        assert_eq!(flows.1[1].left, 0);
    }
}
