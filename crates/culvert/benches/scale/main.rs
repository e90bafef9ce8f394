//! The node proxy in a large mesh: memory, the cost of one update, and latency during a full push.
//! With the argument `workers`, what a second worker gains instead.
//!
//! It runs the real binary against a scripted istiod, in network namespaces, and so needs root.

#[path = "../../tests/harness/mod.rs"]
mod harness;
mod latency;
mod mesh;
mod workers;

use std::time::{Duration, Instant};

use harness::cluster::{Cluster, Node};
use harness::usage::MIB;

const SIZES: [u32; 5] = [0, 1_000, 10_000, 50_000, 100_000];
const UPDATE_ROUNDS: u32 = 10;
const UPDATES_PER_ROUND: u32 = 300;

/// A proxy that holds a mesh of `size` workloads and a tenth as many services.
struct Subject {
    size: u32,
    node: Node,
    cluster: Cluster,
}

fn main() {
    if std::env::args().any(|argument| argument == "workers") {
        return workers::one_against_two();
    }
    println!("Memory, and the time from start to ready");
    println!(
        "{:>10}{:>10}{:>10}{:>10}{:>16}{:>10}",
        "workloads", "services", "RSS MiB", "peak MiB", "bytes/workload", "ready ms"
    );
    let mut empty = None;
    let [_, small, _, _, large] = SIZES.map(|size| {
        let cluster = Cluster::new();
        cluster.istiod.push(mesh::resources(size, 0));
        let started = Instant::now();
        let node = cluster.node(101, &[]);
        let ready = started.elapsed().as_millis();
        let (now, peak) = memory(&node);
        let each = (now - *empty.get_or_insert(now)) * 1048576.0 / f64::from(size.max(1));
        println!(
            "{size:10}{:10}{now:10.1}{peak:10.1}{each:16.0}{ready:10}",
            size / 10
        );
        Subject {
            size,
            node,
            cluster,
        }
    });
    updates([&small, &large]);
    latency::during_full_pushes(&large);
    let (now, peak) = memory(&large.node);
    println!("\nAfter the full pushes: RSS {now:.1} MiB, peak {peak:.1} MiB");
}

/// The two meshes take turns, so that a disturbance of the machine falls on both.
fn updates(subjects: [&Subject; 2]) {
    let count = UPDATE_ROUNDS * UPDATES_PER_ROUND;
    println!(
        "\nOne workload updated, {count} times: the proxy's CPU, and the median from push to ACK"
    );
    println!(
        "{:28}{:>10}{:>10}{:>10}",
        "", "workloads", "CPU us", "ACK us"
    );
    for (kind, in_large_service) in [
        ("any endpoint", false),
        ("one of the largest service", true),
    ] {
        let mut totals = subjects.map(|_| (Duration::ZERO, Vec::new()));
        for _ in 0..UPDATE_ROUNDS {
            for (subject, (cpu, waits)) in subjects.iter().zip(&mut totals) {
                let (istiod, before) = (&subject.cluster.istiod, subject.node.proxy.cpu_times(""));
                for _ in 0..UPDATES_PER_ROUND {
                    let update = mesh::update(subject.size, in_large_service, waits.len() as u32);
                    let started = Instant::now();
                    istiod.push([update]);
                    istiod.settle(1);
                    waits.push(started.elapsed());
                }
                for (thread, now) in subject.node.proxy.cpu_times("") {
                    *cpu += now - before.get(&thread).copied().unwrap_or_default();
                }
            }
        }
        let figures =
            totals.map(|(cpu, mut waits)| [micros(cpu / count), quantile(&mut waits, 0.5)]);
        for (subject, [cpu, wait]) in subjects.iter().zip(figures) {
            println!("{kind:28}{:10}{cpu:10.1}{wait:10.1}", subject.size);
        }
        let [cpu, wait] = [0, 1].map(|column| figures[1][column] / figures[0][column]);
        println!("{kind:28}{:>10}{cpu:9.2}x{wait:9.2}x", "ratio");
    }
}

/// Resident memory in MiB: now, and at its peak.
fn memory(node: &Node) -> (f64, f64) {
    let field = |name| node.proxy.memory(name) as f64 / MIB as f64;
    (field("VmRSS"), field("VmHWM"))
}

fn micros(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e6
}

/// In microseconds, by nearest rank.
fn quantile(samples: &mut [Duration], share: f64) -> f64 {
    samples.sort_unstable();
    let rank = (samples.len() as f64 * share).ceil() as usize;
    micros(samples[rank.max(1) - 1])
}
