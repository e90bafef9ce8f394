//! The HTTP client: which version, when to reconnect, and where redirects lead.

mod parser;
mod receiver;
mod request;
mod template;
mod v1;
mod v2;

use std::ops::RangeInclusive;
use std::rc::Rc;
use std::sync::{Arc, Once};

use bytes::Bytes;

pub(crate) use self::receiver::Print;
use self::receiver::Receiver;
pub(crate) use self::request::Headers;
use self::request::{Prepared, Request};

pub(crate) use self::v2::Link;
use self::v2::Opened;
use super::dial::Stream;
use super::{Cause, Dialer, Failure, Reply, Route, Url};
use crate::cli::Flags;

/// Go's limit.
const MAX_REDIRECTS: usize = 10;

/// The request and the options, shared by all workers.
pub(crate) struct Setup {
    prepared: Prepared,
    pub(crate) h2: bool,
    /// Whether to count and reconnect as Fortio's standard client does, not as its default one.
    pub(crate) standard: bool,

    /// As the user gave it.
    pub(crate) content_type: String,
    gunzip: bool,
    half_close: bool,
    /// How many calls a connection serves.
    lifetime: Option<RangeInclusive<u32>>,
    /// With `-L`: the flags from which to build the route to another origin.
    follow: Option<Box<Flags>>,
}

impl Setup {
    pub(super) fn new(flags: &Flags, url: &Url, payload: &Bytes) -> anyhow::Result<Self> {
        let http = &flags.http;
        let request = Request::new(flags, url, payload)?;
        let keep_alive = request.keeps_alive();
        let h2 = http.h2 || http.stream;
        Ok(Self {
            h2,
            standard: http.stdclient || h2 || http.follow_redirects,
            content_type: request.content_type.clone(),
            gunzip: http.compression,
            half_close: http.halfclose && !keep_alive,
            lifetime: match http.connection_reuse {
                _ if !keep_alive => Some(1..=1),
                [0, 0] => None,
                [min, max] => Some(min.max(1)..=max),
            },
            follow: http.follow_redirects.then(|| Box::new(flags.clone())),
            prepared: request.prepare()?,
        })
    }

    /// The protocols to offer in TLS, or `None` for plain text.
    pub(super) fn alpn(&self) -> Option<&'static [&'static [u8]]> {
        self.alpn_for(&self.prepared.request.url)
    }

    fn alpn_for(&self, url: &Url) -> Option<&'static [&'static [u8]]> {
        url.is_secure().then_some(match self.h2 {
            true => &[b"h2", b"http/1.1"],
            false => &[],
        })
    }

    fn draw_lifetime(&self) -> u64 {
        let range = self.lifetime.clone();
        range.map_or(u64::MAX, |range| rand::random_range(range).into())
    }
}

pub(crate) struct Client {
    setup: Arc<Setup>,
    origin: Origin,
    /// The other origin that a redirect last led to.
    elsewhere: Option<Box<(Url, Origin)>>,
    print: Option<Print>,
}

impl Client {
    pub(crate) fn new(setup: Arc<Setup>, link: Rc<Link>) -> Self {
        Self {
            setup,
            origin: Origin::new(link),
            elsewhere: None,
            print: None,
        }
    }

    /// Makes the client print each reply, as `curl` does.
    pub(crate) fn printing(self, print: Print) -> Self {
        let print = Some(print);
        Self { print, ..self }
    }

    pub(crate) async fn call(&mut self) -> Result<Reply, Failure> {
        let setup = &*self.setup;
        let mut receiver = Receiver::new(setup, self.print);
        self.origin
            .call(setup, &setup.prepared, &mut receiver)
            .await?;
        match receiver.redirect() {
            None => receiver.finish(),
            Some(redirect) => Box::pin(self.follow(redirect)).await,
        }
    }

    /// Makes the call over HTTP/2, with standard input as its body.
    pub(crate) async fn call_with_stdin(&mut self) -> Result<Reply, Failure> {
        let exchange = self.origin.link.exchange().await?;
        let mut receiver = Receiver::new(&self.setup, self.print);
        v2::stream_stdin(exchange, &self.setup.prepared, &mut receiver).await?;
        receiver.finish()
    }

    async fn follow(&mut self, mut redirect: (u16, String)) -> Result<Reply, Failure> {
        let setup = &*self.setup;
        let home = &setup.prepared.request;
        let unusable = |e| Failure::new(Cause::Redirect, format!("cannot follow a redirect: {e}"));
        let mut request = home.clone();
        for _ in 0..MAX_REDIRECTS {
            let prepared = request.redirected(redirect.0, &redirect.1);
            let prepared = prepared.and_then(Request::prepare).map_err(unusable)?;
            let url = &prepared.request.url;
            let origin = match &mut self.elsewhere {
                _ if url.same_origin(&home.url) => &mut self.origin,
                Some(known) if known.0.same_origin(url) => &mut known.1,
                slot => {
                    let origin = Origin::elsewhere(setup, url).map_err(unusable)?;
                    &mut slot.insert(Box::new((url.clone(), origin))).1
                }
            };
            let mut receiver = Receiver::new(setup, self.print);
            origin.call(setup, &prepared, &mut receiver).await?;
            match receiver.redirect() {
                None => return receiver.finish(),
                Some(next) => (redirect, request) = (next, prepared.request),
            }
        }
        let detail = format!("stopped after {MAX_REDIRECTS} redirects");
        Err(Failure::new(Cause::Redirect, detail))
    }
}

/// A worker's connection to one origin: its own for HTTP/1, a shared one for HTTP/2.
struct Origin {
    link: Rc<Link>,
    kept: Option<Stream>,
    calls_left: u64,
    /// Where a request with `{uuid}` is filled in.
    scratch: Vec<u8>,
}

impl Origin {
    fn new(link: Rc<Link>) -> Self {
        Self {
            link,
            kept: None,
            calls_left: 0,
            scratch: Vec::new(),
        }
    }

    fn elsewhere(setup: &Setup, url: &Url) -> anyhow::Result<Self> {
        let mut flags = setup.follow.clone().expect("only -L leads elsewhere");
        if !url
            .host
            .eq_ignore_ascii_case(&setup.prepared.request.url.host)
        {
            flags.connection.resolve.clear();
        }
        let route = Route::new(&flags, url, setup.alpn_for(url))?;
        let dialer = Dialer::new(Arc::new(route), Rc::default());
        Ok(Self::new(Rc::new(Link::new(Rc::new(dialer)))))
    }

    async fn call(
        &mut self,
        setup: &Setup,
        prepared: &Prepared,
        receiver: &mut Receiver<'_>,
    ) -> Result<(), Failure> {
        let mut kept = self.kept.take();
        if let Some(stream) = &mut kept
            && !stream.is_idle().await
        {
            kept = None;
        }
        let mut stream = match kept {
            Some(stream) => stream,
            None => {
                self.calls_left = setup.draw_lifetime();
                match setup.h2 {
                    false => self.link.dialer.connect().await?,
                    true => match self.link.open(self.calls_left).await? {
                        Opened::H2(exchange) => {
                            return v2::call(exchange, prepared, receiver).await;
                        }
                        Opened::Refused(stream) => fall_back(stream),
                    },
                }
            }
        };
        let wire = prepared.wire.render(&mut self.scratch);
        let parser = parser::Parser::new(prepared.request.method == http::Method::HEAD);
        let reusable = v1::call(&mut stream, wire, setup.half_close, parser, receiver).await?;
        self.calls_left -= 1;
        // Fortio's default client reconnects after an error, and circuit-breaker demos count on it.
        if reusable && self.calls_left > 0 && (setup.standard || receiver.is_success()) {
            self.kept = Some(stream);
        }
        Ok(())
    }
}

fn fall_back(stream: Stream) -> Stream {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        log!(
            Warning,
            "The server did not choose h2 in TLS; using HTTP/1.1"
        )
    });
    stream
}
