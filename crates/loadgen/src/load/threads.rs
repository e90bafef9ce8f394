//! The threads of a run, as the collector drives them.

use std::io;
use std::sync::{Arc, mpsc};
use std::thread::{Builder, Scope, ScopedJoinHandle};
use std::time::Duration;

use anyhow::{Context, anyhow};
use culvert_results::SparseHistogram;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use super::messages::{Event, ThreadCommand};
use super::open_loop::Shard;
use super::recorder::{Batch, Drops, Recorder};
use super::thread::{Connections, Thread};
use super::{Plan, Stop};
use crate::client::Observation;

/// How often samples are collected at least. Each time costs a wake-up.
const TICK: Duration = Duration::from_millis(200);

pub(super) struct Threads<'scope> {
    handles: Vec<ThreadHandle<'scope>>,
    events: mpsc::Receiver<Event>,
    stop: Stop,
    batch: Batch,
    /// Those of all WebSockets so far, most of which are opened in the warm-up.
    pub(super) handshakes: SparseHistogram,
}

struct ThreadHandle<'scope> {
    commands: UnboundedSender<ThreadCommand>,
    recorder: Arc<Recorder>,
    handle: ScopedJoinHandle<'scope, io::Result<Connections>>,
}

impl<'scope> Threads<'scope> {
    pub(super) fn start(
        scope: &'scope Scope<'scope, '_>,
        plan: &'scope Plan,
        stop: &Stop,
    ) -> anyhow::Result<Self> {
        let (sender, events) = mpsc::channel();
        let start = |index| {
            let (commands, receiver) = unbounded_channel();
            let recorder = Arc::new(Recorder::new(sender.clone()));
            let thread = Thread {
                plan,
                stop: stop.clone(),
                shard: Shard {
                    index,
                    of: plan.threads,
                },
                recorder: recorder.clone(),
                commands: receiver,
                events: sender.clone(),
            };
            let builder = Builder::new().name(format!("load-{index}"));
            let handle = builder.spawn_scoped(scope, || thread.main())?;
            io::Result::Ok(ThreadHandle {
                commands,
                recorder,
                handle,
            })
        };
        let handles = (0..plan.threads).map(start).collect::<Result<_, _>>();
        Ok(Self {
            handles: handles.context("cannot start a thread; lower -gomaxprocs")?,
            events,
            stop: stop.clone(),
            batch: Batch::default(),
            handshakes: SparseHistogram::default(),
        })
    }

    /// Sends `command` to every thread, and returns their answers. Meanwhile their samples go to
    /// `collect`, in the order of their ends.
    pub(super) fn broadcast(
        &mut self,
        command: ThreadCommand,
        mut collect: impl FnMut(&Batch),
    ) -> anyhow::Result<Vec<Event>> {
        for thread in &self.handles {
            let _ = thread.commands.send(command);
        }
        let mut answers = Vec::new();
        while answers.len() < self.handles.len() {
            match self.events.recv_timeout(TICK) {
                Ok(Event::Samples) => {}
                Ok(answer) => answers.push(answer),
                Err(_) => self.check_threads()?,
            }
            for thread in &self.handles {
                thread.recorder.empty_into(&mut self.batch);
            }
            if self.handles.len() > 1 {
                self.batch.samples.sort_by_key(|sample| sample.end);
            }
            collect(&self.batch);
            self.batch.samples.clear();
            self.batch.usages.clear();
            for observation in self.batch.observations.drain(..) {
                if let Observation::Handshake(time) = observation {
                    self.handshakes.record(time);
                }
            }
            self.batch.dropped = Drops::default();
        }
        Ok(answers)
    }

    /// Fails if a thread has ended, which it does early only if it could not start.
    fn check_threads(&mut self) -> anyhow::Result<()> {
        let Some(ended) = self
            .handles
            .iter()
            .position(|thread| thread.handle.is_finished())
        else {
            return Ok(());
        };
        self.stop.stop();
        self.handles.swap_remove(ended).join()?;
        Err(anyhow!("a thread ended before the run did"))
    }

    /// Closes all connections, and returns them in the order of their numbers.
    pub(super) fn finish(self) -> anyhow::Result<Connections> {
        let mut all = Connections::default();
        for thread in self.handles {
            let connections = thread.join()?;
            all.usage.extend(connections.usage);
            all.times.merge(&connections.times);
        }
        all.usage.sort_by_key(|(number, _)| *number);
        Ok(all)
    }
}

impl ThreadHandle<'_> {
    fn join(self) -> anyhow::Result<Connections> {
        drop(self.commands);
        let ended = self
            .handle
            .join()
            .map_err(|_| anyhow!("a thread panicked"))?;
        ended.context("cannot set up a thread; raise `ulimit -n` or lower -gomaxprocs")
    }
}
