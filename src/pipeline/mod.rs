//! The one request driver. The server, `replay`, summary requests and the invariant tests all run it,
//! each with its own [`Clock`] and [`Transport`]. A request passes through these phases:
//!
//! ```text
//! parse_request → resolve_session → ingest_request
//!   → loop { select_endpoint → plan_turn → project_turn → send_request → decide_retry } → record_response
//! ```

mod attempts;
mod clock;
mod context;
mod conversation;
mod error;
mod failover;
mod logins;
mod observer;
mod parse_cache;
mod pauses;
mod ping_failures;
mod pings;
mod recording;
mod resolve;
mod response_ids;
mod routing;
mod store_flag;
mod summary;
mod transport;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use futures_util::FutureExt;
use moka::sync::Cache;

use self::attempts::AttemptLoop;
pub use self::clock::{Clock, ManualClock, SystemClock};
pub use self::context::{CONTINUE_HEADER, RequestContext, RouteAccess, SESSION_ID_HEADERS, truncate_for_error};
use self::conversation::Conversation;
use self::error::PipelineError;
pub use self::error::ProxyError;
use self::observer::RequestObserver;
pub use self::parse_cache::ParseCache;
use self::parse_cache::ParseResult;
use self::ping_failures::PingFailures;
pub use self::pings::{PendingPing, PingQueue, SentPing};
pub use self::recording::ResponseRecorder;
pub use self::response_ids::{delete_response, find_response_cache_id, is_local_response};
use self::routing::Router;
pub use self::transport::{AcceptedResponse, ErrorResponse, OutboundBody, PipelineResponse, Transport, UpstreamReply};
use crate::config::Route;
use crate::dialect::read::{ParsedRequest, RequestParseError};
use crate::json::{Cursor, JsonSyntaxError};
use crate::store::Store;
use crate::telemetry::{FallbackReason, Telemetry};
use crate::transcript::{EventId, Mode, TenantId};
use crate::upstream::{EndpointRegistry, EndpointSelector};

const MAX_AUTHENTICATED_TENANTS: u64 = 100_000;

/// The parse cache may use the session cache's size divided by this.
const PARSE_CACHE_DIVISOR: u64 = 4;

/// The state that all requests share.
pub struct Pipeline {
    store: Arc<Store>,
    telemetry: Arc<Telemetry>,
    clock: Arc<dyn Clock>,
    parse_cache: ParseCache,
    pub endpoints: EndpointRegistry,
    ping_failures: PingFailures,
    /// The ids of the credentials that an upstream has accepted. Only their requests are recorded without a reply.
    authenticated_tenants: Cache<TenantId, ()>,
}

type PipelineResult<T> = Result<PipelineResponse<<T as Transport>::Response>, ProxyError>;

impl Pipeline {
    pub fn new(store: Arc<Store>, telemetry: Arc<Telemetry>, clock: Arc<dyn Clock>) -> Self {
        let parse_cache = ParseCache::new(store.settings().cache_bytes / PARSE_CACHE_DIVISOR);
        Self {
            store,
            telemetry,
            clock,
            parse_cache,
            endpoints: EndpointRegistry::default(),
            ping_failures: PingFailures::default(),
            authenticated_tenants: Cache::new(MAX_AUTHENTICATED_TENANTS),
        }
    }

    /// Runs every phase for the request `body`, up to the start of the upstream's response. For an
    /// accepted request, the caller then passes the reply to [`ResponseRecorder::record_response`].
    pub async fn handle_request<T: Transport>(
        &self,
        context: &RequestContext,
        body: &Bytes,
        transport: &T,
    ) -> PipelineResult<T> {
        let mut run = RequestRun::new(self, context, transport);
        let result = run.parse_and_serve(body).await;
        run.finish(result)
    }

    /// As [`handle_request`](Self::handle_request), for a request that is already parsed.
    pub async fn handle_parsed_request<T: Transport>(
        &self,
        context: &RequestContext,
        request: &ParsedRequest,
        transport: &T,
    ) -> PipelineResult<T> {
        let mut run = RequestRun::new(self, context, transport);
        let result = run.serve(request, None).await;
        run.finish(result)
    }

    fn is_authenticated(&self, context: &RequestContext) -> bool {
        self.authenticated_tenants.contains_key(&context.get_credential_id())
    }
}

/// One client request on its way through the pipeline.
struct RequestRun<'a, T> {
    pipeline: &'a Pipeline,
    context: &'a RequestContext,
    transport: &'a T,
    observer: RequestObserver,
}

impl<'a, T: Transport> RequestRun<'a, T> {
    fn new(pipeline: &'a Pipeline, context: &'a RequestContext, transport: &'a T) -> Self {
        let observer = RequestObserver::new(pipeline.telemetry.clone(), context.dialect);
        Self { pipeline, context, transport, observer }
    }

    fn finish(mut self, result: PipelineResult<T>) -> PipelineResult<T> {
        if let Err(error) = &result {
            self.observer.set_status(error.get_status());
        }
        result
    }

    async fn parse_and_serve(&mut self, body: &Bytes) -> PipelineResult<T> {
        let context = self.context;
        let max_messages = context.routes.settings.limits.max_messages;
        let parse = || self.pipeline.parse_cache.parse_request(context.tenant, context.dialect, body, max_messages);
        match catch_panic(parse) {
            Ok(Ok(parsed)) => self.serve(parsed.get_request(), Some(&parsed)).await,
            Ok(Err(error)) => self.handle_invalid_request(body, error).await,
            Err(_) => self.forward_after_panic(&context.routes.select_route(&read_model_name(body))?).await,
        }
    }

    /// Serves `request` from its session. After a panic it falls back to the request alone, and after
    /// a second panic to the client's own bytes.
    async fn serve(&mut self, request: &ParsedRequest, parsed: Option<&ParseResult>) -> PipelineResult<T> {
        let route = self.context.routes.select_route(&request.model)?;
        self.observer.set_route(&route, &request.model);

        let (result, needs_stored_history) = self.serve_from_session(&route, request, parsed).await;
        match self.hide_history_from_unverified_login(&route, request, result).await {
            Ok(response) => return Ok(response),
            Err(PipelineError::Proxy(error)) => return Err(error),
            Err(PipelineError::Panic) => {}
        }
        self.pipeline.telemetry.record_fallback(FallbackReason::Panic, &"projecting from the request alone");
        if needs_stored_history {
            return Err(ProxyError::StoreUnavailable("its session could not be read".into()));
        }
        match self.serve_without_session(&route, request).await {
            Ok(response) => Ok(response),
            Err(PipelineError::Proxy(error)) => Err(error),
            Err(PipelineError::Panic) => self.forward_after_panic(&route).await,
        }
    }

    /// Also returns whether the request is incomplete without its stored history.
    async fn serve_from_session(
        &mut self,
        route: &Arc<Route>,
        request: &ParsedRequest,
        parsed: Option<&ParseResult>,
    ) -> (Result<PipelineResponse<T::Response>, PipelineError>, bool) {
        let Self { pipeline, context, transport, .. } = *self;
        let resolving = AssertUnwindSafe(resolve::resolve_session(pipeline, context, route, request));
        let resolved = match resolving.catch_unwind().await {
            Ok(Ok(resolved)) => resolved,
            Ok(Err(error)) => return (Err(error.into()), false),
            Err(_) => return (Err(PipelineError::Panic), resolve::needs_stored_history(context, request)),
        };
        let root_turn_id = resolved.conversation.aligned.lineage.root_turn_id;
        let was_cached = self.cache_parsed_request(root_turn_id, parsed);

        let (conversation, is_expanded) = (resolved.conversation, resolved.is_history_expanded);
        let router = Router::new(pipeline, context, route, request, is_expanded).await;
        let attempts = AttemptLoop::new(pipeline, context, transport, router, conversation).await;
        let result = match (attempts.run(&mut self.observer).await, resolved.deferred_error) {
            (Err(PipelineError::Proxy(ProxyError::BadRequest(_))), Some(cause)) => Err(cause.into()),
            (result, _) => result,
        };
        if !was_cached {
            self.cache_parsed_request(root_turn_id, parsed);
        }
        (result, is_expanded)
    }

    async fn serve_without_session(
        &mut self,
        route: &Arc<Route>,
        request: &ParsedRequest,
    ) -> Result<PipelineResponse<T::Response>, PipelineError> {
        let Self { pipeline, context, transport, .. } = *self;
        let conversation = catch_panic(|| Conversation::without_session(context, request))?;
        let router = Router::new(pipeline, context, route, request, false).await;
        let attempts = AttemptLoop::new(pipeline, context, transport, router, conversation).await;
        attempts.run(&mut self.observer).await
    }

    /// Caches the request only for an authenticated tenant, so that others cannot evict useful
    /// entries. Returns whether the tenant is authenticated.
    fn cache_parsed_request(&self, root_turn_id: EventId, parsed: Option<&ParseResult>) -> bool {
        let is_authenticated = self.pipeline.is_authenticated(self.context);
        if let Some(parsed) = parsed.filter(|_| is_authenticated) {
            self.pipeline.parse_cache.insert(self.context.tenant, root_turn_id, parsed);
        }
        is_authenticated
    }

    /// Some servers accept a body that is not valid JSON, such as one with `NaN`. A route in `observe`
    /// mode forwards it, and any other route returns `error`.
    async fn handle_invalid_request(&mut self, body: &Bytes, error: RequestParseError) -> PipelineResult<T> {
        let routes = &self.context.routes;
        // Finding the model scans the body again, so it is done only if the name is needed.
        let model = LazyLock::new(|| read_model_name(body));
        match routes.select_route(if routes.depends_on_model() { &model } else { "" }) {
            Ok(route) if route.mode == Mode::Observe && !routes.is_shared_account(&route) => {
                self.observer.set_route(&route, &model);
                self.forward_original_request(&route).await
            }
            _ => Err(error.into()),
        }
    }

    async fn forward_after_panic(&mut self, route: &Arc<Route>) -> PipelineResult<T> {
        self.pipeline.telemetry.record_fallback(FallbackReason::Panic, &"forwarding the client's bytes");
        self.forward_original_request(route).await
    }

    /// Sends the client's own bytes, and records nothing.
    async fn forward_original_request(&mut self, route: &Arc<Route>) -> PipelineResult<T> {
        let mut selector = EndpointSelector::new(&self.pipeline.endpoints, self.context.tenant, [(route, "")]);
        let mut lease = selector.lease_least_loaded().expect(EndpointSelector::HAS_FIRST_ENDPOINT);
        let reply = loop {
            let result = self.transport.send_request(&lease.peer, OutboundBody::Original).await;
            let may_fail_over =
                routing::to_attempt_result(&result).is_some_and(|result| selector.record_result(&lease, result));
            match may_fail_over.then(|| selector.lease_least_loaded()).flatten() {
                Some(next_lease) => lease = next_lease,
                None => break result?,
            }
        };
        self.observer.set_status(reply.get_status());
        Ok(match reply {
            UpstreamReply::Accepted { response, .. } => PipelineResponse::Forwarded(response),
            UpstreamReply::Refused(error) => PipelineResponse::Refused(error),
        })
    }
}

/// Runs a step of the pure core. Such a step changes no shared state, so a panic in it corrupts nothing.
fn catch_panic<T>(step: impl FnOnce() -> T) -> Result<T, PipelineError> {
    catch_unwind(AssertUnwindSafe(step)).map_err(|_| PipelineError::Panic)
}

/// Returns the top-level `model` of a body that may be invalid JSON, or an empty string if it has none.
pub fn read_model_name(body: &Bytes) -> String {
    let mut model = None;
    let _invalid_json = Cursor::new(body).parse_object(|key, cursor| {
        let value = cursor.parse_value()?;
        if key.equals_str("model") {
            model = value.to_text().map(String::from);
        }
        Ok::<_, JsonSyntaxError>(())
    });
    model.unwrap_or_default()
}
