//! The deadlines that the driver keeps itself.

use std::sync::Arc;

use culvert_policy::Engine;
use culvert_proto::h2::{PREFACE, Queue, flag};
use futures_util::FutureExt;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use super::{Application, inspect};
use crate::filter::tests::{deny_path, info};
use crate::limits::WRITE_STALL_TIME;
use crate::now::Now;
use crate::{Context, Error};

#[tokio::test]
async fn a_client_that_never_reads_is_dropped() {
    let mut http2 = Queue(PREFACE.to_vec());
    http2.settings(&[]);
    http2.headers(1, flag::END_STREAM, b"\x82\x86\x84\x01\x01a");
    let closing_http1 = b"GET / HTTP/1.0\r\n\r\n";

    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    for request in [&http2.0[..], closing_http1] {
        let upstream = Application::Dialled(TcpStream::connect(address).await.unwrap());
        let (_sender, policy) = watch::channel(Arc::<Box<Engine>>::new(deny_path("/").into()));
        let context = Context {
            info: info(),
            dial: Box::new(|| unreachable!()),
            count_connection: Box::new(|| unreachable!()),
            call: Box::new(|_| unreachable!()),
            drain: Default::default(),
            is_observed: false,
        };
        let (mut io, task) = inspect(upstream, Arc::default(), policy, context);
        let start = Now::read();
        io.write_all(request).await.unwrap();
        let instant = io.driver.borrow().deadline().unwrap();
        assert!(instant >= start.instant + WRITE_STALL_TIME);
        (io.driver.borrow_mut()).run(|driver, now| driver.handle_timeout(Now { instant, ..now }));
        assert!(matches!(task.now_or_never(), Some(Err(Error::Stalled))));
    }
}
