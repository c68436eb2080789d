//! Fuzzes text comparison. The input is two versions of a system prompt, separated by `|`. `compare` must
//! report a difference whenever they differ, and applying the patches to the old version must give the new one.
#![no_main]

use std::sync::LazyLock;

use refrain::text::{VolatilePatterns, compare_texts, compute_patches, find_tagged_blocks, format_prompt_update};

static VOLATILE: LazyLock<VolatilePatterns> =
    LazyLock::new(|| VolatilePatterns::new(&[r"req-\w+".into()], &["git".into()]).unwrap());

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let text = String::from_utf8_lossy(data);
    let Some((old, new)) = text.split_once('|') else { return };
    let differences = compare_texts(old, new, &VOLATILE);
    assert_eq!(differences.is_empty(), old == new);
    format_prompt_update(&differences);
    drop(find_tagged_blocks(new));

    let Some(patches) = compute_patches(old.as_bytes(), new.as_bytes()) else { return };
    let mut patched = old.as_bytes().to_vec();
    for patch in patches.into_iter().rev() {
        patched.splice(patch.range, patch.replacement);
    }
    assert_eq!(patched, new.as_bytes());
});
