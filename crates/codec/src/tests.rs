use std::collections::HashMap;
use std::fmt::Debug;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use crate::{
    Codec, DecodeError, Reader, Writer, codec, decode, decode_version, encode, encode_version,
};

#[derive(Debug, PartialEq)]
struct Window {
    size: u32,
    used: u32,
}

codec! { struct Window { size, used } check |it| it.used <= it.size }

#[derive(Debug, PartialEq)]
enum Stage {
    Idle,
    Sending(Window),
    Closed { code: i64 },
}

codec! { enum Stage { Idle, Sending(window), Closed { code } } }

fn recode<T: Codec>(value: &impl Codec) -> Result<T, DecodeError> {
    let now = Instant::now();
    decode(&encode(value, now), now)
}

#[track_caller]
fn check<T: Codec + Debug + PartialEq>(value: T) {
    assert_eq!(recode::<T>(&value).as_ref(), Ok(&value));
    let now = Instant::now();
    let bytes = encode(&value, now);
    for len in 0..bytes.len() {
        assert_eq!(decode::<T>(&bytes[..len], now), Err(DecodeError::Truncated));
    }
    let longer = [&bytes[..], &[0]].concat();
    assert_eq!(decode::<T>(&longer, now), Err(DecodeError::TrailingBytes));
}

#[test]
fn values_come_back_whole_or_not_at_all() {
    check(vec![0, 127, 128, u64::MAX]);
    check(vec![0, -1, 1, i64::MIN, i64::MAX]);
    check((Some("é".to_owned()), vec![1_u8, 2, 3]));
    check(HashMap::<u32, bool>::from_iter([(3, true), (1, false)]));
    check(Vec::from_iter(
        ["10.0.0.1:80", "[fe80::1%2]:443"].map(|it| it.parse::<SocketAddr>().unwrap()),
    ));
    check(vec![
        Stage::Idle,
        Stage::Sending(Window { size: 2, used: 1 }),
        Stage::Closed { code: -7 },
    ]);
}

#[test]
fn a_time_keeps_its_distance_from_the_hand_over() {
    let (sent, second) = (Instant::now(), Duration::from_secs(1));
    let received = sent + 1000 * second;
    let bytes = encode(&(sent - second, sent + second), sent);
    assert_eq!(
        decode(&bytes, received),
        Ok((received - second, received + second))
    );
}

#[test]
fn another_layout_is_refused() {
    struct Swapped {
        used: u32,
        size: u32,
    }
    codec! { struct Swapped { used, size } }
    enum Later {
        Paused,
    }
    codec! { enum Later { Paused } }

    let swapped = recode::<Window>(&Swapped { used: 1, size: 1 });
    assert!(matches!(swapped, Err(DecodeError::Unknown(name)) if name.ends_with("Window")));
    let later = recode::<Stage>(&Later::Paused);
    assert!(matches!(later, Err(DecodeError::Unknown(_))));
}

#[test]
fn impossible_values_are_refused() {
    fn is_invalid<T: Codec>(value: &impl Codec) -> bool {
        matches!(recode::<T>(value), Err(DecodeError::Invalid(_)))
    }
    assert!(is_invalid::<Window>(&Window { size: 1, used: 2 }));
    assert!(is_invalid::<u16>(&65_536_u32));
    assert!(is_invalid::<u64>(&[0xff; 10]));
    assert!(is_invalid::<bool>(&2_u8));
    assert!(is_invalid::<String>(&vec![0xff_u8]));
    assert!(is_invalid::<HashMap<u8, u8>>(&vec![(1_u8, 1_u8), (1, 2)]));
    assert_eq!(recode::<Vec<u64>>(&u64::MAX), Err(DecodeError::Truncated));
}

#[test]
fn a_type_can_gain_a_field_in_a_later_version() {
    struct Grown(u32, u32);
    impl Codec for Grown {
        fn encode(&self, out: &mut Writer) {
            self.0.encode(out);
            if out.version() >= 2 {
                self.1.encode(out);
            }
        }

        fn decode(input: &mut Reader<'_>) -> Result<Self, DecodeError> {
            let first = u32::decode(input)?;
            let second = (input.version() >= 2).then(|| u32::decode(input));
            Ok(Self(first, second.transpose()?.unwrap_or_default()))
        }
    }

    let now = Instant::now();
    for (version, expected) in [(1, 0), (2, 8)] {
        let bytes = encode_version(&vec![Grown(7, 8)], now, version);
        let read: Vec<Grown> = decode_version(&bytes, now, version).unwrap();
        assert_eq!((read[0].0, read[0].1), (7, expected));
    }
}
