use fastrand::Rng;

use super::*;

/// Generates text from random slices of `corpus`, random characters and tags.
fn generate_text(rng: &mut Rng, corpus: &[char]) -> String {
    let generate_segment = |rng: &mut Rng| match rng.u8(..8) {
        0 => rng.char(..).to_string(),
        1 => rng.choice(["\n", "\r\n", "<git>", "</git>", ". ", "req-1", "\u{a0}", "\n- "]).unwrap().to_owned(),
        _ => corpus.iter().skip(rng.usize(..corpus.len())).take(rng.usize(..60)).collect(),
    };
    (0..rng.usize(..12)).map(|_| generate_segment(rng)).collect()
}

#[test]
fn the_update_contains_every_new_line_of_random_texts() {
    let tables = parse_case(concat!(include_str!("clocks.txt"), include_str!("not_clocks.txt"))).0;
    let (corpus, mut rng): (Vec<_>, _) = (tables.chars().collect(), Rng::with_seed(1));
    let volatile = build_volatile_patterns();
    for _ in 0..1000 {
        let old = generate_text(&mut rng, &corpus);
        let old = if rng.u8(..4) == 0 { old.repeat(3).replace('\n', " ") } else { old };
        let mut new = String::new();
        for character in old.chars() {
            match rng.u8(..200) {
                0 => new += &generate_text(&mut rng, &corpus),
                1 => {}
                2..20 if character.is_ascii_digit() => new.push(rng.digit(10)),
                _ => new.push(character),
            }
        }
        let differences = compare_texts(&old, &new, &volatile);
        assert_eq!(differences.is_empty(), old == new);
        let update_text = format_prompt_update(&differences).unwrap_or_default();
        for line in new.lines().map(str::trim_end).filter(|line| !layout::is_long_line(line)) {
            let is_unchanged = old.lines().any(|old_line| old_line.trim_end() == line);
            assert!(
                is_unchanged || update_text.contains(line),
                "{line:?} is not in {update_text:?}, for {old:?} and {new:?}"
            );
        }
    }
}

#[test]
fn applying_patches_reproduces_the_new_bytes() {
    let mut rng = Rng::with_seed(2);
    for _ in 0..500 {
        let old: Vec<u8> = (0..rng.usize(..6000)).map(|_| rng.u8(b'a'..b'f')).collect();
        let mut new = old.clone();
        for _ in 0..rng.usize(..4) {
            let start = rng.usize(..=new.len());
            let end = new.len().min(start + rng.usize(..30));
            new.splice(start..end, (0..rng.usize(..30)).map(|_| rng.u8(b'0'..=b'9')));
        }
        let computed_patches = compute_patches(&old, &new).unwrap();
        assert!(computed_patches.windows(2).all(|pair| pair[0].range.end < pair[1].range.start));
        let mut patched = old.clone();
        for patch in computed_patches.into_iter().rev() {
            patched.splice(patch.range, patch.replacement);
        }
        assert_eq!(patched, new);
    }
    assert_eq!(compute_patches(&[b'a'; 4000], &[b'b'; 4000]), None);
}
