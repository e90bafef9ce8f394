//! What a waypoint cannot do shows in an Event, the log and a metric.

use super::{API, Fixture, Served};
use crate::harness::eventually;

impl Fixture {
    /// Creates `foo/extra`, and waits until it has been reported with these words.
    fn expect_report(&self, kind: &str, spec: &str, words: &str) {
        let metadata = "{namespace: foo, name: extra}";
        (self.kube).apply(&format!(
            "{{apiVersion: x/v1, kind: {kind}, metadata: {metadata}, spec: {spec}}}"
        ));
        let event = eventually("an Event", || {
            let mut events = self.kube.requests("events").into_iter();
            events.find(|it| it.body["involvedObject"]["kind"] == kind)
        });
        assert_eq!(event.path, "/api/v1/namespaces/foo/events");
        assert!(
            event.body["message"].as_str().unwrap().contains(words),
            "{event:?}"
        );
        self.waypoint
            .wait_for_log(&[&format!("{kind} foo/extra"), words]);
        self.wait_for_metric(
            "culvert_unsupported_resources",
            &[&format!("kind=\"{kind}\"")],
            1.0,
        );
    }
}

#[test]
fn what_bears_on_security_fails_closed_and_the_rest_is_served() {
    let fixture = Fixture::new();
    let served = Served::by(&fixture.httpbin, 200);
    fixture.expect_report("VirtualService", "{hosts: [api]}", "served without it");
    assert_eq!(fixture.call().get("/").status(), 200);

    let plugin = format!("{{targetRefs: [{API}]}}");
    fixture.expect_report("WasmPlugin", &plugin, "refuses every caller");
    assert_eq!((fixture.call().get("/").status(), served.count()), (403, 1));
    fixture.wait_for_metric("culvert_failed_closed_workloads", &[], 1.0);
    fixture.kube.apply(&format!(
        "{{apiVersion: x/v1, kind: WasmPlugin, spec: {plugin},
           metadata: {{namespace: foo, name: extra, annotations: {{culvert/safe-to-skip: 'true'}}}}}}"
    ));
    fixture.becomes(&fixture.web, "/", 200);

    let tls = "{host: api, trafficPolicy: {tls: {mode: SIMPLE}}}";
    fixture.expect_report("DestinationRule", tls, "503");
    assert_eq!((fixture.call().get("/").status(), served.count()), (503, 2));

    let filter = format!("{{parentRefs: [{API}], rules: [filters: [type: ExtensionRef]]}}");
    fixture.expect_report("HTTPRoute", &filter, "500");
    assert_eq!(fixture.call().get("/").status(), 500);
}
