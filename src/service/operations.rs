//! The methods of [`SessionService`].

use std::sync::Arc;

use bytes::Bytes;
use jiff::Timestamp;
use uuid::Uuid;

use super::ServiceError;
use super::parameters::{
    BranchParams, CheckpointParams, CompactParams, ExplainParams, GrepParams, ImportOwner, ListParams, ProjectParams,
};
use super::results::{
    CreatedSession, DeletionResult, ProjectedBody, ScheduledCompaction, SessionDetails, SessionEntry,
    SessionExplanation, SessionGrepMatch, SessionList,
};
use crate::explain::explain_session;
use crate::profile::Profile;
use crate::server::Identity;
use crate::session::{self, CheckpointView, ResolvedMessage};
use crate::store::{Session, SessionListQuery, Store, StoreErrorKind};
use crate::transcript::redaction::redact_input_items;
use crate::transcript::{Branch, Event, SessionAction, SessionId, TenantId, Transcript};

pub(super) type ServiceResult<T> = Result<T, ServiceError>;

/// Operates on the sessions of one store. Each `name` parameter is a session id, a unique prefix of one, or `last`.
pub struct SessionService {
    pub(super) store: Arc<Store>,
}

impl SessionService {
    pub fn new(store: Arc<Store>) -> Self {
        Self { store }
    }

    pub async fn load_session(&self, name: &str) -> ServiceResult<Arc<Session>> {
        let id = self.store.resolve_session_id(name).await?;
        Ok(self.store.get_session(id).await?.ok_or_else(|| build_deleted_session_error(id))?)
    }

    /// Lists sessions, the most recently updated first.
    pub async fn list_sessions(&self, params: ListParams) -> ServiceResult<SessionList> {
        let query = SessionListQuery {
            search: params.search.unwrap_or_default(),
            tenant: None,
            limit: params.limit.unwrap_or(u32::MAX) as usize,
            offset: params.offset.unwrap_or(0) as usize,
        };
        let page = self.store.list_sessions(&query).await?;
        Ok(SessionList {
            sessions: page.sessions.into_iter().map(SessionEntry::from).collect(),
            unreadable_ids: page.unreadable_ids,
            total_count: page.total_count,
        })
    }

    pub async fn show_session(&self, name: &str, params: BranchParams) -> ServiceResult<SessionDetails> {
        let build_details = move |id, transcript: &Transcript| {
            let branch = select_branch(transcript, params)?;
            Ok(SessionDetails { id, overview: session::build_overview(transcript, &branch) })
        };
        read_transcript(&self.load_session(name).await?, build_details).await
    }

    pub async fn export_session(&self, name: &str, params: BranchParams) -> ServiceResult<Vec<u8>> {
        let export = move |id, transcript: &Transcript| {
            Ok(session::export_branch(transcript, id, &select_branch(transcript, params)?)?)
        };
        read_transcript(&self.load_session(name).await?, export).await
    }

    pub async fn explain_session(&self, name: &str, params: ExplainParams) -> ServiceResult<SessionExplanation> {
        let session = self.load_session(name).await?;
        let earlier_requests = self.store.collect_earlier_requests(&session).await?;
        let diff_range = params.from.unwrap_or(0)..=params.to.unwrap_or(usize::MAX);
        let explain = move |id, transcript: &Transcript| {
            Ok(SessionExplanation { id, explanation: explain_session(transcript, earlier_requests, diff_range) })
        };
        read_transcript(&session, explain).await
    }

    /// Searches `params.session`, or all sessions. A search of all sessions skips those that cannot be decoded.
    pub async fn grep_sessions(&self, params: GrepParams) -> ServiceResult<Vec<SessionGrepMatch>> {
        let query = Arc::new(params.compile_query(Timestamp::now())?);
        let limit = params.limit.unwrap_or(usize::MAX);
        let session_ids = match &params.session {
            Some(name) => vec![self.store.resolve_session_id(name).await?],
            None => {
                let list = self.list_sessions(ListParams::default()).await?;
                let entries = list.sessions.into_iter();
                let recent_entries =
                    entries.filter(|entry| query.since.is_none_or(|since| entry.stats.updated >= since));
                recent_entries.map(|entry| entry.id).chain(list.unreadable_ids).collect()
            }
        };
        let mut matches = Vec::new();
        for id in session_ids {
            let session = match self.store.get_session(id).await {
                Err(error) if error.kind == StoreErrorKind::Undecodable && params.session.is_none() => None,
                result => result?,
            };
            let Some(session) = session else { continue };
            let query = query.clone();
            let grep = move |_, transcript: &Transcript| Ok(session::grep_transcript(transcript, &query));
            let new_matches = read_transcript(&session, grep).await?.into_iter().take(limit - matches.len());
            matches.extend(new_matches.map(|grep_match| SessionGrepMatch { session: id, grep_match }));
            if matches.len() == limit {
                break;
            }
        }
        Ok(matches)
    }

    /// Builds the upstream body of the current branch or, if `params.turn` is set, rebuilds that of a past request.
    /// `load_profile` receives `params.profile` if it is set, and otherwise the name of the recorded profile.
    pub async fn project_session(
        &self,
        name: &str,
        params: ProjectParams,
        load_profile: impl FnOnce(&str) -> Result<Arc<Profile>, String> + Send + 'static,
    ) -> ServiceResult<ProjectedBody> {
        let overrides = params.to_overrides()?;
        let select_profile = move |recorded_name: &str| match &params.profile {
            Some(requested_name) => load_profile(requested_name).map_err(ServiceError::InvalidParameter),
            None => load_profile(recorded_name).map_err(|_| {
                let message = format!("the session's profile {recorded_name:?} is not built in; specify a profile");
                ServiceError::InvalidParameter(message)
            }),
        };
        let build_body = move |_, transcript: &Transcript| {
            let Some(turn_number) = params.turn else {
                let branch = session::get_current_branch(transcript)?;
                let profile = select_profile(&branch.turn.target.profile)?;
                let body = session::project(transcript, &branch, &profile, &overrides)?;
                return Ok(ProjectedBody { body: redact_input_items(body), may_differ: false });
            };
            let sent_turns = || session::iter_numbered_requests(transcript).map(|(_, turn)| turn);
            let turn = sent_turns().nth(turn_number.get() - 1).ok_or_else(|| {
                let turn_count = sent_turns().count();
                session::SessionError::NotFound(format!("there is no turn {turn_number}: the session has {turn_count}"))
            })?;
            let profile = select_profile(&turn.target.profile)?;
            let may_differ = profile.version != turn.target.profile_version;
            Ok(ProjectedBody { body: redact_input_items(session::as_sent(turn, &profile)?), may_differ })
        };
        read_transcript(&self.load_session(name).await?, build_body).await
    }

    pub async fn import_session(&self, file: Bytes, owner: ImportOwner<'_>) -> ServiceResult<CreatedSession> {
        let tenant = match owner {
            ImportOwner::Unclaimed => TenantId::default(),
            ImportOwner::Key(key) => {
                self.store.derive_tenant_id(Identity::from_keys(vec![key.trim_ascii()]).as_bytes())
            }
            ImportOwner::TenantOf(name) => self.get_tenant(name).await?,
        };
        let import = || session::import_session(file, Timestamp::now(), &mut Uuid::new_v4);
        let events = tokio::task::spawn_blocking(import).await??;
        self.create_session(tenant, events).await
    }

    pub async fn fork_session(&self, name: &str, params: BranchParams) -> ServiceResult<CreatedSession> {
        let source = self.load_session(name).await?;
        let copy_events = move |id, transcript: &Transcript| {
            // An empty session has nothing to fork.
            session::get_current_branch(transcript)?;
            let last_message = match params.at {
                Some(reference) => Some(resolve_branch_end(transcript, &reference)?.message),
                None => None,
            };
            Ok(session::fork_branch(transcript, id, last_message, Timestamp::now(), &mut Uuid::new_v4))
        };
        self.create_session(source.tenant, read_transcript(&source, copy_events).await?).await
    }

    /// Records a command that makes the session's next request compact its history.
    pub async fn schedule_compaction(&self, name: &str, params: CompactParams) -> ServiceResult<ScheduledCompaction> {
        let (session, keep_recent) = (self.load_session(name).await?, params.keep_recent);
        self.commit_event(&session, build_command(SessionAction::Compact { keep_recent })).await?;
        Ok(ScheduledCompaction { session: session.id, keep_recent })
    }

    pub async fn create_checkpoint(&self, name: &str, params: CheckpointParams) -> ServiceResult<CheckpointView> {
        let session = self.load_session(name).await?;
        let find_message = move |_, transcript: &Transcript| match params.at {
            Some(reference) => Ok(resolve_branch_end(transcript, &reference)?.message),
            None => Ok(session::get_last_message_id(transcript)?),
        };
        let message = read_transcript(&session, find_message).await?;
        let label = params.label.map(|label| label.trim().to_owned()).filter(|label| !label.is_empty());
        let event = build_command(SessionAction::Checkpoint { message, label });
        let id = event.id();
        self.commit_event(&session, event).await?;
        let created = read_checkpoints(&session).await?.into_iter().rfind(|checkpoint| checkpoint.id == id);
        Ok(created.ok_or_else(|| build_deleted_session_error(session.id))?)
    }

    pub async fn list_checkpoints(&self, name: &str) -> ServiceResult<Vec<CheckpointView>> {
        read_checkpoints(&self.load_session(name).await?).await
    }

    /// Makes the current branch end at `reference`, which is a message id, a checkpoint id or a checkpoint label.
    pub async fn rewind_session(&self, name: &str, reference: String) -> ServiceResult<ResolvedMessage> {
        let session = self.load_session(name).await?;
        let target = read_transcript(&session, move |_, transcript| resolve_branch_end(transcript, &reference)).await?;
        self.commit_event(&session, build_command(SessionAction::Rewind { to: target.message })).await?;
        Ok(target)
    }

    /// Deletes the sessions in `names`, or none of them if any name cannot be resolved.
    pub async fn delete_sessions(&self, names: &[String]) -> ServiceResult<DeletionResult> {
        let mut ids = Vec::new();
        for name in names {
            ids.push(self.store.resolve_session_id(name).await?);
        }
        let mut deleted_count = 0;
        for id in ids {
            deleted_count += usize::from(self.store.delete_session(id).await?);
        }
        Ok(DeletionResult { deleted_count })
    }

    /// Deletes every session of the tenant that owns the session `name`.
    pub async fn delete_tenant_of(&self, name: &str) -> ServiceResult<DeletionResult> {
        Ok(DeletionResult { deleted_count: self.store.delete_tenant(self.get_tenant(name).await?).await? })
    }

    /// Reads the tenant from the session index, which also works for a session that cannot be decoded.
    async fn get_tenant(&self, name: &str) -> ServiceResult<TenantId> {
        let id = self.store.resolve_session_id(name).await?;
        Ok(self.store.get_listing(id).await?.ok_or_else(|| build_deleted_session_error(id))?.tenant)
    }

    async fn create_session(&self, tenant: TenantId, events: Vec<Event>) -> ServiceResult<CreatedSession> {
        let session = self.store.create_session(tenant);
        self.store.append(&session, events);
        self.store.commit(&session).await?;
        Ok(CreatedSession { id: session.id })
    }

    async fn commit_event(&self, session: &Arc<Session>, event: Event) -> ServiceResult<()> {
        self.store.append(session, [event]);
        Ok(self.store.commit(session).await?)
    }
}

/// Calls `read` on a blocking thread, so that a long transcript does not delay the proxy's requests.
pub(super) async fn read_transcript<T: Send + 'static>(
    session: &Arc<Session>,
    read: impl FnOnce(SessionId, &Transcript) -> ServiceResult<T> + Send + 'static,
) -> ServiceResult<T> {
    let session = session.clone();
    tokio::task::spawn_blocking(move || session.read(|transcript| read(session.id, transcript))).await?
}

async fn read_checkpoints(session: &Arc<Session>) -> ServiceResult<Vec<CheckpointView>> {
    read_transcript(session, |_, transcript| {
        Ok(session::list_checkpoints(transcript, &session::get_current_branch(transcript)?))
    })
    .await
}

/// Returns the branch that ends at `params.at`, or the current branch.
fn select_branch(transcript: &Transcript, params: BranchParams) -> Result<Branch, session::SessionError> {
    match params.at {
        Some(reference) => {
            session::get_branch_ending_at(transcript, session::resolve_message(transcript, &reference)?.message)
        }
        None => session::get_current_branch(transcript),
    }
}

/// Resolves `reference`, and checks that an agent can continue the conversation from that message.
fn resolve_branch_end(transcript: &Transcript, reference: &str) -> ServiceResult<ResolvedMessage> {
    let resolved = session::resolve_message(transcript, reference)?;
    session::validate_branch_end(transcript, resolved.message)?;
    Ok(resolved)
}

fn build_command(action: SessionAction) -> Event {
    session::build_command_event(action, Timestamp::now(), &mut Uuid::new_v4)
}

fn build_deleted_session_error(id: SessionId) -> session::SessionError {
    session::SessionError::NotFound(format!("session {id} was deleted"))
}
