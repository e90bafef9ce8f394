//! What a run sent, in words.

use crate::{Details, RunResult};

impl RunResult {
    /// Such as `HTTP/2`, `gRPC` or `TCP`.
    pub(crate) fn protocol(&self) -> String {
        match &self.details {
            Details::Http(http) if self.run_type == "HTTP" => {
                let version = match (http.h2, http.http10) {
                    (true, _) => "HTTP/2",
                    (_, true) => "HTTP/1.0",
                    _ if http.disable_keep_alive => "HTTP/1.1 without keep-alive",
                    _ => "HTTP/1.1",
                };
                match self.streams {
                    Some(_) => format!("events over {version}"),
                    None => version.to_owned(),
                }
            }
            Details::Grpc(_) => "gRPC".to_owned(),
            _ if self.target().starts_with("ws") => "WebSocket".to_owned(),
            _ if self.bulk.is_some() => format!("{} in bulk", self.run_type),
            _ => self.run_type.clone(),
        }
    }

    /// The HTTP or gRPC method. Other protocols have none, and nor has a mix.
    pub fn method(&self) -> String {
        match &self.details {
            _ if !self.endpoints.is_empty() => String::new(),
            Details::Http(http) if self.run_type == "HTTP" => match &*http.method_override {
                "" if http.payload.is_empty() && http.content_type.is_empty() => "GET".to_owned(),
                "" => "POST".to_owned(),
                method => method.to_owned(),
            },
            Details::Grpc(_) => {
                let name = self.run_type.trim_start_matches("Custom GRPC Method ");
                let name = name.trim_start_matches("GRPC ");
                let name = [" and Payload", " PayloadLength=", " for ''"]
                    .iter()
                    .fold(name, |name, end| {
                        name.split_once(end).map_or(name, |(start, _)| start)
                    });
                name.to_owned()
            }
            _ => String::new(),
        }
    }

    /// Such as `closed loop, uniform`.
    pub(crate) fn pacing(&self) -> String {
        let arrivals = match self.arrivals.as_deref() {
            None | Some("closed") => "closed loop",
            Some(pattern) => pattern,
        };
        let flags = [
            (true, arrivals),
            (self.uniform, "uniform"),
            (self.jitter, "jitter"),
            (self.no_catch_up, "no catch-up"),
        ];
        Vec::from_iter(flags.iter().filter(|flag| flag.0).map(|flag| flag.1)).join(", ")
    }
}

impl Details {
    /// The URL or address that was called.
    pub(crate) fn target_mut(&mut self) -> &mut String {
        match self {
            Self::Http(http) => &mut http.url,
            Self::Grpc(grpc) => &mut grpc.destination,
            Self::Socket(socket) => &mut socket.destination,
        }
    }
}
