use std::time::{Duration, Instant};

use culvert_routes::{HostHealth, Outcome, OutlierDetection};
use serde_json::{Value, json};

struct Endpoints {
    detection: OutlierDetection,
    all: [HostHealth; 2],
    start: Instant,
}

impl Endpoints {
    fn new(settings: Value) -> Self {
        Self {
            detection: serde_json::from_value(settings).unwrap(),
            all: Default::default(),
            start: Instant::now(),
        }
    }

    fn at(&self, seconds: u64) -> Instant {
        self.start + Duration::from_secs(seconds)
    }

    /// Whether these statuses eject the endpoint. 0 is a failed connection.
    fn ejects(&self, index: usize, statuses: &[u16], seconds: u64) -> bool {
        statuses.iter().any(|&status| {
            let outcome = if status == 0 {
                Outcome::Failed
            } else {
                Outcome::Status(status)
            };
            (self.detection).record(&self.all[index], outcome, self.all.iter(), self.at(seconds))
        })
    }

    fn returns_at(&self, seconds: u64) -> bool {
        [seconds - 1, seconds].map(|it| self.all[0].is_ejected(self.at(it))) == [true, false]
    }
}

#[test]
fn only_an_unbroken_run_of_errors_ejects() {
    let endpoints = Endpoints::new(json!({"maxEjectionPercent": 100}));
    assert!(!endpoints.ejects(0, &[500, 500, 500, 500, 404, 500, 0, 503, 500], 0));
    assert!(endpoints.ejects(0, &[0], 0));

    let settings = json!({"consecutive5xxErrors": 0, "consecutiveGatewayErrors": 2, "maxEjectionPercent": 100});
    let endpoints = Endpoints::new(settings);
    assert!(!endpoints.ejects(0, &[500, 500, 500, 500, 502, 500, 504], 0));
    assert!(endpoints.ejects(0, &[0], 0));
}

#[test]
fn each_ejection_is_longer_until_the_endpoint_has_been_well_for_a_while() {
    let endpoints = Endpoints::new(json!({"consecutive5xxErrors": 1, "maxEjectionPercent": 100}));
    for (fails, returns) in [(0, 30), (30, 90), (90, 180), (500, 530)] {
        assert!(
            endpoints.ejects(0, &[500], fails) && endpoints.returns_at(returns),
            "{fails}"
        );
    }
}

#[test]
fn the_percentages_keep_endpoints_in_the_balance() {
    let settings =
        json!({"consecutive5xxErrors": 1, "maxEjectionPercent": 50, "minHealthPercent": 60});
    let endpoints = Endpoints::new(settings);
    let is_panicking = || (endpoints.detection).is_panicking(endpoints.all.iter(), endpoints.at(1));
    assert!(!is_panicking());
    assert_eq!(
        [0, 1].map(|index| endpoints.ejects(index, &[500], 0)),
        [true, false]
    );
    assert!(is_panicking());
}
