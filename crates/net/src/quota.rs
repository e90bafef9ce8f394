//! A limited amount of something, shared out so that no one holder can take it all.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// A share may hold this many times what it leaves free. One greedy holder then gets seven eighths,
/// and the next seven eighths of the rest (Choudhury and Hahne's dynamic threshold).
const SHARE: i64 = 7;

/// Far above any real amount, and far from overflowing the sums below.
const MAX_CAP: usize = (i64::MAX >> 8) as usize;

/// A count with a cap. Clones share it.
#[derive(Clone, Debug)]
pub struct Quota(Arc<Node>);

#[derive(Debug)]
struct Node {
    cap: usize,
    held: AtomicUsize,
    whole: Option<Quota>,
}

impl Quota {
    /// Makes a quota of `cap`.
    pub fn new(cap: usize) -> Self {
        Self::within(None, cap)
    }

    /// Makes a part of this quota that may hold up to `cap`, and no more than seven times what is
    /// still free here.
    pub fn share(&self, cap: usize) -> Self {
        Self::within(Some(self.clone()), cap)
    }

    fn within(whole: Option<Self>, cap: usize) -> Self {
        Self(Arc::new(Node {
            cap: cap.min(MAX_CAP),
            held: AtomicUsize::new(0),
            whole,
        }))
    }

    /// The most that it could ever hold.
    pub fn cap(&self) -> usize {
        self.0.cap
    }

    /// What it holds now, with its shares.
    pub fn held(&self) -> usize {
        self.0.held.load(Relaxed)
    }

    /// How much more it may hold. Negative if it holds too much, as it can when others have grown.
    pub fn room(&self) -> i64 {
        let held = self.held() as i64;
        let under_cap = self.0.cap as i64 - held;
        match &self.0.whole {
            None => under_cap,
            // Rounded up, so that the last unit can be had.
            Some(whole) => {
                under_cap.min((SHARE * whole.room() - held + SHARE).div_euclid(SHARE + 1))
            }
        }
    }

    /// Takes `amount` if there is room. Threads that ask at the same moment may each get the last.
    pub fn try_take(&self, amount: usize) -> bool {
        let has_room = self.room() >= amount as i64;
        if has_room {
            self.take(amount);
        }
        has_room
    }

    /// Takes `amount`, with or without room.
    pub fn take(&self, amount: usize) {
        self.0.held.fetch_add(amount, Relaxed);
        self.0.whole.iter().for_each(|whole| whole.take(amount));
    }

    /// Returns what was taken.
    pub fn give_back(&self, amount: usize) {
        self.0.held.fetch_sub(amount, Relaxed);
        self.0
            .whole
            .iter()
            .for_each(|whole| whole.give_back(amount));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill(quota: &Quota) -> usize {
        std::iter::from_fn(|| quota.try_take(1).then_some(())).count()
    }

    #[test]
    fn each_greedy_share_leaves_an_eighth() {
        let whole = Quota::new(6400);
        let (pod, other_pod) = (whole.share(usize::MAX), whole.share(usize::MAX));
        let caller = pod.share(usize::MAX);
        assert_eq!(
            (fill(&caller), fill(&pod), fill(&other_pod)),
            (4900, 700, 700)
        );
        assert_eq!((fill(&whole), whole.held()), (100, 6400));

        assert!(caller.room() < 0);
        caller.give_back(4900);
        assert_eq!((pod.held(), whole.room()), (700, 4900));
    }

    #[test]
    fn a_share_has_a_cap_of_its_own() {
        let whole = Quota::new(1000);
        assert_eq!((fill(&whole.share(10)), whole.room()), (10, 990));
    }

    #[test]
    fn the_smallest_quota_can_be_used() {
        assert_eq!(fill(&Quota::new(1).share(usize::MAX).share(usize::MAX)), 1);
    }
}
