//! Headless Chromium, driven by WebDriver.

use std::os::unix::process::CommandExt;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::{Process, client, until};

pub struct Browser {
    driver: Process,
    session: String,
    _profile: tempfile::TempDir,
}

impl Browser {
    pub async fn start() -> Self {
        let mut command = std::process::Command::new("chromedriver");
        command.arg("--port=0").process_group(0);
        let (driver, profile) = (Process::spawn(&mut command.into()), tempfile::tempdir().unwrap());
        let port = until("chromedriver", async || {
            Some(
                driver
                    .stdout()
                    .split_once("successfully on port ")?
                    .1
                    .split_once('.')?
                    .0
                    .to_owned(),
            )
        })
        .await;
        let arguments = [
            "--headless",
            "--no-sandbox",
            "--no-proxy-server",
            "--window-size=1440,1130",
            // The browser must reach nothing but the server under test.
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            &format!("--user-data-dir={}", profile.path().display()),
        ];
        let wanted = json!({"goog:chromeOptions": {"args": arguments}, "goog:loggingPrefs": {"browser": "SEVERE"}});
        let mut browser =
            Self { driver, session: format!("http://127.0.0.1:{port}/session"), _profile: profile };
        let session = browser.post("", json!({"capabilities": {"alwaysMatch": wanted}})).await;
        browser.session += &format!("/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    async fn post(&self, path: &str, body: Value) -> Value {
        let response = client()
            .build()
            .unwrap()
            .post(format!("{}{path}", self.session))
            .json(&body)
            .send()
            .await
            .unwrap();
        let (status, mut answer): (_, Value) = (response.status(), response.json().await.unwrap());
        assert!(status.is_success(), "{path}: {answer}");
        answer["value"].take()
    }

    pub async fn open(&self, url: &str) {
        self.post("/url", json!({"url": url})).await;
    }

    pub async fn eval(&self, expression: &str) -> Value {
        self.post("/execute/sync", json!({"script": format!("return {expression}"), "args": []}))
            .await
    }

    /// Waits until the page has all these texts, and returns its text.
    pub async fn shows(&self, parts: &[&str]) -> String {
        until(&format!("the page to show {parts:?}"), async || {
            let text = self.eval("document.body.textContent").await.as_str()?.to_owned();
            parts.iter().all(|part| text.contains(part)).then_some(text)
        })
        .await
    }

    /// Presses Tab until the focus is on what matches `selector`, then types. A line break is Enter.
    pub async fn type_at(&self, selector: &str, text: &str) {
        until(selector, async || {
            self.press("\u{e004}").await;
            (self.eval(&format!("document.activeElement.matches({selector:?})")).await == true)
                .then_some(())
        })
        .await;
        self.press(&text.replace('\n', "\u{e007}")).await;
    }

    async fn press(&self, keys: &str) {
        let strokes = keys
            .chars()
            .flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key})));
        let keyboard =
            json!({"type": "key", "id": "keyboard", "actions": strokes.collect::<Value>()});
        self.post("/actions", json!({"actions": [keyboard]})).await;
    }

    /// Waits for the element, and clicks it.
    pub async fn click(&self, selector: &str) {
        let script = format!(
            "(found => found && (found.click(), true))(document.querySelector({selector:?}))"
        );
        until(selector, async || (self.eval(&script).await == true).then_some(())).await;
    }

    pub async fn reload(&self) {
        self.post("/refresh", json!({})).await;
    }

    pub async fn set_width(&self, width: u32) {
        let params =
            json!({"width": width, "height": 1000, "deviceScaleFactor": 1, "mobile": false});
        self.post(
            "/goog/cdp/execute",
            json!({"cmd": "Emulation.setDeviceMetricsOverride", "params": params}),
        )
        .await;
    }

    /// Returns the errors in the browser's console since the last call.
    pub async fn errors(&self) -> Value {
        self.post("/se/log", json!({"type": "browser"})).await
    }

    /// Saves a screenshot in the folder that `SCREENSHOTS` names, if that is set.
    pub async fn screenshot(&self, name: &str) {
        if let Ok(folder) = std::env::var("SCREENSHOTS") {
            let shot = self
                .post("/goog/cdp/execute", json!({"cmd": "Page.captureScreenshot", "params": {}}))
                .await;
            std::fs::write(
                format!("{folder}/{name}.png"),
                BASE64_STANDARD.decode(shot["data"].as_str().unwrap()).unwrap(),
            )
            .unwrap();
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ =
            rustix::process::kill_process_group(self.driver.id(), rustix::process::Signal::KILL);
    }
}
