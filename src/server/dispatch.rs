//! Checks a request's origin and caller, and passes it to the handler for its path.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use http::header::UPGRADE;
use http::request::Parts;
use http::{Method, Request, Response};
use hyper::body::Incoming;
use tracing::Instrument;
use tracing::field::Empty;

use super::caller::Caller;
use super::conversation::serve_conversation;
use super::deletion::serve_response_deletion;
use super::login::identify_login;
use super::passthrough::Forwarder;
use super::request_body::UnreadBody;
use super::request_path::{PathKind, RequestPath};
use super::{App, build_error_response, models, origin, passthrough};
use crate::config::ServerSettings;
use crate::dialect::detect;
use crate::pipeline::{CONTINUE_HEADER, ProxyError, RequestContext, RouteAccess, SESSION_ID_HEADERS};
use crate::transcript::Dialect;
use crate::upstream::Body;
use crate::upstream::subscription::has_subscription_token;

/// The most characters of an error message in the log. A message can quote a client's value of any length.
const MAX_LOGGED_CHARACTERS: usize = 500;

/// Serves one request. `is_loopback` says whether the listener is bound to a loopback address.
pub fn dispatch_request(
    app: Arc<App>,
    is_loopback: bool,
    request: Request<Incoming>,
) -> impl Future<Output = Response<Body>> {
    static NEXT_REQUEST_ID: AtomicU64 = AtomicU64::new(1);
    // The span has the highest level, so that it is enabled whenever a warning is.
    let span =
        tracing::error_span!("request", id = NEXT_REQUEST_ID.fetch_add(1, Relaxed), route = Empty, session = Empty);
    check_origin_and_serve(app, is_loopback, request).instrument(span)
}

/// Answers `request` with `error`, without reading it.
pub(super) fn reject_request(request: Request<Incoming>, error: &ProxyError) -> Response<Body> {
    let (head, body) = request.into_parts();
    drop(UnreadBody::new(body));
    report_error(error, guess_dialect(&head))
}

async fn check_origin_and_serve(app: Arc<App>, is_loopback: bool, request: Request<Incoming>) -> Response<Body> {
    let (head, body) = request.into_parts();
    let body = UnreadBody::new(body);
    let settings = app.settings.load_full();
    let dialect = guess_dialect(&head);
    // Other methods are omitted from the admin pages, because a browser or a client's probe may cause their errors.
    let activity = Some(&app.telemetry.activity).filter(|_| head.method == Method::POST);
    let refuse_request = |error: ProxyError| {
        if let Some(activity) = activity {
            let message = format!("{:.MAX_LOGGED_CHARACTERS$}", error.to_string());
            activity.record_refusal(error.get_status().as_u16(), Some(message));
        }
        report_error(&error, dialect)
    };
    let allowed_origin = match origin::check_origin(&head, &settings.access, is_loopback) {
        Ok(allowed_origin) => allowed_origin,
        Err(error) => return refuse_request(error),
    };
    let mut response = match allowed_origin.as_ref().and_then(|origin| origin.answer_preflight(&head)) {
        Some(response) => response,
        None => match serve_request(&app, settings, is_loopback, head, body).await {
            Ok(response) => {
                if let Some(activity) = activity {
                    activity.record_upstream_status(response.status());
                }
                response
            }
            Err(error) => {
                app.telemetry.record_failure(error.get_code());
                refuse_request(error)
            }
        },
    };
    if let Some(origin) = allowed_origin {
        origin.add_cors_headers(response.headers_mut());
    }
    response
}

async fn serve_request(
    app: &App,
    settings: Arc<ServerSettings>,
    is_loopback: bool,
    mut head: Parts,
    body: UnreadBody,
) -> Result<Response<Body>, ProxyError> {
    if head.headers.get(UPGRADE).is_some_and(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket")) {
        return Err(ProxyError::UpgradeRefused);
    }
    if head.method == Method::CONNECT || head.method == Method::TRACE {
        // CONNECT would let the client choose a host, and TRACE would echo the operator's key.
        return Err(ProxyError::BadRequest(format!("{} is not served; use refrain as a base URL", head.method)));
    }
    let path = RequestPath::parse(head.uri.path(), &head.headers, &settings.routes)?;
    let caller = Caller::identify(&mut head, &settings)?;
    let may_continue_by_id = settings.access.continue_by_id.unwrap_or(is_loopback || caller.is_one_person);
    let routes =
        RouteAccess { settings, named_route: path.route.clone(), has_token: caller.user.is_some(), is_loopback };
    let credential_id = app.store.derive_tenant_id(caller.identity.as_bytes());
    let (tenant, login_token_id) = match identify_login(&caller, &head.headers, &routes) {
        Some(login) => (app.store.derive_tenant_id(login.as_bytes()), Some(credential_id)),
        None => (credential_id, None),
    };
    if !routes.depends_on_model() {
        // A caller who may not use the route is rejected before the body takes any memory.
        routes.select_route("")?;
    }

    match path.classify(&head.method) {
        PathKind::Conversation(dialect) => {
            let body = body.receive(&head.headers, &routes.settings.limits, &app.in_flight).await?;
            if path.is_nested_endpoint() {
                head.extensions.insert(path.relative);
            }
            let context = RequestContext {
                dialect,
                tenant,
                login_token_id,
                client_session_id: SESSION_ID_HEADERS.iter().find_map(|name| head.headers.get(*name)).cloned(),
                continued_session_id: head.headers.get(CONTINUE_HEADER).cloned(),
                may_continue_by_id,
                has_subscription_token: has_subscription_token(&head.headers),
                user: caller.user,
                routes,
            };
            serve_conversation(app, context, &head, body).await
        }
        PathKind::TokenCount(dialect) => {
            let body = body.receive(&head.headers, &routes.settings.limits, &app.in_flight).await?;
            passthrough::count_tokens(Forwarder::new(app, tenant, &head, dialect, &path), &routes, body).await
        }
        PathKind::Other => {
            let forwarder = Forwarder::new(app, tenant, &head, guess_dialect(&head), &path);
            if routes.depends_on_model() && path.is_model_list(&head.method) {
                return models::list_models(forwarder, &routes).await;
            }
            let forwarding = passthrough::forward_request(forwarder, &routes, body);
            match path.parse_deleted_response_id(&head.method) {
                Some(response_id) => {
                    serve_response_deletion(&app.store, &routes, tenant, &response_id, forwarding).await
                }
                None => forwarding.await,
            }
        }
    }
}

/// Returns the dialect that a client seems to speak, even if its path is not served.
fn guess_dialect(head: &Parts) -> Dialect {
    detect::from_request_head(head.uri.path(), |name| head.headers.contains_key(name))
}

fn report_error(error: &ProxyError, dialect: Dialect) -> Response<Body> {
    // Codex tries a WebSocket in every session, and then continues over HTTP.
    if !matches!(error, ProxyError::UpgradeRefused) {
        let message = error.to_string();
        tracing::warn!(
            status = error.get_status().as_u16(),
            code = error.get_code(),
            "{message:.MAX_LOGGED_CHARACTERS$}"
        );
    }
    build_error_response(error, dialect)
}
