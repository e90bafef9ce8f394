//! What a second worker gains, and how much of the proxy's work only one thread can do.

use std::io::{Read, Write};
use std::thread;
use std::time::{Duration, Instant};

use crate::harness::cluster::{AppPod, Cluster};
use crate::harness::wire::Wire;

const ROUNDS: usize = 9;
const RUN: Duration = Duration::from_secs(1);
/// The callers, all between one pair of pods.
const CALLERS: usize = 4;

/// Runs one caller until a deadline, and returns the units of work that it has done.
type Load = fn(&AppPod, Instant) -> usize;

pub(crate) fn one_against_two() {
    println!("\nTwo pods of one proxy, through the tunnel: medians of {ROUNDS} rounds, and ranges");
    let loads: [(_, Load); 2] = [("MiB", bulk), ("connections", connections)];
    for (unit, load) in loads {
        let rounds = Vec::from_iter((0..ROUNDS).map(|round| {
            let mut runs = [1 + round % 2, 2 - round % 2].map(|workers| run(workers, load));
            runs.rotate_left(round % 2);
            runs
        }));
        let show = |name, figure: fn(&[Run; 2]) -> f64| {
            let mut values = Vec::from_iter(rounds.iter().map(figure));
            values.sort_by(f64::total_cmp);
            let (median, low, high) = (values[ROUNDS / 2], values[0], values[ROUNDS - 1]);
            println!("  {name:44}{median:10.2}  ({low:.2} to {high:.2})");
        };
        println!("{unit} a second");
        show("with one worker", |[one, _]| one.rate);
        show("with two, against one", |[one, two]| two.rate / one.rate);
        show("the proxy's CPU for each, two against one", |[one, two]| {
            (two.cpu / two.rate) / (one.cpu / one.rate)
        });
        show("% of that CPU that was not shared evenly", |[_, two]| {
            100.0 * two.serial / two.cpu
        });
    }
}

struct Run {
    rate: f64,
    /// The proxy's, in seconds.
    cpu: f64,
    /// What is left of that, once every worker has done as much as the least busy.
    serial: f64,
}

fn run(workers: usize, load: Load) -> Run {
    let (cluster, count) = (Cluster::new(), workers.to_string());
    let (web, api) = (
        cluster.member("shop", "web", 1),
        cluster.member("foo", "api", 2),
    );
    let variables = [
        ("CULVERT_SHORTCUT", "false"),
        ("RUST_LOG", "info,access=error"),
        ("ZTUNNEL_WORKER_THREADS", &count),
        // As on a machine with cores to spare, where every worker is in use from the start.
        ("ZTUNNEL_CPU_LIMIT", "8"),
    ];
    let node = cluster.launch(101, &variables).serve(&[&web, &api]);
    (0..2 * workers).for_each(|_| drop(web.visit(&api)));

    let times = || ["", "worker"].map(|threads| node.proxy.cpu_times(threads));
    let (before, started) = (times(), Instant::now());
    let done: usize = thread::scope(|scope| {
        let caller = |_| scope.spawn(|| web.pod.enter(|| load(&api, started + RUN)));
        let callers = Vec::from_iter((0..CALLERS).map(caller));
        callers.into_iter().map(|it| it.join().unwrap()).sum()
    });
    let (elapsed, after) = (started.elapsed(), times());
    let [all, each] = [0, 1].map(|kind| {
        let used = |(thread, now): (_, &Duration)| {
            (*now - before[kind].get(thread).copied().unwrap_or_default()).as_secs_f64()
        };
        Vec::from_iter(after[kind].iter().map(used))
    });
    let (cpu, least) = (all.iter().sum(), each.into_iter().fold(f64::MAX, f64::min));
    Run {
        rate: done as f64 / elapsed.as_secs_f64(),
        cpu,
        serial: cpu - workers as f64 * least,
    }
}

/// The end that is accepted may be another caller's, which does as well.
fn connect(server: &AppPod) -> (Wire, Wire) {
    (Wire::connect(server.address()), server.application.accept())
}

fn bulk(server: &AppPod, end: Instant) -> usize {
    let (client, server) = connect(server);
    thread::scope(|scope| {
        scope.spawn(|| {
            let bytes = vec![0; 1 << 20];
            while Instant::now() < end {
                client.stream().write_all(&bytes).unwrap();
            }
            client.finish();
        });
        let (mut space, mut received) = (vec![0; 1 << 20], 0);
        while let read @ 1.. = server.stream().read(&mut space).unwrap() {
            received += read;
        }
        received >> 20
    })
}

fn connections(server: &AppPod, end: Instant) -> usize {
    let open_and_close = || (Instant::now() < end).then(|| drop(connect(server)));
    std::iter::from_fn(open_and_close).count()
}
