//! A call in which the client sends a stream of messages, while it reads the reply.

use std::time::Duration;

use bytes::Bytes;
use h2::SendStream;

use super::method::Wanted;
use super::reply;
use crate::client::Failure;
use crate::client::http::{Channel, has_room};
use crate::client::meter::Meter;
use crate::client::resend::Resends;
use crate::clock;

pub(super) async fn call(
    channel: &Channel,
    head: &http::Request<()>,
    wanted: &Wanted,
    messages: &[Bytes],
    meter: &Meter,
    mut take: impl FnMut(Bytes) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let mut resends = Resends::default();
    loop {
        let mut exchange = channel.exchange().await?;
        let (response, stream) = exchange.start(head.clone())?;
        let receiving =
            async { reply::read(&exchange, exchange.answer(response).await?, &mut take).await };
        let sending = async {
            send(stream, wanted, messages, meter).await;
            std::future::pending().await
        };
        let outcome = tokio::select! {
            biased;
            outcome = receiving => outcome,
            outcome = sending => outcome,
        };
        match outcome {
            Ok(()) => return Ok(()),
            Err(failure) => resends.after(failure).await?,
        }
    }
}

/// Sends each message once, or under a count or a duration, over and over. The stream's own
/// errors are left for the reply to report.
async fn send(mut stream: SendStream<Bytes>, wanted: &Wanted, messages: &[Bytes], meter: &Meter) {
    let (limits, start) = (wanted.limits, clock::now());
    let end = limits
        .duration
        .map(|duration| start.saturating_add(clock::nanos(duration)));
    let count = limits
        .count
        .unwrap_or(end.map_or(messages.len() as u64, |_| u64::MAX));
    meter.is_finite.set(true);
    for (index, message) in (0..count).zip(messages.iter().cycle()) {
        let due = start.saturating_add(clock::nanos(wanted.interval).saturating_mul(index));
        let due = due.min(end.unwrap_or(due));
        meter.active.update(|active| active.max(due));
        if let wait @ 1.. = due.saturating_sub(clock::now()) {
            tokio::time::sleep(Duration::from_nanos(wait)).await;
        }
        if end.is_some_and(|end| clock::now() >= end) {
            break;
        }
        if !has_room(&mut stream, message.len()).await
            || stream.send_data(message.clone(), false).is_err()
        {
            return;
        }
        meter.active.set(clock::now());
    }
    // A server may go on sending for ever after the client has finished.
    meter.is_finite.set(false);
    let _ = stream.send_data(Bytes::new(), true);
}
