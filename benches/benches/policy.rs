//! Decisions, token checks and compile time, with the linear evaluator beside the index.

use std::cell::LazyCell;
use std::time::Duration;

use criterion::{BenchmarkId, Criterion, SamplingMode, Throughput};
use culvert_benches::{KINDS, Probe, Shape, compile, issuers, time_decisions};
use culvert_policy::{Engine, Scratch};

type Evaluator = (&'static str, fn(&Engine) -> Engine);
const EVALUATORS: [Evaluator; 2] = [("indexed", Engine::clone), ("linear", Engine::linear)];

fn main() {
    // There are some five hundred measurements, so each is short. Flags can lengthen them.
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(30))
        .measurement_time(Duration::from_millis(120))
        .sample_size(10)
        .nresamples(2000)
        .configure_from_args();
    decisions(&mut criterion);
    tokens(&mut criterion);
    compile_time(&mut criterion);
    criterion.final_summary();
}

fn decisions(criterion: &mut Criterion) {
    for kind in &KINDS {
        for shape in Shape::ALL
            .into_iter()
            .filter(|shape| kind.is_headline || *shape == Shape::Rules)
        {
            let mut group =
                criterion.benchmark_group(format!("decision/{}/{}", kind.name, shape.name()));
            group.sampling_mode(SamplingMode::Flat);
            for count in [1, 10, 1000, 10_000, 100_000] {
                let engine = LazyCell::new(|| compile(&kind.policies(shape, count)));
                for (outcome, probe) in
                    [("none", kind.missing()), ("last", kind.matching(count - 1))]
                {
                    let probes = [probe];
                    for (name, evaluator) in EVALUATORS {
                        group.bench_function(
                            BenchmarkId::new(format!("{name}-{outcome}"), count),
                            |bencher| {
                                let (engine, mut scratch) = (evaluator(&engine), Scratch::new());
                                time_decisions(&engine, &probes, &mut scratch, 1);
                                bencher.iter_custom(|count| {
                                    time_decisions(&engine, &probes, &mut scratch, count)
                                });
                            },
                        );
                    }
                }
            }
        }
    }
}

fn tokens(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("jwt");
    let probes = [Probe::bearer()];
    for count in [1, 10, 100, 1000] {
        let engine = LazyCell::new(|| compile(&issuers(count)));
        for (caching, bytes) in [
            ("cached", Scratch::DEFAULT_TOKEN_CACHE_BYTES),
            ("uncached", 0),
        ] {
            for (name, evaluator) in EVALUATORS {
                group.bench_function(
                    BenchmarkId::new(format!("{name}-{caching}"), count),
                    |bencher| {
                        let (engine, mut scratch) =
                            (evaluator(&engine), Scratch::with_token_cache(bytes));
                        time_decisions(&engine, &probes, &mut scratch, 1);
                        bencher.iter_custom(|count| {
                            time_decisions(&engine, &probes, &mut scratch, count)
                        });
                    },
                );
            }
        }
    }
}

/// From YAML text to a ready engine.
fn compile_time(criterion: &mut Criterion) {
    for kind in KINDS
        .iter()
        .filter(|kind| matches!(kind.name, "principals" | "mixed"))
    {
        let mut group = criterion.benchmark_group(format!("compile/{}", kind.name));
        group.sampling_mode(SamplingMode::Flat);
        for count in [1000, 10_000, 100_000] {
            let yaml = LazyCell::new(|| kind.policies(Shape::Rules, count));
            group.throughput(Throughput::Elements(count.into()));
            group.bench_function(BenchmarkId::new("rules", count), |bencher| {
                let yaml = &*yaml;
                bencher.iter_with_large_drop(|| compile(yaml));
            });
        }
    }
}
