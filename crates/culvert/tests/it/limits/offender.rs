//! A caller that abuses HTTP/2, and the two ways in which it can reach the proxy.

use std::io::{ErrorKind, Read, Write};

use super::Fixture;
use crate::harness::frames::{DATA, Event, Frames, HEADERS, block, frame};
use crate::harness::tunnel;
use crate::harness::wire::Wire;
use crate::rules::deny_path;

pub(super) const END_HEADERS: u8 = 4;
pub(super) const CEILING: &[(&str, &str)] = &[("CULVERT_MAX_BUFFERED_BYTES", "8Mi")];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Ingress {
    Tunnel,
    Inspected,
}

pub(super) const INGRESSES: [Ingress; 2] = [Ingress::Tunnel, Ingress::Inspected];

pub(super) trait Io: Read + Write {}
impl<T: Read + Write> Io for T {}

/// A caller that sends what it likes.
pub(super) struct RawClient {
    pub(super) frames: Frames<Box<dyn Io>>,
    /// The header block of a request that the proxy passes on.
    pub(super) request: Vec<u8>,
    /// One that it answers itself, with this status.
    probe: (Vec<u8>, &'static str),
}

impl Ingress {
    pub(super) fn policies(self) -> String {
        match self {
            Self::Tunnel => String::new(),
            Self::Inspected => deny_path("/admin"),
        }
    }

    pub(super) fn fixture(self) -> Fixture {
        Fixture::start(&self.policies(), CEILING)
    }

    pub(super) fn enter(self, fixture: &Fixture) -> RawClient {
        let server = &fixture.server;
        let connect = |to: &str| block(&[(":method", "CONNECT"), (":authority", to)]);
        let post = |path| {
            block(&[
                (":method", "POST"),
                (":scheme", "http"),
                (":authority", "a"),
                (":path", path),
            ])
        };
        let (io, request, probe): (Box<dyn Io>, _, _) = match self {
            Self::Tunnel => (
                Box::new(tunnel::raw(
                    server.proxy.listener("inbound"),
                    &fixture.certificate,
                )),
                connect(&server.authority().to_string()),
                (connect("127.0.0.1:1"), "503"),
            ),
            Self::Inspected => (
                Box::new(server.call_in_plaintext()),
                post("/"),
                (post("/admin"), "403"),
            ),
        };
        RawClient {
            frames: Frames::client(Wire::over(io)),
            request,
            probe,
        }
    }
}

impl RawClient {
    pub(super) fn open(&self, stream: u32) -> Vec<u8> {
        frame(HEADERS, END_HEADERS, stream, &self.request)
    }

    pub(super) fn send(&mut self, frames: impl IntoIterator<Item = Vec<u8>>) {
        self.frames
            .wire
            .offer(Vec::from_iter(frames.into_iter().flatten()));
    }

    /// Opens `count` inspected streams, and sends all that each may.
    pub(super) fn fill_windows(&mut self, count: usize) {
        // The windows apply once the proxy's settings have been acknowledged.
        self.expect_alive(1);
        for id in ids(count + 1).skip(1) {
            let data = std::iter::repeat_n(frame(DATA, 0, id, &[0; 16 * 1024]), 8);
            self.send([self.open(id)].into_iter().chain(data));
        }
    }

    /// The first event that `pick` takes.
    #[track_caller]
    pub(super) fn wait_for<T>(&mut self, pick: impl Fn(&Event) -> Option<T>) -> T {
        loop {
            let event = self.frames.next();
            assert!(
                !matches!(event, Event::Closed | Event::GoAway { .. }),
                "{event:?}"
            );
            if let Some(picked) = pick(&event) {
                return picked;
            }
        }
    }

    #[track_caller]
    pub(super) fn status_of(&mut self, wanted: u32) -> String {
        self.wait_for(|event| match event {
            Event::Headers { stream, .. } if *stream == wanted => {
                event.field(":status").map(str::to_owned)
            }
            _ => None,
        })
    }

    /// Shows, on a new stream, that the proxy has read all so far and has kept the connection.
    #[track_caller]
    pub(super) fn expect_alive(&mut self, stream: u32) {
        self.send([frame(HEADERS, END_HEADERS | 1, stream, &self.probe.0)]);
        assert_eq!(self.status_of(stream), self.probe.1);
    }

    #[track_caller]
    pub(super) fn expect_cut(&mut self) {
        let end = self.frames.wire.read_to_end(&mut Vec::new());
        assert_ne!(
            end.map_err(|error| error.kind()),
            Err(ErrorKind::WouldBlock)
        );
    }
}

/// The ids of a client's first `count` streams.
pub(super) fn ids(count: usize) -> impl Iterator<Item = u32> {
    (1..).step_by(2).take(count)
}
