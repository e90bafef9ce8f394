//! One load from several pods: each takes a share, all start together, and their results are merged.

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use culvert_results::format::Unit;
use culvert_results::{Limit, Pods, RunResult, Verdict, merge};

use super::bundle::Bundle;
use super::kubectl::{Call, Kubectl};
use super::pods::Pod;
use crate::process::{TIMEOUT, interrupt};

/// The time from announcing the start to the start itself, besides any warm-up. It lets the message
/// arrive, and loadgen start.
const NOTICE: Duration = Duration::from_secs(1);
/// A pod that starts further from the common time is flagged.
const LATE: Duration = Duration::from_millis(100);

/// One pod's connections and rate, of the whole load's.
pub(super) fn share(
    index: u32,
    pods: u32,
    connections: u32,
    rate: Option<u32>,
) -> (u32, Option<f64>) {
    let own = connections / pods + u32::from(index < connections % pods);
    (
        own,
        rate.map(|rate| f64::from(rate) * f64::from(own) / f64::from(connections)),
    )
}

pub(super) struct DistributedLoad {
    calls: Vec<Result<Call>>,
    /// How many lines an agent prints before its clock and the result.
    greetings: usize,
    /// Since 1970, by the pods' clocks.
    start: Duration,
    /// By index, the least by which each pod's clock is ahead of the first's, in seconds.
    ahead: Vec<f64>,
    /// The same moment by this machine's clock.
    pub(super) starts_here: Instant,
}

impl DistributedLoad {
    /// `arguments` gives loadgen's for a pod's index, and `warm_up` is how long they have it warm up.
    /// The time is set only once every pod listens.
    pub(super) fn start(
        kubectl: &Kubectl,
        pods: &[Pod],
        warm_up: Duration,
        bundle: &Bundle,
        arguments: impl Fn(u32) -> Vec<String>,
    ) -> Result<Self> {
        let mut calls = Vec::from_iter(pods.iter().map(|pod| pod.agent(kubectl, &["load"])));
        let bundle = (!bundle.is_empty())
            .then(|| serde_json::to_string(bundle))
            .transpose()?;
        let greetings = 1 + usize::from(bundle.is_some());
        for (bundle, call) in bundle.iter().cycle().zip(&mut calls) {
            step(call, |call| {
                call.line(0).and_then(|_| call.send_line(bundle))
            });
        }
        let (mut first, mut ahead) = (None, vec![0.0; pods.len()]);
        for (index, call) in calls.iter_mut().enumerate() {
            step(call, |call| {
                call.line(greetings - 1)?;
                let asked = Instant::now();
                // They may hold a credential, and the API server logs a command's own arguments.
                call.send_line(&serde_json::to_string(&arguments(index as u32))?)?;
                let clock = Reading {
                    time: Duration::from_nanos(call.line(greetings)?.parse()?),
                    between: [asked, Instant::now()],
                };
                ahead[index] = clock.ahead_of(*first.get_or_insert(clock));
                Ok(())
            });
        }
        interrupt::check()?;
        let now = first.map_or(SystemTime::UNIX_EPOCH.elapsed()?, |first| {
            first.time + first.between[1].elapsed()
        });
        let (start, starts_here) = (now + NOTICE + warm_up, Instant::now() + NOTICE + warm_up);
        for call in &mut calls {
            step(call, |call| call.send_line(&start.as_nanos().to_string()));
        }
        Ok(Self {
            calls,
            greetings,
            start,
            ahead,
            starts_here,
        })
    }

    pub(super) fn is_whole(&mut self) -> bool {
        self.calls
            .iter_mut()
            .all(|call| call.as_mut().is_ok_and(|call| !call.has_ended()))
    }

    /// Ends the load before its time, with a full result.
    pub(super) fn stop(&mut self) {
        self.calls.iter_mut().flatten().for_each(Call::close_input);
    }

    /// Waits for a load that ends within `length` of the start, and returns each pod's result.
    pub(super) fn finish(self, length: Duration) -> Result<Parts> {
        let deadline = (self.starts_here + length).max(Instant::now()) + TIMEOUT;
        let result = |call: Result<Call>| {
            let printed = call?.finish(deadline.saturating_duration_since(Instant::now()))?;
            let json = printed
                .splitn(self.greetings + 2, '\n')
                .nth(self.greetings + 1)
                .unwrap_or_default();
            Ok(RunResult::from_json(json.as_bytes())?)
        };
        let each = self.calls.into_iter().map(result).collect();
        interrupt::check()?;
        Ok(Parts {
            each,
            start: self.start,
            ahead: self.ahead,
        })
    }
}

/// What a pod's clock said, at some moment between two of ours.
#[derive(Clone, Copy)]
struct Reading {
    time: Duration,
    between: [Instant; 2],
}

impl Reading {
    /// The difference nearest to zero that fits both readings. `earlier` was taken first.
    fn ahead_of(self, earlier: Self) -> f64 {
        let said = self.time.as_secs_f64() - earlier.time.as_secs_f64();
        let least = self.between[0].saturating_duration_since(earlier.between[1]);
        let most = self.between[1].saturating_duration_since(earlier.between[0]);
        said - said.clamp(least.as_secs_f64(), most.as_secs_f64())
    }
}

/// A pod that fails a step is lost, and the others go on.
fn step(call: &mut Result<Call>, work: impl FnOnce(&mut Call) -> Result<()>) {
    if let Some(Err(error)) = call.as_mut().ok().map(work) {
        *call = Err(error);
    }
}

pub(super) struct Parts {
    /// By index.
    pub(super) each: Vec<Result<RunResult>>,
    start: Duration,
    ahead: Vec<f64>,
}

impl Parts {
    /// The result of all, which is not valid if a pod was lost or late. Fails if all were lost.
    pub(super) fn merge(self) -> Result<RunResult> {
        let mut pods = Pods {
            count: self.each.len() as u32,
            ..Pods::default()
        };
        let (mut results, mut delays, mut faults, mut errors) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for (part, index) in self.each.into_iter().zip(0..) {
            match part {
                Ok(result) => {
                    let delay = (result.start_time.timestamp.as_nanosecond()
                        - self.start.as_nanos() as i128) as f64
                        / 1e9;
                    let ahead = self.ahead[index as usize];
                    if ahead.abs() > LATE.as_secs_f64() {
                        pods.late.push(index);
                        faults.push(format!(
                            "Pod {index} missed the start: its clock is at least {} from the first pod's. Synchronise the nodes' clocks.",
                            Unit::Seconds.format(ahead.abs())
                        ));
                    } else if delay > LATE.as_secs_f64() {
                        pods.late.push(index);
                        faults.push(format!(
                            "Pod {index} started {} late.",
                            Unit::Seconds.format(delay)
                        ));
                    }
                    delays.push(delay - ahead);
                    results.push(result);
                }
                Err(error) => {
                    pods.lost.push(index);
                    faults.push(format!(
                        "Pod {index} was lost, and its calls are not counted ({error:#})."
                    ));
                    errors.push(error);
                }
            }
        }
        if results.is_empty() {
            return Err(errors.swap_remove(0)).context("no pod sent its load");
        }
        delays.sort_by(f64::total_cmp);
        pods.start_skew = delays[delays.len() - 1] - delays[0];
        let mut merged = merge::merge(&results, "", &[])?;
        merged.pods = Some(pods);
        if !faults.is_empty() {
            merged.verdict = Some(Verdict {
                valid: false,
                limit: Some(Limit::Generator),
                explanation: faults.join(" "),
                connections_needed: None,
            });
        }
        Ok(merged)
    }
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    #[test]
    fn shares_add_up_to_the_load() {
        let shares = [0, 1, 2].map(|index| share(index, 3, 8, Some(1000)));
        assert_eq!(
            shares,
            [(3, Some(375.0)), (3, Some(375.0)), (2, Some(250.0))]
        );
    }

    #[test]
    fn a_lost_or_late_pod_is_flagged() {
        let part = |millis| {
            let mut result = RunResult::default();
            result.start_time.timestamp += Duration::from_millis(millis);
            Ok(result)
        };
        let merge = |each| {
            Parts {
                each,
                start: Duration::from_secs(1),
                ahead: vec![0.0; 3],
            }
            .merge()
        };
        let merged = merge(vec![part(1002), Err(anyhow!("evicted")), part(1502)]).unwrap();
        let pods = Pods {
            count: 3,
            lost: vec![1],
            late: vec![2],
            start_skew: 0.5,
        };
        assert_eq!(merged.pods, Some(pods));
        let verdict = merged.verdict.unwrap();
        assert!(
            !verdict.valid
                && verdict
                    .explanation
                    .contains("(evicted). Pod 2 started 502 ms late")
        );
        assert!(
            merge(vec![part(1002), part(1003)])
                .unwrap()
                .verdict
                .is_none()
        );
        assert!(merge(vec![Err(anyhow!("evicted"))]).is_err());

        let skewed = Parts {
            each: vec![part(1000), part(1001)],
            start: Duration::from_secs(1),
            ahead: vec![0.0, -5.0],
        };
        let pods = skewed.merge().unwrap().pods.unwrap();
        assert_eq!((pods.late, pods.start_skew), (vec![1], 5.001));
    }

    #[test]
    fn clocks_differ_only_by_what_the_round_trips_do_not_explain() {
        let (origin, seconds) = (Instant::now(), Duration::from_secs);
        let reading = |time, from| Reading {
            time: seconds(time),
            between: [from, from + 1].map(|at| origin + seconds(at)),
        };
        let first = reading(100, 0);
        assert_eq!(first.ahead_of(first), 0.0);
        let ahead = [97, 102, 104, 109].map(|time| reading(time, 3).ahead_of(first));
        assert_eq!(ahead, [-5.0, 0.0, 0.0, 5.0]);
    }
}
