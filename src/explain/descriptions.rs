//! The descriptions of causes and repairs that users see.

use crate::transcript::{Cause, MovedSection, Repair, RepairObstacle, SectionDestination};

/// Describes the change as a clause.
pub fn describe_cause(cause: Cause) -> &'static str {
    match cause {
        Cause::ModelChanged => "the model or upstream changed",
        Cause::EndpointChanged => "the conversation moved to another endpoint",
        Cause::ToolsReordered => "tools or their keys came in another order",
        Cause::ToolAdded => "a tool was added",
        Cause::ToolWithdrawn => "a tool was withdrawn",
        Cause::ToolChanged => "a tool's definition changed",
        Cause::Clock => "a date or time moved",
        Cause::VolatileValue => "a nonce or declared value changed",
        Cause::SystemLineAdded => "a line was added to the system text",
        Cause::SystemLineWithdrawn => "a line left the system text",
        Cause::SystemRewritten => "the system text was rewritten",
        Cause::Respelled => "the same content was spelled another way",
        Cause::ReasoningDropped => "earlier reasoning was dropped",
        Cause::BlockRewritten => "a tagged block in an earlier message was rewritten",
        Cause::ReminderMoved => "a reminder left an earlier message",
        Cause::ResultPruned => "an old tool result became a placeholder",
        Cause::WindowSlid => "the oldest messages were dropped",
        Cause::MessageEdited => "an earlier message was edited",
        Cause::MessageRemoved => "an earlier message was removed or moved",
        Cause::MessageInserted => "a message was inserted into the history",
        Cause::ClientCompaction => "the client replaced history with a summary",
        Cause::Compaction => "refrain replaced history with a summary",
        Cause::Scheduled => "refrain cleared its notes and what it had held back",
        Cause::Refusal => "a refusal changed how requests are written",
        Cause::BetweenConversations => "conversations differ early in a prompt that they mostly share",
        Cause::Expired => "a cache entry expired during a pause",
        Cause::ProviderMiss => "the provider missed an unchanged prefix",
        Cause::UnreadWrite => "a cache write was not read",
    }
}

/// Tells the client's author or refrain's operator how to avoid `cause`.
pub fn get_advice(cause: Cause) -> &'static str {
    match cause {
        Cause::ModelChanged => "Each model has its own cache. Switch at the start of a task, or use a sub-agent.",
        Cause::EndpointChanged => "Its endpoint was down, overloaded or removed. Check the log and the metrics.",
        Cause::ToolsReordered => "Build the list of tools once, from an ordered collection, and send the same bytes.",
        Cause::ToolAdded => "Declare every tool in the first request, or use the provider's way to add one late.",
        Cause::ToolWithdrawn => {
            "Keep the list of tools whole, and limit it with `tool_choice` or in the newest message."
        }
        Cause::ToolChanged => {
            "Keep descriptions and schemas fixed. Put what depends on the mode in the newest message."
        }
        Cause::Clock => "Move the date and time out of the system text, into the newest message.",
        Cause::VolatileValue => "Send per-request values in a header or in the newest message.",
        Cause::SystemLineAdded => "Append new rules as a message, and leave the system text as it started.",
        Cause::SystemLineWithdrawn => "Say in a new message that the rule has ended, or try `--mode economy`.",
        Cause::SystemRewritten => "Keep the system text fixed, and put what varies in a message after it.",
        Cause::Respelled => "Send back a call's arguments as the model wrote them, without parsing and printing them.",
        Cause::ReasoningDropped => "Treat reasoning the same way in every request: always send it back, or never.",
        Cause::BlockRewritten => "Append the new state as a message and leave the old block, or try `--mode economy`.",
        Cause::ReminderMoved => "Leave a reminder where it was first sent, or try `--mode economy`.",
        Cause::ResultPruned => "Prune seldom and much at a time, or try `--mode economy`.",
        Cause::WindowSlid => "Drop history seldom and much at a time, or try `--mode economy`.",
        Cause::MessageEdited => "Leave sent messages as they are, and append the correction or the new state.",
        Cause::MessageRemoved => "Leave sent messages in place, or remove several at once.",
        Cause::MessageInserted => "Add new messages at the end only.",
        Cause::ClientCompaction => "A summary costs one miss. Keep the tools and system text the same across it.",
        Cause::Compaction => "A summary costs one miss. A higher threshold makes it rarer.",
        Cause::Scheduled => "Nothing: carrying them on would have cost more than this miss.",
        Cause::Refusal => "Name the upstream's profile with `--profile`, so that the first request is already right.",
        Cause::BetweenConversations => {
            "Start with the text that all conversations share, and put what varies after it."
        }
        Cause::Expired => "Shorten the pauses, ask for a longer cache lifetime, or try `--keep-warm`.",
        Cause::ProviderMiss => {
            "Check that requests reach the same server, and check the profile with `refrain profiles probe`."
        }
        Cause::UnreadWrite => {
            "The last request of a conversation has one. Set no cache breakpoint on a prompt that is sent only once."
        }
    }
}

/// Describes `obstacle` as a clause that follows "not repaired, because".
pub fn describe_obstacle(obstacle: RepairObstacle) -> &'static str {
    match obstacle {
        RepairObstacle::RepairsRefused => "the upstream refused the repaired request",
        RepairObstacle::Unsupported => "the profile says that the upstream lacks the feature that the repair needs",
        RepairObstacle::NeedsEconomy => "only `--mode economy` keeps sending what the client removed or rewrote",
        RepairObstacle::UnverifiedParent => "no distinctive reply proves that the request continues this conversation",
        RepairObstacle::FirstRequest => "a first request has no earlier text to keep, and the change was not relocated",
        RepairObstacle::ColdCache => "the earlier prompt was not in the cache",
        RepairObstacle::OtherBreak => "another change broke the prefix anyway",
        RepairObstacle::TrailingAssistant => "the last message is the assistant's, so a note has no position",
        RepairObstacle::NoCheaperPlan => "no repair could convey the change safely and for less than the break cost",
    }
}

/// Describes `repair` as a predicate whose subject is "refrain".
pub fn describe_repair(repair: Repair) -> &'static str {
    match repair {
        Repair::Spelling => "kept the first spelling",
        Repair::ToolOrder => "kept the first order of tools",
        Repair::Clock => "kept the earlier text and gave the new time in a note",
        Repair::VolatileValue => "kept the first value in place",
        Repair::AddedLines => "kept the system text and gave the new lines in a note",
        Repair::AddedTools => "added the tools late in the prompt",
        Repair::RewrittenLines => "kept the system text and gave the change in a note",
        Repair::RewrittenBlock => "kept the block and gave the change in a note",
        Repair::RestrictedTools => "kept the tools and forbade the withdrawn ones",
        Repair::HeldBack => "held the removal back",
        Repair::WarmReturn => "returned to an earlier prompt that is still cached",
        Repair::ReasoningRestored => "restored the model's reasoning",
        Repair::ReasoningStripped => "left out reasoning that the upstream can't take",
        Repair::PartReplaced => "replaced a part that the upstream can't take",
        Repair::Relocation => "moved varying data behind the shared text",
        Repair::CallsPaired => "paired each tool call with a result",
        Repair::ArgumentsWrapped => "wrapped tool arguments that are not a JSON object",
        Repair::EmptyContentRemoved => "left out empty content that the upstream refuses",
        Repair::SystemJoined => "joined the leading system messages",
        Repair::ToolRenamed => "shortened a tool name that the upstream refuses",
        Repair::SchemaAdapted => "adapted a schema to the upstream's limits",
        Repair::EffortReplaced => "replaced a reasoning effort that the model refuses",
        Repair::ParameterStripped => "left out a parameter that the upstream refuses",
    }
}

/// Returns a phrase that names the section of `moved` and both of its positions. It contains the client's text.
pub fn describe_move(moved: &MovedSection) -> String {
    let section = &moved.section;
    let source = match (section.line_numbers.start(), section.line_numbers.end()) {
        (first, last) if first == last => format!("line {first}"),
        (first, last) => format!("lines {first} to {last}"),
    };
    let destination = match moved.destination {
        SectionDestination::SystemEnd => "the end of the system prompt",
        SectionDestination::NewestMessage => "a system message next to the newest message",
    };
    format!("“{}” ({}) from {source} to {destination}", section.name, section.kind)
}
