//! Holds connections open, and keeps calling on them, while their proxies are replaced.
//!
//! Each call is an HTTP/1.1 request whose random body is echoed, so it suits any policy, and a byte
//! that is lost or changed shows. One thread plays both ends of every connection.

use std::io::{self, ErrorKind};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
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

/// Between two calls, which go to one connection after another.
const GAP: Duration = Duration::from_micros(500);

/// What the client of one connection saw.
struct Calls {
    /// From when each was due until its answer.
    waits: Vec<Duration>,
    has_survived: bool,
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
    let (stop, stopped) = watch::channel(false);
    let (began, counter) = (Instant::now(), alive.clone());
    let load = thread::spawn(move || call_all(ends, head, counter, stopped));
    let mut times = Vec::new();
    while times.len() < upgrades.into() && alive.load(Relaxed) > 0 {
        pause(length)?;
        times.push(deployment.upgrade(testbed, times.len())?);
    }
    stop.send_replace(true);
    let calls = load.join().expect("the load does not panic")?;
    deployment.check()?;

    let mut sample = Sample::of("upgrades", connections, began.elapsed());
    let survivors = calls.iter().filter(|it| it.has_survived).count();
    (sample.values).insert(Metric::Survivors, survivors as f64 / calls.len() as f64);
    // A connection that is cut has no pause to measure.
    let survivors = calls.into_iter().filter(|it| it.has_survived);
    let mut waits = Vec::from_iter(survivors.flat_map(|it| it.waits));
    waits.sort_unstable();
    times.sort_unstable();
    let figures = [
        (Metric::P99, waits.get(waits.len() * 99 / 100)),
        (Metric::LongestPause, waits.last()),
        (
            Metric::UpgradeTime,
            times
                .get(times.len() / 2)
                .filter(|_| deployment.has_proxies()),
        ),
    ];
    for (metric, time) in figures {
        sample
            .values
            .extend(time.map(|it| (metric, it.as_secs_f64())));
    }
    Ok(sample)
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

/// Calls until it is `stopped`, and then once more on each connection.
fn call_all(
    ends: Vec<[TcpStream; 2]>,
    head: String,
    alive: Arc<AtomicUsize>,
    stopped: watch::Receiver<bool>,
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
        let (head, period) = (Arc::<str>::from(head), GAP * ends.len() as u32);
        let mut registered = Vec::new();
        for [client, server] in ends {
            tokio::spawn(echo(register(server)?));
            registered.push(register(client)?);
        }
        // Every task has started by then.
        let (mut clients, start) = (JoinSet::new(), Instant::now() + Duration::from_millis(100));
        for (mut client, index) in registered.into_iter().zip(0..) {
            let (head, alive, mut stopped) = (head.clone(), alive.clone(), stopped.clone());
            clients.spawn(async move {
                let (mut due, mut waits, mut unasked) = (start + GAP * index, Vec::new(), [0]);
                let has_survived = loop {
                    let is_last = tokio::select! {
                        _ = stopped.wait_for(|it| *it) => true,
                        () = sleep_until(due.into()) => false,
                        // Nothing comes unasked but the end.
                        _ = client.peek(&mut unasked) => false,
                    };
                    // The last calls all come at once, and so are not timed.
                    match timeout(TIMEOUT, call(&mut client, &head)).await {
                        Ok(Ok(())) if is_last || *stopped.borrow() => break true,
                        Ok(Ok(())) => waits.push(due.elapsed()),
                        _ => break false,
                    }
                    due += period;
                };
                alive.fetch_sub(1, Relaxed);
                (
                    Calls {
                        waits,
                        has_survived,
                    },
                    client,
                )
            });
        }
        Ok(clients
            .join_all()
            .await
            .into_iter()
            .map(|(calls, _)| calls)
            .collect())
    })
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
