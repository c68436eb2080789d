//! Plays many users of several prompt templates, and checks what each request's upstream body consists of.

use std::collections::BTreeSet;

use fastrand::Rng;
use jiff::{SignedDuration, Timestamp};
use refrain::store::StoreLocation;
use refrain::transcript::Mode;
use serde_json::{Value, json};

use super::ProviderModel;
use super::client::{ClientRequest, GeneratedReply, HistoryMessage, MODEL};
use super::replica::Replica;

const REQUESTS_PER_SEED: usize = 40;
const HANDBOOK_LINE_COUNT: usize = 100;
const REQUESTS_PER_RESTART: u8 = 16;

/// The text before, between and after two values of a section, and whether the section may move.
const SECTION_FORMATS: [([&str; 3], bool); 6] = [
    (["Customer: ", "\nCity: ", ""], true),
    (["## Account\n- Id: ", "\n- Plan: ", ""], true),
    (["Never do any of the following:\n- Mention ", ".\n- Sell ", "."], false),
    (["Answer from these documents:\n<documents>\nFern ", " needs shade.\n\nPalm ", " needs sun.\n</documents>"], true),
    (["Relevant memories:\n- Grows ", ".\n- Dislikes ", "."], true),
    (["Follow these steps:\n1. Greet ", ".\n2. Look up ", "."], false),
];

struct Template {
    format_index: usize,
    /// Whether the values change on every turn, and not only between users.
    varies_each_turn: bool,
    handbook: String,
    tenant: u8,
}

#[derive(Default)]
struct Conversation {
    template_index: usize,
    section: String,
    messages: Vec<Value>,
    /// Every line that the client has sent in this conversation.
    own_lines: BTreeSet<String>,
}

#[tokio::test]
async fn users_of_shared_templates_send_only_their_own_lines() {
    let mut relocated_count = 0;
    for (seed, profile) in (0..6).zip(["generic", "kimi", "anthropic"].into_iter().cycle()) {
        let mode = if seed < 3 { Mode::Faithful } else { Mode::Economy };
        relocated_count +=
            run_seed(ProviderModel { profile, cached_price: 0.1, cache_ttl_seconds: 300 }, mode, seed).await;
    }
    assert!(relocated_count >= REQUESTS_PER_SEED, "only {relocated_count} requests had a section moved");
}

/// Returns the number of requests whose section was moved.
async fn run_seed(provider: ProviderModel, mode: Mode, seed: u64) -> usize {
    let mut rng = Rng::with_seed(seed);
    let directory = tempfile::tempdir().unwrap();
    let mut warm = Replica::open(StoreLocation::Memory, provider, mode).await.with_parse_cache();
    let mut cold = Replica::open(StoreLocation::Directory(directory.path().into()), provider, mode).await;
    let templates: Vec<_> = (0..3).map(|index| generate_template(&mut rng, 3 * seed as usize + index)).collect();
    let mut conversations: Vec<Conversation> = Vec::new();
    let (mut now, mut relocated_count) = ("2027-01-04T09:00:00Z".parse::<Timestamp>().unwrap(), 0);

    for request_index in 0..REQUESTS_PER_SEED {
        now += SignedDuration::from_secs(rng.i64(1..10));
        if rng.u8(..REQUESTS_PER_RESTART) == 0 {
            cold.restart().await;
        }
        if conversations.is_empty() || rng.u8(..3) == 0 {
            conversations
                .push(Conversation { template_index: rng.usize(..templates.len()), ..Conversation::default() });
        }
        let conversation_index = rng.usize(conversations.len().saturating_sub(2)..conversations.len());
        let conversation = &mut conversations[conversation_index];
        let template = &templates[conversation.template_index];
        let ([prefix, infix, suffix], may_move) = SECTION_FORMATS[template.format_index];
        if conversation.messages.is_empty() || template.varies_each_turn {
            conversation.section = format!("{prefix}{}{infix}{}{suffix}", rng.u64(..), rng.u64(..));
        }
        let system = format!("You help in a garden shop.\n\n{}\n\n{}", conversation.section, template.handbook);
        conversation.messages.push(json!({"role": "user", "content": format!("Is tray {} ready?", rng.u64(..))}));
        let messages = [&[json!({"role": "system", "content": system})], &conversation.messages[..]].concat();
        let client_body = json!({"model": MODEL, "max_tokens": 100, "messages": messages});
        let answer = format!("The seedlings in that tray are ready, and its number is {}.", rng.u64(..));
        conversation.messages.push(json!({"role": "assistant", "content": answer}));

        let request = ClientRequest {
            body: client_body.to_string(),
            tenant: template.tenant,
            conversation_id: conversation_index as u64,
            clock: None,
            pruned_markers: Vec::new(),
        };
        let message = HistoryMessage { role: "assistant", text: answer, call_id: None, reasoning: None };
        let reply = GeneratedReply { message, is_complete: true };
        let sent = warm.send_request(&request, &reply, now, None).await.body;
        let case = format!("seed {seed}, request {request_index}\nclient body: {client_body}\nupstream body: {sent}");
        assert!(cold.send_request(&request, &reply, now, None).await.body == sent, "the replicas differ: {case}");

        let (client_lines, sent_lines) = (list_lines(&client_body), list_lines(&serde_json::from_str(&sent).unwrap()));
        conversation.own_lines.extend(client_lines.iter().map(|(_, line)| line.clone()));
        if sent.contains("<system-update>") {
            // An update keeps this conversation's earlier values. Every generated value is a number.
            assert_eq!(mode, Mode::Economy, "{case}");
            let mut value_lines = sent_lines.iter().filter(|(_, line)| line.contains(char::is_numeric));
            assert!(value_lines.all(|(_, line)| conversation.own_lines.contains(line)), "foreign line: {case}");
            continue;
        }
        let is_in_section = |line: &&(String, String)| conversation.section.lines().any(|own| own == line.1);
        let [client_parts, sent_parts] =
            [&client_lines, &sent_lines].map(|lines| lines.iter().partition::<Vec<_>, _>(is_in_section));
        assert!(client_parts == sent_parts, "a line was lost, added, reordered or given another role: {case}");
        let section_run = sent_lines.iter().skip_while(|line| !is_in_section(line)).take_while(is_in_section);
        assert_eq!(section_run.count(), sent_parts.0.len(), "the section was split: {case}");
        assert!(may_move || client_lines == sent_lines, "instructions were moved: {case}");
        relocated_count += usize::from(client_lines != sent_lines);
    }
    cold.restart().await;
    relocated_count
}

fn generate_template(rng: &mut Rng, index: usize) -> Template {
    let lines =
        (0..HANDBOOK_LINE_COUNT).map(|bed| format!("In shop {index}, bed {bed} gets its water before the sun is up."));
    Template {
        format_index: index % SECTION_FORMATS.len(),
        varies_each_turn: rng.bool(),
        handbook: format!("## Handbook\n{}", lines.collect::<Vec<_>>().join("\n")),
        tenant: rng.u8(..2),
    }
}

/// Returns the role and text of each non-blank line of a Chat or Messages body, in prompt order.
fn list_lines(body: &Value) -> Vec<(String, String)> {
    let messages = body["messages"]
        .as_array()
        .unwrap()
        .iter()
        .map(|message| (message["role"].as_str().unwrap(), &message["content"]));
    let mut lines = Vec::new();
    for (role, content) in [("system", &body["system"])].into_iter().chain(messages) {
        let block_texts = content.as_array().into_iter().flatten().filter_map(|block| block["text"].as_str());
        for text in block_texts.chain(content.as_str()) {
            lines.extend(text.lines().filter(|line| !line.is_empty()).map(|line| (role.to_owned(), line.to_owned())));
        }
    }
    lines
}
