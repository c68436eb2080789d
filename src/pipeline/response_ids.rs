//! Resolves a Responses id to a stored reply, and deletes the sessions that contain one.

use std::sync::Arc;

use super::ProxyError;
use crate::store::{Session, Store, StoreError};
use crate::transcript::{Branch, Digest, Event, LookupKey, TenantId, Transcript};

/// The result of looking up a response id for one end user.
pub enum ResponseLookup {
    Found(Arc<Session>, Branch),
    /// The id was issued for several different histories. Ollama's ids have only six digits.
    Ambiguous,
    Unknown,
}

/// Finds the branch that ends with the response `response_id` and was requested by `end_user`.
pub async fn find_response(
    store: &Store,
    tenant: TenantId,
    end_user: Option<Digest>,
    response_id: &str,
) -> Result<ResponseLookup, StoreError> {
    let key = LookupKey::for_response_id(response_id);
    let mut candidates = Vec::new();
    // The oldest session comes first, so that a source session is preferred to its forks.
    for session in store.find_sessions(tenant, &[key]).await?.into_iter().rev() {
        let branches = session.read(|transcript| collect_branches(transcript, key));
        let own_branches = branches.into_iter().filter(|branch| branch.turn.lineage.end_user_hash == end_user);
        candidates.extend(own_branches.map(|branch| (session.clone(), branch)));
    }
    Ok(match &candidates[..] {
        [] => ResponseLookup::Unknown,
        [(session, first), others @ ..] if others.iter().all(|(_, other)| is_same_history(first, other)) => {
            ResponseLookup::Found(session.clone(), first.clone())
        }
        _ => ResponseLookup::Ambiguous,
    })
}

/// Returns the cache id of the endpoint that issued `response_id`, or `None` if the store does not tell.
pub async fn find_response_cache_id(store: &Store, tenant: TenantId, response_id: &str) -> Option<Digest> {
    let key = LookupKey::for_response_id(response_id);
    let sessions = store.find_sessions(tenant, &[key]).await.ok()?;
    let mut branches = sessions.iter().flat_map(|session| session.read(|transcript| collect_branches(transcript, key)));
    branches.next().map(|branch| branch.turn.target.get_cache_id())
}

/// Whether only refrain stores the response `response_id`: it generated the id for a translated reply, or
/// the upstream is stateless. An id of several histories is an error, because one may be another person's.
pub async fn is_local_response(
    store: &Store,
    tenant: TenantId,
    response_id: &str,
    is_upstream_stateless: bool,
) -> Result<bool, ProxyError> {
    let key = LookupKey::for_response_id(response_id);
    let sessions = store.find_sessions(tenant, &[key]).await?;
    let branches: Vec<_> =
        sessions.iter().flat_map(|session| session.read(|transcript| collect_branches(transcript, key))).collect();
    let is_local =
        branches.iter().any(|branch| is_upstream_stateless || !branch.turn.target.dialect.spec().stores_responses);
    if is_local && !branches.iter().all(|branch| is_same_history(&branches[0], branch)) {
        return Err(ProxyError::BadRequest(
            "the response id is ambiguous: the upstream issued it for several responses; \
             delete the session with `refrain sessions delete` instead"
                .into(),
        ));
    }
    Ok(is_local)
}

/// Deletes every session of `tenant` that contains the response `response_id`, including forks.
/// Later turns repeat the response's text, and the store removes only whole sessions.
pub async fn delete_response(store: &Store, tenant: TenantId, response_id: &str) -> Result<(), StoreError> {
    // `find` returns a bounded number of sessions, so it is repeated until nothing is left to delete.
    loop {
        let mut has_deleted = false;
        for session in store.find_sessions(tenant, &[LookupKey::for_response_id(response_id)]).await? {
            has_deleted |= store.delete_session(session.id).await?;
        }
        if !has_deleted {
            return Ok(());
        }
    }
}

/// Returns one branch for each reply that is indexed under `key`, the latest first.
fn collect_branches(transcript: &Transcript, key: LookupKey) -> Vec<Branch> {
    let to_branch = |event: &Event| match event {
        Event::Reply(reply) => transcript.find_branch_ending_at(reply.message.id),
        _ => None,
    };
    transcript.find_events_by_key(key).rev().filter_map(to_branch).collect()
}

/// A fork, or a gateway that replays a cached response, repeats an id together with its history.
fn is_same_history(first: &Branch, second: &Branch) -> bool {
    let hash_history = |branch: &Branch| {
        let request = &branch.turn.request;
        let system_and_reply =
            request.preamble.system.iter().chain(branch.messages.last().map(|reply| &reply.wire_message));
        system_and_reply.fold(request.prefix_hash, |hash, message| hash.chain_with(message.metadata.canonical_hash))
    };
    hash_history(first) == hash_history(second)
}
