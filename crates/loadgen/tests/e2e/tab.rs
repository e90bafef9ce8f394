//! A tab of headless Chromium, driven over the DevTools protocol.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::eventually;

pub(crate) struct Tab {
    browser: Child,
    answers: BufReader<ChildStdout>,
    session: Value,
    last_id: u64,
    _profile: TempDir,
}

impl Tab {
    pub(crate) fn open(url: &str, width: u32) -> Self {
        let profile = TempDir::new().unwrap();
        // The protocol is on descriptors 3 and 4.
        let script = r#"exec chromium --headless --disable-gpu --disable-quic --no-first-run --no-proxy-server \
            --disable-sync --disable-background-networking --disable-component-update \
            --remote-debugging-pipe "$@" about:blank 3<&0 4>&1 </dev/null >/dev/null 2>&1"#;
        let mut command = Command::new("sh");
        command
            .args(["-c", script, "sh"])
            .arg(format!("--user-data-dir={}", profile.path().display()));
        command.args(
            rustix::process::geteuid()
                .is_root()
                .then_some("--no-sandbox"),
        );
        let mut browser = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut tab = Self {
            answers: BufReader::new(browser.stdout.take().unwrap()),
            browser,
            session: Value::Null,
            last_id: 0,
            _profile: profile,
        };
        let target = tab.send("Target.createTarget", json!({"url": "about:blank"}));
        let attach = json!({"targetId": target["targetId"], "flatten": true});
        tab.session = tab.send("Target.attachToTarget", attach)["sessionId"].take();
        let window =
            json!({"width": width, "height": 1200, "deviceScaleFactor": 1, "mobile": false});
        tab.send("Emulation.setDeviceMetricsOverride", window);
        tab.send("Page.navigate", json!({"url": url}));
        tab
    }

    /// The command's result, which is null if a page was being left just then.
    pub(crate) fn send(&mut self, method: &str, params: Value) -> Value {
        self.last_id += 1;
        let mut command = json!({"id": self.last_id, "method": method, "params": params});
        if !self.session.is_null() {
            command["sessionId"] = self.session.clone();
        }
        write!(self.browser.stdin.as_mut().unwrap(), "{command}\0").unwrap();
        loop {
            let mut bytes = Vec::new();
            self.answers.read_until(0, &mut bytes).unwrap();
            assert_eq!(bytes.pop(), Some(0), "chromium has ended");
            let mut answer: Value = serde_json::from_slice(&bytes).unwrap();
            if answer["id"] == self.last_id {
                return answer["result"].take();
            }
        }
    }

    /// Waits until a page has loaded on which `script` is true. In it, `$` selects an element and
    /// `text` is all that the page shows.
    #[track_caller]
    pub(crate) fn until(&mut self, script: &str) {
        let expression = format!(
            "{{ const $ = it => document.querySelector(it), text = document.body.innerText;
                document.readyState == 'complete' && !!({script}) }}"
        );
        eventually(|| {
            self.send("Runtime.evaluate", json!({"expression": expression}))["result"]["value"]
                == true
        });
    }

    #[track_caller]
    pub(crate) fn fill(&mut self, name: &str, value: &str) {
        self.until(&format!(
            "($('[name={name}]').value = {}, true)",
            json!(value)
        ));
    }

    #[track_caller]
    pub(crate) fn click(&mut self, selector: &str) {
        self.until(&format!("($({}).click(), true)", json!(selector)));
    }
}

impl Drop for Tab {
    fn drop(&mut self) {
        // The browser ends with its pipe.
        self.browser.stdin = None;
        let _ = self.browser.wait();
    }
}
