//! The application, as the client's side sees it.

use std::cell::RefCell;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use culvert_net::Io;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::state::Driver;
use crate::machine::Side;

/// Stands in for the application's socket. What is written to it is judged before the application
/// gets it, and what is read from it is the application's responses and the proxy's own.
pub struct HttpIo {
    pub(super) driver: Rc<RefCell<Driver>>,
    pub(super) resets_on_drop: bool,
}

impl Io for HttpIo {
    fn reset_on_drop(&mut self) {
        self.resets_on_drop = true;
    }

    fn close_on_drop(&mut self) {
        self.resets_on_drop = false;
    }

    fn take_error(&mut self) -> Option<io::Error> {
        self.driver.borrow_mut().take_error()
    }

    fn delivered(&self) -> Option<u64> {
        let driver = self.driver.borrow();
        let sockets = driver.upstreams.iter().filter_map(|it| it.socket.as_ref());
        sockets.map(|socket| socket.side().delivered()).sum()
    }

    fn unread(&self) -> usize {
        let driver = self.driver.borrow();
        let in_sockets: usize = (driver.upstreams.iter())
            .filter(|it| driver.manager.wants_data(Side::Upstream(it.id)))
            .filter_map(|it| Some(it.socket.as_ref()?.side().unread()))
            .sum();
        driver.outputs().backlog(Side::Client) + in_sockets
    }
}

impl Drop for HttpIo {
    fn drop(&mut self) {
        self.driver.borrow_mut().on_client_gone(self.resets_on_drop);
    }
}

impl AsyncRead for HttpIo {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.driver.borrow_mut().poll_read(cx, buf)
    }
}

impl AsyncWrite for HttpIo {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.driver.borrow_mut().poll_write(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.driver.borrow_mut().poll_shutdown(cx).map(Ok)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use culvert_policy::Engine;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::{TcpListener, TcpStream};
    use tokio::sync::watch;

    use super::*;
    use crate::filter::tests::{deny_path, info};
    use crate::{Application, inspect};

    #[tokio::test]
    async fn what_the_application_or_the_proxy_has_answered_counts_as_unread() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        for path in ["/allowed", "/denied"] {
            let upstream = TcpStream::connect(listener.local_addr().unwrap()).await;
            let (upstream, (mut app, _)) = (upstream.unwrap(), listener.accept().await.unwrap());
            upstream.writable().await.unwrap();
            let engine = Arc::<Box<Engine>>::new(deny_path("/denied").into());
            let (_sender, policy) = watch::channel(engine);
            let context = crate::Context {
                info: info(),
                dial: Box::new(|| unreachable!()),
                count_connection: Box::new(|| unreachable!()),
                call: Box::new(|_| unreachable!()),
                drain: Default::default(),
                is_observed: false,
            };
            let upstream = Application::Dialled(upstream);
            let (mut io, _task) = inspect(upstream, Arc::default(), policy, context);
            assert_eq!(io.unread(), 0);

            let request = format!("GET {path} HTTP/1.1\r\nhost: a\r\n\r\n");
            io.write_all(request.as_bytes()).await.unwrap();
            if path == "/allowed" {
                let response = b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\n";
                app.write_all(response).await.unwrap();
                let has_arrived = async {
                    while io.unread() < response.len() {
                        tokio::task::yield_now().await;
                    }
                };
                let patience = std::time::Duration::from_secs(30);
                tokio::time::timeout(patience, has_arrived).await.unwrap();
            }
            let unread = io.unread();
            assert_eq!(io.read(&mut [0; 4096]).await.unwrap(), unread);
            assert_eq!(io.unread(), 0);
        }
    }
}
