//! How the driver ends a connection.

use std::sync::Arc;

use culvert_policy::Engine;
use culvert_proto::h2::{PREFACE, Queue, flag};
use futures_util::FutureExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use super::{Application, HttpIo, inspect, serve};
use crate::filter::tests::{deny_path, info};
use crate::limits::WRITE_STALL_TIME;
use crate::now::Now;
use crate::{Context, Error};

fn denying_root(upstream: TcpStream) -> (HttpIo, impl Future<Output = Result<(), Error>>) {
    let (_sender, policy) = watch::channel(Arc::<Box<Engine>>::new(deny_path("/").into()));
    let context = Context {
        info: info(),
        dial: Box::new(|| unreachable!()),
        count_connection: Box::new(|| unreachable!()),
        call: Box::new(|_| unreachable!()),
        drain: Default::default(),
        is_observed: false,
    };
    inspect(
        Application::Dialled(upstream),
        Arc::default(),
        policy,
        context,
    )
}

#[tokio::test]
async fn a_client_that_is_denied_gets_nothing_that_was_held_for_it() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let mut caller = TcpStream::connect(address).await.unwrap();
    let (client, _) = listener.accept().await.unwrap();
    client.writable().await.unwrap();
    let (io, task) = denying_root(TcpStream::connect(address).await.unwrap());
    (io.driver.borrow_mut()).fail(Error::Revoked("denied".into()));
    let served = serve(client, (io, task));
    served.server.as_ref().unwrap().side().hold(b"secret");
    assert!(matches!(served.await, Err(Error::Revoked(_))));
    assert_eq!(caller.read(&mut [0; 6]).await.unwrap_or(0), 0);
}

#[tokio::test]
async fn a_client_that_never_reads_is_dropped() {
    let mut http2 = Queue(PREFACE.to_vec());
    http2.settings(&[]);
    http2.headers(1, flag::END_STREAM, b"\x82\x86\x84\x01\x01a");
    let closing_http1 = b"GET / HTTP/1.0\r\n\r\n";

    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    for request in [&http2.0[..], closing_http1] {
        let (mut io, task) = denying_root(TcpStream::connect(address).await.unwrap());
        let start = Now::read();
        io.write_all(request).await.unwrap();
        let instant = io.driver.borrow().deadline().unwrap();
        assert!(instant >= start.instant + WRITE_STALL_TIME);
        (io.driver.borrow_mut()).run(|driver, now| driver.handle_timeout(Now { instant, ..now }));
        assert!(matches!(task.now_or_never(), Some(Err(Error::Stalled))));
    }
}
