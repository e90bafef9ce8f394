//! The end of a channel that takes connections over.

use std::io::Write;
use std::os::fd::OwnedFd;

use culvert_codec::Wiped;
use culvert_identity::Credentials;

use crate::channel::{Channel, SMALL_MESSAGE, receive, send};
use crate::error::Error;
use crate::messages::{
    Answer, Hello, IDLE_TIME, Offer, Offered, PROOF_TIME, Pod, Signal, VERSIONS,
};
use crate::socket::{FileId, Link, Socket};

/// Twice what a proxy may buffer by default.
const MAX_OFFER: u32 = 2 << 30;

/// A process that has named a workload, and has proved nothing.
pub struct Caller {
    /// What it says that it serves.
    pub pod: Pod,
    socket: Socket,
    file: Option<FileId>,
    version: u32,
}

impl Caller {
    /// Reads its first message. A caller that has no version in common with us is told so.
    pub fn greet(link: Link) -> Result<Self, Error> {
        let mut socket = Socket::new(link.stream, PROOF_TIME)?;
        let Hello {
            oldest,
            newest,
            pod,
        } = receive(&mut socket, SMALL_MESSAGE)?;
        let Some(version) = VERSIONS.rev().find(|it| (oldest..=newest).contains(it)) else {
            let reason = format!("it knows formats {VERSIONS:?}, and not {oldest}..={newest}");
            refuse(&mut socket, &reason);
            return Err(Error::Protocol("no version of the format that is known"));
        };
        Ok(Self {
            pod,
            socket,
            file: link.file,
            version,
        })
    }

    /// Turns it away.
    pub fn refuse(mut self, reason: &str) {
        refuse(&mut self.socket, reason);
    }

    /// Has it prove the identity of `credentials`. Gives the pod's network namespace as well, if it
    /// sends one.
    pub fn prove(mut self, credentials: &Credentials) -> Result<(Proved, Option<OwnedFd>), Error> {
        let version = self.version;
        send(&mut self.socket, &Answer::Accepted { version })?;
        let mut channel = Channel::accept(self.socket, credentials, version)?;
        channel.socket.incoming = Some(Vec::new());
        send(&mut channel, &self.file)?;
        if receive::<Signal>(&mut channel, SMALL_MESSAGE)? != Signal::Namespace {
            return Err(Error::Protocol("a message out of turn"));
        }
        let namespace = take_descriptors(&mut channel).pop();
        Ok((Proved { channel }, namespace))
    }
}

/// A caller that has proved the workload's identity.
pub struct Proved {
    channel: Channel,
}

impl Proved {
    /// Turns it away.
    pub fn refuse(mut self, reason: &str) {
        refuse(&mut self.channel, reason);
    }

    /// Lets it make offers.
    pub fn accept(mut self) -> Result<Receiver, Error> {
        let version = self.channel.version;
        send(&mut self.channel, &Answer::Accepted { version })?;
        Ok(Receiver(self.channel))
    }
}

/// A channel on which offers arrive. Its three steps are taken in turn, until one fails.
pub struct Receiver(Channel);

impl Receiver {
    /// The version in which a unit's state is written.
    pub fn version(&self) -> u32 {
        self.0.version
    }

    /// Waits for an offer. Until the commit its sockets are the sender's, and may only be closed.
    pub fn next_offer(&mut self) -> Result<Vec<Offered>, Error> {
        self.0.socket.allow(IDLE_TIME);
        let offers: Vec<Offer> = receive(&mut self.0, MAX_OFFER)?;
        let mut all = take_descriptors(&mut self.0).into_iter();
        let unit = |Offer { state, sockets }| {
            let is_whole = sockets <= all.len();
            let sockets = all.by_ref().take(sockets).collect();
            is_whole.then_some(Offered { state, sockets })
        };
        let units: Option<Vec<_>> = offers.into_iter().map(unit).collect();
        (units.filter(|_| all.len() == 0)).ok_or(Error::Protocol("the wrong number of sockets"))
    }

    /// Gives the reason for each unit that is refused, and waits for the secrets of the others.
    /// With those, they are ours.
    pub fn prepare(&mut self, refusals: Vec<Option<String>>) -> Result<Vec<Wiped>, Error> {
        self.0.socket.allow(IDLE_TIME);
        send(&mut self.0, &refusals)?;
        let secrets: Vec<Wiped> = receive(&mut self.0, SMALL_MESSAGE)?;
        match secrets.len() == refusals.iter().filter(|it| it.is_none()).count() {
            true => Ok(secrets),
            false => Err(Error::Protocol("a commit of another offer")),
        }
    }

    /// Says that they are running, which asks for more.
    pub fn report_running(&mut self) -> Result<(), Error> {
        send(&mut self.0, &Signal::Running)
    }
}

fn take_descriptors(channel: &mut Channel) -> Vec<OwnedFd> {
    let taken = channel.socket.incoming.replace(Vec::new());
    taken.unwrap_or_default()
}

fn refuse(to: &mut dyn Write, reason: &str) {
    let reason = reason.to_owned();
    // The hang-up that follows refuses too.
    let _ = send(to, &Answer::Refused { reason });
}
