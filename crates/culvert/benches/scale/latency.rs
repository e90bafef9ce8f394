//! The latency of traffic through the proxy while it takes a full push, against that at rest.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use crate::harness::cluster::{AppPod, VIP, api};
use crate::harness::wire::Wire;
use crate::{Subject, mesh, quantile};

const ROUNDS: usize = 6;

/// Requests per second. They go one at a time, so a rate near the limit would measure its own queue.
fn rate(reconnect: bool) -> u32 {
    if reconnect { 250 } else { 1000 }
}

/// Latencies from the moment that a request was due, and from that at which it went.
#[derive(Default)]
struct Samples {
    from_schedule: Vec<Duration>,
    from_send: Vec<Duration>,
}

pub(crate) fn during_full_pushes(subject: &Subject) {
    let Subject {
        size,
        node,
        cluster,
    } = subject;
    let (web, server) = (
        cluster.member("shop", "web", 1),
        cluster.member("foo", "api", 2),
    );
    cluster.istiod.push([server.behind_api(), api().into()]);
    cluster.istiod.settle(1);
    for member in [&web, &server] {
        node.session.add(&member.workload, &member.pod).unwrap();
    }
    web.reach(VIP, &server);
    let revisions = [1, 2].map(|revision| mesh::resources(*size, revision));
    let mut revisions = revisions.iter().cycle();

    println!(
        "\nRequests to a service on the same node, over mTLS: {ROUNDS} pushes that change every"
    );
    println!(
        "resource, each followed by as long a rest. Latency in us; the scripted istiod shares the machine."
    );
    for (kind, reconnect) in [
        ("On one connection", false),
        ("Each on a new connection", true),
    ] {
        let (mut pushing, mut resting) = (Samples::default(), Samples::default());
        let mut lengths = Vec::new();
        for _ in 0..ROUNDS {
            // The response is encoded before the clock starts, since that is istiod's work.
            cluster.istiod.hold_responses(true);
            cluster
                .istiod
                .push(revisions.next().unwrap().iter().cloned());
            let length = measure(&web, &server, reconnect, &mut pushing, || {
                cluster.istiod.hold_responses(false);
                cluster.istiod.settle(1);
            });
            thread::sleep(Duration::from_millis(200));
            measure(&web, &server, reconnect, &mut resting, || {
                thread::sleep(length)
            });
            lengths.push(length);
        }
        let length = quantile(&mut lengths, 0.5) / 1000.0;
        println!(
            "\n{kind}, {} a second; a push took {length:.0} ms (median)",
            rate(reconnect)
        );
        println!(
            "{:24}{:>10}{:>10}{:>10}{:>10}",
            "", "requests", "p50", "p99", "max"
        );
        compare("from the send", [resting.from_send, pushing.from_send]);
        compare(
            "from the schedule",
            [resting.from_schedule, pushing.from_schedule],
        );
    }
}

fn compare(clock: &str, samples: [Vec<Duration>; 2]) {
    let mut p99s = Vec::new();
    for (phase, mut samples) in ["rest", "push"].into_iter().zip(samples) {
        let [p50, p99, max] = [0.5, 0.99, 1.0].map(|share| quantile(&mut samples, share));
        println!(
            "{clock:19}{phase:5}{:10}{p50:10.0}{p99:10.0}{max:10.0}",
            samples.len()
        );
        p99s.push(p99);
    }
    println!("{clock:19}ratio{:29.2}x", p99s[1] / p99s[0]);
}

/// Sends requests for as long as `period` runs, and returns how long that was.
fn measure(
    client: &AppPod,
    server: &AppPod,
    reconnect: bool,
    samples: &mut Samples,
    period: impl FnOnce(),
) -> Duration {
    let done = AtomicBool::new(false);
    // One thread plays both applications, so that it takes as little as possible from the proxy.
    let requests = |samples: &mut Samples| {
        let connect = || (Wire::connect(VIP), server.application.accept());
        let (mut caller, mut callee) = connect();
        let mut due = Instant::now();
        while !done.load(Ordering::Relaxed) {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            let sent = Instant::now();
            if reconnect {
                (caller, callee) = connect();
            }
            crate::harness::wire::converse(&mut caller, &mut callee);
            samples.from_send.push(sent.elapsed());
            samples.from_schedule.push(due.elapsed());
            due += Duration::from_secs(1) / rate(reconnect);
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| client.pod.enter(|| requests(samples)));
        let started = Instant::now();
        period();
        done.store(true, Ordering::Relaxed);
        started.elapsed()
    })
}
