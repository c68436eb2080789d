//! A blocking HTTP client that opens a new connection for each request.

use std::fmt;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Version};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_rustls::HttpsConnectorBuilder;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use serde_json::Value;

use super::block_on;
use super::tls::{self, Pki};

/// A builder for one HTTP request.
#[derive(Clone)]
#[must_use]
pub struct RequestBuilder {
    request: Request<Full<Bytes>>,
    http2: bool,
    pki: Option<Pki>,
}

impl RequestBuilder {
    pub fn new(method: Method, url: &str) -> Self {
        Self {
            request: Request::builder().method(method).uri(url).body(Full::default()).unwrap(),
            http2: false,
            pki: None,
        }
    }

    /// Sets the header `name`, replacing any previous value.
    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.request.headers_mut().insert(name.parse::<HeaderName>().unwrap(), HeaderValue::from_str(value).unwrap());
        self
    }

    /// Sends `key` in the `Authorization` header as a bearer token.
    pub fn bearer_token(self, key: &str) -> Self {
        self.header("authorization", &format!("Bearer {key}"))
    }

    pub fn body(mut self, bytes: impl Into<Bytes>) -> Self {
        *self.request.body_mut() = Full::new(bytes.into());
        self
    }

    /// Sets the body to `json`, which is a `Value` or JSON text to send verbatim.
    pub fn json(self, json: &(impl ToString + ?Sized)) -> Self {
        self.header("content-type", "application/json").body(json.to_string())
    }

    pub fn http2(self) -> Self {
        Self { http2: true, ..self }
    }

    pub fn trust_root(self, pki: &Pki) -> Self {
        Self { pki: Some(pki.clone()), ..self }
    }

    /// Sends the request and reads the complete response.
    #[track_caller]
    pub fn send(self) -> TestResponse {
        self.try_send().expect("failed to read the complete response")
    }

    #[track_caller]
    pub fn try_send(self) -> Result<TestResponse, String> {
        self.try_open()?.read_to_end()
    }

    /// Sends the request and returns as soon as the response headers arrive.
    #[track_caller]
    pub fn open(self) -> ResponseStream {
        self.try_open().expect("failed to receive the response headers")
    }

    #[track_caller]
    pub fn try_open(self) -> Result<ResponseStream, String> {
        let response = block_on(async move {
            let builder = HttpsConnectorBuilder::new().with_tls_config(tls::client(self.pki.as_ref())).https_or_http();
            let connector = if self.http2 { builder.enable_http2().build() } else { builder.enable_http1().build() };
            Client::builder(TokioExecutor::new()).http2_only(self.http2).build(connector).request(self.request).await
        });
        let (head, body) = response.map_err(|error| format!("{error:?}"))?.into_parts();
        let reply = TestResponse {
            status: head.status.as_u16(),
            version: head.version,
            headers: head.headers,
            body: Vec::new(),
        };
        Ok(ResponseStream { response: reply, unread_body: Some(body) })
    }
}

#[derive(Clone)]
pub struct TestResponse {
    pub status: u16,
    pub version: Version,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl TestResponse {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|error| panic!("{error} in {self:?}"))
    }

    /// Returns the JSON data of each server-sent event, except `[DONE]`.
    pub fn events(&self) -> Vec<Value> {
        self.text().lines().filter_map(|line| serde_json::from_str(line.strip_prefix("data:")?).ok()).collect()
    }

    /// Asserts that the status is 200.
    #[track_caller]
    pub fn assert_ok(self) -> Self {
        assert_eq!(self.status, 200, "{self:?}");
        self
    }

    /// Asserts that the response has this `status` and an error message that contains `expected`.
    #[track_caller]
    pub fn assert_error(self, status: u16, expected: &str) -> Self {
        assert_eq!(self.status, status, "{self:?}");
        assert!(self.json()["error"]["message"].as_str().is_some_and(|message| message.contains(expected)), "{self:?}");
        self
    }
}

impl fmt::Debug for TestResponse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?} {:.2000}", self.status, self.headers, self.text())
    }
}

/// A response whose body is still being received. Dropping it closes the connection.
pub struct ResponseStream {
    /// The status, the headers and the part of the body that has been read.
    pub response: TestResponse,
    unread_body: Option<Incoming>,
}

impl ResponseStream {
    /// Reads until the body contains `text`.
    #[track_caller]
    pub fn read_until(&mut self, text: &str) {
        while !self.response.text().contains(text) {
            assert_eq!(self.read_frame(), Ok(true), "the body ended without {text:?}: {:?}", self.response);
        }
    }

    /// Reads the rest of the body. Returns an error if the connection fails before the body is complete.
    #[track_caller]
    pub fn read_to_end(mut self) -> Result<TestResponse, String> {
        while self.read_frame()? {}
        Ok(self.response)
    }

    /// Reads one body frame. Returns `Ok(false)` at the end of the body.
    #[track_caller]
    pub fn read_frame(&mut self) -> Result<bool, String> {
        let Some(mut body) = self.unread_body.take() else { return Ok(false) };
        let (frame, body) = block_on(async move { (body.frame().await, body) });
        let Some(frame) = frame else { return Ok(false) };
        self.response.body.extend(frame.map_err(|error| format!("{error:?}"))?.into_data().unwrap_or_default());
        self.unread_body = Some(body);
        Ok(true)
    }
}
