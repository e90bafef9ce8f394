//! What a connection costs with a tenth of them open, and with all.

use anyhow::Result;

use crate::applications::ECHO_PORT;
use crate::fixture::Fixture;
use crate::load::{self, IdleConnections};
use crate::median;

const ROUNDS: usize = 9;
const NEW_CONNECTIONS: u32 = 400;
const ROUND_TRIPS: usize = 1800;

/// The largest ratio that counts as the same cost. Ten times the state fits caches less well.
const SAME: f64 = 1.25;

const FIGURES: [&str; 3] = [
    "Memory for one more, KiB",
    "CPU for a new connection, us",
    "CPU for a round trip, us",
];

pub(crate) fn compare(connections: usize) -> bool {
    let sizes = [connections / 10, connections];
    println!(
        "Both proxies' cost with {} and with {} connections open, over {ROUNDS} rounds",
        sizes[0], sizes[1]
    );
    // New processes for each, since a heap that has been larger has room to spare.
    let rounds = Vec::from_iter((0..ROUNDS).map(|round| {
        let mut figures = [[0.0; 3]; 2];
        for index in [round % 2, 1 - round % 2] {
            let fixture = Fixture::start(&[("RUST_LOG", "info,access=warn")]);
            figures[index] = fixture
                .as_client(async || measure(&fixture, sizes[index]).await)
                .unwrap();
        }
        figures
    }));

    println!(
        "{:30}{:>8}{:>8}{:>8}  range",
        "Medians", sizes[0], sizes[1], "ratio"
    );
    let mut all_same = true;
    for (column, name) in FIGURES.into_iter().enumerate() {
        let [few, many] = [0, 1].map(|size| median(rounds.iter().map(|round| round[size][column])));
        let ratios = rounds.iter().map(|[few, many]| many[column] / few[column]);
        let (low, high) = (
            ratios.clone().fold(f64::MAX, f64::min),
            ratios.clone().fold(0.0, f64::max),
        );
        let ratio = median(ratios);
        let verdict = if ratio <= SAME { "the same" } else { "GROWS" };
        println!("{name:30}{few:8.2}{many:8.2}{ratio:7.2}x  {low:.2}-{high:.2}  {verdict}");
        all_same &= ratio <= SAME;
    }
    all_same
}

async fn measure(fixture: &Fixture, count: usize) -> Result<[f64; 3]> {
    let (address, mut held) = (fixture.address(ECHO_PORT), IdleConnections::default());
    let memory = || {
        fixture
            .nodes()
            .iter()
            .map(|node| node.proxy.memory("RssAnon") as f64)
            .sum::<f64>()
    };
    // The second half, since the first also pays for what every worker sets up once.
    held.resize(address, count / 2).await?;
    let before = memory();
    held.resize(address, count).await?;
    let bytes = (memory() - before) / (count - count / 2) as f64;

    let before = fixture.cpu_time();
    for _ in 0..NEW_CONNECTIONS {
        load::visit(address, 64).await?;
    }
    let connection = (fixture.cpu_time() - before) / NEW_CONNECTIONS;

    let before = fixture.cpu_time();
    for _ in 0..ROUND_TRIPS {
        load::echo(&mut held.0[rand::random_range(0..count)], 64).await?;
    }
    let round_trip = (fixture.cpu_time() - before) / ROUND_TRIPS as u32;
    Ok([
        bytes / 1024.0,
        connection.as_secs_f64() * 1e6,
        round_trip.as_secs_f64() * 1e6,
    ])
}
