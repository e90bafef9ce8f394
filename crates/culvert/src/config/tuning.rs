//! ztunnel's variables for windows, sockets, threads and draining. They apply in either mode.

use std::num::NonZero;
use std::thread::available_parallelism;
use std::time::Duration;

use anyhow::Result;
use culvert_proxy::{Keepalive, OriginalSource, Sockets};

use super::{Env, RecordLayer, Tunnels};

pub(super) const MAX_WORKERS: usize = 1024;
/// Keeps every deadline far from overflowing a clock.
pub(super) const MAX_SECONDS: u64 = 365 * 24 * 60 * 60;

/// The mark that the rules of Istio's CNI agent let pass.
const ISTIO_MARK: u32 = 1337;

pub(super) fn tunnels(env: &Env, record_layer: RecordLayer, is_node: bool) -> Result<Tunnels> {
    // RFC 9113, section 6.5.2. A connection's window cannot be made smaller than it starts.
    let windows = || 65_535..=(1 << 31) - 1;
    let deadline = |name| env.duration(name, 1..=MAX_SECONDS);
    Ok(Tunnels {
        record_layer,
        stream_window: env.number("HTTP2_STREAM_WINDOW_SIZE", windows())?,
        connection_window: env.number("HTTP2_CONNECTION_WINDOW_SIZE", windows())?,
        max_frame_size: env.number("HTTP2_FRAME_SIZE", 1 << 14..=(1 << 24) - 1)?,
        max_outbound_streams: env.number("POOL_MAX_STREAMS_PER_CONNECTION", 1..=65_535)?,
        idle_timeout: env.duration("POOL_UNUSED_RELEASE_TIMEOUT", 0..=MAX_SECONDS)?,
        half_closed_timeout: deadline("CULVERT_HALF_CLOSED_TIMEOUT")?,
        stall_timeout: deadline("CULVERT_STALL_TIMEOUT")?,
        handshake_timeout: deadline("CULVERT_HANDSHAKE_TIMEOUT")?,
        response_timeout: deadline("CULVERT_CONNECT_TIMEOUT")?,
        ping_interval: deadline("CULVERT_PING_INTERVAL")?,
        ping_timeout: deadline("CULVERT_PING_TIMEOUT")?,
        peer_timeout: deadline("CULVERT_PEER_TIMEOUT")?,
        records_per_key: env.number("CULVERT_RECORDS_PER_KEY", 16..=1 << 23)?,
        shortcut: env.flag("CULVERT_SHORTCUT")?.unwrap_or(true) && is_node,
    })
}

pub(super) fn sockets(
    env: &Env,
    original_source: OriginalSource,
    is_node: bool,
) -> Result<Sockets> {
    // The ranges are those of Linux.
    let period = |name| {
        anyhow::Ok(
            env.duration(name, 1..=32_767)?
                .unwrap_or(Duration::from_secs(180)),
        )
    };
    let keepalive = Keepalive {
        time: period("KEEPALIVE_TIME")?,
        interval: period("KEEPALIVE_INTERVAL")?,
        retries: env.number("KEEPALIVE_RETRIES", 1..=127)?.unwrap_or(9),
    };
    let user_timeout = (keepalive.time + keepalive.interval * keepalive.retries)
        .min(Duration::from_millis(i32::MAX as u64));
    Ok(Sockets {
        mark: env
            .parse(
                "PACKET_MARK",
                "a number like 1337 or 0x539",
                |text| match text.strip_prefix("0x") {
                    Some(hex) => u32::from_str_radix(hex, 16).ok(),
                    None => text.parse().ok(),
                },
            )?
            .or(is_node.then_some(ISTIO_MARK)),
        reuse_port: is_node && env.flag("INPOD_PORT_REUSE")?.unwrap_or(true),
        keepalive: env
            .flag("KEEPALIVE_ENABLED")?
            .unwrap_or(true)
            .then_some(keepalive),
        user_timeout: env
            .flag("USER_TIMEOUT_ENABLED")?
            .unwrap_or(false)
            .then_some(user_timeout),
        original_source,
    })
}

/// `configured` is the file's number and `concurrency` the ProxyConfig's. In both, 0 means one per core.
pub(super) fn workers(
    env: &Env,
    configured: Option<usize>,
    concurrency: Option<u16>,
) -> Result<usize> {
    let limit = cpu_quantity(env, "ZTUNNEL_RESOURCE_CPU_LIMIT")?;
    let cores = match limit.or(stated_cores(env)?) {
        Some(cores) => cores,
        None => available_parallelism().map_or(1, NonZero::get),
    };
    let wanted =
        format_args!("a number up to {MAX_WORKERS}, 0 for one per core, or a percentage like 50%");
    let threads = env.parse("ZTUNNEL_WORKER_THREADS", wanted, |text| {
        match text.strip_suffix('%') {
            Some(percent) => {
                let percent = percent
                    .parse::<f64>()
                    .ok()
                    .filter(|percent| *percent > 0.0 && *percent <= 100.0)?;
                Some((cores as f64 * percent / 100.0).ceil() as usize)
            }
            None => text.parse().ok().filter(|&threads| threads <= MAX_WORKERS),
        }
    })?;
    let request = cpu_quantity(env, "ZTUNNEL_RESOURCE_CPU_REQUEST")?.unwrap_or(0);
    let workers = match configured.or(threads).or(concurrency.map(usize::from)) {
        Some(0) => cores,
        Some(workers) => workers,
        None => limit.unwrap_or(cores.div_ceil(4).max(2)).max(request),
    };
    Ok(workers.min(MAX_WORKERS))
}

pub(super) fn stated_cores(env: &Env) -> Result<Option<usize>> {
    cpu_quantity(env, "ZTUNNEL_CPU_LIMIT")
}

/// A Kubernetes CPU quantity, rounded up to whole cores.
fn cpu_quantity(env: &Env, name: &str) -> Result<Option<usize>> {
    env.parse(name, "a CPU quantity like 2 or 500m", |text| {
        let (number, per_core) = text
            .strip_suffix('m')
            .map_or((text, 1.0), |millis| (millis, 1000.0));
        let cores = number.parse::<f64>().ok()? / per_core;
        (cores.is_finite() && cores > 0.0).then_some(cores.ceil() as usize)
    })
}

pub(super) fn drain_deadline(env: &Env) -> Result<Duration> {
    if let Some(deadline) = env.duration("CONNECTION_TERMINATION_DEADLINE", 0..=MAX_SECONDS)? {
        return Ok(deadline);
    }
    // Ends a little before the kubelet would kill the process.
    Ok(Duration::from_secs(
        match env.number("TERMINATION_GRACE_PERIOD_SECONDS", 0..=MAX_SECONDS)? {
            Some(grace @ 11..) => grace - 5,
            Some(grace) => grace.saturating_sub(1).max(1),
            None => 5,
        },
    ))
}
