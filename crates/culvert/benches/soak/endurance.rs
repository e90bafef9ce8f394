//! The long run: no call may fail, and memory and descriptors must stay flat.

use std::cell::Cell;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::time::{MissedTickBehavior, interval, timeout};

use crate::applications::{ECHO_PORT, HTTP_PORTS};
use crate::changes::Changes;
use crate::faults::Faults;
use crate::fixture::Fixture;
use crate::harness::DEADLINE;
use crate::harness::usage::MIB;
use crate::load::{self, Http, IdleConnections};
use crate::median;
use crate::upgrades::Upgrades;

const ROUND: Duration = Duration::from_secs(5);

/// Rounds between two faults of the link, and between two upgrades. They share no factor, so one sometimes follows the other at once.
const FAULT_EVERY: usize = 7;
const UPGRADE_EVERY: usize = 3;

/// Every held connection is replaced this often, so that tunnels under old certificates empty.
const TURNOVER: Duration = Duration::from_secs(120);

/// The first tenth of the run has upgrades. Two tenths later start the fifths that are compared with the last,
/// and those two tenths must hold two turnovers.
const LEAST_FOR_FLATNESS: Duration = Duration::from_secs(20 * 60);

/// What counts as flat: growth by no more than this share.
const DESCRIPTOR_GROWTH: f64 = 0.01;
const MEMORY_GROWTH: f64 = 0.05;

/// Calls of one kind.
struct CallCounts {
    kind: &'static str,
    succeeded: u64,
    failed: u64,
}

/// The descriptors and resident MiB of each proxy.
type Sample = [[f64; 2]; 2];

pub(crate) fn run(connections: usize, length: Duration) -> bool {
    println!(
        "\nMixed load for {} minutes, with {connections} connections held open",
        length.as_secs() / 60
    );
    // A certificate is renewed at half its life.
    let fixture = Fixture::start(&[("SECRET_TTL", "80s"), ("CULVERT_SERIES_EXPIRY", "30s")]);
    let (end, mut changes) = (Instant::now() + length, Changes::new(&fixture));
    let (mut faults, mut upgrades) = (Faults::new(&fixture), Upgrades::new(&fixture));
    let (mut samples, rounds) = (Vec::new(), length.div_duration_f64(ROUND) as usize);
    let tallies = thread::scope(|scope| {
        let load = scope
            .spawn(|| fixture.as_client(async || mixed_load(&fixture, connections, end).await));
        println!("{:>7}{:>22}{:>22}", "minute", "descriptors", "resident MiB");
        for due in (1..)
            .map(|round| end - length + ROUND * round)
            .take_while(|due| *due < end)
        {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            let sample = fixture.nodes().each_ref().map(|node| {
                [
                    node.proxy.descriptors() as f64,
                    node.proxy.memory("VmRSS") as f64 / MIB as f64,
                ]
            });
            samples.push(sample);
            if samples.len() % 12 == 0 {
                let [[a, b], [c, d]] = sample;
                println!("{:7}{a:15}{c:7}{b:15.1}{d:7.1}", samples.len() / 12);
            }
            changes.round();
            // A new process would hide a leak, so none starts where memory is compared, or between.
            let round = samples.len();
            let may_upgrade = round < rounds / 10 || round + 2 * UPGRADE_EVERY >= rounds;
            if may_upgrade && round % UPGRADE_EVERY == 0 {
                upgrades.next();
            }
            if round % FAULT_EVERY == 0 {
                faults.next();
            }
        }
        load.join().unwrap()
    });

    println!("\n{:44}{:>12}{:>8}", "Calls", "succeeded", "failed");
    for CallCounts {
        kind,
        succeeded,
        failed,
    } in &tallies
    {
        println!("{kind:44}{succeeded:12}{failed:8}");
    }
    let [certificate_requests, limit_hits] = upgrades.totals();
    println!(
        "{} pods and twice as many policy changes, {certificate_requests} certificate requests, {} changes of root, \
         {} upgrades, {} faults of the link, {limit_hits} limits met",
        changes.rounds, changes.roots, upgrades.count, faults.count,
    );
    // The last upgrades come after these.
    samples.truncate(rounds.saturating_sub(2 * UPGRADE_EVERY));
    let is_flat = length < LEAST_FOR_FLATNESS || check_flatness(&samples);
    is_flat
        && tallies
            .iter()
            .all(|tally| tally.failed == 0 && tally.succeeded > 0)
}

fn check_flatness(samples: &[Sample]) -> bool {
    println!(
        "\n{:28}{:>14}{:>12}{:>9}",
        "Medians", "lowest fifth", "last fifth", "growth"
    );
    let fifth = samples.len() / 5;
    let mut all_flat = true;
    for (column, name, allowed) in [
        (0, "descriptors", DESCRIPTOR_GROWTH),
        (1, "resident MiB", MEMORY_GROWTH),
    ] {
        for (node, whose) in ["client", "server"].into_iter().enumerate() {
            let of_fifth =
                |from: usize| median(samples[from..][..fifth].iter().map(|it| it[node][column]));
            // The lowest, since memory that is given back in mid-run would hide as much growth.
            let early = (3 * fifth / 2..=3 * fifth)
                .map(of_fifth)
                .fold(f64::MAX, f64::min);
            let late = of_fifth(4 * fifth);
            let growth = late / early - 1.0;
            let verdict = if growth <= allowed { "flat" } else { "GROWS" };
            println!(
                "{:28}{early:14.1}{late:12.1}{:8.1}%  {verdict}",
                format!("{whose}'s {name}"),
                100.0 * growth
            );
            all_flat &= growth <= allowed;
        }
    }
    all_flat
}

async fn mixed_load(fixture: &Fixture, connections: usize, end: Instant) -> Vec<CallCounts> {
    let (address, mut held) = (fixture.address(ECHO_PORT), IdleConnections::default());
    held.resize(address, connections)
        .await
        .expect("the connections to open");
    let every = |milliseconds| Duration::from_millis(milliseconds);
    let size = |most| rand::random_range(1..=most);

    let renew = async || {
        let mut oldest = held.0.pop_front().context("none is left")?;
        held.resize(address, connections).await?;
        load::echo(&mut oldest, 64).await?;
        load::close(oldest).await
    };
    let mut bulk = load::connect(address).await.unwrap();
    let http = async |kind, version: usize| {
        let mut connection = Http::connect(fixture.address(HTTP_PORTS[version - 1]), version == 2)
            .await
            .unwrap();
        let calls = Cell::new(0);
        repeat(kind, every(20), end, async || {
            match calls.replace(calls.get() + 1) % 10 {
                0 => connection.expect_denial().await,
                _ => connection.echo(size(64 * 1024)).await,
            }
        })
        .await
    };
    let tallies = tokio::join!(
        repeat(
            "A held connection, used and then replaced",
            TURNOVER / connections as u32,
            end,
            renew
        ),
        repeat(
            "A short connection, of up to 32 KiB",
            every(40),
            end,
            async || load::visit(address, size(32 * 1024)).await
        ),
        repeat(
            "Up to 2 MiB each way on one connection",
            every(250),
            end,
            async || load::echo(&mut bulk, size(2 * MIB)).await
        ),
        http("Inspected HTTP/1, a tenth of it denied", 1),
        http("Inspected HTTP/2, a tenth of it denied", 2),
    );
    <[CallCounts; 5]>::from(tallies).into()
}

/// Makes one call at a time, each `period`, until `end`.
async fn repeat(
    kind: &'static str,
    period: Duration,
    end: Instant,
    mut call: impl AsyncFnMut() -> Result<()>,
) -> CallCounts {
    let (mut ticks, mut tally) = (
        interval(period),
        CallCounts {
            kind,
            succeeded: 0,
            failed: 0,
        },
    );
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    while ticks.tick().await.into_std() < end {
        match timeout(DEADLINE, call())
            .await
            .context("no answer")
            .flatten()
        {
            Ok(()) => tally.succeeded += 1,
            Err(error) => {
                tally.failed += 1;
                if tally.failed <= 10 {
                    println!("FAILED: {kind}: {error:#}");
                }
            }
        }
    }
    tally
}
