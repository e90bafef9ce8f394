//! The end of a channel that gives connections away.
//!
//! Each step consumes the one before, so a failure closes the channel, and no commit can follow it.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use culvert_codec::Wiped;
use culvert_identity::Credentials;

use crate::channel::{Channel, SMALL_MESSAGE, receive, send};
use crate::error::Error;
use crate::messages::{
    Answer, Hello, IDLE_TIME, Offer, Offered, PROOF_TIME, Pod, Signal, VERSIONS,
};
use crate::socket::{FileId, Link, Socket};

/// What an offer is given for each MiB of state, besides the caller's patience.
const TIME_PER_MIB: Duration = Duration::from_millis(10);

/// A process that may take over.
pub trait Successor: Send + Sync {
    /// Connects to it, without waiting.
    fn connect(&self) -> io::Result<Link>;
}

/// A channel to a process that has proved that it may serve the workload.
pub struct Sender(Channel);

impl Sender {
    /// Has the process at `link` prove the identity of `credentials`, and then shows it the pod's
    /// network namespace, if the pod has one of its own.
    pub fn open(
        link: Link,
        pod: Pod,
        credentials: &Credentials,
        namespace: Option<BorrowedFd<'_>>,
    ) -> Result<Self, Error> {
        let mut socket = Socket::new(link.stream, PROOF_TIME)?;
        let hello = Hello {
            oldest: *VERSIONS.start(),
            newest: *VERSIONS.end(),
            pod,
        };
        send(&mut socket, &hello)?;
        let version = expect_acceptance(&mut socket)?;

        let mut channel = Channel::connect(socket, credentials, version)?;
        // Descriptors travel outside TLS, so a process that passed its records on could keep them.
        if receive::<Option<FileId>>(&mut channel, SMALL_MESSAGE)? != link.file {
            return Err(Error::Relayed);
        }
        let namespace = namespace.map(|it| it.try_clone_to_owned()).transpose()?;
        channel.socket.outgoing.extend(namespace);
        send(&mut channel, &Signal::Namespace)?;
        expect_acceptance(&mut channel)?;
        Ok(Self(channel))
    }

    /// The version in which a unit's state must be written.
    pub fn version(&self) -> u32 {
        self.0.version
    }

    /// Offers `units`, and waits for about `patience`. Gives the reason for each that is refused.
    pub fn offer(
        mut self,
        units: Vec<Offered>,
        patience: Duration,
    ) -> Result<(Prepared, Vec<Option<String>>), Error> {
        let (socket, mut offers, mut len) = (&mut self.0.socket, Vec::new(), 0);
        for Offered { state, sockets } in units {
            len += state.len();
            offers.push(Offer {
                state,
                sockets: sockets.len(),
            });
            socket.outgoing.extend(sockets);
        }
        socket.allow(patience + TIME_PER_MIB * (len >> 20) as u32);
        send(&mut self.0, &offers)?;
        let refusals: Vec<_> = receive(&mut self.0, SMALL_MESSAGE)?;
        match refusals.len() == offers.len() {
            true => Ok((Prepared(self.0), refusals)),
            false => Err(Error::Protocol("an answer to another offer")),
        }
    }
}

/// A channel whose receiver holds copies of some sockets. Dropping it withdraws the offer.
pub struct Prepared(Channel);

impl Prepared {
    /// Sends the secrets of each unit that was not refused.
    ///
    /// After an error the receiver can never act on them, so the caller keeps the units. After
    /// success they are the receiver's, even if it dies.
    pub fn commit(mut self, secrets: Vec<Wiped>) -> Result<Committed, Error> {
        send(&mut self.0, &secrets)?;
        Ok(Committed(self.0))
    }
}

/// A channel whose receiver is starting the units that it has been given.
pub struct Committed(Channel);

impl Committed {
    /// Waits until it has. An error does not give them back.
    pub fn wait(mut self) -> Result<Sender, Error> {
        self.0.socket.allow(IDLE_TIME);
        match receive(&mut self.0, SMALL_MESSAGE)? {
            Signal::Running => Ok(Sender(self.0)),
            Signal::Namespace => Err(Error::Protocol("a message out of turn")),
        }
    }
}

fn expect_acceptance(from: &mut dyn io::Read) -> Result<u32, Error> {
    match receive(from, SMALL_MESSAGE)? {
        Answer::Accepted { version } if VERSIONS.contains(&version) => Ok(version),
        Answer::Accepted { .. } => Err(Error::Protocol("a version that was not offered")),
        Answer::Refused { reason } => Err(Error::Refused(reason)),
    }
}
