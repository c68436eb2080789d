//! Runs the agent's process with this process's terminal, and forwards signals to it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::process::{Command, ExitStatus};

pub(super) use self::platform::SignalForwarder;

/// The exit codes with which a shell reports that a command could not be started.
const NOT_EXECUTABLE_CODE: u8 = 126;
const NOT_FOUND_CODE: u8 = 127;

#[derive(Clone)]
pub(super) struct CommandLine {
    pub program: OsString,
    pub arguments: Vec<OsString>,
    /// Set in addition to the inherited environment.
    pub variables: BTreeMap<String, String>,
}

#[derive(Debug, thiserror::Error)]
#[error("can't run {program:?}")]
pub(in crate::cli) struct SpawnError {
    program: OsString,
    source: io::Error,
}

impl SpawnError {
    pub(super) fn new(command_line: &CommandLine, source: io::Error) -> Self {
        Self { program: command_line.program.clone(), source }
    }

    pub fn get_exit_code(&self) -> u8 {
        if self.source.kind() == io::ErrorKind::NotFound { NOT_FOUND_CODE } else { NOT_EXECUTABLE_CODE }
    }
}

impl CommandLine {
    pub fn build_command(&self) -> Command {
        let mut command = Command::new(platform::resolve_program(&self.program));
        command.args(&self.arguments).envs(&self.variables);
        command
    }

    /// Runs the command until it exits, and returns its exit code.
    pub async fn run_to_completion(&self, signals: &mut SignalForwarder) -> anyhow::Result<i32> {
        let mut child = self.build_command().spawn().map_err(|source| SpawnError::new(self, source))?;
        let process_id = child.id();
        #[cfg(unix)]
        signals.listen_for_hangup();
        let mut exit = tokio::task::spawn_blocking(move || child.wait());
        let status: ExitStatus = loop {
            tokio::select! {
                biased;
                status = &mut exit => break status??,
                () = signals.forward_next(process_id) => {}
            }
        };
        Ok(platform::to_exit_code(status))
    }
}

#[cfg(unix)]
mod platform {
    use std::ffi::OsStr;
    use std::fs::File;
    use std::os::unix::process::ExitStatusExt;
    use std::process::ExitStatus;

    use futures_util::future::select_all;
    use rustix::process::{Pid, Signal, getpgrp, kill_process};
    use tokio::signal::unix::{self, SignalKind};

    /// The signals that a terminal sends to its whole foreground process group on a key press.
    const KEYBOARD_SIGNALS: [Signal; 2] = [Signal::INT, Signal::QUIT];
    const OTHER_SIGNALS: [Signal; 3] = [Signal::TERM, Signal::USR1, Signal::USR2];
    /// A shell adds this to the number of the signal that terminated a command.
    const SIGNAL_CODE_OFFSET: i32 = 128;

    pub struct SignalForwarder(Vec<(Signal, unix::Signal)>);

    impl SignalForwarder {
        pub fn listen() -> std::io::Result<Self> {
            KEYBOARD_SIGNALS.into_iter().chain(OTHER_SIGNALS).map(install_handler).collect::<Result<_, _>>().map(Self)
        }

        /// Call this after the child is spawned. `nohup` sets SIGHUP to be ignored, and a child inherits that only
        /// if this process has no handler for it.
        pub fn listen_for_hangup(&mut self) {
            self.0.extend(install_handler(Signal::HUP));
        }

        pub async fn receive_next(&mut self) -> Signal {
            let (_, index, _) = select_all(self.0.iter_mut().map(|(_, stream)| Box::pin(stream.recv()))).await;
            self.0[index].0
        }

        pub async fn forward_next(&mut self, process_id: u32) {
            let signal = self.receive_next().await;
            // The child has received such a signal already, and agents exit on a second one.
            let is_from_terminal = KEYBOARD_SIGNALS.contains(&signal) && is_in_foreground();
            if let Some(pid) = Pid::from_raw(process_id.cast_signed()).filter(|_| !is_from_terminal) {
                let _already_exited = kill_process(pid, signal);
            }
        }
    }

    fn install_handler(signal: Signal) -> std::io::Result<(Signal, unix::Signal)> {
        Ok((signal, unix::signal(SignalKind::from_raw(signal.as_raw()))?))
    }

    fn is_in_foreground() -> bool {
        File::open("/dev/tty").is_ok_and(|terminal| rustix::termios::tcgetpgrp(terminal) == Ok(getpgrp()))
    }

    pub fn resolve_program(program: &OsStr) -> &OsStr {
        program
    }

    pub fn to_exit_code(status: ExitStatus) -> i32 {
        status.code().unwrap_or_else(|| SIGNAL_CODE_OFFSET + status.signal().unwrap_or_default())
    }
}

#[cfg(windows)]
mod platform {
    use std::ffi::OsStr;
    use std::path::PathBuf;
    use std::process::ExitStatus;

    use tokio::signal::windows::{CtrlC, ctrl_c};

    pub struct SignalForwarder(CtrlC);

    impl SignalForwarder {
        pub fn listen() -> std::io::Result<Self> {
            ctrl_c().map(Self)
        }

        pub async fn receive_next(&mut self) {
            self.0.recv().await;
        }

        /// The console sends Ctrl-C to the child itself.
        pub async fn forward_next(&mut self, _process_id: u32) {
            self.receive_next().await;
        }
    }

    /// `Command` finds only `.exe` files on the path, and npm installs agents as `.cmd` files.
    pub fn resolve_program(program: &OsStr) -> PathBuf {
        which::which(program).unwrap_or_else(|_| program.into())
    }

    pub fn to_exit_code(status: ExitStatus) -> i32 {
        status.code().unwrap_or(1)
    }
}
