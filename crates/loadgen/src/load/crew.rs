//! The threads of a run, as the collector commands them.

use std::io;
use std::sync::{Arc, mpsc};
use std::thread::{Builder, Scope, ScopedJoinHandle};
use std::time::Duration;

use anyhow::{Context, anyhow};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use super::ledger::{Batch, Ledger};
use super::open_loop::Share;
use super::thread::{Connections, Event, Order, Thread};
use super::{Plan, Stop};

/// How often samples are collected at least. Each time costs a wake-up.
const TICK: Duration = Duration::from_millis(200);

pub(super) struct Crew<'scope> {
    members: Vec<Member<'scope>>,
    events: mpsc::Receiver<Event>,
    stop: Stop,
    batch: Batch,
}

struct Member<'scope> {
    orders: UnboundedSender<Order>,
    ledger: Arc<Ledger>,
    handle: ScopedJoinHandle<'scope, io::Result<Connections>>,
}

impl<'scope> Crew<'scope> {
    pub(super) fn start(
        scope: &'scope Scope<'scope, '_>,
        plan: &'scope Plan,
        stop: &Stop,
    ) -> anyhow::Result<Self> {
        let (sender, events) = mpsc::channel();
        let start = |index| {
            let (orders, receiver) = unbounded_channel();
            let ledger = Arc::new(Ledger::new(sender.clone()));
            let thread = Thread {
                plan,
                stop: stop.clone(),
                share: Share {
                    index,
                    of: plan.threads,
                },
                ledger: ledger.clone(),
                orders: receiver,
                events: sender.clone(),
            };
            let builder = Builder::new().name(format!("load-{index}"));
            let handle = builder.spawn_scoped(scope, || thread.main())?;
            io::Result::Ok(Member {
                orders,
                ledger,
                handle,
            })
        };
        let members = (0..plan.threads).map(start).collect::<Result<_, _>>();
        Ok(Self {
            members: members.context("cannot start a thread; lower -gomaxprocs")?,
            events,
            stop: stop.clone(),
            batch: Batch::default(),
        })
    }

    /// Gives `order` to every thread, and returns their answers. Meanwhile their samples go to
    /// `collect`, in the order of their ends.
    pub(super) fn order(
        &mut self,
        order: Order,
        mut collect: impl FnMut(&Batch),
    ) -> anyhow::Result<Vec<Event>> {
        for member in &self.members {
            let _ = member.orders.send(order);
        }
        let mut answers = Vec::new();
        while answers.len() < self.members.len() {
            match self.events.recv_timeout(TICK) {
                Ok(Event::Samples) => {}
                Ok(answer) => answers.push(answer),
                Err(_) => self.check_members()?,
            }
            for member in &self.members {
                member.ledger.empty_into(&mut self.batch);
            }
            if self.members.len() > 1 {
                self.batch.samples.sort_by_key(|sample| sample.end);
            }
            collect(&self.batch);
            self.batch.samples.clear();
            self.batch.dropped = 0;
        }
        Ok(answers)
    }

    /// Fails if a thread has ended, which it does early only if it could not start.
    fn check_members(&mut self) -> anyhow::Result<()> {
        let Some(ended) = self
            .members
            .iter()
            .position(|member| member.handle.is_finished())
        else {
            return Ok(());
        };
        self.stop.stop();
        self.members.swap_remove(ended).join()?;
        Err(anyhow!("a thread ended before the run did"))
    }

    /// Closes all connections, and returns them in the order of their numbers.
    pub(super) fn finish(self) -> anyhow::Result<Connections> {
        let mut all = Connections::default();
        for member in self.members {
            let connections = member.join()?;
            all.usage.extend(connections.usage);
            all.times.merge(&connections.times);
        }
        all.usage.sort_by_key(|(number, _)| *number);
        Ok(all)
    }
}

impl Member<'_> {
    fn join(self) -> anyhow::Result<Connections> {
        drop(self.orders);
        let ended = self
            .handle
            .join()
            .map_err(|_| anyhow!("a thread panicked"))?;
        ended.context("cannot set up a thread; raise `ulimit -n` or lower -gomaxprocs")
    }
}
