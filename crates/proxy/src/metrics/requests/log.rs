//! Where one connection's requests are counted.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use culvert_http::{Names, RequestReporter};
use culvert_proto::stats::RequestStats;

use super::labels::Outcome;
use super::table::{Handle, RequestCounters};
use crate::metrics::connection_log::ConnectionLog;
use crate::metrics::series::{Counters, Labels};

/// The outcomes that a connection remembers. One more costs a look-up in the table.
const REMEMBERED: usize = 16;

pub(in crate::metrics) struct RequestLog {
    connection: Rc<ConnectionLog>,
    /// In the place of the connection's, for the requests that a waypoint sends to one destination.
    labels: Option<Box<Labels>>,
    counters: Option<(Arc<RequestCounters>, Arc<Counters>)>,
    is_logged: bool,
    /// The latest first.
    recent: RefCell<Vec<(Outcome, Handle)>>,
}

impl RequestLog {
    /// Without `counters`, its requests are not counted.
    pub(in crate::metrics) fn new(
        connection: Rc<ConnectionLog>,
        counters: Option<(Arc<RequestCounters>, Arc<Counters>)>,
        is_logged: bool,
    ) -> Self {
        Self {
            connection,
            labels: None,
            counters,
            is_logged,
            recent: RefCell::default(),
        }
    }

    pub(in crate::metrics) fn with_labels(self, labels: Labels) -> Self {
        let labels = Some(labels.into());
        Self { labels, ..self }
    }
}

impl RequestReporter for RequestLog {
    fn count(&self, stats: &RequestStats, duration: Duration) {
        let Some((requests, others)) = &self.counters else {
            return;
        };
        let (outcome, mut recent) = (Outcome::of(stats), self.recent.borrow_mut());
        match recent.iter().position(|(known, _)| *known == outcome) {
            Some(0) => {}
            Some(index) => recent[..=index].rotate_right(1),
            None => {
                let handle = requests.handle(
                    self.labels.as_deref().unwrap_or(self.connection.labels()),
                    outcome,
                );
                recent.truncate(REMEMBERED - 1);
                recent.reserve_exact(1);
                recent.insert(0, (outcome, handle));
            }
        }
        let (_, handle) = &recent[0];
        handle.counts.record(stats, duration);
        if handle.is_overflow {
            others.overflowed_requests.fetch_add(1, Relaxed);
        }
    }

    fn counts_requests(&self) -> bool {
        self.counters.is_some()
    }

    fn logs_requests(&self) -> bool {
        self.is_logged
    }

    fn names(&self) -> Names<'_> {
        let names = self.connection.names();
        self.labels.as_ref().map_or(names, |labels| Names {
            destination_workload: Some(labels.destination.fields().workload),
            destination_namespace: Some(labels.destination.fields().namespace),
            service: labels.service.as_ref().map(|it| it.hostname.as_str()),
            ..names
        })
    }
}
