//! Pins the spellings that users, scripts, models and stored data depend on.
//!
//! A Rust name can change freely, but no line may disappear from these snapshots. After adding a name, run
//! `INSTA_UPDATE=always cargo test --test e2e public_names` and review the difference.

mod inputs;
mod outputs;
mod stored;

use std::collections::BTreeSet;

/// Asserts that `names`, sorted and one on each line, equal the snapshot `snapshot_name`.
#[track_caller]
fn assert_names(snapshot_name: &str, names: impl IntoIterator<Item = String>) {
    let sorted_names: BTreeSet<String> = names.into_iter().collect();
    assert!(!sorted_names.is_empty(), "no names were found for {snapshot_name}");
    let text = Vec::from_iter(sorted_names).join("\n");
    insta::with_settings!({ prepend_module_to_snapshot => false, omit_expression => true }, {
        insta::assert_snapshot!(snapshot_name, text);
    });
}

/// Returns `{prefix}{name}` for each name that serde's "unknown field" or "unknown variant" `message` lists as valid.
#[track_caller]
fn parse_expected_names(prefix: &str, message: &str) -> Vec<String> {
    let (_, expected) = message.split_once("expected ").unwrap_or_else(|| panic!("no names in {message:?}"));
    expected.split('`').skip(1).step_by(2).map(|name| format!("{prefix}{name}")).collect()
}
