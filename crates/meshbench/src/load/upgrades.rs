//! Holds connections open, and keeps calling on them, while their proxies are replaced.
//!
//! Each call is an HTTP/1.1 request whose random body is echoed, so it suits any policy, and a byte
//! that is lost or changed shows. One thread plays both ends of every connection.

use std::io::{self, ErrorKind};
use std::net::{TcpListener, TcpStream};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep_until, timeout};

use super::idle::allow_files;
use super::{APPLICATION_PORT, Metric, Sample};
use crate::place::{Side, Testbed};
use crate::plane::{Deployment, Variant};
use crate::process::{TIMEOUT, pause, poll};

const BODY: usize = 64;

/// A pause shows only on a connection that calls during it, so this many call all the time.
const BUSY: u32 = 20;
const BUSY_PERIOD: Duration = Duration::from_millis(10);

/// Between two calls of the other connections, which take turns.
const GAP: Duration = Duration::from_millis(1);

/// Stands for an upgrade where there is no proxy, and is about as long as one.
const BASELINE_TIME: Duration = Duration::from_millis(300);

/// What the client of one connection saw.
struct Calls {
    /// From when each was due until its answer, in order.
    waits: Vec<Range<Instant>>,
    is_busy: bool,
}

impl Calls {
    /// The longest wait that overlaps `upgrade`.
    fn pause(&self, upgrade: &Range<Instant>) -> Option<Duration> {
        let first = self.waits.partition_point(|it| it.end < upgrade.start);
        (self.waits[first..].iter())
            .take_while(|it| it.start <= upgrade.end)
            .map(|it| it.end - it.start)
            .max()
    }
}

pub(super) fn run(
    testbed: &Testbed,
    variant: &Variant,
    (connections, upgrades): (u16, u8),
    length: Duration,
) -> Result<Sample> {
    allow_files(2 * u64::from(connections) + 256)?;
    let address = testbed.address(Side::Server, APPLICATION_PORT)?;
    let listener = testbed.enter(Side::Server, || TcpListener::bind(address))?;
    let mut deployment = variant.deploy(testbed, address)?;
    let ends = open(testbed, &deployment, &listener, connections)?;

    let (head, alive) = (
        deployment.request_head(BODY),
        Arc::new(AtomicUsize::new(ends.len())),
    );
    let ((stop, stopped), (start, started)) = (watch::channel(None), mpsc::channel());
    let (began, counter) = (Instant::now(), alive.clone());
    let load = thread::spawn(move || call_all(ends, head, counter, start, stopped));
    let (mut spans, mut times) = (Vec::new(), Vec::new());
    // If the load cannot start, joining it says why.
    let has_started = started.recv().is_ok();
    while has_started && spans.len() < upgrades.into() && alive.load(Relaxed) > 0 {
        pause(length)?;
        let signalled = Instant::now();
        match deployment.has_proxies() {
            true => times.push(deployment.upgrade(testbed, spans.len())?),
            false => pause(BASELINE_TIME)?,
        }
        spans.push(signalled..Instant::now());
    }
    stop.send_replace(Some(Instant::now()));
    // A connection that is cut has no pause to measure.
    let survivors = load.join().expect("the load does not panic")?;
    deployment.check()?;

    let mut sample = Sample::of("upgrades", connections, began.elapsed());
    let share = survivors.len() as f64 / f64::from(connections);
    sample.values.insert(Metric::Survivors, share);
    let (p99, longest) = p99_and_longest_pause(&survivors, &spans);
    times.sort_unstable();
    let figures = [
        (Metric::P99, p99),
        (Metric::LongestPause, longest),
        (Metric::UpgradeTime, times.get(times.len() / 2).copied()),
    ];
    for (metric, time) in figures {
        sample
            .values
            .extend(time.map(|it| (metric, it.as_secs_f64())));
    }
    Ok(sample)
}

/// The p99 has one pause for each busy connection and upgrade. The longest is of any connection.
fn p99_and_longest_pause(
    connections: &[Calls],
    upgrades: &[Range<Instant>],
) -> (Option<Duration>, Option<Duration>) {
    let pauses = |calls: &Calls| Vec::from_iter(upgrades.iter().filter_map(|it| calls.pause(it)));
    let mut busy = Vec::from_iter(connections.iter().filter(|it| it.is_busy).flat_map(pauses));
    busy.sort_unstable();
    let longest = connections.iter().flat_map(pauses).max();
    (busy.get(busy.len() * 99 / 100).copied(), longest)
}

/// The client's end and the server's of each connection.
fn open(
    testbed: &Testbed,
    deployment: &Deployment,
    listener: &TcpListener,
    count: u16,
) -> Result<Vec<[TcpStream; 2]>> {
    const AT_ONCE: usize = 100;
    listener.set_nonblocking(true)?;
    let (entry, count) = (deployment.entry, usize::from(count));
    let (mut clients, mut servers) = (Vec::new(), Vec::new());
    while clients.len() < count {
        let connect = |_| TcpStream::connect_timeout(&entry, TIMEOUT);
        let batch = (clients.len()..count).take(AT_ONCE);
        let batch: io::Result<Vec<_>> =
            testbed.enter(Side::Client, || batch.map(connect).collect());
        clients.extend(batch.context("a connection before the measurement failed")?);
        poll("the connections to open", || {
            deployment.check()?;
            servers.extend(listener.incoming().map_while(Result::ok));
            Ok((servers.len() >= clients.len()).then_some(()))
        })?;
    }
    Ok(clients.into_iter().zip(servers).map(Into::into).collect())
}

/// Makes every call that is due before it is `stopped`, and then one more on each connection.
/// Gives those that survive.
fn call_all(
    ends: Vec<[TcpStream; 2]>,
    head: String,
    alive: Arc<AtomicUsize>,
    started: mpsc::Sender<()>,
    stopped: watch::Receiver<Option<Instant>>,
) -> io::Result<Vec<Calls>> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let register = |stream: TcpStream| {
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        tokio::net::TcpStream::from_std(stream)
    };
    runtime.block_on(async {
        let (head, count) = (Arc::<str>::from(head), ends.len() as u32);
        let mut registered = Vec::new();
        for [client, server] in ends {
            tokio::spawn(echo(register(server)?));
            registered.push(register(client)?);
        }
        // Every task has started by then.
        let (mut clients, start) = (JoinSet::new(), Instant::now() + Duration::from_millis(100));
        let spacing = count.div_ceil(BUSY);
        for (mut client, index) in registered.into_iter().zip(0..) {
            let (head, alive, stopped) = (head.clone(), alive.clone(), stopped.clone());
            let is_busy = index % spacing == 0;
            let (offset, period) = match is_busy {
                true => (BUSY_PERIOD * index / count, BUSY_PERIOD),
                false => (GAP * index, GAP * count),
            };
            clients.spawn(async move {
                let waits = time_calls(&mut client, &head, (start + offset, period), stopped).await;
                alive.fetch_sub(1, Relaxed);
                (waits.map(|waits| Calls { waits, is_busy }), client)
            });
        }
        sleep_until(start.into()).await;
        let _ = started.send(());

        // The last calls all come at once, so they are not timed, and wait for those that are.
        let mut last = JoinSet::new();
        for (calls, mut client) in clients.join_all().await {
            let head = head.clone();
            last.spawn(async move {
                let has_survived = calls.is_some() && is_answered(&mut client, &head).await;
                (calls.filter(|_| has_survived), client)
            });
        }
        let all = last.join_all().await.into_iter();
        Ok(all.filter_map(|(calls, _)| calls).collect())
    })
}

/// Calls once in each `period`, for as long as that is due before the stop. `None` if it is cut.
async fn time_calls(
    client: &mut tokio::net::TcpStream,
    head: &str,
    (mut due, period): (Instant, Duration),
    mut stopped: watch::Receiver<Option<Instant>>,
) -> Option<Vec<Range<Instant>>> {
    let (mut waits, mut unasked) = (Vec::new(), [0]);
    loop {
        tokio::select! {
            biased;
            _ = stopped.wait_for(|it| it.is_some_and(|stop| stop < due)) => return Some(waits),
            () = sleep_until(due.into()) => {}
            // Nothing comes unasked but the end.
            _ = client.peek(&mut unasked) => return None,
        }
        if !is_answered(client, head).await {
            return None;
        }
        waits.push(due..Instant::now());
        due += period;
    }
}

async fn is_answered(client: &mut tokio::net::TcpStream, head: &str) -> bool {
    matches!(timeout(TIMEOUT, call(client, head)).await, Ok(Ok(())))
}

async fn call(stream: &mut tokio::net::TcpStream, head: &str) -> io::Result<()> {
    let body = rand::random::<[u8; BODY]>();
    stream.write_all(&[head.as_bytes(), &body].concat()).await?;
    let (head, echoed) = read_message(stream).await?;
    (head.starts_with(b"HTTP/1.1 200") && echoed == body)
        .then_some(())
        .ok_or_else(|| ErrorKind::InvalidData.into())
}

async fn echo(mut stream: tokio::net::TcpStream) -> io::Result<()> {
    loop {
        let (_, body) = read_message(&mut stream).await?;
        let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {BODY}\r\n\r\n");
        stream.write_all(&[head.as_bytes(), &body].concat()).await?;
    }
}

/// A head, and all that follows it once that is as long as a body.
async fn read_message(stream: &mut tokio::net::TcpStream) -> io::Result<(Vec<u8>, Vec<u8>)> {
    let mut bytes = Vec::with_capacity(512);
    while stream.read_buf(&mut bytes).await? > 0 {
        let blank = bytes.windows(4).position(|it| it == b"\r\n\r\n");
        if let Some(end) = blank
            .map(|at| at + 4)
            .filter(|end| bytes.len() >= end + BODY)
        {
            let body = bytes.split_off(end);
            return Ok((bytes, body));
        }
    }
    Err(ErrorKind::UnexpectedEof.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_that_meet_no_pause_do_not_dilute_the_p99() {
        let (zero, ms) = (Instant::now(), Duration::from_millis);
        let span = |from, length| zero + ms(from)..zero + ms(from + length);
        for before in [1, 100_000] {
            let end = 1000 + before * 10;
            let mut waits = vec![span(0, 900)];
            waits.extend((0..before).map(|it| span(1000 + it * 10, 1)));
            // It is still in flight when the upgrade ends.
            waits.push(span(end - 5, 80));
            let connections = [(waits, true), (vec![span(end - 2, 90)], false)]
                .map(|(waits, is_busy)| Calls { waits, is_busy });
            for length in [10, before * 10] {
                let figures = p99_and_longest_pause(&connections, &[span(end - length, length)]);
                assert_eq!(figures, (Some(ms(80)), Some(ms(90))));
            }
        }
    }

    #[test]
    fn every_call_that_is_due_by_the_stop_is_timed() {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build();
        runtime.unwrap().block_on(async {
            let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
            let client = tokio::net::TcpStream::connect(listener.local_addr().unwrap());
            let mut client = client.await.unwrap();
            tokio::spawn(echo(listener.accept().await.unwrap().0));
            let due = Instant::now();
            let (_stop, stopped) = watch::channel(Some(due + GAP * 2));
            let waits = time_calls(&mut client, "POST / HTTP/1.1\r\n\r\n", (due, GAP), stopped);
            assert_eq!(waits.await.unwrap().len(), 3);
        });
    }
}
