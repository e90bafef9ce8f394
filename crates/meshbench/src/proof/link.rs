//! Shows that an emulated link has the rate, the round trip and the loss that were asked for.
//!
//! Each is measured from the pods, by sockets and the kernel's counters, and not by the emulator.

use std::fs;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use culvert_netns::{Link, LinkStats, Pod, Pods, Shape};
use culvert_results::format::{Unit, count};
use socket2::SockRef;

use crate::place::{LinkSpec, TCP_HEADERS, received_payload};
use crate::process::{TIMEOUT, interrupt, pause};

/// The Ethernet frame of a full TCP segment.
const FRAME: f64 = 1514.0;
const PINGS: usize = 5;
/// How long a busy machine may take to let the link show what it can do.
const PATIENCE: Duration = Duration::from_secs(15);
/// What one stream can have under way with Linux's default buffers.
const STREAM_WINDOW: f64 = 2e6;

/// Says what was seen.
pub(crate) fn prove(spec: LinkSpec) -> Result<Vec<String>> {
    let shape = spec.shape(0);
    let lossless = Shape { loss: 0.0, ..shape };
    let (pods, link) = Pods::shaped(lossless)?;
    let sockets = udp_pair(&pods)?;
    let mut seen = vec![round_trip(&sockets, shape)?];
    link.set(Shape {
        loss: shape.loss,
        ..Shape::default()
    });
    seen.push(loss(&sockets, shape.loss)?);
    if let Some(asked) = shape.rate {
        link.set(lossless);
        seen.push(rate(&pods, &link, asked as f64, shape.delay)?);
    }
    let setting = "/proc/sys/net/ipv4/tcp_congestion_control";
    let algorithm = pods.client.enter(|| fs::read_to_string(setting))?;
    seen.push(format!("TCP's congestion control is {}", algorithm.trim()));
    Ok(seen)
}

fn udp_pair(pods: &Pods) -> io::Result<[UdpSocket; 2]> {
    let bind = |pod: &Pod| pod.enter(|| UdpSocket::bind((pod.ipv4(), 0)));
    let (client, server) = (bind(&pods.client)?, bind(&pods.server)?);
    for (socket, peer) in [(&client, &server), (&server, &client)] {
        socket.connect(peer.local_addr()?)?;
        socket.set_read_timeout(Some(Duration::from_secs(5)))?;
    }
    Ok([client, server])
}

/// The least of several, since a busy machine only adds to it.
fn round_trip([client, server]: &[UdpSocket; 2], shape: Shape) -> Result<String> {
    let to_send = shape
        .rate
        .map_or(0.0, |rate| TCP_HEADERS * 8.0 / rate as f64);
    let most = 2 * (shape.delay + Duration::from_secs_f64(to_send)) + LinkStats::TOLERANCE;
    let (mut least, deadline) = (Duration::MAX, Instant::now() + PATIENCE);
    for count in 0.. {
        if (count >= PINGS && least <= most) || Instant::now() > deadline {
            break;
        }
        interrupt::check()?;
        let started = Instant::now();
        for (from, to) in [(client, server), (server, client)] {
            from.send(&[0])?;
            to.recv(&mut [0]).context("a packet did not arrive")?;
        }
        least = least.min(started.elapsed());
    }
    let seen = format!(
        "a round trip took {}",
        Unit::Seconds.format(least.as_secs_f64())
    );
    ensure!((2 * shape.delay..=most).contains(&least), seen);
    Ok(seen)
}

fn loss([client, server]: &[UdpSocket; 2], asked: f64) -> Result<String> {
    const BATCH: u64 = 50;
    // Enough for 200 to be lost, if that does not take too long.
    let batches = match asked {
        0.0 => 10,
        _ => ((100.0 / asked) as u64 / BATCH).clamp(10, 1000),
    };
    let drain = |socket: &UdpSocket| (0..).take_while(|_| socket.recv(&mut [0]).is_ok()).count();
    let mut arrived = 0;
    for (from, to) in [(client, server), (server, client)] {
        rustix::net::sockopt::set_socket_recv_buffer_size_force(to, 64 << 20)?;
        for _ in 0..batches {
            (0..BATCH).try_for_each(|_| from.send(&[0]).map(drop))?;
            pause(Duration::from_micros(100))?;
        }
        to.set_read_timeout(Some(Duration::from_millis(100)))?;
        arrived += drain(to) as u64;
    }
    let sent = 2 * batches * BATCH;
    let lost = sent.saturating_sub(arrived) as f64;
    let share = Unit::Share.format(lost / sent as f64);
    let seen = format!("{share} of {} packets were lost", count(sent));
    // Four standard deviations.
    let expected = asked * sent as f64;
    ensure!((lost - expected).abs() <= 4.0 * expected.sqrt(), seen);
    Ok(seen)
}

/// Fills the link with TCP streams, and watches the server's device until they have got up to speed.
fn rate(pods: &Pods, link: &Link, asked: f64, delay: Duration) -> Result<String> {
    let listener = (pods.server).enter(|| TcpListener::bind((pods.server.ipv4(), 0)))?;
    let address = listener.local_addr()?;
    let under_way = asked / 8.0 * 2.0 * delay.as_secs_f64();
    let mut streams = Vec::new();
    for _ in 0..(2 + (under_way / STREAM_WINDOW) as usize).min(64) {
        let near = (pods.client).enter(|| TcpStream::connect_timeout(&address, TIMEOUT))?;
        SockRef::from(&near).set_linger(Some(Duration::ZERO))?;
        streams.push([near, listener.accept()?.0]);
    }
    thread::scope(|scope| {
        for [near, far] in &streams {
            let (mut near, mut far) = (near, far);
            scope.spawn(move || while near.write_all(&[0; 1 << 16]).is_ok() {});
            scope.spawn(move || while let Ok(1..) = far.read(&mut [0; 1 << 16]) {});
        }
        let seen = watch(&pods.server, link, asked, delay);
        for stream in streams.as_flattened() {
            let _ = stream.shutdown(std::net::Shutdown::Both);
        }
        seen
    })
}

fn watch(server: &Pod, link: &Link, asked: f64, delay: Duration) -> Result<String> {
    // Long enough that one packet more or less does not matter.
    let window = Duration::from_secs_f64((50.0 * FRAME * 8.0 / asked).max(0.3));
    let deadline = Instant::now() + PATIENCE + 100 * delay;
    loop {
        let (stats, (opened, before)) = (link.stats()?, received_bits(server)?);
        pause(window)?;
        let (closed, after) = received_bits(server)?;
        let rate = (after - before) / (closed - opened).as_secs_f64();
        let seen = format!("it carried {}", Unit::BitsPerSecond.format(rate));
        match link.stats()?.since(&stats).shortfall() {
            None if (0.95..=1.03).contains(&(rate / asked)) => return Ok(seen),
            _ if closed < deadline => {}
            None => bail!(seen),
            Some(how) => bail!("{seen}, and the emulator was the limit: {how}"),
        }
    }
}

/// The time, and the bits that have reached the pod by then, as a wire would have carried them.
fn received_bits(pod: &Pod) -> Result<(Instant, f64)> {
    let (now, payload) = received_payload(pod)?;
    Ok((now, payload * 8.0 * FRAME / (FRAME - TCP_HEADERS)))
}
