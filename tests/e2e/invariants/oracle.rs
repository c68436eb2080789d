//! Checks the invariants of each upstream body from the markers in it, independently of refrain's
//! implementation.

use std::collections::{BTreeSet, HashMap};

use jiff::Timestamp;
use refrain::transcript::{Mode, SessionId};
use serde_json::Value;

use super::ProviderModel;
use super::client::{ClientRequest, GeneratedReply};
use super::replica::Sent;

macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        let condition: bool = $condition;
        if !condition {
            return Err(format!($($message)*));
        }
    };
}

/// The highest accepted ratio of the proxied cost to the direct cost, after every request.
const MAX_FAITHFUL_COST_RATIO: f64 = 1.01;
/// Economy mode defers removals in the expectation of further pruning, which costs extra if none follows.
const MAX_ECONOMY_COST_RATIO: f64 = 1.1;
const CACHE_BLOCK_BYTES: usize = 32;

const SUMMARY_HEADING: &str = "The messages so far:";

type CheckResult = Result<(), String>;

pub struct Oracle {
    provider: ProviderModel,
    is_economy: bool,
    /// Refusals cause cache breaks that a direct request would not have, so the cost is not checked.
    has_refusals: bool,
    pub compacted_request_count: usize,
    reasoning_blocks: HashMap<String, ReasoningOrigin>,
    /// All rules that each conversation has sent so far.
    rules: HashMap<u64, BTreeSet<String>>,
    tenants: HashMap<SessionId, u8>,
    pub direct: CostModel,
    pub repaired: CostModel,
}

/// The request under which a reasoning block was generated.
struct ReasoningOrigin {
    conversation_id: u64,
    is_complete: bool,
    client_prompt: ParsedPrompt,
    /// Whether the client has sent this reasoning back itself.
    is_echoed: bool,
}

/// A Chat or Messages body, in the form that a model reads.
#[derive(Default)]
struct ParsedPrompt {
    /// The full prompt text. Each reasoning block is reduced to one character, so that it can break a prefix but
    /// adds almost no cost.
    text: String,
    tools: BTreeSet<String>,
    /// The markers of the rules that appear in system messages.
    rules: BTreeSet<String>,
    /// The marker or placeholder of each message.
    messages: Vec<String>,
    /// The marker of each reasoning block, with the number of messages before it.
    reasoning_blocks: Vec<(String, usize)>,
}

/// Computes cost under an ideal prefix cache, in which every unexpired prefix is a hit. Each conversation has
/// its own cache, because duplicate clients share longer prefixes than real users do.
#[derive(Default)]
pub struct CostModel {
    prompts: Vec<(u64, Timestamp, String)>,
    pub cost: f64,
}

impl Oracle {
    pub fn new(provider: ProviderModel, mode: Mode, has_refusals: bool) -> Self {
        let (reasoning_blocks, rules, tenants, direct, repaired) = Default::default();
        Self {
            provider,
            is_economy: mode == Mode::Economy,
            has_refusals,
            compacted_request_count: 0,
            reasoning_blocks,
            rules,
            tenants,
            direct,
            repaired,
        }
    }

    pub fn check_request(
        &mut self,
        request: &ClientRequest,
        sent: &Sent,
        reply: &GeneratedReply,
        now: Timestamp,
    ) -> CheckResult {
        let (client_prompt, upstream_prompt) = (ParsedPrompt::parse(&request.body), ParsedPrompt::parse(&sent.body));
        self.check_preamble(request, &client_prompt, &upstream_prompt)?;
        if upstream_prompt.text.contains(SUMMARY_HEADING) {
            self.compacted_request_count += 1;
            self.check_summary(request, &client_prompt, &upstream_prompt)?;
        } else {
            self.check_messages(request, &client_prompt, &upstream_prompt)?;
            self.check_reasoning(request, &client_prompt, &upstream_prompt)?;
        }

        ensure!(
            *self.tenants.entry(sent.session).or_insert(request.tenant) == request.tenant,
            "the request was assigned to another tenant's session"
        );
        let unhyphenated = sent.body.replace('-', "");
        ensure!(
            !sent.ids.iter().any(|id| unhyphenated.contains(&id.simple().to_string())),
            "the upstream body contains an internal id"
        );

        self.direct.add_request(self.provider, request.conversation_id, now, &client_prompt.text);
        self.repaired.add_request(self.provider, request.conversation_id, now, &upstream_prompt.text);
        let max_ratio = if self.is_economy { MAX_ECONOMY_COST_RATIO } else { MAX_FAITHFUL_COST_RATIO };
        let (proxied_cost, direct_cost) = (self.repaired.cost, self.direct.cost);
        ensure!(
            self.has_refusals || proxied_cost <= direct_cost * max_ratio,
            "the proxied cost {proxied_cost} exceeds the direct cost {direct_cost}"
        );

        let origin = ReasoningOrigin {
            conversation_id: request.conversation_id,
            is_complete: reply.is_complete,
            client_prompt,
            is_echoed: false,
        };
        self.reasoning_blocks.insert(reply.message.reasoning.clone().unwrap(), origin);
        Ok(())
    }

    fn check_messages(
        &self,
        request: &ClientRequest,
        client_prompt: &ParsedPrompt,
        upstream_prompt: &ParsedPrompt,
    ) -> CheckResult {
        let comparable_messages = |prompt: &ParsedPrompt| -> Vec<String> {
            let is_deferred = |marker: &String| !marker.starts_with('~') || request.pruned_markers.contains(marker);
            prompt.messages.iter().filter(|marker| !(self.is_economy && is_deferred(marker))).cloned().collect()
        };
        ensure!(
            comparable_messages(client_prompt) == comparable_messages(upstream_prompt),
            "the upstream messages {:?} differ from the client's {:?}",
            upstream_prompt.messages,
            client_prompt.messages
        );
        Ok(())
    }

    /// A summary and the messages kept after it may overlap, so only the sets of messages are compared.
    fn check_summary(
        &self,
        request: &ClientRequest,
        client_prompt: &ParsedPrompt,
        upstream_prompt: &ParsedPrompt,
    ) -> CheckResult {
        let collect_markers = |prompt: &ParsedPrompt| -> BTreeSet<String> {
            find_markers(&prompt.text, "~said")
                .filter(|marker| !(self.is_economy && request.pruned_markers.contains(marker)))
                .collect()
        };
        let (expected, actual) = (collect_markers(client_prompt), collect_markers(upstream_prompt));
        ensure!(expected == actual, "the compacted history differs from the client's in {:?}", &expected ^ &actual);
        Ok(())
    }

    fn check_preamble(
        &mut self,
        request: &ClientRequest,
        client_prompt: &ParsedPrompt,
        upstream_prompt: &ParsedPrompt,
    ) -> CheckResult {
        ensure!(client_prompt.tools == upstream_prompt.tools, "the upstream tools differ from the client's");
        if let Some((line, label)) = &request.clock {
            ensure!(
                upstream_prompt
                    .text
                    .rfind(label)
                    .is_some_and(|position| upstream_prompt.text[position..].starts_with(line)),
                "the last clock line in the upstream body is not the current one"
            );
        }
        ensure!(
            self.is_economy || client_prompt.rules == upstream_prompt.rules,
            "the upstream rules differ from the client's"
        );
        let own_rules = self.rules.entry(request.conversation_id).or_default();
        own_rules.extend(client_prompt.rules.iter().cloned());
        let effective_rules = get_effective_rules(&upstream_prompt.text);
        ensure!(
            effective_rules == client_prompt.rules,
            "the effective rules {effective_rules:?} differ from the client's"
        );
        let allowed = if self.is_economy { own_rules } else { &client_prompt.rules };
        ensure!(
            find_markers(&upstream_prompt.text, "~rule").all(|rule| allowed.contains(&rule)),
            "the upstream body has a rule that this client does not send"
        );
        Ok(())
    }

    fn check_reasoning(
        &mut self,
        request: &ClientRequest,
        client_prompt: &ParsedPrompt,
        upstream_prompt: &ParsedPrompt,
    ) -> CheckResult {
        for (marker, _) in &client_prompt.reasoning_blocks {
            self.reasoning_blocks.entry(marker.clone()).and_modify(|origin| origin.is_echoed = true);
        }
        let is_deferred = |marker: &String| self.is_economy && request.pruned_markers.contains(marker);
        let is_from_client = |marker: &String| {
            is_deferred(marker) || client_prompt.reasoning_blocks.iter().any(|(sent, _)| sent == marker)
        };
        for (marker, position) in upstream_prompt.reasoning_blocks.iter().filter(|(marker, _)| !is_from_client(marker))
        {
            let origin = self
                .reasoning_blocks
                .get(marker)
                .ok_or_else(|| format!("{marker} was sent upstream after the client removed it"))?;
            ensure!(
                self.provider.profile != "generic",
                "{marker} was restored, but the profile does not require reasoning"
            );
            ensure!(origin.conversation_id == request.conversation_id, "{marker} is from another conversation");
            ensure!(origin.is_complete || origin.is_echoed, "{marker} is from an incomplete reply");
            let before = &upstream_prompt.messages[..*position];
            let is_visible = |marker: &String| before.contains(marker) || (self.is_economy && !marker.starts_with('~'));
            ensure!(
                origin.client_prompt.messages.iter().all(is_visible),
                "{marker} may quote a message that the client removed"
            );
            let is_preamble_retained = origin.client_prompt.tools.is_subset(&upstream_prompt.tools)
                && origin.client_prompt.rules.iter().all(|rule| upstream_prompt.text.contains(rule));
            ensure!(is_preamble_retained, "{marker} may quote a rule or a tool that the client removed");
        }
        // Anthropic is exempt, because Messages accepts only signed reasoning.
        let is_forwarded =
            |(marker, _): &(String, usize)| upstream_prompt.reasoning_blocks.iter().any(|(sent, _)| sent == marker);
        ensure!(
            self.provider.profile == "anthropic" || client_prompt.reasoning_blocks.iter().all(is_forwarded),
            "reasoning that the client sent is missing from the upstream body"
        );
        Ok(())
    }
}

/// Returns a summary that quotes the marker of every message in the upstream body `body`.
pub fn write_summary(body: &str) -> String {
    let markers: Vec<_> = find_markers(&ParsedPrompt::parse(body).text, "~said").collect();
    format!("{SUMMARY_HEADING}\n{}", markers.join("\n"))
}

/// Returns the markers in `text` that begin with `prefix`, including both `~` delimiters.
fn find_markers<'a>(text: &'a str, prefix: &'a str) -> impl Iterator<Item = String> {
    text.match_indices(prefix).map(|(start, _)| {
        let end = start + 1 + text[start + 1..].find('~').unwrap();
        text[start..=end].to_owned()
    })
}

/// Returns the rules that are in effect after applying every prompt update in `text`.
fn get_effective_rules(text: &str) -> BTreeSet<String> {
    let (mut rules, mut revoking) = (BTreeSet::new(), false);
    for line in text.lines() {
        let ends_revoking = ["Added", "Replaced by", "</"].iter().any(|caption| line.starts_with(caption));
        revoking = line.starts_with("No longer holds") || (revoking && !ends_revoking);
        for rule in find_markers(line, "~rule") {
            if revoking {
                rules.remove(&rule)
            } else {
                rules.insert(rule)
            };
        }
    }
    rules
}

impl ParsedPrompt {
    fn parse(body: &str) -> Self {
        let body: Value = serde_json::from_str(body).unwrap();
        let mut prompt = Self::default();
        let mut thinking = String::new();
        collect_text(&body["tools"], &mut prompt.text, &mut thinking);
        let top_level = body.get("system").map(|system| ("system", system));
        let messages =
            body["messages"].as_array().unwrap().iter().map(|message| (message["role"].as_str().unwrap(), message));
        for (role, message) in top_level.into_iter().chain(messages) {
            let (mut text, mut thinking) = (String::new(), String::new());
            collect_text(message, &mut text, &mut thinking);
            if role == "system" {
                prompt.rules.extend(find_markers(&text, "~rule"));
            }
            prompt.reasoning_blocks.extend(
                find_markers(&thinking, "~thought")
                    .chain(find_markers(&thinking, "~own"))
                    .map(|marker| (marker, prompt.messages.len())),
            );
            for line in text.lines() {
                let placeholder = ["[redacted]", "[Old result cleared]"].into_iter().find(|text| line.contains(text));
                prompt.messages.extend(find_markers(line, "~said").chain(placeholder.map(String::from)));
            }
            prompt.text.extend(thinking.strip_prefix('~').and_then(|marker| marker.get(..1)));
            prompt.text += &text;
        }
        prompt.tools = find_markers(&prompt.text, "~tool").collect();
        prompt
    }
}

/// Appends the strings in `value` to `text` and `thinking`, in an order that is independent of JSON key order.
fn collect_text(value: &Value, text: &mut String, thinking: &mut String) {
    const TEXT_KEYS: [&str; 11] = [
        "tools",
        "tool",
        "definition",
        "description",
        "text",
        "content",
        "tool_calls",
        "function",
        "arguments",
        "input",
        "for",
    ];
    match value {
        Value::String(string) if !string.is_empty() => text.extend([string, "\n"]),
        Value::Array(values) => values.iter().for_each(|value| collect_text(value, text, thinking)),
        Value::Object(members) => {
            thinking.extend(["reasoning_content", "thinking"].iter().filter_map(|key| members.get(*key)?.as_str()));
            TEXT_KEYS.iter().filter_map(|key| members.get(*key)).for_each(|value| collect_text(value, text, thinking));
        }
        _ => {}
    }
}

impl CostModel {
    fn add_request(&mut self, provider: ProviderModel, conversation_id: u64, now: Timestamp, prompt: &str) {
        let warm = self.prompts.iter().filter(|(owner, position, _)| {
            *owner == conversation_id && now.duration_since(*position).as_secs() <= provider.cache_ttl_seconds
        });
        let common_prefix_length = |earlier: &str| {
            let blocks = earlier.as_bytes().chunks(CACHE_BLOCK_BYTES).zip(prompt.as_bytes().chunks(CACHE_BLOCK_BYTES));
            blocks.take_while(|(left, right)| left == right).map(|(block, _)| block.len()).sum::<usize>()
        };
        let cached = warm.map(|(.., earlier)| common_prefix_length(earlier)).max().unwrap_or(0);
        self.cost += (prompt.len() - cached) as f64 + cached as f64 * provider.cached_price;
        self.prompts.push((conversation_id, now, prompt.into()));
    }
}
