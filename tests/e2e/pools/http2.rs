//! Which rejections of an HTTP/2 stream make refrain send the request again.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use crate::support::tls::Pki;
use crate::support::{Proxy, block_on, build_request};

const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const GOAWAY: u8 = 7;
const END_STREAM_AND_HEADERS: u8 = 5;
/// `:status: 200` in HPACK.
const STATUS_OK: u8 = 0x88;
const INTERNAL_ERROR: u32 = 2;
const REFUSED_STREAM: u32 = 7;

/// Builds the frame with which the server rejects a stream.
type BuildRejection = fn(u32) -> Vec<u8>;

fn build_frame(kind: u8, flags: u8, stream_id: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream_id.to_be_bytes(), payload].concat()
}

/// Rejects the first request that the server ever receives, and answers the others with an empty 200.
async fn serve_connection(
    tls: TlsAcceptor,
    socket: TcpStream,
    build_rejection: BuildRejection,
    request_count: Arc<AtomicUsize>,
) -> std::io::Result<()> {
    let mut stream = tls.accept(socket).await?;
    stream.read_exact(&mut [0; b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".len()]).await?;
    stream.write_all(&build_frame(SETTINGS, 0, 0, &[])).await?;
    loop {
        let (length_and_kind, _flags) = (stream.read_u32().await?, stream.read_u8().await?);
        let stream_id = stream.read_u32().await?;
        stream.read_exact(&mut vec![0; length_and_kind as usize >> 8]).await?;
        if length_and_kind as u8 == HEADERS {
            let frame = match request_count.fetch_add(1, SeqCst) {
                0 => build_rejection(stream_id),
                _ => build_frame(HEADERS, END_STREAM_AND_HEADERS, stream_id, &[STATUS_OK]),
            };
            stream.write_all(&frame).await?;
        }
    }
}

#[test]
fn only_an_unprocessed_stream_is_sent_again() {
    let cases: [(BuildRejection, _); 3] = [
        (|_| build_frame(GOAWAY, 0, 0, &[0; 8]), (200, 2)),
        (|id| build_frame(RST_STREAM, 0, id, &REFUSED_STREAM.to_be_bytes()), (200, 2)),
        (|id| build_frame(RST_STREAM, 0, id, &INTERNAL_ERROR.to_be_bytes()), (502, 1)),
    ];
    let pki = Pki::generate();
    for (build_rejection, expected) in cases {
        let (tls, request_count) = (TlsAcceptor::from(pki.server_config()), Arc::new(AtomicUsize::new(0)));
        let shared_count = request_count.clone();
        let address = block_on(async move {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let address = listener.local_addr().unwrap();
            tokio::spawn(async move {
                while let Ok((socket, _)) = listener.accept().await {
                    tokio::spawn(serve_connection(tls.clone(), socket, build_rejection, shared_count.clone()));
                }
            });
            address
        });
        let launch = Proxy::with_upstream(&format!("https://{address}/v1"));
        let proxy = launch.file("root.pem", &pki.authority).env("SSL_CERT_FILE", "root.pem").start();
        let status = proxy.send_chat(&build_request("Hello?")).status;
        assert_eq!((status, request_count.load(SeqCst)), expected);
    }
}
