//! The HTTP client: which version, when to reconnect, and where redirects lead.

mod events;
pub mod parser;
mod receiver;
mod request;
mod requests;
mod setup;
pub mod sse;
mod tokens;
mod v1;
mod v2;

use std::rc::Rc;
use std::sync::{Arc, Once};

use self::events::EventReader;
pub(crate) use self::receiver::Print;
use self::receiver::{Reading, Receiver};
use self::request::Prepared;
use self::requests::Entry;
pub(crate) use self::setup::Setup;
pub(crate) use self::v2::Channel;
use self::v2::Opened;
pub(super) use self::v2::{Exchange, has_room};
use super::dial::Stream;
use super::meter::{Meter, Observer};
use super::resend::Resends;
use super::{Cause, Dialer, Failure, Marks, Reply, Route, Url, proxy};
use crate::mix::Row;

/// Go's limit.
const MAX_REDIRECTS: usize = 10;

pub(crate) struct Client {
    setup: Arc<Setup>,
    origins: Origins,
    reading: Reading,
}

impl Client {
    /// There is a channel for each origin of the requests.
    pub(crate) fn new(setup: Arc<Setup>, channels: &[Rc<Channel>]) -> Self {
        Self {
            setup,
            origins: Origins {
                known: channels.iter().cloned().map(Origin::new).collect(),
                elsewhere: None,
            },
            reading: Reading::default(),
        }
    }

    /// Makes the client print each reply, as `curl` does.
    pub(crate) fn printing(mut self, print: Print) -> Self {
        self.reading.print = Some(print);
        self
    }

    /// With `-sse`, makes the client read events and report them.
    pub(super) fn observed(mut self, observer: &Rc<Observer>) -> Self {
        self.reading.events = self.setup.events.clone().map(|(limits, last)| {
            Box::new(EventReader::new(
                Rc::new(Meter::new(observer.clone(), limits)),
                last,
            ))
        });
        self
    }

    #[inline]
    pub(super) fn meter(&self) -> Option<&Meter> {
        self.reading.events.as_ref().map(|events| &*events.meter)
    }

    #[inline]
    pub(super) fn take_marks(&mut self) -> Marks {
        if let Some(events) = &self.reading.events {
            self.reading.marks.stream = Some(Box::new(events.meter.marks.take()));
        }
        std::mem::take(&mut self.reading.marks)
    }

    pub(crate) async fn call(&mut self) -> Result<Reply, Failure> {
        let setup = &*self.setup;
        let (entry, row) = setup.requests.next();
        self.reading.marks.endpoint = entry.endpoint;
        let meter = self
            .reading
            .events
            .as_ref()
            .map(|events| events.meter.clone());
        let mut receiver = Receiver::new(setup, &entry.checks, &mut self.reading);
        if let Some(meter) = meter {
            return Box::pin(self.origins.stream(setup, entry, row, &meter, receiver)).await;
        }
        let origin = &mut self.origins.known[entry.origin];
        origin
            .call(setup, &entry.prepared, row, &mut receiver)
            .await?;
        if let Some(redirect) = receiver.redirect() {
            Box::pin(
                self.origins
                    .follow(setup, entry, row, redirect, &mut receiver),
            )
            .await?;
        }
        receiver.finish()
    }

    /// Makes the call over HTTP/2, with standard input as its body.
    pub(crate) async fn call_with_stdin(&mut self) -> Result<Reply, Failure> {
        let (entry, row) = self.setup.requests.next();
        let exchange = self.origins.known[entry.origin].channel.exchange().await?;
        let mut receiver = Receiver::new(&self.setup, &entry.checks, &mut self.reading);
        v2::stream_stdin(exchange, entry.prepared.for_h2(row)?.0, &mut receiver).await?;
        receiver.finish()
    }
}

/// A worker's connections.
struct Origins {
    /// To the origins of the requests.
    known: Vec<Origin>,
    /// To the other one that a redirect last led to.
    elsewhere: Option<Box<(Url, Origin)>>,
}

impl Origins {
    async fn stream(
        &mut self,
        setup: &Setup,
        entry: &Entry,
        row: Row<'_>,
        meter: &Meter,
        mut receiver: Receiver<'_>,
    ) -> Result<Reply, Failure> {
        let call = async {
            self.known[entry.origin]
                .call(setup, &entry.prepared, row, &mut receiver)
                .await?;
            match receiver.redirect() {
                Some(redirect) => {
                    self.follow(setup, entry, row, redirect, &mut receiver)
                        .await
                }
                None => Ok(()),
            }
        };
        let ending = meter.watch(entry.endpoint, call).await?;
        receiver.finish_stream(ending)
    }

    async fn follow(
        &mut self,
        setup: &Setup,
        entry: &Entry,
        row: Row<'_>,
        mut redirect: (u16, String),
        receiver: &mut Receiver<'_>,
    ) -> Result<(), Failure> {
        let unusable = |e| Failure::new(Cause::Redirect, format!("cannot follow a redirect: {e}"));
        let mut request = entry.prepared.request.clone();
        for _ in 0..MAX_REDIRECTS {
            let prepared = request.redirected(row, redirect.0, &redirect.1);
            let prepared = prepared.and_then(|request| {
                let proxy = proxy::choose(setup.flags_for(&request.url), &request.url)?;
                request.prepare(proxy)
            });
            let prepared = prepared.map_err(unusable)?;
            let url = &prepared.request.url;
            let known = setup
                .requests
                .origins
                .iter()
                .position(|it| it.same_origin(url));
            let origin = match (known, &mut self.elsewhere) {
                (Some(index), _) => &mut self.known[index],
                (None, Some(last)) if last.0.same_origin(url) => &mut last.1,
                (None, slot) => {
                    let origin = Origin::elsewhere(setup, url).map_err(unusable)?;
                    &mut slot.insert(Box::new((url.clone(), origin))).1
                }
            };
            origin.call(setup, &prepared, row, receiver).await?;
            match receiver.redirect() {
                None => return Ok(()),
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
    /// Where a request with placeholders is filled in.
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
        let route = Route::for_http(&[], setup.flags_for(url), url, setup.alpn_for(url))?;
        let dialer = Dialer::new(Arc::new(route), Rc::default());
        Ok(Self::new(Rc::new(Channel::new(Rc::new(dialer)))))
    }

    async fn call(
        &mut self,
        setup: &Setup,
        prepared: &Prepared,
        row: Row<'_>,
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
                            match v2::call(exchange, prepared, row, receiver).await {
                                Ok(()) => return Ok(()),
                                Err(failure) => resends.after(failure).await?,
                            }
                        }
                    }
                }
            }
        };
        let wire = prepared.for_h1(row, &mut self.scratch);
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
