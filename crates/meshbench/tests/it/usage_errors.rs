//! Mistakes on the command line stop the study before it touches anything.

use crate::support::Meshbench;

#[test]
fn a_mistake_is_named_and_nothing_is_written() {
    for (arguments, status, message) in [
        ("quik", 2, "possible values: quick, efficiency"),
        ("quick --rounds 0", 2, "0 is not in 1..=1000"),
        ("quick --duration 5", 2, "invalid value '5' for '--duration"),
        ("quick --link-rate 10", 2, "such as 10Mbit"),
        ("quick --link-delay 5ms", 1, "cannot be made on loopback"),
        (
            "throughput --link-loss 1% --dry-run",
            1,
            "cannot be made in Kubernetes",
        ),
        ("network --link-loss 1%", 1, "sets its own links"),
        ("quick --duration 1ms", 2, "give 100ms to 1h"),
        (
            "quick --measures bulk",
            1,
            "no measure \"bulk\"; choose from latency, requests",
        ),
        (
            "quick --culvert absent",
            1,
            "--culvert absent: not an executable file",
        ),
    ] {
        let mut meshbench = Meshbench::start(arguments);
        meshbench.expect_exit(Some(status));
        assert!(
            meshbench.printed().contains(message),
            "{}",
            meshbench.printed()
        );
        assert!(!meshbench.out("").exists());
    }
}
