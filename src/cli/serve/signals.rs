//! The signals that `serve` handles.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Signal {
    Stop,
    Reload,
}

pub(super) use platform::SignalListener;

#[cfg(unix)]
mod platform {
    use tokio::signal::unix::{self, SignalKind, signal};

    use super::Signal;

    const SIGXFSZ: i32 = 25;

    pub struct SignalListener {
        interrupt: unix::Signal,
        terminate: unix::Signal,
        hangup: unix::Signal,
    }

    impl SignalListener {
        pub fn listen() -> std::io::Result<Self> {
            // With a handler installed, a write beyond `ulimit -f` returns an error instead of terminating the process.
            drop(signal(SignalKind::from_raw(SIGXFSZ))?);
            Ok(Self {
                interrupt: signal(SignalKind::interrupt())?,
                terminate: signal(SignalKind::terminate())?,
                hangup: signal(SignalKind::hangup())?,
            })
        }

        pub(in super::super) async fn next(&mut self) -> Signal {
            tokio::select! {
                _ = self.interrupt.recv() => Signal::Stop,
                _ = self.terminate.recv() => Signal::Stop,
                _ = self.hangup.recv() => Signal::Reload,
            }
        }
    }
}

#[cfg(windows)]
mod platform {
    use tokio::signal::windows::{CtrlC, ctrl_c};

    use super::Signal;

    pub struct SignalListener(CtrlC);

    impl SignalListener {
        pub fn listen() -> std::io::Result<Self> {
            ctrl_c().map(Self)
        }

        pub(in super::super) async fn next(&mut self) -> Signal {
            self.0.recv().await;
            Signal::Stop
        }
    }
}
