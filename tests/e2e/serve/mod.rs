//! Tests of `refrain serve` as an HTTP server, independent of the content of conversations.

mod access;
mod admin_token;
mod lifecycle;
mod limits;
mod routes;
mod transport;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use crate::support::Proxy;

/// Writes `request` to `socket` verbatim, and returns the head and body of one response.
fn send_raw_request(socket: &mut TcpStream, request: &str) -> String {
    socket.write_all(request.as_bytes()).unwrap();
    let mut reader = BufReader::new(socket);
    let head = read_head(&mut reader);
    let length =
        head.lines().find_map(|line| line.strip_prefix("content-length: ")).map_or(0, |value| value.parse().unwrap());
    let mut body = vec![0; length];
    reader.read_exact(&mut body).unwrap();
    head + &String::from_utf8(body).unwrap()
}

fn read_head(reader: &mut impl BufRead) -> String {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") && reader.read_line(&mut head).unwrap() > 0 {}
    head
}

/// Sends a request without a body. The target is sent verbatim, without a client library's normalization.
fn send_raw_target(proxy: &Proxy, method_and_target: &str) -> String {
    send_raw_request(&mut proxy.connect(), &format!("{method_and_target} HTTP/1.1\r\nhost: localhost\r\n\r\n"))
}

fn compress_gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn compress_zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}

fn build_streaming_request(question: &str) -> serde_json::Value {
    let mut request = crate::support::build_request(question);
    request["stream"] = true.into();
    request
}
