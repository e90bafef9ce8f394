//! The HTTP client: which version, when to reconnect, and where redirects lead.

pub mod parser;
mod receiver;
mod request;
mod setup;
mod template;
mod v1;
mod v2;

use std::cell::Cell;
use std::rc::Rc;
use std::sync::{Arc, Once};

pub(crate) use self::receiver::Print;
use self::receiver::Receiver;
pub(crate) use self::request::Headers;
use self::request::Prepared;
pub(crate) use self::setup::Setup;
pub(crate) use self::v2::Channel;
use self::v2::Opened;
use super::dial::Stream;
use super::resend::Resends;
use super::{Cause, Dialer, Failure, Reply, Route, Url, proxy};

/// Go's limit.
const MAX_REDIRECTS: usize = 10;

pub(crate) struct Client {
    setup: Arc<Setup>,
    origin: Origin,
    /// The other origin that a redirect last led to.
    elsewhere: Option<Box<(Url, Origin)>>,
    print: Option<Print>,
    /// The bytes of the latest reply's body. They outlive a call that is given up.
    pub(super) received: Cell<u64>,
}

impl Client {
    pub(crate) fn new(setup: Arc<Setup>, channel: Rc<Channel>) -> Self {
        Self {
            setup,
            origin: Origin::new(channel),
            elsewhere: None,
            print: None,
            received: Cell::new(0),
        }
    }

    /// Makes the client print each reply, as `curl` does.
    pub(crate) fn printing(self, print: Print) -> Self {
        let print = Some(print);
        Self { print, ..self }
    }

    pub(crate) async fn call(&mut self) -> Result<Reply, Failure> {
        let setup = &*self.setup;
        let mut receiver = Receiver::new(setup, self.print, &self.received);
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
        let exchange = self.origin.channel.exchange().await?;
        let mut receiver = Receiver::new(&self.setup, self.print, &self.received);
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
            let prepared = prepared.and_then(|request| {
                let proxy = proxy::choose(setup.flags_for(&request.url), &request.url)?;
                request.prepare(proxy)
            });
            let prepared = prepared.map_err(unusable)?;
            let url = &prepared.request.url;
            let origin = match &mut self.elsewhere {
                _ if url.same_origin(&home.url) => &mut self.origin,
                Some(known) if known.0.same_origin(url) => &mut known.1,
                slot => {
                    let origin = Origin::elsewhere(setup, url).map_err(unusable)?;
                    &mut slot.insert(Box::new((url.clone(), origin))).1
                }
            };
            let mut receiver = Receiver::new(setup, self.print, &self.received);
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
    channel: Rc<Channel>,
    kept: Option<Stream>,
    calls_left: u64,
    /// Where a request with `{uuid}` is filled in.
    scratch: Vec<u8>,
}

impl Origin {
    fn new(channel: Rc<Channel>) -> Self {
        Self {
            channel,
            kept: None,
            calls_left: 0,
            scratch: Vec::new(),
        }
    }

    fn elsewhere(setup: &Setup, url: &Url) -> anyhow::Result<Self> {
        let route = Route::for_http(setup.flags_for(url), url, setup.alpn_for(url))?;
        let dialer = Dialer::new(Arc::new(route), Rc::default());
        Ok(Self::new(Rc::new(Channel::new(Rc::new(dialer)))))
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
                    false => self.channel.dialer.connect().await?,
                    true => {
                        let mut resends = Resends::default();
                        loop {
                            let exchange = match self.channel.open(self.calls_left).await? {
                                Opened::H2(exchange) => exchange,
                                Opened::Refused(stream) => break fall_back(stream),
                            };
                            match v2::call(exchange, prepared, receiver).await {
                                Ok(()) => return Ok(()),
                                Err(failure) => resends.after(failure).await?,
                            }
                        }
                    }
                }
            }
        };
        let wire = prepared.wire.render(&mut self.scratch);
        let parser = parser::Parser::new(prepared.request.method == http::Method::HEAD);
        let reusable = v1::call(&mut stream, wire, setup.half_close, parser, receiver).await?;
        self.calls_left -= 1;
        if reusable && self.calls_left > 0 {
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
