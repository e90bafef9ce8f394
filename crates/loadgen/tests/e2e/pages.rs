//! A run from its form to its report, in headless Chromium.

use base64::Engine;
use serde_json::json;

use crate::harness::Server;
use crate::tab::Tab;

/// Saves the page in the directory that `LOADGEN_SCREENSHOTS` names, for a person to look at.
fn screenshot(tab: &mut Tab, name: &str) {
    if let Ok(directory) = std::env::var("LOADGEN_SCREENSHOTS") {
        let shot = tab.send(
            "Page.captureScreenshot",
            json!({"captureBeyondViewport": true}),
        );
        let png = base64::engine::general_purpose::STANDARD
            .decode(shot["data"].as_str().unwrap_or_default());
        std::fs::write(format!("{directory}/{name}.png"), png.unwrap()).unwrap();
    }
}

#[test]
fn a_run_is_corrected_followed_stopped_and_repeated_on_a_phone() {
    let server = Server::start(&[]);
    let mut tab = Tab::open(server.link(), 360);
    tab.fill("t", "10");
    tab.fill("qps", "-50");
    tab.fill("payload", "\n<a>\nb");
    tab.fill("labels", "負荷テスト größe");
    tab.click("[name=load]");
    tab.until(
        "$('#t-message') && document.activeElement.name == 'qps' && $('[name=qps]').value == -50",
    );
    screenshot(&mut tab, "form");

    tab.fill("t", "60s");
    tab.fill("qps", "50");
    // The first request is under way when the second is made.
    tab.until("(setTimeout(() => $('[name=load]').click(), 2), $('[name=load]').click(), true)");
    tab.until(
        r"text.includes('Running') && /Elapsed\s+[1-9]/.test(text) && /Calls\s+[1-9]/.test(text)",
    );
    screenshot(&mut tab, "running");
    tab.click("[name=stop]");
    tab.until("text.includes('Latency by percentile') && text.includes('It was ended by a stop')");
    tab.until("document.documentElement.scrollWidth == document.documentElement.clientWidth");
    tab.until(
        "[...document.querySelectorAll('.table')].every(it => it.scrollWidth == it.clientWidth)",
    );
    screenshot(&mut tab, "report");
    tab.send("Page.reload", json!({}));

    tab.click("a[href$='again=on']");
    tab.until(r"$('[name=qps]').value == 50 && $('[name=payload]').value == '\n<a>\nb'");
    assert!(
        server
            .get("/debug/metrics")
            .text()
            .contains("fortio_runs_total 1\n")
    );
    tab.fill("n", "3");
    tab.fill("labels", "second");
    tab.click("[name=load]");
    tab.until(r"$('h1').innerText == 'second' && /Calls\s+3\s/.test(text)");

    tab.click("a[href=browse]");
    tab.until("$('select').length == 2");
    tab.fill("s", "負荷テスト größe");
    tab.click("form button");
    tab.until("$('select').length == 1");
    tab.click("form:has(select) button");
    tab.until("location.search.includes('sel=') && $('[type=search]').value == '負荷テスト größe'");
}
