//! The properties that the fuzzers check. Each function takes any bytes, and panics on a fault.

mod binary_replies;
mod control_plane;
mod dns;
mod floods;
mod frames;
mod jwt;
mod observing;
mod policy_files;
mod proxy;
mod records;
mod replies;
mod request_text;
mod requests;
mod result_files;
mod scratch;
mod sniffing;
mod wire;

pub use binary_replies::check as binary_replies;
pub use control_plane::check as control_plane;
pub use dns::check as dns;
pub use floods::check as http2_floods;
pub use frames::check as http2;
pub use jwt::check as jwt;
pub use policy_files::check as policy_files;
pub use records::check as tls_records;
pub use request_text::check as request_text;
pub use result_files::check as result_files;

/// What a connection starts with: the protocol sniffer, the passive parser, and the reader of SNI and `Host`.
pub fn first_bytes(input: &[u8]) {
    observing::check(input);
    let server_name = sniffing::check(input);
    proxy::check(input, server_name.as_deref());
}

/// HTTP/1 framing: loadgen's of what starts like a reply, and the proxy's of anything else.
pub fn http1(input: &[u8]) {
    match input.starts_with(b"HTTP/") {
        true => replies::check(input),
        false => requests::check(input),
    }
}
