//! `refrain sessions`: maps each subcommand to an operation of the session service. `print` formats the results.

mod explain;
pub(super) mod print;

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, bail};
use clap::Subcommand;
use serde::Serialize;

use crate::config::{self, Secret, StoreArgs};
use crate::service::{
    BranchParams, CheckpointParams, CompactParams, ExplainParams, GrepParams, ImportOwner, ListParams, ProjectParams,
    SessionService,
};
use crate::store::{self, Store, StoreErrorKind, StoreLocation};

const EXAMPLES: &str = "\
A session or a message is named by its id, a unique prefix of its id, or `last`.

Examples:
  refrain sessions list
  refrain sessions show last
  refrain sessions grep -i 'permission denied' --since 2h
  refrain sessions checkpoint last --label \"$(git rev-parse HEAD)\"
  refrain sessions export 3f2a > session.json";

/// The default of `list --limit` for text output.
const DEFAULT_LIST_LIMIT: u32 = 50;

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct SessionsArgs {
    #[command(subcommand)]
    command: SessionsCommand,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    store: StoreArgs,
}

#[derive(Debug, Subcommand)]
enum SessionsCommand {
    /// List sessions, the most recently updated first
    #[command(after_help = "Example:\n  refrain sessions list --search 'flaky test' --json")]
    List(ListParams),
    /// Print a session's conversation, with its branches, summaries and checkpoints
    #[command(after_help = "Examples:\n  refrain sessions show last\n  refrain sessions show 3f2a --at 91c0")]
    Show {
        id: String,
        #[command(flatten)]
        at: BranchParams,
        /// Truncate each text after this many lines
        #[arg(long, value_name = "N")]
        lines: Option<usize>,
    },
    /// Explain for each request where the cache missed, why, and what that cost
    #[command(after_help = "Examples:\n  refrain sessions explain last\n  refrain sessions explain 3f2a --all")]
    Explain {
        id: String,
        /// Show every request and every diff
        #[arg(long)]
        all: bool,
    },
    /// Search text, reasoning, tool calls and results on every branch, including summarised messages
    #[command(after_help = "Example:\n  refrain sessions grep -F 'cargo test' last --since 2h -A 20")]
    Grep(GrepParams),
    /// Print the current branch as one JSON document
    #[command(after_help = "Example:\n  refrain sessions export last > session.json")]
    Export {
        id: String,
        /// Print each request with its response instead, one per line, for `refrain replay`
        #[arg(long, conflicts_with = "at")]
        trace: bool,
        #[command(flatten)]
        at: BranchParams,
    },
    /// Create a session from an export, a request body, or messages as a JSON array or JSON Lines
    #[command(after_help = "Example:\n  refrain sessions import session.json --key-env OPENAI_API_KEY")]
    Import {
        /// The file, or - for standard input
        file: PathBuf,
        /// Assign the session to the tenant of the API key in this environment variable
        #[arg(long, value_name = "VAR", conflicts_with = "tenant_of")]
        key_env: Option<String>,
        /// Assign the session to the tenant that owns this session
        #[arg(long, value_name = "ID")]
        tenant_of: Option<String>,
    },
    /// Print the upstream request body of the current branch
    #[command(after_help = "Examples:\n  refrain sessions project last --profile anthropic\n  \
        refrain sessions project last --turn 3")]
    Project {
        id: String,
        #[command(flatten)]
        params: ProjectParams,
    },
    /// Summarise the older messages at the session's next request
    #[command(after_help = "Example:\n  refrain sessions compact last --keep-recent 4")]
    Compact {
        id: String,
        #[command(flatten)]
        params: CompactParams,
    },
    /// Create a checkpoint at a message, and print the checkpoint's id
    #[command(after_help = "Examples:\n  refrain sessions checkpoint last --label \"$(git rev-parse HEAD)\"\n  \
        refrain sessions checkpoint last --list")]
    Checkpoint {
        id: String,
        #[command(flatten)]
        params: CheckpointParams,
        /// List the session's checkpoints instead
        #[arg(long, conflicts_with_all = ["at", "label"])]
        list: bool,
    },
    /// End the current branch at an earlier message, and print its checkpoint's label
    #[command(after_help = "Example:\n  git checkout \"$(refrain sessions rewind last 7be1)\"")]
    Rewind {
        id: String,
        /// A message id, checkpoint id or checkpoint label
        #[arg(required_unless_present = "to", conflicts_with = "to")]
        target: Option<String>,
        /// An alternative to the TARGET argument
        #[arg(long, value_name = "TARGET")]
        to: Option<String>,
    },
    /// Copy a branch into a new session, and print that session's id
    #[command(after_help = "Example:\n  refrain sessions fork last --at 91c0")]
    Fork {
        id: String,
        #[command(flatten)]
        at: BranchParams,
    },
    /// Delete sessions, and erase their text from the store's files
    #[command(
        after_help = "Examples:\n  refrain sessions delete 3f2a 9d01\n  refrain sessions delete --tenant-of 3f2a"
    )]
    Delete {
        /// The sessions to delete
        #[arg(value_name = "ID", required_unless_present = "tenant_of", conflicts_with = "tenant_of")]
        ids: Vec<String>,
        /// Delete every session of the tenant that owns this session
        #[arg(long, value_name = "ID")]
        tenant_of: Option<String>,
    },
    /// Copy all sessions to another store. Stop the proxy first
    #[command(after_help = "Example:\n  refrain sessions copy --to postgres://refrain@db.internal/refrain")]
    Copy {
        /// A postgres:// URL, or a directory
        #[arg(long, value_name = "STORE")]
        to: Secret,
    },
}

pub async fn run(args: SessionsArgs, out: &mut dyn Write) -> anyhow::Result<()> {
    let settings = args.store.load_settings()?;
    let mut output = ResultWriter { out: io::BufWriter::new(out), is_json: args.json };
    let store = match (Store::open_existing(&settings).await, &args.command) {
        (Err(error), SessionsCommand::List(_)) if error.kind == StoreErrorKind::NotFound => {
            print_notice(error);
            return output.write_result(&[(); 0], |_, _| Ok(()));
        }
        (Err(error), SessionsCommand::Import { .. }) if error.kind == StoreErrorKind::NotFound => {
            Store::open(&settings).await?
        }
        (open_result, _) => open_result?,
    };
    let result = args.command.run(&store, &mut output).await;
    store.close().await;
    result
}

impl SessionsCommand {
    async fn run(self, store: &Arc<Store>, output: &mut ResultWriter<'_>) -> anyhow::Result<()> {
        let service = SessionService::new(store.clone());
        match self {
            Self::List(mut params) => {
                if !output.is_json {
                    params.limit.get_or_insert(DEFAULT_LIST_LIMIT);
                }
                let offset = params.offset.unwrap_or(0);
                let list = service.list_sessions(params).await?;
                output.write_result(&list.sessions, |_, out| print::print_session_list(&list, offset, out))?;
                let ids: Vec<_> = list.unreadable_ids.iter().map(ToString::to_string).collect();
                anyhow::ensure!(
                    ids.is_empty(),
                    "these sessions are not listed, because their totals are unreadable: {}",
                    ids.join(", ")
                );
                Ok(())
            }
            Self::Show { id, at, lines } => {
                let details = service.show_session(&id, at).await?;
                output.write_result(&details, |details, out| print::print_session(details, lines, out))
            }
            Self::Grep(params) => {
                let matches = service.grep_sessions(params).await?;
                if matches.is_empty() && !output.is_json {
                    bail!("nothing matches the pattern");
                }
                output.write_result(&matches[..], print::print_matches)
            }
            Self::Explain { id, all } => {
                let explanation = service.explain_session(&id, ExplainParams::default()).await?;
                output.write_result(&explanation, |explanation, out| explain::print_explanation(explanation, all, out))
            }
            Self::Export { id, trace: true, .. } => {
                explain::export_trace(&*service.load_session(&id).await?, &mut output.out)
            }
            Self::Export { id, at, .. } => output.write_json(&service.export_session(&id, at).await?),
            Self::Import { file, key_env, tenant_of } => {
                let key = key_env.map(|variable| config::read_secret_from_env(&variable, "--key-env")).transpose()?;
                let owner = match (&key, &tenant_of) {
                    (Some(key), _) => ImportOwner::Key(key.expose().as_bytes()),
                    (None, Some(name)) => ImportOwner::TenantOf(name),
                    (None, None) => ImportOwner::Unclaimed,
                };
                let error_context = || format!("can't import {file:?}");
                let content = read_file_or_stdin(&file).with_context(error_context)?;
                let created = service.import_session(content.into(), owner).await.with_context(error_context)?;
                output.write_result(&created, |created, out| writeln!(out, "{}", created.id))
            }
            Self::Project { id, params } => {
                let load_profile = |name: &str| config::load_profile(name).map_err(|error| error.to_string());
                let projected = service.project_session(&id, params, load_profile).await?;
                if projected.may_differ {
                    print_notice(
                        "The request was sent with another version of the profile, so its bytes may have differed.",
                    );
                }
                output.write_json(&projected.body)
            }
            Self::Compact { id, params } => {
                let scheduled = service.schedule_compaction(&id, params).await?;
                output.write_result(&scheduled, |scheduled, out| {
                    writeln!(out, "Session {} will be compacted at its next request.", scheduled.session)
                })
            }
            Self::Checkpoint { id, list: true, .. } => {
                output.write_result(&service.list_checkpoints(&id).await?[..], print::print_checkpoints)
            }
            Self::Checkpoint { id, params, .. } => {
                let checkpoint = service.create_checkpoint(&id, params).await?;
                output.write_result(&checkpoint, |checkpoint, out| writeln!(out, "{}", checkpoint.id))
            }
            Self::Rewind { id, target, to } => {
                let branch_end = service.rewind_session(&id, target.or(to).unwrap_or_default()).await?;
                output.write_result(&branch_end, |branch_end, out| {
                    print_notice(format_args!("The current branch now ends at message {}.", branch_end.message));
                    branch_end.label.iter().try_for_each(|label| writeln!(out, "{}", print::escape_controls(label)))
                })
            }
            Self::Fork { id, at } => {
                let created = service.fork_session(&id, at).await?;
                output.write_result(&created, |created, out| writeln!(out, "{}", created.id))
            }
            Self::Delete { ids, tenant_of } => {
                let result = match tenant_of {
                    Some(id) => service.delete_tenant_of(&id).await?,
                    None => service.delete_sessions(&ids).await?,
                };
                let message = format!("Deleted {}.", print::format_quantity(result.deleted_count, "session"));
                output.write_result(&result, |_, out| writeln!(out, "{message}"))
            }
            Self::Copy { to } => {
                let copied_count = copy_store(store, to).await?;
                let message = format!("Copied {}.", print::format_quantity(copied_count, "session"));
                output.write_result(&serde_json::json!({"copied": copied_count}), |_, out| writeln!(out, "{message}"))
            }
        }
    }
}

/// Reads the file at `path`, or standard input if `path` is `-`.
fn read_file_or_stdin(path: &Path) -> io::Result<Vec<u8>> {
    if path != "-" {
        return std::fs::read(path);
    }
    let mut bytes = Vec::new();
    io::stdin().read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Copies all sessions of `source` to the store at `destination`, and returns their number.
async fn copy_store(source: &Store, destination: Secret) -> anyhow::Result<usize> {
    let location = match destination.expose() {
        url if url.contains("://") => {
            config::parse_store_location(&destination).ok().context("--to takes a postgres:// URL or a directory")?
        }
        directory => StoreLocation::Directory(directory.into()),
    };
    let target = Store::open(&store::StoreSettings::with_location(location)).await?;
    let result = source.copy_to(&target).await;
    target.close().await;
    Ok(result?)
}

/// Writes the result of a subcommand, as JSON or as text.
struct ResultWriter<'a> {
    out: io::BufWriter<&'a mut dyn Write>,
    is_json: bool,
}

impl ResultWriter<'_> {
    fn write_result<T: Serialize + ?Sized>(
        &mut self,
        value: &T,
        write_text: impl FnOnce(&T, &mut dyn Write) -> io::Result<()>,
    ) -> anyhow::Result<()> {
        if self.is_json {
            return self.write_json(&serde_json::to_vec_pretty(value)?);
        }
        write_text(value, &mut self.out)?;
        Ok(self.out.flush()?)
    }

    fn write_json(&mut self, json: &[u8]) -> anyhow::Result<()> {
        self.out.write_all(json)?;
        writeln!(self.out)?;
        Ok(self.out.flush()?)
    }
}

/// Writes `text` to standard error, so that standard output contains only the result.
fn print_notice(text: impl std::fmt::Display) {
    let _ignored_write_error = writeln!(io::stderr(), "{text}");
}
