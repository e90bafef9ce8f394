//! The rules of CONNECT (RFC 9113, section 8.5), over an HTTP/2 connection that carries nothing else.

use std::time::Instant;

use http::{HeaderMap, StatusCode};

use crate::h2::{self, Connection, ErrorCode, Headers, Response, StreamId, Violation};

/// A CONNECT request.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Request {
    /// Where the stream should lead, as `host:port`. It is visible ASCII, and otherwise unchecked.
    pub authority: String,
    /// Other fields, such as `baggage` and `forwarded`.
    pub headers: HeaderMap,
}

/// The one header block that each direction of a stream has.
#[derive(Debug, PartialEq)]
pub enum Message {
    /// A stream was opened.
    Request(Box<Request>),
    /// A stream was answered. Only 200 opens it.
    Response(Box<Response>),
}

/// Something that the peer did, which the owner of the streams must act on.
pub type Event<'a> = h2::Event<'a, Message>;

/// Sends a CONNECT, unless [`Connection::can_open`] says no.
pub fn open(connection: &mut Connection, request: &Request, now: Instant) -> Option<StreamId> {
    let pseudo = [(":method", "CONNECT"), (":authority", &request.authority)];
    connection.send_request(&pseudo, &request.headers, now)
}

/// Answers a CONNECT. Any status but 200 ends our side of the stream.
pub fn respond(connection: &mut Connection, id: StreamId, response: &Response) {
    connection.send_response(id, response, response.status != StatusCode::OK);
}

/// Like [`Connection::receive`], but answers any other request with 400, and resets a stream that
/// has trailers.
pub fn receive<'a>(
    connection: &mut Connection,
    input: &mut &'a [u8],
    now: Instant,
) -> Result<Option<Event<'a>>, Violation> {
    while let Some(event) = connection.receive(input, now)? {
        return Ok(Some(match event {
            h2::Event::Headers { id, headers, end } => {
                match receive_headers(connection, id, headers, end, now)? {
                    Some(event) => event,
                    None => continue,
                }
            }
            h2::Event::Data { id, bytes, end } => Event::Data { id, bytes, end },
            h2::Event::Reset { id, code } => Event::Reset { id, code },
            h2::Event::Credit { id } => Event::Credit { id },
            h2::Event::CreditAll => Event::CreditAll,
            h2::Event::GoAway { last } => Event::GoAway { last },
            h2::Event::Aborted { code } => Event::Aborted { code },
        }));
    }
    Ok(None)
}

fn receive_headers(
    connection: &mut Connection,
    id: StreamId,
    headers: Headers,
    end: bool,
    now: Instant,
) -> Result<Option<Event<'static>>, Violation> {
    let headers = match headers {
        Headers::Request(fields) => match (fields.is_connect(), fields.into_parts()) {
            (true, (Some(authority), headers)) => {
                Message::Request(Box::new(Request { authority, headers }))
            }
            _ => {
                respond(connection, id, &StatusCode::BAD_REQUEST.into());
                connection.close(id, ErrorCode::NO_ERROR);
                return connection.take_token(now).map(|()| None);
            }
        },
        Headers::Response(response) => Message::Response(Box::new(response)),
        Headers::Trailers => {
            let code = ErrorCode::PROTOCOL_ERROR;
            connection.stream_error(id, code, now)?;
            return Ok(Some(Event::Reset { id, code }));
        }
    };
    Ok(Some(Event::Headers { id, headers, end }))
}
