//! The properties that the fuzzers check. Each function takes any bytes, and panics on a fault.

mod binary_replies;
mod control_plane;
mod dns;
mod event_streams;
mod ext_authz;
mod frames;
mod handover;
mod jwt;
mod observing;
mod policy_files;
mod proxy;
mod records;
mod replies;
mod request_text;
mod requests;
mod result_files;
mod route_files;
mod scratch;
mod sniffing;
mod target_files;
mod wire;

pub use binary_replies::check as binary_replies;
pub use control_plane::check as control_plane;
pub use dns::check as dns;
pub use event_streams::check as event_streams;
pub use ext_authz::check as ext_authz;
pub use frames::check as http2;
pub use frames::relay::check as http2_relay;
pub use handover::check as handover;
pub use jwt::check as jwt;
pub use observing::check as observing;
pub use policy_files::check as policy_files;
pub use records::check as tls_records;
pub use request_text::check as request_text;
pub use result_files::check as result_files;
pub use route_files::check as route_files;
pub use target_files::check as target_files;

/// What a connection starts with: the protocol sniffer, and the reader of SNI and `Host`.
pub fn first_bytes(input: &[u8]) {
    let server_name = sniffing::check(input);
    proxy::check(input, server_name.as_deref());
}

/// HTTP/1: what starts like a reply is read as one, and anything else as requests.
pub fn http1(input: &[u8]) {
    match input.starts_with(b"HTTP/") {
        true => replies::check(input),
        false => requests::check(input),
    }
}
