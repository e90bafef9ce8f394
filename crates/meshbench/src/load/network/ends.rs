//! The two ends of a load's connections.
//!
//! A connection's first three bytes say what the server is to do with it: a [`Service`], and the
//! index of a [`Flow`]. A flow's server answers with one byte, and waits for one more to begin.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::net::{Shutdown, shutdown};
use socket2::SockRef;

use crate::load::APPLICATION_PORT;
use crate::load::idle::allow_files;
use crate::place::{Side, Testbed};
use crate::plane::{Deployment, Variant};
use crate::process::{TIMEOUT, pause, poll};

/// The size of a small request, and of its answer.
const REQUEST_SIZE: usize = 64;
/// What a busy flow reads or writes at once.
const CHUNK: usize = 64 << 10;
/// More handshakes than this at once would overflow the slowest link's queue.
const OPENED_AT_ONCE: usize = 6;

/// Which way a flow's bytes go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Download,
    Upload,
}

#[repr(u8)]
enum Service {
    Echo,
    Source,
    Sink,
}

/// What both ends know of one endless stream.
#[derive(Default)]
pub(super) struct Flow {
    pub(super) written: AtomicU64,
    /// Counted where they arrive.
    pub(super) bytes: AtomicU64,
    /// Whether either end has seen it closed or reset.
    pub(super) has_ended: AtomicBool,
}

/// A deployed variant with a server behind it. Dropping it ends every connection and thread.
pub(super) struct Ends<'a> {
    testbed: &'a Testbed<'a>,
    pub(super) shared: Arc<Shared>,
    pub(super) deployment: Deployment,
}

pub(super) struct Shared {
    listener: TcpListener,
    entry: SocketAddr,
    pub(super) flows: Vec<Flow>,
    /// `None` once the load is over.
    streams: Mutex<Option<Vec<Weak<TcpStream>>>>,
}

impl<'a> Ends<'a> {
    pub(super) fn start(testbed: &'a Testbed, variant: &Variant, flows: u16) -> Result<Self> {
        allow_files(2 * u64::from(flows) + 4096)?;
        for side in [Side::Client, Side::Server] {
            // The unsent data of a killed proxy would otherwise weigh on the next runs for minutes.
            (testbed.namespace(side)?).sysctl("net.ipv4.tcp_orphan_retries", "1")?;
        }
        let address = testbed.address(Side::Server, APPLICATION_PORT)?;
        let listener = testbed.enter(Side::Server, || TcpListener::bind(address))?;
        let deployment = variant.deploy(testbed, address)?;
        let shared = Arc::new(Shared {
            listener,
            entry: deployment.entry,
            flows: (0..flows).map(|_| Flow::default()).collect(),
            streams: Mutex::new(Some(Vec::new())),
        });
        let server = shared.clone();
        thread::spawn(move || {
            while let Ok((stream, _)) = server.listener.accept() {
                let server = server.clone();
                thread::spawn(move || server.serve(stream));
            }
        });
        Ok(Self {
            testbed,
            shared,
            deployment,
        })
    }

    /// Starts a thread in the client's pod.
    pub(super) fn spawn<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Arc<Shared>) -> T + Send + 'static,
    ) -> JoinHandle<T> {
        let shared = self.shared.clone();
        (self.testbed).enter(Side::Client, || thread::spawn(move || work(&shared)))
    }

    /// Opens connections on which a small request has been answered.
    pub(super) fn open_echoes(&self, count: usize) -> Result<Vec<Arc<TcpStream>>> {
        self.open(count, |shared, _| shared.connect_and_call())
    }

    /// Opens a connection for each flow. Nothing moves on it until its client writes a byte.
    pub(super) fn open_flows(&self, direction: Direction) -> Result<Vec<Arc<TcpStream>>> {
        self.open(self.shared.flows.len(), move |shared, index| {
            let service = match direction {
                Direction::Download => Service::Source,
                Direction::Upload => Service::Sink,
            };
            let ([high, low], stream) = ((index as u16).to_be_bytes(), shared.connect()?);
            (&*stream).write_all(&[service as u8, high, low])?;
            (&*stream).read_exact(&mut [0])?;
            Ok(stream)
        })
    }

    /// Lets the load run until `deadline` or until it `is_done`, and fails if a proxy ends.
    pub(super) fn wait(&self, deadline: Instant, is_done: impl Fn() -> bool) -> Result<()> {
        while let Some(left) = deadline.checked_duration_since(Instant::now())
            && !is_done()
        {
            self.deployment.check()?;
            pause(left.min(Duration::from_millis(50)))?;
        }
        self.deployment.check()
    }

    fn open(
        &self,
        count: usize,
        open: impl Fn(&Shared, usize) -> io::Result<Arc<TcpStream>> + Copy + Send + 'static,
    ) -> Result<Vec<Arc<TcpStream>>> {
        let mut streams = Vec::new();
        while streams.len() < count {
            let batch = (streams.len()..count).take(OPENED_AT_ONCE);
            let batch = Vec::from_iter(batch.map(|at| self.spawn(move |shared| open(shared, at))));
            poll("the connections to open", || {
                self.deployment.check()?;
                Ok(batch.iter().all(JoinHandle::is_finished).then_some(()))
            })?;
            for thread in batch {
                let stream = thread.join().expect("opening does not panic");
                streams.push(stream.context("a connection before the measurement failed")?);
            }
        }
        Ok(streams)
    }
}

impl Drop for Ends<'_> {
    fn drop(&mut self) {
        let _ = shutdown(&self.shared.listener, Shutdown::Both);
        let streams = lock(&self.shared.streams).take().unwrap_or_default();
        for stream in streams.iter().filter_map(Weak::upgrade) {
            let _ = SockRef::from(&*stream).set_linger(Some(Duration::ZERO));
            let _ = shutdown(&*stream, Shutdown::Both);
        }
    }
}

impl Shared {
    /// Opens a connection from the calling thread's pod, and has one small request answered on it.
    pub(super) fn connect_and_call(&self) -> io::Result<Arc<TcpStream>> {
        let stream = self.connect()?;
        call(&stream)?;
        Ok(stream)
    }

    pub(super) fn is_over(&self) -> bool {
        lock(&self.streams).is_none()
    }

    fn connect(&self) -> io::Result<Arc<TcpStream>> {
        self.adopt(TcpStream::connect_timeout(&self.entry, TIMEOUT)?)
    }

    fn adopt(&self, stream: TcpStream) -> io::Result<Arc<TcpStream>> {
        stream.set_nodelay(true)?;
        let (stream, mut streams) = (Arc::new(stream), lock(&self.streams));
        let streams = streams.as_mut().ok_or(ErrorKind::ConnectionAborted)?;
        streams.retain(|stream| stream.strong_count() > 0);
        streams.push(Arc::downgrade(&stream));
        Ok(stream)
    }

    fn serve(&self, stream: TcpStream) -> io::Result<()> {
        let (stream, mut head) = (self.adopt(stream)?, [0; 3]);
        let mut stream = &*stream;
        stream.read_exact(&mut head)?;
        let [service, high, low] = head;
        if service == Service::Echo as u8 {
            let (mut input, mut request) = (head.chain(stream), [0; REQUEST_SIZE]);
            loop {
                input.read_exact(&mut request)?;
                stream.write_all(&request)?;
            }
        }
        let flow = self.flows.get(usize::from(u16::from_be_bytes([high, low])));
        let flow = flow.ok_or(ErrorKind::InvalidData)?;
        stream.write_all(&[0])?;
        stream.read_exact(&mut [0])?;
        match service == Service::Source as u8 {
            true => flow.send(stream),
            false => flow.receive(stream),
        }
        Ok(())
    }
}

impl Flow {
    /// Writes until the stream ends.
    pub(super) fn send(&self, mut stream: &TcpStream) {
        static ZEROS: [u8; CHUNK] = [0; CHUNK];
        // Bytes that only wait in the sender's socket would cost time and memory, and show nothing.
        let _ = SockRef::from(stream).set_tcp_notsent_lowat(4 * CHUNK as u32);
        while stream.write_all(&ZEROS).is_ok() {
            self.written.fetch_add(CHUNK as u64, Relaxed);
        }
        self.has_ended.store(true, Relaxed);
    }

    /// Reads until the stream ends.
    pub(super) fn receive(&self, mut stream: &TcpStream) {
        let mut buffer = vec![0; CHUNK];
        while let Ok(length @ 1..) = stream.read(&mut buffer) {
            self.bytes.fetch_add(length as u64, Relaxed);
        }
        self.has_ended.store(true, Relaxed);
    }
}

/// Sends a small request, and checks its echo.
pub(super) fn call(mut stream: &TcpStream) -> io::Result<()> {
    let (mut request, mut answer) = (rand::random::<[u8; REQUEST_SIZE]>(), [0; REQUEST_SIZE]);
    request[0] = Service::Echo as u8;
    stream.write_all(&request)?;
    stream.read_exact(&mut answer)?;
    (answer == request)
        .then_some(())
        .ok_or_else(|| ErrorKind::InvalidData.into())
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
