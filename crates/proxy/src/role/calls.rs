//! Makes the calls that an inbound request waits for, within its caller's limits.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use culvert_ext_authz::Check;
use culvert_http::{Answer, Call};
use culvert_net::{Limit, MemoryBudget};
use culvert_policy::ext_authz::{self, Outcome};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use tracing::warn;

use super::provider;
use crate::accounts::{Account, Resource};
use crate::workload::WorkloadState;

/// What a check holds besides the copies of its head: its future, and buffers for the reply.
const CHECK_BYTES: usize = 16 * 1024;

pub(super) fn for_caller(
    workload: Rc<WorkloadState>,
    account: Arc<Account>,
) -> Box<dyn Fn(Call) -> LocalBoxFuture<'static, Answer>> {
    Box::new(move |call| run(workload.clone(), account.clone(), call).boxed_local())
}

async fn run(workload: Rc<WorkloadState>, account: Arc<Account>, call: Call) -> Answer {
    let permit = account.acquire(Resource::WaitingRequest, 1);
    let mut check = match call {
        Call::Authorize(check) => check,
        Call::FetchKeys(source) => {
            if permit.is_ok() {
                workload.local.receivers.keys.fetched(source).await;
            }
            return Answer::KeysFetched;
        }
    };
    let started = Instant::now();
    // A caller can reach these limits at will, so they never let it past the provider.
    let outcome = match (&permit, check.obstacle(), Held::new(&account, &check)) {
        (Err(exceeded), ..) => Outcome::Unusable(exceeded.to_string()),
        (_, Some(why), _) => Outcome::Unusable(why.to_owned()),
        (.., None) => Outcome::Unusable("the proxy is short of memory".to_owned()),
        (Ok(_), None, Some(_held)) => provider::ask(&workload, &mut check).await,
    };

    let (proxy, provider) = (&workload.proxy, &check.provider);
    (proxy.check_metrics).record(provider, &outcome, started.elapsed());
    if let (Outcome::Failed(error), true) = (&outcome, provider.fail_open)
        && let Some(suppressed) = proxy.failed_open_lines.admit()
    {
        let suppressed = Some(suppressed).filter(|&count| count > 0);
        warn!(target: "access", { src.addr = %check.source, dst.addr = %check.destination, provider = provider.name, error, suppressed }, "the provider failed, and failOpen lets the request go on");
    }
    let provider = provider.name.clone();
    Answer::Authorized(Box::new(ext_authz::Answer { provider, outcome }))
}

/// The memory of a check, counted against its caller until this is dropped.
struct Held<'a>(&'a MemoryBudget, usize);

impl<'a> Held<'a> {
    fn new(account: &'a Account, check: &Check) -> Option<Self> {
        let limits = &account.settings.limits;
        if limits.memory.is_exceeded() {
            limits.hits.record(Limit::BufferedBytes);
            return None;
        }
        let bytes = CHECK_BYTES + 2 * check.head.capacity();
        limits.memory.hold(bytes);
        Some(Self(&limits.memory, bytes))
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.0.release(self.1);
    }
}
