//! Reading the reply to a call: its messages, then its status.

use bytes::Bytes;
use h2::RecvStream;
use http::{Response, StatusCode};

use crate::client::http::Exchange;
use crate::client::{Cause, Failure};
use crate::grpc::{Deframer, Status};

/// Gives each message to `take`, and fails unless the status is OK.
pub(super) async fn read(
    exchange: &Exchange,
    response: Response<RecvStream>,
    mut take: impl FnMut(Bytes) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let (head, mut body) = response.into_parts();
    let mut deframer = Deframer::default();
    let mut status = Status::from_headers(&head.headers);
    if status.is_none() {
        if head.status != StatusCode::OK {
            return Err(from_http(head.status).into());
        }
        let deframe = |piece: &[u8]| {
            deframer.push(piece);
            while let Some(message) = deframer.next_message().map_err(|it| invalid(&it.message))? {
                take(message)?;
            }
            Ok(())
        };
        exchange.read(&mut body, deframe).await?;
        status = body
            .trailers()
            .await?
            .as_ref()
            .and_then(Status::from_headers);
    }
    match status {
        None => Err(invalid("no grpc-status")),
        Some(status) if status.code != Status::OK => Err(status.into()),
        Some(_) if !deframer.is_empty() => Err(Failure::ended(true)),
        Some(_) => Ok(()),
    }
}

pub(super) fn invalid(why: &str) -> Failure {
    Failure::new(
        Cause::Protocol,
        format!("the reply is not valid gRPC: {why}"),
    )
}

/// gRPC's mapping for a reply that has only an HTTP status, as one from a proxy may.
fn from_http(status: StatusCode) -> Status {
    const PERMISSION_DENIED: u32 = 7;
    const UNAVAILABLE: u32 = 14;
    const UNAUTHENTICATED: u32 = 16;
    let code = match status.as_u16() {
        400 => Status::INTERNAL,
        401 => UNAUTHENTICATED,
        403 => PERMISSION_DENIED,
        404 => Status::UNIMPLEMENTED,
        429 | 502..=504 => UNAVAILABLE,
        _ => Status::UNKNOWN,
    };
    Status::new(code, format!("HTTP status {status}"))
}
