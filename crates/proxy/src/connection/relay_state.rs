//! Copies the state of a running [`Relay`], and lets go of one that another process has taken.

use std::any::Any;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use culvert_http::{HttpIo, Observed};
use culvert_net::{BufferedIo, Io, SavedSide};
use tokio::net::TcpStream;

use super::metered::Metered;
use super::relay::{BoxedRelay, Relay};
use super::saved::SavedRelay;

impl Relay {
    /// Its stream, if it has one.
    pub(crate) fn stream(&self) -> Option<&culvert_hbone::Relay> {
        match self {
            Self::Stream(stream) => Some(stream),
            Self::Boxed(boxed) => match &**boxed {
                BoxedRelay::InspectedStream(_, stream) => Some(stream),
                _ => None,
            },
        }
    }

    /// Gives its state and copies of its sockets, unless it is ending.
    pub(super) fn save(&self) -> io::Result<Option<(SavedRelay, Vec<OwnedFd>)>> {
        let (mut saved, mut sockets, mut outcome) = (SavedRelay::default(), Vec::new(), Ok(true));
        let sides = self.visit(&mut |endpoint| {
            if matches!(outcome, Ok(true)) {
                outcome = endpoint.save(&mut saved, &mut sockets);
            }
        });
        let sides = sides.filter(|_| !matches!(outcome, Ok(false)));
        outcome.map(|_| sides.map(|sides| (SavedRelay { sides, ..saved }, sockets)))
    }

    /// Closes our copies of its sockets, and does nothing else to them.
    pub(super) fn release(self) {
        self.visit(&mut |endpoint| endpoint.release());
    }

    /// Has a relay between two sockets go on from what [`Self::save`] gave.
    pub(crate) fn restore(&self, (client, server): (SavedSide, SavedSide)) {
        let Self::Boxed(boxed) = self else { return };
        match &**boxed {
            BoxedRelay::Sockets(relay, _) => {
                relay.client.side().restore(client);
                relay.server.side().restore(server);
            }
            BoxedRelay::InspectedSocket(relay) => {
                relay.client.side().restore(client);
                relay
                    .server
                    .as_ref()
                    .inspect(|it| it.side().restore(server));
            }
            BoxedRelay::InspectedStream(..)
            | BoxedRelay::RoutedStream(..)
            | BoxedRelay::Streams(_)
            | BoxedRelay::Impossible => {}
        }
    }

    /// Calls `f` with each endpoint, the client's first, and gives [`SavedRelay::sides`]. `None` if
    /// an endpoint has gone.
    fn visit(&self, f: &mut Visitor<'_>) -> Option<Option<(SavedSide, SavedSide)>> {
        fn side(io: &BufferedIo<impl Io + Endpoint>, f: &mut Visitor<'_>) -> SavedSide {
            f(io.side().io());
            io.side().save()
        }
        if let Some(stream) = self.stream() {
            let visited = stream.with_socket(|socket| in_tunnel(socket).map(f));
            return visited.flatten().map(|()| None);
        }
        let Self::Boxed(boxed) = self else {
            return None;
        };
        Some(Some(match &**boxed {
            BoxedRelay::Sockets(relay, _) => (side(&relay.client, f), side(&relay.server, f)),
            BoxedRelay::InspectedSocket(relay) => {
                let server = relay.server.as_ref()?;
                (side(&relay.client, f), side(server, f))
            }
            BoxedRelay::InspectedStream(..)
            | BoxedRelay::RoutedStream(..)
            | BoxedRelay::Streams(_)
            | BoxedRelay::Impossible => {
                return None;
            }
        }))
    }
}

type Visitor<'a> = dyn FnMut(&mut dyn Endpoint) + 'a;

/// The kinds of socket that [`relay`](super::relay::relay) gives to a tunnel.
fn in_tunnel(socket: &mut dyn Any) -> Option<&mut dyn Endpoint> {
    fn cast<E: Endpoint + Any>(socket: &mut dyn Any) -> Option<&mut dyn Endpoint> {
        Some(socket.downcast_mut::<E>()?)
    }
    if socket.is::<Metered<TcpStream>>() {
        cast::<Metered<TcpStream>>(socket)
    } else if socket.is::<Metered<HttpIo>>() {
        cast::<Metered<HttpIo>>(socket)
    } else {
        cast::<Observed<Metered<TcpStream>>>(socket)
    }
}

/// A socket, with whatever wraps it.
trait Endpoint {
    /// Adds its part. False if it is ending.
    fn save(&mut self, saved: &mut SavedRelay, sockets: &mut Vec<OwnedFd>) -> io::Result<bool>;

    /// Makes dropping it neither change a socket's options nor report anything.
    fn release(&mut self);
}

impl Endpoint for TcpStream {
    fn save(&mut self, _: &mut SavedRelay, sockets: &mut Vec<OwnedFd>) -> io::Result<bool> {
        sockets.push(self.as_fd().try_clone_to_owned()?);
        Ok(true)
    }

    fn release(&mut self) {}
}

impl Endpoint for HttpIo {
    fn save(&mut self, saved: &mut SavedRelay, sockets: &mut Vec<OwnedFd>) -> io::Result<bool> {
        saved.inspection = Self::save(self, sockets)?.map(Box::new);
        Ok(saved.inspection.is_some())
    }

    fn release(&mut self) {
        Self::release(self);
    }
}

impl<E: Io + Endpoint> Endpoint for Metered<E> {
    fn save(&mut self, saved: &mut SavedRelay, sockets: &mut Vec<OwnedFd>) -> io::Result<bool> {
        saved.unread = self.unread_start();
        self.endpoint().save(saved, sockets)
    }

    fn release(&mut self) {
        Self::release(self);
        self.endpoint().release();
    }
}

impl<E: Endpoint> Endpoint for Observed<E> {
    fn save(&mut self, saved: &mut SavedRelay, sockets: &mut Vec<OwnedFd>) -> io::Result<bool> {
        saved.observer = Self::save(self).map(Box::new);
        self.io().save(saved, sockets)
    }

    fn release(&mut self) {
        Self::release(self);
        self.io().release();
    }
}
