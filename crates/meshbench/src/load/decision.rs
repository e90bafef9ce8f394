//! One policy decision, timed in this process with no network.

use std::hint::black_box;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, bail, ensure};
use culvert_policy::{Connection, Decision, Engine, Head, Options, Resources, Scratch, Workload};
use culvert_results::RunResult;
use culvert_yaml::File;

use super::{APPLICATION_PORT, Metric, Sample};
use crate::place::{Side, Testbed};
use crate::plane::{PATH, Plane, Variant, istio};
use crate::process::interrupt;

/// Decisions between two readings of the clock.
const BATCH: usize = 256;

pub(super) fn run(testbed: &Testbed, variant: &Variant, length: Duration) -> Result<Sample> {
    let Plane::Proxies(pair) = variant.plane else {
        bail!("only a proxy has a policy");
    };
    let files = [File::new(
        "policies.yaml",
        istio::resources(testbed.policy_context(), pair)?,
    )];
    let workload = Workload {
        namespace: "default".into(),
        ..Workload::default()
    };
    let resources = Resources::parse(&files, &Options::default())?;
    let engine = Engine::compile(&resources, &[], &workload);
    let server = (testbed.ip(Side::Server), APPLICATION_PORT);
    let connection = Connection::new(testbed.ip(Side::Client).into(), server.into())
        .with_principal("cluster.local/ns/default/sa/client");
    let request = ::http::Request::get(PATH).header("host", "server:8080");
    let request = Head::from(request.body(())?);
    let mut batch = vec![request.clone(); BATCH];

    let (mut scratch, now) = (Scratch::default(), SystemTime::now());
    let (started, mut timed, mut decisions) = (Instant::now(), Duration::ZERO, 0);
    while started.elapsed() < length {
        interrupt::check()?;
        // A decision edits its request, so each gets a copy. As in the proxy, its memory is reused.
        batch.fill(request.clone());
        let clock = Instant::now();
        for request in &mut batch {
            let verdict = engine.check_http(black_box(&connection), request, now, &mut scratch);
            ensure!(verdict.decision() == Decision::Allow, "{verdict}");
        }
        timed += clock.elapsed();
        decisions += BATCH;
    }
    let each = timed.as_secs_f64() / decisions as f64;
    Ok(Sample {
        values: [(Metric::DecisionTime, each)].into(),
        flag: None,
        result: RunResult {
            run_type: "decision".to_owned(),
            actual_qps: each.recip(),
            actual_duration: timed.as_nanos().try_into()?,
            num_threads: 1,
            ..RunResult::default()
        },
    })
}
