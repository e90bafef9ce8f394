//! A successor that the proxy starts itself. Its standard input is a socket to its parent.
//!
//! The child gets the listeners at once, but accepts on them only when it is told to. Until then
//! the parent can give up on it, and has lost nothing but the connections that it has committed.

use std::io::{self, stdin};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{self, Command};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use culvert_codec::codec;
use rustix::process::{Pid, Signal, kill_process};

use crate::channel::{SMALL_MESSAGE, receive, send};
use crate::error::Error;
use crate::listeners::{ListenerName, SharedListeners, lock};
use crate::messages::{IDLE_TIME, PROOF_TIME};
use crate::sender::Successor;
use crate::socket::{Link, Socket};

/// Set for a process whose standard input leads to the proxy that it is to replace.
pub const PARENT_VARIABLE: &str = "CULVERT_STARTED_BY_PREDECESSOR";

/// How long a child has to get its configuration, its certificate and its keys.
const START_TIME: Duration = Duration::from_secs(60);

/// A parent may drain for as long as it is configured to.
const FOR_EVER: Duration = Duration::from_secs(u32::MAX as u64);

/// These must stay the same in every version.
#[derive(PartialEq)]
enum Message {
    /// The parent's first message, with the sockets.
    Listeners(Vec<ListenerName>),
    /// The child can take connections over.
    Ready,
    /// From the parent, with one end of a socket pair.
    Link,
    /// It is the child's turn to accept.
    Accept,
    /// It does.
    Accepting,
}

codec! { enum Message { Listeners(names), Ready, Link, Accept, Accepting } }

/// The process that is to replace this one.
pub struct Child {
    pid: u32,
    /// `None` once it has the listeners, or has been told to stop.
    process: Mutex<Option<process::Child>>,
    socket: Mutex<Socket>,
    /// Keeps `socket` open until a stopped child has ended. A hang-up would tell it that we have
    /// gone, and it would start on the listeners that we still serve.
    lifeline: Arc<UnixStream>,
}

impl Child {
    /// Runs `command`, and gives it copies of `listeners`.
    pub fn start(mut command: Command, listeners: &SharedListeners) -> Result<Self, Error> {
        let (near, far) = UnixStream::pair()?;
        let (names, sockets) = listeners.copies()?;
        let lifeline = near.try_clone()?.into();
        let mut socket = Socket::new(near, START_TIME)?;
        socket.outgoing = sockets;
        send(&mut socket, &Message::Listeners(names))?;
        command.env(PARENT_VARIABLE, "true");
        let process = command.stdin(OwnedFd::from(far)).spawn()?;
        Ok(Self {
            pid: process.id(),
            process: Mutex::new(Some(process)),
            socket: Mutex::new(socket),
            lifeline,
        })
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Waits until it can take connections over.
    pub fn wait_until_ready(&self) -> Result<(), Error> {
        expect(&mut lock(&self.socket), Message::Ready)
    }

    /// Has it accept in our place. From then on it is left running.
    pub fn give_listeners(&self, listeners: &SharedListeners) -> Result<(), Error> {
        let socket = &mut *lock(&self.socket);
        socket.allow(PROOF_TIME);
        send(socket, &Message::Accept)?;
        expect(socket, Message::Accepting)?;
        lock(&self.process).take().ok_or(Error::HungUp)?;
        listeners.give_away();
        Ok(())
    }

    /// Stops it, unless it has the listeners. It may drain what it has taken, for a while.
    pub fn stop(&self) {
        let Some(mut process) = lock(&self.process).take() else {
            return;
        };
        // It has not been waited for, so the id is still its own.
        let _ = kill_process(Pid::from_child(&process), Signal::TERM);
        let (give_up, lifeline) = (Instant::now() + IDLE_TIME, self.lifeline.clone());
        let reap = move || {
            while matches!(process.try_wait(), Ok(None)) && Instant::now() < give_up {
                thread::sleep(Duration::from_millis(50));
            }
            let _ = process.kill();
            let _ = process.wait();
            drop(lifeline);
        };
        // Without the thread it is a zombie until this process ends.
        let _ = thread::Builder::new().name("reaper".into()).spawn(reap);
    }
}

impl Successor for Child {
    fn connect(&self) -> io::Result<Link> {
        let ((near, far), socket) = (Link::pair()?, &mut *lock(&self.socket));
        socket.allow(Duration::ZERO);
        socket.outgoing = vec![far.stream.into()];
        send(socket, &Message::Link).map_err(io::Error::other)?;
        Ok(near)
    }
}

/// The process that started this one, and that it is to replace.
pub struct Parent(Socket);

impl Parent {
    /// Reads the listeners from standard input.
    pub fn inherit() -> Result<(Self, SharedListeners), Error> {
        let stream = stdin().as_fd().try_clone_to_owned()?.into();
        let mut this = Self(Socket::new(stream, IDLE_TIME)?);
        match this.next()? {
            (Message::Listeners(names), sockets) if names.len() == sockets.len() => {
                let listeners = names.into_iter().zip(sockets).collect();
                Ok((this, SharedListeners::inherit(listeners)))
            }
            _ => Err(Error::Protocol("no listeners")),
        }
    }

    /// Says that this process is ready, and gives each link that the parent opens to `on_link`.
    /// Returns when the parent has gone. By then it is our turn to accept, if it was not before.
    pub fn follow(mut self, listeners: &SharedListeners, mut on_link: impl FnMut(Link)) -> Error {
        let mut follow = || {
            self.0.allow(FOR_EVER);
            send(&mut self.0, &Message::Ready)?;
            loop {
                match self.next()? {
                    (Message::Link, mut sockets) => {
                        let stream = sockets.pop().ok_or(Error::Protocol("no socket"))?.into();
                        on_link(Link { stream, file: None });
                    }
                    (Message::Accept, _) => {
                        send(&mut self.0, &Message::Accepting)?;
                        listeners.start_accepting();
                    }
                    _ => return Err(Error::Protocol("a message out of turn")),
                }
            }
        };
        let Err(end): Result<std::convert::Infallible, _> = follow();
        listeners.start_accepting();
        end
    }

    fn next(&mut self) -> Result<(Message, Vec<OwnedFd>), Error> {
        self.0.incoming = Some(Vec::new());
        let message = receive(&mut self.0, SMALL_MESSAGE)?;
        Ok((message, self.0.incoming.take().unwrap_or_default()))
    }
}

fn expect(socket: &mut Socket, wanted: Message) -> Result<(), Error> {
    match receive::<Message>(socket, SMALL_MESSAGE)? == wanted {
        true => Ok(()),
        false => Err(Error::Protocol("a message out of turn")),
    }
}
