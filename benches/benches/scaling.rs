//! What a decision costs with many rules, as a ratio to its cost with few.
//!
//! A shared machine's speed drifts more between two criterion runs than these ratios differ from 1.
//! So the sizes take turns in short runs, and each figure is the median of the turns' ratios.

use culvert_benches::{KINDS, Kind, Probe, Shape, compile, is_selected, issuers, time_decisions};
use culvert_policy::{Engine, Scratch};

const TURNS: usize = 31;
const DECISIONS: u64 = 2048;
const SIZES: [u32; 3] = [10, 10_000, 100_000];
/// The number of different requests in the "spread" columns.
const SPREAD: u32 = 256;

fn main() {
    println!("One decision: nanoseconds at 10 values, then the ratios at 10,000 and 100,000.");
    println!(
        "{:44}{:>22}{:>22}{:>22}",
        "", "none matches", "the last matches", "spread over the rules"
    );
    for kind in &KINDS {
        for shape in Shape::ALL {
            let name = format!("scaling/{}/{}", kind.name, shape.name());
            if is_selected(&name) {
                println!("{name:44}{}", row(kind, shape));
            }
        }
    }

    println!("\nOne token: nanoseconds at 1 issuer, then the ratios at 100 and 1,000.");
    for (caching, bytes, count) in [
        ("cached", Scratch::DEFAULT_TOKEN_CACHE_BYTES, DECISIONS),
        ("uncached", 0, 64),
    ] {
        let name = format!("scaling/jwt/{caching}");
        if is_selected(&name) {
            let engines = [1, 100, 1000].map(|count| compile(&issuers(count)));
            println!(
                "{name:44}{}",
                compare(
                    &engines,
                    [(); 3].map(|()| vec![Probe::bearer()]),
                    bytes,
                    count
                )
            );
        }
    }
}

fn row(kind: &Kind, shape: Shape) -> String {
    let engines = SIZES.map(|size| compile(&kind.policies(shape, size)));
    // 7919 is prime, so the steps reach rules all over the set.
    let spread = |size: u32| {
        (0..SPREAD)
            .map(|i| kind.matching(i * 7919 % size))
            .collect()
    };
    let columns = [
        SIZES.map(|_| vec![kind.missing()]),
        SIZES.map(|size| vec![kind.matching(size - 1)]),
        SIZES.map(spread),
    ];
    columns
        .map(|probes| {
            compare(
                &engines,
                probes,
                Scratch::DEFAULT_TOKEN_CACHE_BYTES,
                DECISIONS,
            )
        })
        .concat()
}

fn compare(
    engines: &[Engine; 3],
    probes: [Vec<Probe>; 3],
    cache_bytes: usize,
    count: u64,
) -> String {
    let mut scratches = [(); 3].map(|()| Scratch::with_token_cache(cache_bytes));
    let mut turns = vec![[0.0; 3]; TURNS];
    for (number, turn) in turns.iter_mut().enumerate() {
        for i in (0..3).map(|i| (i + number) % 3) {
            turn[i] =
                time_decisions(&engines[i], &probes[i], &mut scratches[i], count).as_secs_f64();
        }
    }
    let median = |figure: fn(&[f64; 3]) -> f64| {
        let mut figures: Vec<_> = turns.iter().map(figure).collect();
        figures.sort_by(f64::total_cmp);
        figures[TURNS / 2]
    };
    let nanoseconds = median(|turn| turn[0]) * 1e9 / count as f64;
    format!(
        "{nanoseconds:10.0} {:5.2} {:5.2}",
        median(|turn| turn[1] / turn[0]),
        median(|turn| turn[2] / turn[0])
    )
}
