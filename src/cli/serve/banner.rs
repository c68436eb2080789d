//! The startup message of `serve`.

use std::io::{self, IsTerminal, Write};

use bytesize::ByteSize;

use super::RunningServer;
use crate::config::{LogFormat, SECONDS_PER_DAY};
use crate::store::{self, StoreLocation};

pub(super) fn print_banner(server: &RunningServer, out: &mut dyn Write) -> io::Result<()> {
    let settings = server.app.settings.load();
    let (url, admin_url, storage) = (server.url(), server.admin_url(), describe_storage(&settings.store));
    let base_urls = server.app.list_base_urls();

    let token_path = server.generated_token.as_ref().and_then(|token| token.path.as_ref());
    let token_path = token_path.map(|path| path.display().to_string());
    let text = match settings.log_format {
        LogFormat::Json => {
            let line = serde_json::json!({
                "message": "listening", "url": url, "base_urls": base_urls, "storage": storage, "admin_url": admin_url,
                "admin_token_file": token_path,
            });
            format!("{line}\n")
        }
        LogFormat::Text => {
            let width = base_urls.iter().map(|base_url| base_url.url.len()).max().unwrap_or(0);
            let base_urls: String = base_urls
                .iter()
                .map(|base_url| format!("  {:width$}  -> {}\n", base_url.url, base_url.destination))
                .collect();
            let token_line = token_path.map(|path| format!("The admin token is in {path}\n")).unwrap_or_default();
            let keep_warm_line = settings.keep_warm.map_or_else(String::new, |keep_warm| {
                format!("Keep-warm is on, with a budget of ${:.2} a day.\n", keep_warm.daily_budget_dollars)
            });
            // Output that is not a terminal may be a log, which must not contain the token.
            let admin_url = server.format_login_url().filter(|_| io::stdout().is_terminal()).unwrap_or(admin_url);
            format!(
                "refrain {} is listening on {}. Set your agent's base URL to:\n{base_urls}{storage}\n{keep_warm_line}{token_line}Admin: {admin_url}\n",
                env!("CARGO_PKG_VERSION"),
                server.address,
            )
        }
    };
    out.write_all(text.as_bytes())?;
    out.flush()
}

pub(in crate::cli) fn describe_storage(store: &store::StoreSettings) -> String {
    let location = match &store.location {
        StoreLocation::Memory => return "Whole conversations are stored in memory only, until refrain stops.".into(),
        StoreLocation::Directory(directory) => directory.display().to_string(),
        // The URL is not printed, because it may contain a password.
        StoreLocation::Postgres(_) => "PostgreSQL".into(),
    };
    let age = match store.max_age.map(|age| age.as_secs() / SECONDS_PER_DAY) {
        Some(1) => "for 1 day".into(),
        Some(days) => format!("for {days} days"),
        None => "with no limit on age".into(),
    };
    let size = store.max_bytes.map(|bytes| format!(", up to {}", ByteSize(bytes).display().si()).replace(".0 ", " "));
    format!("Whole conversations are stored in {location}, {age}{}.", size.unwrap_or_default())
}
