//! The admin token that is generated when `--admin-token` is not set.

use std::fs;

use http::Method;

use crate::support::postgres::Postgres;
use crate::support::{MockUpstream, Proxy, RequestBuilder, build_request};

#[track_caller]
fn assert_token_is_required(proxy: &Proxy) {
    let call_anonymously = |method, path| RequestBuilder::new(method, &format!("{}{path}", proxy.admin_url)).send();
    for path in ["/", "/sessions/last", "/api/grep?pattern=password"] {
        call_anonymously(Method::GET, path).assert_error(401, "admin-token");
        proxy.get_admin(path).bearer_token("").send().assert_error(401, "admin-token");
    }
    call_anonymously(Method::DELETE, "/api/sessions/last/tenant").assert_error(401, "admin-token");
    for path in ["/healthz", "/readyz", "/metrics"] {
        call_anonymously(Method::GET, path).assert_ok();
    }
}

#[test]
fn every_store_requires_a_generated_token_that_is_never_logged() {
    let (upstream, postgres) = (MockUpstream::start(), Postgres::create_schema());
    let stores = [String::new(), "memory".into()].into_iter().chain(postgres.as_ref().map(Postgres::url));
    for (store, log_format) in stores.zip(["text", "json", "text"]) {
        let launch =
            Proxy::with_upstream(&upstream.url()).env("REFRAIN_STORE", &store).args(["--log-format", log_format]);
        let mut proxy = launch.start();
        let token = proxy.read_admin_token();
        proxy.send_chat(&build_request("The password is 4471.")).assert_ok();
        assert_token_is_required(&proxy);
        assert!(proxy.get_admin("/api/grep?pattern=password").send().assert_ok().text().contains("4471"));

        proxy.get("/v1/models").bearer_token(&token).send().assert_ok();
        assert_eq!(upstream.last_request().header("authorization"), None);
        proxy.reload();
        assert_token_is_required(&proxy);
        let replica = proxy.launch.clone().start();
        for process in [&proxy, &replica] {
            process.get_admin("/api/sessions").bearer_token(&token).send().assert_ok();
        }
        proxy.stop();
        assert!(proxy.output().contains("data/admin-token") && !proxy.output().contains(&token));
    }
}

#[cfg(unix)]
#[test]
fn the_token_file_is_private_and_an_exposed_token_is_replaced() {
    use std::os::unix::fs::PermissionsExt;
    let upstream = MockUpstream::start();
    let mut proxy = Proxy::with_upstream(&upstream.url()).start();
    let (path, exposed_token) = (proxy.data_dir().join("admin-token"), proxy.read_admin_token());
    let get_mode = || fs::metadata(&path).unwrap().permissions().mode() & 0o777;
    assert_eq!(get_mode(), 0o600);

    fs::set_permissions(&path, fs::Permissions::from_mode(0o644)).unwrap();
    proxy.restart();
    assert_eq!(get_mode(), 0o600);
    proxy.get_admin("/api/sessions").bearer_token(&exposed_token).send().assert_error(401, "admin token");
    proxy.get_admin("/api/sessions").send().assert_ok();
}

#[test]
fn an_unwritable_data_directory_leaves_the_admin_listener_closed() {
    let upstream = MockUpstream::start();
    let proxy =
        Proxy::with_upstream(&upstream.url()).args(["--store", "memory"]).file("data", "not a directory").start();
    proxy.wait_for_output("can't write the admin token");
    proxy.send_chat(&build_request("Still served?")).assert_ok();
    assert_token_is_required(&proxy);
}
