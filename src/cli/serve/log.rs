//! Sets up logging. A dedicated thread writes the log, so that no request blocks on a terminal or a full pipe.

use std::io::{self, BufWriter, Write};
use std::panic::PanicHookInfo;
use std::time::Duration;

use tracing::Level;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::{LevelFilter, Targets, filter_fn};
use tracing_subscriber::prelude::*;

use crate::config::LogFormat;

/// The capacity of the log queue. When it is full, new lines are dropped.
const MAX_BUFFERED_LINES: usize = 16_384;
const FLUSH_PAUSE: Duration = Duration::from_millis(10);

/// A writer that sleeps after each flush. The log thread flushes when its queue is empty, and the pause lets lines
/// accumulate, because waking the thread for each line would cost a request more than writing the line.
struct BatchingWriter<W>(W);

impl<W: Write> Write for BatchingWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush().inspect(|()| std::thread::sleep(FLUSH_PAUSE))
    }
}

/// Installs the global subscriber and the panic hook. Dropping the returned guard flushes the queued lines.
pub(in crate::cli) fn init_logging(
    format: LogFormat,
    quiet: bool,
    output: impl Write + Send + 'static,
    is_terminal: bool,
) -> WorkerGuard {
    let (writer, guard) = NonBlockingBuilder::default()
        .buffered_lines_limit(MAX_BUFFERED_LINES)
        .finish(BatchingWriter(BufWriter::new(output)));
    let use_color = is_terminal && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let build_layer = || {
        let layer = tracing_subscriber::fmt::layer().with_writer(writer.clone()).with_target(false);
        match format {
            LogFormat::Text => layer.with_ansi(use_color).boxed(),
            LogFormat::Json => layer.json().flatten_event(true).with_span_list(false).boxed(),
        }
    };
    // Only warnings and errors show the request's span. The line of a successful request names it already.
    let warning_layer = build_layer().with_filter(LevelFilter::WARN);
    let info_layer = build_layer().with_filter(filter_fn(|metadata| *metadata.level() == Level::INFO));
    // Only refrain's own events are logged, because a library's may quote headers.
    let targets = Targets::new().with_target(env!("CARGO_CRATE_NAME"), if quiet { Level::WARN } else { Level::INFO });
    tracing_subscriber::registry().with(warning_layer.and_then(info_layer)).with(targets).init();
    std::panic::set_hook(Box::new(log_panic));
    guard
}

/// Logs the location of a panic, and its message only if that is a literal. A formatted message can contain prompt
/// text, as that of an invalid string index does.
fn log_panic(panic: &PanicHookInfo) {
    let location = panic.location().map(tracing::field::display);
    let cause = panic.payload().downcast_ref::<&'static str>();
    tracing::error!(place = location, cause, "refrain has a bug; please report this line");
}
