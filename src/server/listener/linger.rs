//! Closing a socket with bytes unread resets it, and a client that is still sending would see the
//! reset instead of its error response. So a closing socket is read until the client stops sending.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

/// The longest time for which a rejected client's bytes are read and discarded.
pub const LINGER_TIMEOUT: Duration = Duration::from_secs(30);

/// A client that has sent nothing for this long has finished sending.
const READ_TIMEOUT: Duration = Duration::from_secs(2);

const DISCARD_BUFFER_BYTES: usize = 16 << 10;

pub(super) struct LingeringSocket {
    /// Moves into `closing` at shutdown.
    socket: Option<TcpStream>,
    closing: Option<BoxFuture<'static, ()>>,
    /// Ends the wait, so that idle clients don't hold up the process's exit.
    stop: CancellationToken,
}

impl LingeringSocket {
    pub fn new(socket: TcpStream, stop: CancellationToken) -> Self {
        Self { socket: Some(socket), closing: None, stop }
    }

    fn get_socket(self: Pin<&mut Self>) -> io::Result<Pin<&mut TcpStream>> {
        self.get_mut().socket.as_mut().map(Pin::new).ok_or_else(|| io::ErrorKind::NotConnected.into())
    }
}

async fn close_socket(mut socket: TcpStream, stop: CancellationToken) {
    let discard = async {
        let mut buffer = vec![0; DISCARD_BUFFER_BYTES];
        socket.shutdown().await?;
        while timeout(READ_TIMEOUT, socket.read(&mut buffer)).await?? > 0 {}
        io::Result::Ok(())
    };
    let _closed_either_way = stop.run_until_cancelled(timeout(LINGER_TIMEOUT, discard)).await;
}

impl AsyncRead for LingeringSocket {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.get_socket()?.poll_read(context, buf)
    }
}

impl AsyncWrite for LingeringSocket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.get_socket()?.poll_write(context, buf)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.get_socket()?.poll_write_vectored(context, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// A TCP socket has no buffer of its own to flush.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if let Some(socket) = self.socket.take() {
            self.closing = Some(Box::pin(close_socket(socket, self.stop.clone())));
        }
        if let Some(closing) = &mut self.closing {
            ready!(closing.as_mut().poll(context));
            self.closing = None;
        }
        Poll::Ready(Ok(()))
    }
}
