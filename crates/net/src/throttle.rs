//! A limit on log lines that any peer can cause.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

const LINES_PER_WINDOW: u32 = 10;
const WINDOW: Duration = Duration::from_secs(1);

/// Admits ten lines a second, and counts the rest.
#[derive(Default)]
pub struct Throttle(Mutex<State>);

#[derive(Default)]
struct State {
    window_start: Option<Instant>,
    admitted: u32,
    suppressed: u64,
}

impl Throttle {
    /// If a line may be written now, gives the number that were held back since the last one.
    pub fn admit(&self) -> Option<u64> {
        self.admit_at(Instant::now())
    }

    fn admit_at(&self, now: Instant) -> Option<u64> {
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if state
            .window_start
            .is_none_or(|start| now.duration_since(start) >= WINDOW)
        {
            (state.window_start, state.admitted) = (Some(now), 0);
        }
        if state.admitted == LINES_PER_WINDOW {
            state.suppressed += 1;
            return None;
        }
        state.admitted += 1;
        Some(std::mem::take(&mut state.suppressed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_line_accounts_for_those_held_back() {
        let (throttle, start) = (Throttle::default(), Instant::now());
        assert_eq!(
            (0..100)
                .filter_map(|_| throttle.admit_at(start))
                .collect::<Vec<_>>(),
            [0; 10]
        );
        assert_eq!(throttle.admit_at(start + WINDOW), Some(90));
        assert_eq!(throttle.admit_at(start + WINDOW), Some(0));
    }
}
