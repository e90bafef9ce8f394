//! Single-threaded runtimes, and the accept loop that distributes connections among them.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::{Builder, Handle};

use super::{Listener, Stream};

/// How long to leave a listener alone when the process is out of descriptors or memory.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// The current runtime and those of the other threads. A connection stays on one for its life.
#[derive(Clone)]
pub(crate) struct Workers(Arc<[Handle]>);

impl Workers {
    /// Starts threads, for the life of the process, until there are `count` with this one.
    pub(crate) fn start(count: usize) -> io::Result<Self> {
        let mut handles = vec![Handle::current()];
        for index in 1..count {
            let runtime = Builder::new_current_thread().enable_all().build()?;
            handles.push(runtime.handle().clone());
            let thread = std::thread::Builder::new().name(format!("server-{index}"));
            thread.spawn(move || runtime.block_on(std::future::pending::<()>()))?;
        }
        Ok(Self(handles.into()))
    }

    /// How many tasks exist, which is about one for each connection and HTTP/2 stream.
    pub(crate) fn tasks(&self) -> usize {
        self.0
            .iter()
            .map(|handle| handle.metrics().num_alive_tasks())
            .sum()
    }

    /// Gives each connection to `serve`, on the workers in turn: a load test's few connections
    /// spread evenly, which the kernel's hashing over several listeners would not promise.
    pub(crate) fn accept<F>(
        &self,
        listener: Listener,
        serve: impl Fn(Stream) -> F + Clone + Send + 'static,
    ) where
        F: Future<Output = ()> + Send,
    {
        let handles = Arc::clone(&self.0);
        tokio::spawn(async move {
            for (index, handle) in handles.iter().enumerate().cycle() {
                match listener.accept().await {
                    Ok(accepted) => {
                        let serve = serve.clone();
                        handle.spawn(async move {
                            match if index == 0 {
                                Ok(accepted)
                            } else {
                                accepted.adopt()
                            } {
                                Ok(accepted) => serve(accepted.into()).await,
                                Err(error) => log!(Warning, "Dropped a new connection: {error}"),
                            }
                        });
                    }
                    Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                    Err(error) => {
                        log!(
                            Warning,
                            "Cannot accept a connection: {error}; raise `ulimit -n` if this goes on"
                        );
                        tokio::time::sleep(ACCEPT_PAUSE).await;
                    }
                }
            }
        });
    }
}
