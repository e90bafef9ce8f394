//! Chooses the tunnel for a new stream.
//!
//! Streams that share a tunnel share its writes, which is cheap, but also one congestion window and
//! every wait for a lost packet. A stream never moves, and nothing tells at first whether it will be
//! busy. So streams share freely only where the path is short and has room.

use std::time::Duration;

/// From this round trip, one TCP connection cannot stand in for many: a loss of 0.01% holds Reno to
/// about 350 Mbit/s.
const LONG_PATH: Duration = Duration::from_millis(4);

/// The tunnels that a congested short path is given. More would only fill the link's queue, and
/// leave each too small a share of it to send a small message quickly.
const SHORT_PATH_TUNNELS: usize = 2;

/// On a long path, every stream has a tunnel of its own until there are this many.
const LONG_PATH_TUNNELS: usize = 20;

/// The tunnels that a long path is given once those are congested.
const MAX_LONG_PATH_TUNNELS: usize = 32;

/// How many tunnels of a long path are left to the quiet streams that they have.
const QUIET_TUNNELS: usize = 4;

/// How a tunnel that has room is doing.
#[derive(Clone, Copy, Default)]
pub(crate) struct Load {
    pub(crate) streams: usize,
    /// Those of its streams that are too new to have shown whether they are busy.
    pub(crate) new_streams: usize,
    /// Whether data waits for the link, in either direction.
    pub(crate) is_congested: bool,
    pub(crate) min_rtt: Duration,
}

impl Load {
    pub(crate) fn is_on_long_path(&self) -> bool {
        self.min_rtt >= LONG_PATH
    }

    /// The streams that may be busy.
    fn rivals(&self) -> usize {
        match self.is_congested {
            true => self.streams,
            false => self.new_streams,
        }
    }
}

#[derive(Debug, PartialEq)]
pub(crate) struct Placement {
    /// The best of the tunnels that there are.
    pub(crate) index: usize,
    /// If a new tunnel would be better, how many tunnels there may be.
    pub(crate) grow_to: Option<usize>,
}

/// Places a stream on one of `tunnels`, which are oldest first. Ties go to the oldest, so that spare
/// ones fall idle and close.
pub(crate) fn place(tunnels: &[Load]) -> Option<Placement> {
    // A tunnel that was dialled through a full queue takes the path for longer than it is.
    let (index, bound) = match tunnels.iter().all(Load::is_on_long_path) {
        true => on_long_path(tunnels)?,
        false => on_short_path(tunnels)?,
    };
    Some(Placement {
        index,
        grow_to: (tunnels.len() < bound).then_some(bound),
    })
}

fn on_short_path(tunnels: &[Load]) -> Option<(usize, usize)> {
    if !tunnels.iter().any(|it| it.is_congested) {
        return Some((0, 0));
    }
    let all = tunnels.iter().enumerate();
    let (index, best) = all.min_by_key(|(_, it)| (it.rivals(), it.is_congested))?;
    match best.rivals() {
        0 => Some((index, 0)),
        _ => Some((index, SHORT_PATH_TUNNELS)),
    }
}

fn on_long_path(tunnels: &[Load]) -> Option<(usize, usize)> {
    if let Some(index) = tunnels.iter().position(|it| it.streams == 0) {
        return Some((index, 0));
    }
    let mut to_spare = QUIET_TUNNELS.min(tunnels.len().checked_sub(1)?);
    let mut are_all_congested = true;
    let shared = tunnels.iter().enumerate().filter(|(_, it)| {
        let is_spared = to_spare > 0 && it.rivals() == 0;
        to_spare -= usize::from(is_spared);
        are_all_congested &= is_spared || it.is_congested;
        !is_spared
    });
    let (index, _) = shared.min_by_key(|(_, it)| (it.rivals(), it.streams))?;
    match are_all_congested {
        true => Some((index, MAX_LONG_PATH_TUNNELS)),
        false => Some((index, LONG_PATH_TUNNELS)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHORT: Duration = Duration::from_micros(500);
    const LONG: Duration = Duration::from_millis(50);

    /// A tunnel with one stream, which is not new.
    fn settled(is_congested: bool, min_rtt: Duration) -> Load {
        Load {
            streams: 1,
            new_streams: 0,
            is_congested,
            min_rtt,
        }
    }

    /// Opens `count` streams at one moment, and returns how many each tunnel then has.
    fn open(tunnels: &mut Vec<Load>, count: usize) -> Vec<usize> {
        for _ in 0..count {
            let Placement { mut index, grow_to } = place(tunnels).unwrap();
            if grow_to.is_some() {
                index = tunnels.len();
                tunnels.push(Load {
                    min_rtt: tunnels[0].min_rtt,
                    ..Load::default()
                });
            }
            tunnels[index].streams += 1;
            tunnels[index].new_streams += 1;
        }
        tunnels.iter().map(|it| it.streams).collect()
    }

    #[test]
    fn streams_share_a_short_path_that_has_room() {
        assert_eq!(place(&[]), None);
        assert_eq!(open(&mut vec![settled(false, SHORT)], 63), [64]);
        let mut dialled_through_a_queue = vec![settled(false, SHORT), settled(false, LONG)];
        assert_eq!(open(&mut dialled_through_a_queue, 9), [10, 1]);
    }

    #[test]
    fn a_stream_leaves_a_congested_tunnel_and_many_spread_evenly() {
        assert_eq!(open(&mut vec![settled(true, SHORT)], 1), [1, 1]);
        let mut one_quiet = vec![settled(true, SHORT), settled(false, SHORT)];
        assert_eq!(open(&mut one_quiet, 1), [1, 2]);
        assert_eq!(open(&mut vec![settled(true, SHORT)], 89), [45; 2]);
    }

    #[test]
    fn on_a_long_path_streams_get_tunnels_of_their_own_and_reuse_them() {
        let mut tunnels = vec![settled(false, LONG)];
        assert_eq!(open(&mut tunnels, 16), [1; 17]);
        tunnels[5].streams = 0;
        assert_eq!(open(&mut tunnels, 1), [1; 17]);
    }

    #[test]
    fn on_a_long_path_downloads_keep_off_a_quiet_streams_tunnel() {
        let streams = open(&mut vec![settled(false, LONG)], 95);
        assert_eq!((streams[0], &streams[1..]), (1, &[5; 19][..]));
    }

    #[test]
    fn congestion_on_a_long_path_adds_tunnels_up_to_a_bound() {
        let mut tunnels = vec![settled(true, LONG); LONG_PATH_TUNNELS];
        for count in LONG_PATH_TUNNELS + 1..100 {
            assert_eq!(
                open(&mut tunnels, 1).len(),
                count.min(MAX_LONG_PATH_TUNNELS)
            );
            tunnels.iter_mut().for_each(|it| it.is_congested = true);
        }
    }
}
