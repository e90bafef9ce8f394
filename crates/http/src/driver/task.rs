//! Sets a connection up, and does for it all that has to wait.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{self, Poll};

use culvert_net::{BufferAccount, BufferedIo, RelayLimits};
use culvert_policy::Engine;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{Sleep, sleep_until};

use super::io::HttpIo;
use super::saved::SavedInspection;
use super::state::{Driver, Upstream};
use crate::Error;
use crate::connection::ConnectionManager;
use crate::context::{Context, CountConnection, Dial, MakeCall};
use crate::filter::{Answer, FilterChain, RequestId};
use crate::machine::{Event, FIRST_UPSTREAM, Now, Side, UpstreamId};

/// The application's end of a connection that is to be inspected.
pub enum Application {
    /// Nothing has been sent on it yet.
    Dialled(TcpStream),
    /// Another process has served the connection so far, with these sockets.
    Saved(Box<SavedInspection>, Vec<TcpStream>),
}

/// Inspects a connection to a port that has HTTP or JWT rules, or rules on the name in the
/// application's own TLS.
///
/// The client must be relayed to the [`HttpIo`] in place of `upstream`, and the future polled
/// meanwhile. It applies changes of policy and winds down on a drain. After an error from it, the
/// client must be reset. `policy` must not have seen a later value than the one that admitted the
/// connection.
pub fn inspect<P: AsRef<Engine> + 'static>(
    upstream: Application,
    limits: Arc<RelayLimits>,
    policy: watch::Receiver<Arc<P>>,
    context: Context,
) -> (HttpIo, impl Future<Output = Result<(), Error>> + use<P>) {
    let Context {
        info,
        dial,
        count_connection,
        call,
        drain,
        is_observed,
    } = context;
    let chain = FilterChain::new(info, (**policy.borrow()).as_ref().clone());
    let manager = ConnectionManager::new(chain, limits.hits.clone(), is_observed);
    let account = BufferAccount::new(limits);
    let (mut wake_ups, mut policy) = (policy.clone(), policy);
    let new_policy = Box::new(move || {
        let has_changed = policy.has_changed().is_ok_and(|has_changed| has_changed);
        has_changed.then(|| (**policy.borrow_and_update()).as_ref().clone())
    });
    let mut driver = Driver::new(manager, new_policy, account.charge(0));
    match upstream {
        Application::Dialled(socket) => driver.upstreams.push(Upstream {
            id: FIRST_UPSTREAM,
            socket: Some(BufferedIo::new(socket, &account)),
            permit: None,
            is_watched: false,
        }),
        Application::Saved(saved, sockets) => driver.restore(*saved, sockets, &count_connection),
    }
    let driver = Rc::new(RefCell::new(driver));
    let io = HttpIo {
        driver: driver.clone(),
        resets_on_drop: false,
    };
    let mut task = Task {
        driver,
        dial,
        count_connection,
        call,
        timer: None,
        dials: Vec::new(),
        calls: Vec::new(),
    };

    let future = async move {
        let driver = task.driver.clone();
        // Waking up is enough, since the driver looks for a new policy whenever it runs.
        let mut changes = pin!(async { while wake_ups.changed().await.is_ok() {} }.fuse());
        let mut draining = pin!(drain.cancelled().fuse());
        let mut shed = pin!(account.enforce());
        poll_fn(|cx| {
            let _ = changes.as_mut().poll(cx);
            task.poll(draining.as_mut().poll(cx).is_ready(), cx);
            let mut driver = driver.borrow_mut();
            if let Poll::Ready(shed) = shed.as_mut().poll(cx) {
                driver.fail(shed.into());
            }
            let error = match &mut driver.outcome {
                None => return Poll::Pending,
                Some(Err(error)) => error.take(),
                Some(Ok(())) => driver.manager.shared.outputs.error.take(),
            };
            Poll::Ready(error.map_or(Ok(()), |error| Err(*error)))
        })
        .await
    };
    (io, future)
}

/// What the connection's task waits for.
struct Task {
    driver: Rc<RefCell<Driver>>,
    dial: Dial,
    count_connection: CountConnection,
    call: MakeCall,
    timer: Option<Pin<Box<Sleep>>>,
    dials: Vec<(UpstreamId, LocalBoxFuture<'static, io::Result<TcpStream>>)>,
    calls: Vec<(RequestId, LocalBoxFuture<'static, Answer>)>,
}

impl Task {
    fn poll(&mut self, starts_draining: bool, cx: &mut task::Context<'_>) {
        // A dial or a call may go through a tunnel, so the driver is not borrowed while they run.
        self.start_calls();
        let refused = self.start_dials();
        let (dialled, answers) = (
            take_ready(&mut self.dials, cx),
            take_ready(&mut self.calls, cx),
        );
        let is_due = (self
            .timer
            .take_if(|timer| timer.as_mut().poll(cx).is_ready()))
        .is_some();

        let mut driver = self.driver.borrow_mut();
        driver.task.waker.clone_from(cx.waker());
        driver.run(|driver, now| {
            driver.manager.start_turn(now)?;
            for (id, socket) in dialled.into_iter().chain(refused) {
                on_dialled(driver, id, socket, now)?;
            }
            for (id, answer) in answers {
                driver
                    .manager
                    .handle_event(Event::Answered(id, answer), now)?;
            }
            if starts_draining {
                driver.manager.handle_event(Event::Drain, now)?;
            }
            match is_due {
                true => driver.handle_timeout(now),
                false => Ok(()),
            }
        });
        driver.read_for_absent_client(cx);
        driver.wake_reader();
        driver.task.charged_units = driver.task.units;

        // The timer is only ever moved earlier: waking early is cheaper than moving it each time.
        let armed =
            |timer: &Option<Pin<Box<Sleep>>>| timer.as_ref().map(|it| it.deadline().into_std());
        if let Some(deadline) = driver.deadline()
            && armed(&self.timer).is_none_or(|armed| deadline < armed)
        {
            let timer = self.timer.insert(Box::pin(sleep_until(deadline.into())));
            if timer.as_mut().poll(cx).is_ready() {
                cx.waker().wake_by_ref();
            }
        }
        driver.task.timer = armed(&self.timer);
    }

    fn start_calls(&mut self) {
        let calls = std::mem::take(&mut self.driver.borrow_mut().manager.shared.effects.calls);
        for (id, call) in calls {
            self.calls.retain(|(waiting, _)| *waiting != id);
            self.calls.extend(call.map(|call| (id, (self.call)(call))));
        }
    }

    /// Dials the upstreams that the machine has added. Returns those that a limit forbids.
    fn start_dials(&mut self) -> Vec<(UpstreamId, io::Result<TcpStream>)> {
        let driver = &mut *self.driver.borrow_mut();
        let (outputs, mut refused) = (&driver.manager.shared.outputs, Vec::new());
        self.dials
            .retain(|(id, _)| outputs.get(Side::Upstream(*id)).is_some());
        for &(id, _) in outputs
            .upstreams
            .iter()
            .filter(|_| driver.outcome.is_none())
        {
            if driver.upstreams.iter().any(|upstream| upstream.id == id) {
                continue;
            }
            // One upstream was counted together with the client.
            let needs_permit = driver.upstreams.iter().any(|it| it.permit.is_none());
            let permit = match needs_permit.then(&self.count_connection).transpose() {
                Ok(permit) => {
                    self.dials.push((id, (self.dial)()));
                    permit
                }
                Err(error) => {
                    refused.push((id, Err(error)));
                    None
                }
            };
            driver.upstreams.push(Upstream {
                id,
                socket: None,
                permit,
                is_watched: false,
            });
        }
        refused
    }
}

fn on_dialled(
    driver: &mut Driver,
    id: UpstreamId,
    socket: io::Result<TcpStream>,
    now: Now,
) -> Result<(), Error> {
    match socket {
        Ok(socket) => {
            let socket = BufferedIo::new(socket, &driver.charge.account);
            if let Some(upstream) = driver.upstreams.iter_mut().find(|it| it.id == id) {
                upstream.socket = Some(socket);
            }
            Ok(())
        }
        Err(error) => {
            driver.manager.shared.outputs.reset_upstream(id);
            driver
                .manager
                .handle_event(Event::ConnectFailed(id, error), now)
        }
    }
}

/// Polls every future, and takes out those that are done.
fn take_ready<K: Copy, T>(
    futures: &mut Vec<(K, LocalBoxFuture<'static, T>)>,
    cx: &mut task::Context<'_>,
) -> Vec<(K, T)> {
    let mut ready = Vec::new();
    futures.retain_mut(|(key, future)| match future.as_mut().poll(cx) {
        Poll::Ready(output) => {
            ready.push((*key, output));
            false
        }
        Poll::Pending => true,
    });
    ready
}
