//! Each target on its seeds, and on a fixed series of their mutations.
//!
//! `FUZZ_ROUNDS` asks for more mutations.

use std::fs;
use std::panic::catch_unwind;
use std::path::Path;

use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

macro_rules! targets {
    ($($target:ident: $rounds:literal,)*) => {$(
        #[test]
        fn $target() {
            run(stringify!($target), culvert_fuzz::$target, $rounds);
        }
    )*};
}

// About a second each, in a debug build.
targets! {
    binary_replies: 3000,
    control_plane: 5000,
    dns: 1000,
    event_streams: 3000,
    ext_authz: 5000,
    first_bytes: 2000,
    handover: 5000,
    http1: 2000,
    http2: 1500,
    http2_relay: 2000,
    jwt: 800,
    observing: 1500,
    policy_files: 150,
    request_text: 3000,
    result_files: 30,
    route_files: 400,
    target_files: 200,
    tls_records: 500,
}

fn run(target: &str, check: fn(&[u8]), rounds: usize) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("seeds");
    let files = fs::read_dir(folder.join(target)).unwrap();
    let mut paths = Vec::from_iter(files.map(|file| file.unwrap().path()));
    paths.sort();
    let seeds = Vec::from_iter(paths.iter().map(|path| fs::read(path).unwrap()));
    for (path, seed) in paths.iter().zip(&seeds) {
        assert!(catch_unwind(|| check(seed)).is_ok(), "{}", path.display());
    }

    let rounds = std::env::var("FUZZ_ROUNDS").map_or(rounds, |text| text.parse().unwrap());
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(1);
    for _ in 0..rounds {
        let mut input = seeds.choose(&mut rng).unwrap().clone();
        for _ in 0..rng.random_range(1..4) {
            let other = seeds.choose(&mut rng).unwrap();
            mutate(&mut input, other, &mut rng);
        }
        let outcome = catch_unwind(|| check(&input));
        assert!(outcome.is_ok(), "b\"{}\"", input.escape_ascii());
    }
}

/// Changes a byte, cuts some out, or puts in a part of `other`.
fn mutate(input: &mut Vec<u8>, other: &[u8], rng: &mut Xoshiro256PlusPlus) {
    let choice = rng.random_range(0..5);
    let (bit, byte) = (rng.random_range(0..8), *other.choose(rng).unwrap());
    let mut span = |len: usize| {
        let start = rng.random_range(0..=len);
        start..rng.random_range(start..=len.min(start + 24))
    };
    let (here, there) = (span(input.len()), span(other.len()));
    match (choice, input.get_mut(here.start)) {
        (0, Some(old)) => *old ^= 1 << bit,
        (1 | 2, Some(old)) => *old = byte,
        (3, _) => drop(input.drain(here)),
        _ => drop(input.splice(here.start..here.start, other[there].iter().copied())),
    }
}
