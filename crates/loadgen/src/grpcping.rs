//! `grpcping`: round trips and clock skew by Fortio's ping service, or health checks.

use std::collections::BTreeMap;

use anyhow::Context;
use culvert_results::{Buckets, Scale};

use crate::cli::{self, Fatal, Flags};
use crate::client::grpc::{Call, Client};
use crate::client::{self, Failure, Outcome, Protocol, Target};
use crate::clock;
use crate::grpc::health::ServingStatus;
use crate::grpc::ping::PingMessage;

/// In microseconds, as is everything that the command prints.
const ROUND_TRIPS: Scale = Scale::of(10.0);
const SKEW: Scale = Scale {
    offset: -10.0,
    resolution: 2.0,
};

pub(crate) fn command(mut flags: Flags, args: &[String]) -> Result<(), Fatal> {
    flags.grpc.grpc = true;
    flags.grpc.ping = !flags.grpc.health;
    flags.grpc.grpc_method.clear();
    let target = Target::new(&flags, cli::one_target(args, "host or host:port")?)?;
    let Protocol::Grpc(setup) = &target.protocol else {
        unreachable!("-grpc selects gRPC");
    };
    let count = flags.load.exactly.max(1);
    let report = client::block_on(async {
        let client = Client::new(setup.clone(), target.channel());
        match &setup.call {
            Call::Ping(message) => ping(&client, &target, message.clone(), count).await,
            _ => check_health(&client, &target, count).await,
        }
    });
    let (text, healthy) = report
        .context("cannot start the client")?
        .map_err(anyhow::Error::from)?;
    cli::print(&text)?;
    match healthy {
        true => Ok(()),
        false => Err(Fatal::new(1, "not every check found the service SERVING")),
    }
}

/// Each round is two pings, which give three round trips: two on our clock, one on the server's.
async fn ping(
    client: &Client,
    target: &Target,
    mut message: PingMessage,
    rounds: i64,
) -> Result<(String, bool), Failure> {
    let (mut trips, mut skews) = (Buckets::new(ROUND_TRIPS), Buckets::new(SKEW));
    let now = || i128::from(clock::unix());
    target.timed(client.ping(&message)).await?;
    for round in 1..=rounds {
        let start = now();
        (message.seq, message.ts) = (round, start as i64);
        let first_arrival = i128::from(target.timed(client.ping(&message)).await?.ts);
        let middle = now();
        let second_arrival = i128::from(target.timed(client.ping(&message)).await?.ts);
        let [first, theirs, second] = [
            middle - start,
            second_arrival - first_arrival,
            now() - middle,
        ];
        let skew = first_arrival + theirs / 2 - middle;
        let mean = (first + theirs + second) / 3;
        log!(
            Info,
            "Ping RTT {mean} (avg of {first}, {theirs}, {second} ns) clock skew {skew}"
        );
        for trip in [first, theirs, second] {
            trips.record(trip as f64 / 1e3);
        }
        skews.record(skew as f64 / 1e3);
    }
    let (skews, trips) = (skews.export(&[50.0]), trips.export(&[50.0]));
    let text = format!("Clock skew histogram usec : {skews}\nRTT histogram usec : {trips}\n");
    Ok((text, true))
}

async fn check_health(
    client: &Client,
    target: &Target,
    count: i64,
) -> Result<(String, bool), Failure> {
    let mut trips = Buckets::new(ROUND_TRIPS);
    let mut statuses = BTreeMap::<ServingStatus, i64>::new();
    for _ in 0..count {
        let start = clock::now();
        let reply = target.timed(client.call()).await?;
        trips.record((clock::now() - start) as f64 / 1e3);
        if let Outcome::Grpc(status) = reply.outcome {
            *statuses.entry(status).or_default() += 1;
        }
    }
    let mut text = format!("RTT histogram usec : {}\n", trips.export(&[50.0]));
    for (status, times) in &statuses {
        text += &format!("Health {} : {times}\n", status.name());
    }
    Ok((text, statuses.get(&ServingStatus::Serving) == Some(&count)))
}
