//! Tests of the `prompt_cache_key` that refrain adds.

use std::collections::HashSet;

use super::*;

const MODEL: &str = "gpt-5-mini";

fn create_chat_client(system: &str) -> Agent {
    Agent { fields: json!({"model": MODEL}), ..create_client(Dialect::Chat, MODEL, system) }
}

fn count_keys(records: &[RequestRecord]) -> usize {
    let get_key = |record: &RequestRecord| record.json()["prompt_cache_key"].as_str().unwrap().to_owned();
    records.iter().map(get_key).collect::<HashSet<_>>().len()
}

#[test]
fn short_conversations_share_the_key_of_their_prefix() {
    let (mock, proxy) = start_provider("openai");
    for topic in ["billing", "shipping"] {
        for index in 0..5 {
            let mut client = create_chat_client(&generate_text(topic, 100));
            send_message(&proxy, &mut client, &format!("Is order {index} complete?"));
            send_message(&proxy, &mut client, "Since when?");
        }
    }
    let log = mock.log();
    assert_eq!([&log[..10], &log[10..], &log].map(count_keys), [1, 1, 2]);
}

#[test]
fn conversations_that_outgrow_their_prefix_get_a_key_each() {
    let (mock, proxy) = start_provider("openai");
    for index in 0..3 {
        let mut client = create_chat_client(&generate_text("rules", 100));
        for step in 0..4 {
            send_message(&proxy, &mut client, &generate_text(format!("{index}-{step}"), 60));
        }
    }
    let log = mock.log();
    assert!(log.chunks(4).all(|conversation| count_keys(conversation) == 1));
    assert_eq!(count_keys(&log), 3);
}

#[test]
fn key_survives_a_change_of_token() {
    for system in ["Be brief.".to_owned(), generate_text("rules", 100)] {
        let (mock, proxy) = start_provider("openai");
        let mut client = create_chat_client(&system);
        for step in 0..6 {
            client.key = format!("sk-rotated-token-{}", step / 3);
            send_message(&proxy, &mut client, &generate_text(step, 30));
        }
        assert_eq!(count_keys(&mock.log()), 1);
    }
}
