//! Detection of external programs that may not be installed. `.ci/run` installs all of them.

use std::io::Write;

/// Returns whether `program` is on `PATH`, and calls [`skip_test`] if it is not.
#[track_caller]
pub fn is_installed(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let is_found = std::env::split_paths(&path).any(|directory| directory.join(program).is_file());
    if !is_found {
        skip_test(&format!("{program} is not installed"));
    }
    is_found
}

/// Prints the `reason` for which the caller skips its test. Panics instead if `CI=true`.
#[track_caller]
#[expect(clippy::explicit_write, reason = "the test harness captures `eprintln!` output")]
pub fn skip_test(reason: &str) {
    assert!(std::env::var("CI").as_deref() != Ok("true"), "tests must not be skipped when CI=true: {reason}");
    writeln!(std::io::stderr(), "skipped {}: {reason}", std::thread::current().name().unwrap_or("a test")).unwrap();
}
