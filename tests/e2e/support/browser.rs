//! A real, headless Chromium, driven through chromedriver.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};

use fantoccini::{Client, ClientBuilder, Locator};
use hyper_util::client::legacy::connect::HttpConnector;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::programs::is_installed;
use super::{block_on, run_command, wait_until};

const CHROMIUM_FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
    --disable-component-update --disable-sync --disable-dev-shm-usage --no-proxy-server --window-size=1200,1000";

pub struct Browser {
    client: Client,
    _driver: Driver,
    _profile: TempDir,
}

struct Driver(Child);

impl Browser {
    /// Starts Chromium. If chromedriver is not installed, reports the test as skipped and returns `None`.
    pub fn start() -> Option<Self> {
        if !is_installed("chromedriver") {
            return None;
        }
        // With `--port=0`, chromedriver picks a free IPv6 port and fails if the same IPv4 port is in use.
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let mut driver =
            Driver(Command::new("chromedriver").arg(format!("--port={port}")).stdout(Stdio::piped()).spawn().unwrap());
        let mut lines = BufReader::new(driver.0.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
        assert!(lines.any(|line| line.contains("started successfully")), "chromedriver did not start");

        let profile = TempDir::new().unwrap();
        let mut flags: Vec<_> = CHROMIUM_FLAGS.split_whitespace().map(String::from).collect();
        flags.push(format!("--user-data-dir={}", profile.path().display()));
        // Chromium refuses to start its sandbox as root.
        if cfg!(unix) && run_command(Command::new("id").arg("-u")).assert_success().trim() == "0" {
            flags.push("--no-sandbox".into());
        }
        let client = block_on(async move {
            let mut builder = ClientBuilder::new(HttpConnector::new());
            builder.capabilities([("goog:chromeOptions".into(), json!({"args": flags}))].into_iter().collect());
            builder.connect(&format!("http://127.0.0.1:{port}")).await.unwrap()
        });
        Some(Self { client, _driver: driver, _profile: profile })
    }

    #[track_caller]
    pub fn open(&self, url: &str) {
        let (client, url) = (self.client.clone(), url.to_owned());
        block_on(async move { client.goto(&url).await }).unwrap();
    }

    #[track_caller]
    pub fn click(&self, selector: &str) {
        let (client, selector) = (self.client.clone(), selector.to_owned());
        block_on(async move { client.find(Locator::Css(&selector)).await?.click().await }).unwrap();
    }

    /// Clicks the link or button that matches `selector`, and waits for the next page to load.
    #[track_caller]
    pub fn click_and_wait(&self, selector: &str) {
        let previous_url = self.evaluate("location.href");
        self.click(selector);
        wait_until("the next page", || {
            self.evaluate("location.href") != previous_url && self.evaluate("document.readyState") == "complete"
        });
    }

    /// Sends `keys` to the focused element.
    #[track_caller]
    pub fn send_keys(&self, keys: &str) {
        let (client, keys) = (self.client.clone(), keys.to_owned());
        block_on(async move { client.active_element().await?.send_keys(&keys).await }).unwrap();
    }

    pub fn resize(&self, width: u32, height: u32) {
        let client = self.client.clone();
        block_on(async move { client.set_window_size(width, height).await }).unwrap();
    }

    /// Evaluates the JavaScript `expression` in the current page.
    #[track_caller]
    pub fn evaluate(&self, expression: &str) -> Value {
        let (client, script) = (self.client.clone(), format!("return {expression}"));
        block_on(async move { client.execute(&script, Vec::new()).await }).unwrap()
    }

    /// Returns the text of each element that matches `selector`, including collapsed elements.
    #[track_caller]
    pub fn get_texts(&self, selector: &str) -> Vec<String> {
        let script = format!("[...document.querySelectorAll({})].map(it => it.textContent.trim())", json!(selector));
        serde_json::from_value(self.evaluate(&script)).unwrap()
    }

    /// Waits until an element that matches `selector` contains the text `expected`.
    #[track_caller]
    pub fn wait_for_text(&self, selector: &str, expected: &str) {
        wait_until(&format!("{expected:?} in {selector}"), || {
            self.get_texts(selector).iter().any(|text| text.contains(expected))
        });
    }

    /// Writes the viewport to `name.png` in the directory `REFRAIN_TEST_SCREENSHOTS`, if that variable is set.
    pub fn save_screenshot(&self, name: &str) {
        let Some(directory) = std::env::var_os("REFRAIN_TEST_SCREENSHOTS") else { return };
        let client = self.client.clone();
        let png = block_on(async move { client.screenshot().await }).unwrap();
        std::fs::write(std::path::Path::new(&directory).join(format!("{name}.png")), png).unwrap();
    }

    /// Asserts that an element that matches `selector` contains the text `expected`.
    #[track_caller]
    pub fn assert_contains(&self, selector: &str, expected: &str) {
        let texts = self.get_texts(selector);
        assert!(texts.iter().any(|text| text.contains(expected)), "expected {expected:?} in {selector}: {texts:?}");
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let client = self.client.clone();
        drop(block_on(client.close()));
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        drop(self.0.kill().and_then(|()| self.0.wait()));
    }
}
